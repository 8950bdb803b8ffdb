"""The settings in `rota.toml`."""

import difflib
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rota.errors import UsageError
from rota.model.units import parse_duration, parse_size


@dataclass(frozen=True)
class Settings:
    keep_results_s: float = 7 * 86_400
    output_limit_bytes: int = 100 << 20
    kill_grace_s: float = 5
    lost_after_s: float = 120
    keep_warm_s: float = 60
    client_timeout_s: float = 600
    idle_exit_s: float = 600


# In the file a value carries its unit, so the key has none.
_PARSERS: dict[str, Callable[[object], Any]] = {"s": parse_duration, "bytes": parse_size}
_UNITS = dict(field.rsplit("_", 1) for field in Settings.__dataclass_fields__)


def load(path: Path) -> Settings:
    try:
        given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return Settings()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    values = {}
    for key, value in given.items():
        if key not in _UNITS:
            close = difflib.get_close_matches(key.lower(), _UNITS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(_UNITS)}"
            raise UsageError(f"{path} has an unknown setting, {key}", hint)
        try:
            values[f"{key}_{_UNITS[key]}"] = _PARSERS[_UNITS[key]](value)
        except UsageError as error:
            raise UsageError(f"{key} in {path}: {error.message}", error.hint) from None
    return Settings(**values)
