"""Checking the reports of a runner that is a user's. Its tasks can make it say much of what they like.

The server ignores a report that names a task outside the slot. What is left to refuse is what it could not
store, and would drop the link for, which would cost every other user of the node.
"""

import re

from rota.model.limits import MAX_BATCH_TASKS, MAX_ID
from rota.model.tasks import Blob
from rota.wire import slots

DIGEST = re.compile(r"[0-9a-f]{64}")
_MOST_S = 1e11  # as a date, thousands of years ahead


def blobs_in(reports: list[slots.Report]) -> set[str]:
    """The blobs that the server must have before it gets these reports."""
    blobs = set()
    for report in reports:
        if isinstance(report, slots.Ended):
            blobs |= {value.digest for value in report.values if type(value) is Blob}
        elif isinstance(report, slots.Made):
            blobs |= {entry.blob for entry in report.entries if entry.blob}
    return blobs


def check(reports: list[slots.Report]) -> None:
    """Raises ValueError."""
    if not all(map(DIGEST.fullmatch, blobs_in(reports))):
        raise ValueError("a result is not named by a digest")
    if not all(map(_is_possible, reports)):
        raise ValueError("a report has an impossible number")


def _is_possible(report: slots.Report) -> bool:
    if isinstance(report, slots.Started):
        return abs(report.at) < _MOST_S
    if isinstance(report, slots.Ended):
        return len(report.usage) <= MAX_BATCH_TASKS and all(
            abs(used.started_at) < _MOST_S
            and 0 <= used.wall_s < _MOST_S
            and 0 <= (used.cpu_s or 0) < _MOST_S
            and 0 <= (used.peak_memory_bytes or 0) < MAX_ID
            for used in report.usage
        )
    return True
