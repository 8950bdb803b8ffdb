"""Checking the reports of a runner that is a user's. Its tasks can make it say much of what they like.

The server ignores a report that names a task outside the slot. What is left to refuse is what it could not
store, and would drop the link for, which would cost every other user of the node.
"""

from rota.model.input_limits import MAX_BATCH_TASKS
from rota.model.jobs.tasks import DIGEST
from rota.wire import slots


def check(reports: list[slots.Report]) -> None:
    """Raises ValueError."""
    if not all(map(DIGEST.fullmatch, slots.blobs_in(reports))):
        raise ValueError("a result is not named by a digest")
    if not all(map(_is_possible, reports)):
        raise ValueError("a report has an impossible number")


def _is_possible(report: slots.Report) -> bool:
    """Decoding has already bounded each number."""
    if isinstance(report, slots.Noted):
        return report.note.number >= 0 and len(report.note.text) < 10_000
    if isinstance(report, slots.Ended):
        return len(report.usage) <= MAX_BATCH_TASKS and all(
            min(used.wall_s, used.cpu_s or 0, used.peak_memory_bytes or 0) >= 0 for used in report.usage
        )
    return True
