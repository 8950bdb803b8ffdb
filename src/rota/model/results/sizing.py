"""What a job's tasks used, beside what they asked for."""

import math

from msgspec import Struct

from rota.model.jobs.job import Resources
from rota.model.units import counted, format_duration, format_size

_MARGIN = 1.5  # for the next run, which is not quite the same
_FAR_APART = 2
_LEAST_BYTES = 128 << 20
_LEAST_S = 300


class Used(Struct):
    """The most of any attempt that has ended."""

    succeeded: int = 0  # attempts
    peak_memory_bytes: int = 0
    wall_s: float = 0
    cpus: float = 0
    ran_out_of_memory: bool = False
    ran_out_of_time: bool = False


def describe(used: Used, request: Resources) -> str:
    parts = []
    if used.cpus:
        parts.append(f"{used.cpus:.1f} of {counted(request.cpus, 'CPU')}")
    if used.peak_memory_bytes:
        asked = format_size(request.memory_bytes) if request.memory_bytes else "memory"
        parts.append(f"{format_size(used.peak_memory_bytes)} of {asked}")
    parts.append(
        format_duration(used.wall_s) + (f" of {format_duration(request.time_s)}" if request.time_s else "")
    )
    return ", ".join(parts)


def suggestions(used: Used, request: Resources) -> list[str]:
    """Options for the next run. Tasks that all failed early say nothing of what a whole run takes."""
    found = []
    if request.memory_bytes:
        enough = _round_bytes(max(used.peak_memory_bytes * _MARGIN, _LEAST_BYTES))
        # An attempt may have been stopped under a limit that has since been raised.
        if used.ran_out_of_memory and used.peak_memory_bytes * _MARGIN > request.memory_bytes:
            found.append(f"--mem {format_size(_round_bytes(2 * request.memory_bytes))}")
        elif used.succeeded and not used.ran_out_of_memory and request.memory_bytes > _FAR_APART * enough:
            found.append(f"--mem {format_size(enough)}")
    if request.time_s:
        enough_s = _round_seconds(max(used.wall_s * _MARGIN, _LEAST_S))
        if used.ran_out_of_time and used.wall_s * _MARGIN > request.time_s:
            found.append(f"--time {format_duration(_round_seconds(2 * request.time_s))}")
        elif used.succeeded and not used.ran_out_of_time and request.time_s > _FAR_APART * enough_s:
            found.append(f"--time {format_duration(enough_s)}")
    return found


def _round_bytes(size_bytes: float) -> int:
    unit = 1 << 30 if size_bytes > 1 << 30 else 128 << 20
    return math.ceil(size_bytes / unit) * unit


def _round_seconds(seconds: float) -> int:
    unit_s = 3_600 if seconds > 3_600 else 60
    return math.ceil(seconds / unit_s) * unit_s
