"""The settings in `rota.toml`."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rota.errors import UsageError
from rota.model.pools import PoolSpec
from rota.model.tables import Parser, parse, texts
from rota.model.units import parse_duration, parse_size
from rota.wire.addresses import split_endpoint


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
    listen: str | None = None  # for the port that a pool opens
    advertise: tuple[str, ...] = ()
    pools: Mapping[str, PoolSpec] = field(default_factory=dict)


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
    values = parse(
        given,
        parsers | {"shared_paths": _paths, "pools": _pools, "listen": _listen, "advertise": texts},
        str(path),
    )
    return Settings(**{fields[key]: value for key, value in values.items()})


def _paths(value: object) -> tuple[str, ...]:
    for path in texts(value):
        if not os.path.isabs(path):
            raise UsageError(f"{path!r} is not an absolute path")
    return texts(value)


def _pools(given: object) -> dict[str, PoolSpec]:
    if not isinstance(given, dict) or not all(isinstance(table, dict) for table in given.values()):
        raise UsageError("each pool is a table of its own, like [pools.lab]")
    from rota.pools import kinds

    return {name: kinds.parse(name, table) for name, table in given.items()}


def _listen(value: object) -> str:
    split_endpoint(str(value))
    return str(value)
