"""The time, which the core is always told."""

from typing import NamedTuple


class Now(NamedTuple):
    wall: float  # for records
    monotonic: float  # for deadlines
