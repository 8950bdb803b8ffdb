"""ROTA_TIME_SCALE: one factor for the fixed times that have no setting of their own. It is 1 unless set.

Below 1 it shortens only pauses, since a loaded machine could miss a shorter deadline by accident. Above 1 it
lengthens deadlines too. Times that a user gives, for a job or in rota.toml, mean what they say.
"""

import contextlib
import os

from rota.errors import UsageError

VARIABLE = "ROTA_TIME_SCALE"
_LEAST = 0.01
_MOST = 100


def factor() -> float:
    text = os.environ.get(VARIABLE) or "1"
    with contextlib.suppress(ValueError):
        if _LEAST <= float(text) <= _MOST:
            return float(text)
    raise UsageError(f"{VARIABLE} must be a number from {_LEAST} to {_MOST}, not {text[:40]!r}")


def pause(seconds: float) -> float:
    """For a wait before looking or trying again."""
    return seconds * factor()


def deadline(seconds: float) -> float:
    """For a time after which a peer is given up on."""
    return seconds * max(factor(), 1)
