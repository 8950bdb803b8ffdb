"""The settings in `rota.toml`."""

import difflib
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rota.errors import UsageError
from rota.model.limits import MAX_CPUS, check_number
from rota.model.nodes import Tolerance
from rota.model.units import parse_duration, parse_load, parse_size
from rota.pools.standing import PoolSettings


@dataclass(frozen=True)
class Settings:
    keep_results_s: float = 7 * 86_400
    output_limit_bytes: int = 100 << 20
    kill_grace_s: float = 5
    lost_after_s: float = 120
    lease_s: float = 30
    bench_s: float = 30
    keep_warm_s: float = 60
    half_life_s: float = 7 * 86_400
    overdue_after_s: float = 86_400
    client_timeout_s: float = 600
    idle_exit_s: float = 600
    shared_paths: tuple[str, ...] = ()
    pools: Mapping[str, PoolSettings] = field(default_factory=dict)


Parser = Callable[[Any], Any]


def load(path: Path) -> Settings:
    try:
        given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return Settings()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    # In the file a value carries its unit, so the key has none.
    fields = {name.removesuffix("_s").removesuffix("_bytes"): name for name in Settings.__dataclass_fields__}
    parsers: dict[str, Parser] = {
        k: parse_size if n.endswith("_bytes") else parse_duration for k, n in fields.items()
    }
    values = _parse(given, parsers | {"shared_paths": _paths, "pools": _pools}, str(path))
    return Settings(**{fields[key]: value for key, value in values.items()})


def _parse(given: object, parsers: Mapping[str, Parser], where: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise UsageError(f"{where} must be a table")
    values = {}
    for key, value in given.items():
        if key not in parsers:
            close = difflib.get_close_matches(key.lower(), parsers, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(parsers)}"
            raise UsageError(f"{where} has an unknown setting, {key}", hint)
        try:
            values[key] = parsers[key](value)
        except UsageError as error:
            raise UsageError(f"{key} in {where}: {error.message}", error.hint) from None
    return values


def _texts(value: object) -> tuple[str, ...]:
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{value!r} is neither text nor a list of texts")
    return tuple(texts)


def _paths(value: object) -> tuple[str, ...]:
    for path in _texts(value):
        if not os.path.isabs(path):
            raise UsageError(f"{path!r} is not an absolute path")
    return _texts(value)


def _count(value: Any) -> Any:
    check_number("it", value, 1, MAX_CPUS)
    return value


def _pools(given: object) -> dict[str, PoolSettings]:
    parsers: dict[str, Parser] = {"kind": str, "hosts": _texts, "exclude": _texts, "max_machines": _count}
    parsers |= {"cpus": _count, "max_load": parse_load, "min_free_mem": parse_size}
    if not isinstance(given, dict):
        raise UsageError("each pool is a table of its own, like [pools.lab]")
    pools = {}
    for name, table in given.items():
        values = _parse(table, parsers, f"[pools.{name}]")
        if values.pop("kind", None) != "ssh" or not values.get("hosts"):
            raise UsageError(f'[pools.{name}] needs kind = "ssh", and hosts')
        tolerance = Tolerance(values.pop("max_load", None), values.pop("min_free_mem", None))
        pools[name] = PoolSettings(tolerance=tolerance, **values)
    return pools
