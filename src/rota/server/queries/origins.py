"""What kept a skipped task from running."""

from typing import NamedTuple

from rota.model.jobs.arrays import Numbering
from rota.model.jobs.tasks import NEVER_SUBMITTED, UNSUCCESSFUL, Cause, Ending, Phase, TaskId, Value
from rota.server.writer import Writer


class Origin(NamedTuple):
    task: TaskId
    ending: Ending | None  # None if it has been retried since
    values: list[Value]  # its exception, if it raised one


def of(writer: Writer, task: TaskId) -> Origin:
    """It may have waited for another skipped task, so this follows them back."""
    store = writer.store
    while task != NEVER_SUBMITTED:
        [(_, state)] = store.records.runs(task.job, task.position, task.position + 1)
        if state.phase is Phase.CANCELLED:
            return Origin(task, Ending(Cause.CANCELLED), [])
        if state.phase is Phase.SKIPPED and (counterpart := _unsuccessful_counterpart(writer, task)):
            task = counterpart
            continue
        outcomes = store.history.setback(task) if state.phase in (Phase.FAILED, Phase.SKIPPED) else None
        if not outcomes:
            break
        if not outcomes.ending.origin:
            return Origin(task, outcomes.ending, outcomes.values)
        task = outcomes.ending.origin
    return Origin(task, None, [])


def _unsuccessful_counterpart(writer: Writer, task: TaskId) -> TaskId | None:
    """If they have all been retried since, it is the first that the task needed."""
    store = writer.store
    job = store.records.job(task.job)
    needed = job.policy.needed_by_task if job else []
    if not needed:
        return None
    number = Numbering(store.payloads.spec(task.job).array).number(task.position)
    found = [TaskId(key, Numbering(store.payloads.spec(key).array).position(number) or 0) for key in needed]
    for each in found:
        [(_, state)] = store.records.runs(each.job, each.position, each.position + 1)
        if state.phase in UNSUCCESSFUL:
            return each
    return found[0]
