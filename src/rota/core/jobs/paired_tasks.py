"""Jobs that run after others task by task, as `--after JOB:each` asks.

A task's *counterpart* is the other job's task of the same number. The task is blocked until its counterparts have
succeeded, and is skipped as soon as one ends otherwise, just as a call is for its inputs. Tasks are judged by the
run, so a million that stand alike cost what one does.

Where files travel, a task then stays blocked until the server has put together what its counterparts wrote.

A job that has left the core holds nobody up, since its followers were judged as its tasks ended. Only when they are
linked anew does the store say how those had ended.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping

from rota.core.jobs import cancellation
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.core.state.pairing import Link, Pairing
from rota.core.state.taskmap import TaskMap
from rota.model.events import SavedPairing
from rota.model.jobs.arrays import Numbering, unstepped
from rota.model.jobs.job import Condition
from rota.model.jobs.tasks import FINAL, Phase, joined, without
from rota.model.reasons import AwaitsTask


def link(cluster: Cluster, job: LiveJob, saved: SavedPairing, spans: list[range]) -> None:
    """For a job that is new or has come back. The ready tasks among these have yet to wait for their counterparts."""
    links = []
    gone = {}
    for after in job.record.policy.after:
        if after.each:
            other = saved.others[after.job]
            links.append(Link(after, Numbering(other.array, other.total)))
            if after.job not in cluster.jobs:
                gone[after.job] = TaskMap(other.runs, other.total)
    job.pairing = Pairing(Numbering(saved.array, job.tasks.total), links)
    for span in spans:
        job.tasks.move(span, Phase.READY, Phase.BLOCKED)
    _judge(cluster, job, range(job.tasks.total), gone)


def counterparts_ended(cluster: Cluster, other: LiveJob, span: range) -> None:
    for job in filter(None, map(cluster.jobs.get, sorted(cluster.followers_of(other).paired))):
        if not job.pairing:
            continue
        numbering = next(each.numbering for each in job.pairing.links if each.after.job == other.record.id)
        for own in numbering.counterparts([span], job.pairing.numbering):
            _judge(cluster, job, own, {})


def files_arrived(cluster: Cluster, job: LiveJob, spans: list[range]) -> None:
    assert job.pairing
    job.pairing.lacking_files = without(joined(job.pairing.lacking_files), spans)
    for span in spans:
        _judge(cluster, job, span, {}, has_files=True)


def why_blocked(cluster: Cluster, job: LiveJob, position: int) -> AwaitsTask:
    assert job.pairing
    number = job.pairing.numbering.number(position)
    task = f"{job.record.id}.{number}"
    for after, numbering in job.pairing.links:
        other = cluster.jobs.get(after.job)
        counterpart = numbering.position(number)
        if other and counterpart is not None and other.tasks[counterpart].phase not in FINAL:
            return AwaitsTask(task, f"{after.job}.{number}", after.on)
    first = job.pairing.links[0].after
    key, trouble = job.files_trouble or (first.job, "they are on their way")
    return AwaitsTask(task, f"{key}.{number}", first.on, files=trouble)


def _judge(
    cluster: Cluster, job: LiveJob, span: range, gone: Mapping[int, TaskMap], *, has_files: bool = False
) -> None:
    pairing = job.pairing
    assert pairing
    blocked = job.tasks.spans_in(span, Phase.BLOCKED)
    unmet = list[range]()
    doomed = list[range]()
    for after, numbering in pairing.links:
        other = cluster.jobs.get(after.job)
        tasks = other.tasks if other else gone.get(after.job)
        if tasks is None:
            continue
        if other:  # each time, since it may have left the core and come back
            cluster.followers_of(other).paired.add(job.record.id)
        for own, phase in _phases(blocked, pairing.numbering, numbering, tasks):
            if other and phase not in FINAL:
                unmet += unstepped(own)
            elif phase is not Phase.SUCCEEDED and after.on is Condition.SUCCESS:
                doomed += unstepped(own)
    for each in joined(doomed):
        cancellation.skip(cluster, job, each)
    met = without(blocked, joined(unmet + doomed))
    if job.record.inherits_by_task and not has_files:
        pairing.lacking_files += met
    else:
        for each in met:
            job.tasks.move(each, Phase.BLOCKED, Phase.READY)
    cluster.touch_job(job)


def _phases(
    spans: list[range], own: Numbering, other: Numbering, tasks: TaskMap
) -> Iterator[tuple[range, Phase]]:
    """These tasks, divided by the phases of their counterparts."""
    for span in spans:
        for positions, counterparts in own.pairs(span, other):
            for first, stop, state in tasks.runs(counterparts[0], counterparts[-1] + 1):
                if part := positions[bisect_left(counterparts, first) : bisect_left(counterparts, stop)]:
                    yield part, state.phase
