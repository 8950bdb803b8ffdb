"""Checking the inputs that calls name, and finding what a retry of part of a graph must run too."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from rota.core.inputs.jobs import AwaitInputs, UpstreamGrew
from rota.core.state.live import LiveJob
from rota.core.state.taskmap import TaskMap
from rota.errors import DeniedError, NotFoundError, UsageError
from rota.model.input_limits import MAX_INPUTS, check_count
from rota.model.jobs.job import Job
from rota.model.jobs.task_spec import Inputs
from rota.model.jobs.tasks import NEVER_SUBMITTED, UNSUCCESSFUL, DependsOn, Phase, TaskId
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.store.attempt_history import Skipped


def check(writer: Writer, job: LiveJob, piece: Inputs) -> None:
    """Each input is an earlier call of the same owner."""
    key = job.record.id
    last_of = dict[int, int]()  # by each other job
    for position, inputs in piece.depends_on.items():
        if not piece.first <= position < piece.stop:
            raise UsageError(
                f"inputs are given for {TaskId(key, position).as_call}, which is not being added"
            )
        check_count("futures in the arguments of one call", len(inputs), MAX_INPUTS)
        for each in inputs:
            if each.position < 0 or (each.job == key and each.position >= position):
                raise UsageError(f"{each.as_call} is no earlier call, and so cannot be an input")
            if each.job != key and each != NEVER_SUBMITTED:
                last_of[each.job] = max(each.position, last_of.get(each.job, 0))
    for other, position in last_of.items():
        _check_maker(writer, job.record, TaskId(other, position))


def _check_maker(writer: Writer, taker: Job, task: TaskId) -> None:
    maker = job_queries.find(writer, task.job)
    if maker.owner != taker.owner:
        raise DeniedError(
            f"call {task.as_call} belongs to {maker.owner}, so its result cannot be an input of {taker.owner}'s calls"
        )
    live = writer.cluster.jobs.get(task.job)
    if not maker.calls or task.position >= (live.tasks.total if live else maker.tasks.total):
        raise NotFoundError(f"there is no call {task.as_call} to take as an input")


def note_upstream(writer: Writer, job: LiveJob, depends_on: DependsOn) -> None:
    makers = {each.job for inputs in depends_on.values() for each in inputs} - {NEVER_SUBMITTED.job}
    upstream = job_queries.upstream(writer, job.record, makers)
    if upstream != job.record.upstream:
        writer.apply(UpstreamGrew(job.record.id, upstream))


def await_inputs(writer: Writer, job: int, depends_on: DependsOn) -> None:
    elsewhere = defaultdict[int, set[TaskId]](set)
    for inputs in depends_on.values():
        for each in inputs:
            if each.job not in writer.cluster.jobs:
                elsewhere[each.job].add(each)
    unsuccessful = elsewhere.pop(NEVER_SUBMITTED.job, set())
    for key, named in elsewhere.items():
        maker = job_queries.find(writer, key)
        if maker.tasks.succeeded < maker.tasks.total:
            stop = max(named).position + 1
            tasks = TaskMap(writer.store.records.runs(key, min(named).position, stop), stop)
            unsuccessful |= {each for each in named if tasks[each.position].phase is not Phase.SUCCEEDED}
    writer.apply(AwaitInputs(job, depends_on, frozenset(unsuccessful)))


def await_again(writer: Writer, job: int, spans: list[range]) -> None:
    """For calls that have been retried."""
    if stored := writer.store.payloads.depends_on(job):
        await_inputs(writer, job, {key: stored[key] for span in spans for key in span if key in stored})


def tasks_of(writer: Writer, record: Job) -> TaskMap:
    if live := writer.cluster.jobs.get(record.id):
        return live.tasks
    total = record.tasks.total
    return TaskMap(writer.store.records.runs(record.id, 0, total), total)


def setbacks_before(writer: Writer, job: int, spans: list[range]) -> dict[TaskId, Phase]:
    """The calls that these depend on, directly or not, and that have ended without success."""
    depends_on = cache(writer.store.payloads.depends_on)
    tasks = cache(lambda key: tasks_of(writer, job_queries.find(writer, key)))
    if not depends_on(job):
        return {}
    found = dict[TaskId, Phase]()
    waiting = [TaskId(job, position) for span in spans for position in span]
    while waiting:
        call = waiting.pop()
        for each in depends_on(call.job).get(call.position, ()):
            if each in found:
                continue
            phase = Phase.CANCELLED if each == NEVER_SUBMITTED else tasks(each.job)[each.position].phase
            if phase in UNSUCCESSFUL:
                found[each] = phase
                waiting.append(each)
    return found


class SkippedTasks:
    """Those of one owner, to be found by their origins."""

    def __init__(self, skipped: Iterable[Skipped]) -> None:
        self._by_job = defaultdict[int, list[Skipped]](list)
        for each in sorted(skipped, key=lambda each: each.origin):
            self._by_job[each.origin.job].append(each)

    def take(self, job: int, spans: list[range]) -> Iterator[Skipped]:
        """Those that these tasks kept from running. Each is given only once."""
        left = self._by_job[job]
        for span in spans:
            low = bisect_left(left, span.start, key=lambda each: each.origin.position)
            high = bisect_left(left, span.stop, key=lambda each: each.origin.position)
            taken = left[low:high]
            del left[low:high]
            yield from taken
