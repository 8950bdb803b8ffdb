"""The settings in `rota.toml`."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rota.errors import UsageError
from rota.model.cluster import site_resources
from rota.model.cluster.pools import PoolSpec
from rota.model.jobs import notifying
from rota.model.toml_sections import Parser, convert, parse, texts, whole
from rota.model.units import format_size, parse_duration, parse_size
from rota.wire.addresses import split_endpoint


@dataclass(frozen=True)
class Settings:
    keep_results_s: float | None = None
    output_limit_bytes: int = 100 << 20
    kill_grace_s: float = 30
    lost_after_s: float = 120
    lease_s: float = 30
    quarantine_s: float = 30
    keep_warm_s: float = 60
    half_life_s: float = 7 * 86_400
    overdue_after_s: float = 86_400
    client_timeout_s: float = 600
    idle_exit_s: float = 600
    shared_paths: tuple[str, ...] = ()
    listen: str | None = None  # for the port that a pool opens
    advertise: tuple[str, ...] = ()
    database: str | None = None  # None is SQLite
    storage: str | None = None
    web_port: int = 0  # any
    log_level: str = "info"
    log_file: str | None = None
    log_size_bytes: int = 20 << 20
    notify_allow: tuple[str, ...] = ()
    mail: str | None = None
    resources: Mapping[str, str] = field(default_factory=dict)  # what a site's own mean, for job scripts
    pools: Mapping[str, PoolSpec] = field(default_factory=dict)
    # The pools as the file has them.
    pool_tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, compare=False)


_KEYS = {name.removesuffix("_s").removesuffix("_bytes"): name for name in Settings.__dataclass_fields__}
del _KEYS["pool_tables"]
_KEYS["bench"] = _KEYS.pop("quarantine")  # as users' files have it
_LEVELS = ("debug", "info", "warning", "error")
_UNITS_S = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_HIDDEN = "(hidden)"
# Command lines and free text may hold anything.
_SECRET = re.compile(
    r".*(key_id|secret|token|password).*|launch|list|terminate|setup|renew|rota|options|submit"
)


def load(path: Path) -> Settings:
    try:
        given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return Settings()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    values = parse(given, _parsers(), str(path))
    return Settings(
        **{_KEYS[key]: value for key, value in values.items()}, pool_tables=given.get("pools", {})
    )


def _parsers() -> dict[str, Parser]:
    """By key. A setting that is not named here is a size or a duration."""
    by_unit: dict[str, Parser] = {
        key: parse_size if name.endswith("_bytes") else parse_duration for key, name in _KEYS.items()
    }
    return by_unit | {
        "shared_paths": _paths,
        "listen": _listen,
        "advertise": texts,
        "database": parse_database,
        "storage": lambda value: _paths([value])[0],
        "web_port": partial(whole, 0, 65_535),
        "log_level": _level,
        "log_file": partial(convert, str),
        "notify_allow": lambda value: tuple(map(notifying.parse_allowed, texts(value))),
        "mail": _mail,
        "resources": site_resources.parse_table,
        "pools": _pools,
    }


def parse_database(url: object) -> str:
    if not (match := re.fullmatch(r"postgres(?:ql)?(?:\+\w+)?(://.*)", str(url).strip(), re.IGNORECASE)):
        raise UsageError("it is not a URL like postgresql://USER@HOST/NAME")
    return f"postgresql{match[1]}"


def key_of(name: str) -> str:
    """In the file a value carries its unit, so the key has none."""
    return next(key for key, field_name in _KEYS.items() if field_name == name)


def shown(settings: Settings) -> dict[str, Any]:
    """As the file would have them, without secrets."""
    found = {}
    for key, name in _KEYS.items():
        value = getattr(settings, name)
        if value is not None and key not in ("resources", "pools"):
            found[key] = _HIDDEN if key == "mail" else _public("", _with_unit(name, value))
    if settings.resources:
        found["resources"] = dict(settings.resources)
    if settings.pool_tables:
        found["pools"] = {
            name: {key: _public(key, value) for key, value in table.items()}
            for name, table in settings.pool_tables.items()
        }
    return found


def _with_unit(name: str, value: Any) -> Any:
    if name.endswith("_bytes"):
        return format_size(value) if parse_size(format_size(value)) == value else f"{value}B"
    if name.endswith("_s"):
        unit = next((unit for unit, size_s in _UNITS_S.items() if value % size_s == 0), "s")
        return f"{value / _UNITS_S[unit]:f}".rstrip("0").rstrip(".") + unit
    return value


def _public(key: str, value: Any) -> Any:
    if _SECRET.fullmatch(key) or (isinstance(value, dict) and key != "labels"):
        return _HIDDEN
    if isinstance(value, str):
        return re.sub(r"(?<=://)([^/:@]*:).*(?=@)|(password=)[^&]*", rf"\1\2{_HIDDEN}", value)
    return value


def _level(value: object) -> str:
    if str(value).lower() not in _LEVELS:
        raise UsageError(f"{str(value)[:40]!r} is not one of {', '.join(_LEVELS)}")
    return str(value).lower()


def _mail(url: object) -> str:
    if not re.fullmatch(r"mailtos?://\S+", str(url)):
        raise UsageError(
            "it is not a URL like mailtos://USER:PASSWORD@example.org?smtp=HOST&from=rota@example.org"
        )
    return str(url)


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
