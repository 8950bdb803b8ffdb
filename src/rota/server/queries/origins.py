"""What kept a skipped task from running."""

from typing import NamedTuple

from rota.model.jobs.tasks import NEVER_SUBMITTED, Cause, Ending, Phase, TaskId, Value
from rota.server.writer import Writer


class Origin(NamedTuple):
    task: TaskId
    ending: Ending | None  # None if it has been retried since
    values: list[Value]  # its exception, if it raised one


def of(writer: Writer, task: TaskId) -> Origin:
    """After a restart the core may have named another skipped task, so this follows them back."""
    store = writer.store
    while task != NEVER_SUBMITTED:
        [(_, state)] = store.records.runs(task.job, task.position, task.position + 1)
        if state.phase is Phase.CANCELLED:
            return Origin(task, Ending(Cause.CANCELLED), [])
        outcomes = store.history.setback(task) if state.phase in (Phase.FAILED, Phase.SKIPPED) else None
        if not outcomes:
            break
        if not outcomes.ending.origin:
            return Origin(task, outcomes.ending, outcomes.values)
        task = outcomes.ending.origin
    return Origin(task, None, [])
