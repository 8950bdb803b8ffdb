"""The time, and what waits for a time. The core reads no clock, and is told the time with each input."""

from typing import NamedTuple

LOOK_AGAIN_S = 30  # deadlines are monotonic, and the wall clock may step, as when a laptop wakes


class Now(NamedTuple):
    wall: float  # for records
    monotonic: float  # for deadlines


class Backoff(NamedTuple):
    """Tasks that pause before a retry."""

    until: float
    job: int
    first: int
    stop: int
    attempts: int  # by which they are told from a later pause of the same tasks


class Expiry(NamedTuple):
    """Of a job's credential, or of its wait for its begin time."""

    wall: float
    job: int
