"""What `rota doctor` finds."""

from enum import StrEnum

from msgspec import Struct

MOST_SKEW_S = 5


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"  # it works, but not as well as it could
    FAULT = "fault"


class Finding(Struct, frozen=True):
    check: str  # like "clocks"
    level: Level
    message: str
    hint: str | None = None  # how to mend it
    nodes: tuple[str, ...] = ()  # those that it is about
