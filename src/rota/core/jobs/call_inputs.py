"""Calls that take the results of other calls, of their own job or of another: their inputs.

A call is *blocked* until all its inputs have succeeded. As soon as one ends otherwise, it is *skipped*, and so in
turn is whatever takes its result. Each of these names the call where that began as its origin.

An input must exist before the call that takes it, so there are no cycles. One whose job has left the core counts as
succeeded, unless the server says otherwise: had it not, the calls that waited for it would have been skipped with it.

A blocked call may be *sent ahead*, in one batch with the inputs that it lacks (`scheduler/call_order.py`). If one of
those then fails, it comes back as if it had never left.
"""

from collections import Counter
from collections.abc import Container, Iterable

from rota.core.state.call_graph import Call, CallGraph, LargeResult
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveSlot, Skip
from rota.model.jobs.tasks import FINAL, UNSUCCESSFUL, DependsOn, Phase, TaskId, spans_of

_LARGE_RESULTS_KEPT = 100_000


def link(cluster: Cluster, job: LiveJob, depends_on: DependsOn, unsuccessful: Container[TaskId] = ()) -> None:
    """For calls that are new or have come back. `unsuccessful` is of the inputs whose jobs have left the core."""
    graph = _graph_of(job)
    calls = []
    for position in sorted(depends_on):
        if job.tasks[position].phase not in FINAL:
            awaits_cache = job.record.policy.cache and _is_yet_to_be_looked_up(job, position)
            call = graph.calls[position] = Call(
                job.record.id, position, depends_on[position], int(awaits_cache), awaits_cache
            )
            _await_inputs(cluster, job, call, unsuccessful)
            if awaits_cache and call.unmet == 1:
                cluster.to_look_up.append(call)
            calls.append(call)
    _move(job, [call.position for call in calls if call.unmet], Phase.READY, Phase.BLOCKED)
    free(cluster, job, [call for call in calls if not call.unmet])


def came_back(cluster: Cluster, job: LiveJob, span: range) -> None:
    """These tasks have not run, and what they wait for may have changed."""
    if job.graph:
        calls = filter(None, map(job.graph.calls.get, span))
        link(cluster, job, {call.position: call.inputs for call in calls})


def count_startable(job: LiveJob, span: range) -> int:
    """How many of these tasks, from the first on, had their inputs if each one before them succeeded."""
    if not job.graph:
        return len(span)
    for position in span:
        call = job.graph.calls.get(position)
        if call and call.unmet and not lacks_only(call, range(span.start, position)):
            return position - span.start
    return len(span)


def lacks_only(call: Call, unfinished: range) -> bool:
    """Whether all the inputs that it waits for are among these calls of its own job."""
    if call.unmet > len(unfinished):
        return False
    return call.unmet == sum(each.job == call.job and each.position in unfinished for each in call.inputs)


def note_large_results(cluster: Cluster, slot: LiveSlot, sizes: dict[int, int]) -> None:
    known = cluster.large_results
    for position, size_bytes in sizes.items():
        known[TaskId(slot.record.job, position)] = LargeResult(slot.record.node, size_bytes)
        if slot.job.graph:
            slot.job.graph.result_bytes = size_bytes
    while len(known) > _LARGE_RESULTS_KEPT:
        known.popitem(last=False)


def succeeded(cluster: Cluster, job: LiveJob, span: range) -> None:
    graph = job.graph
    if not graph:
        return
    cluster.graph_news += 1
    freed: dict[int, list[Call]] = {}  # by job
    for position in span:
        graph.calls.pop(position, None)
    for position in span:
        for call in graph.consumers.pop(position, ()):
            if not _is_current(cluster, call):
                continue
            call.unmet -= 1
            if not call.unmet:
                freed.setdefault(call.job, []).append(call)
            elif call.awaits_cache and call.unmet == 1:
                cluster.to_look_up.append(call)
            elif not call.is_hastened and TaskId(job.record.id, position) in cluster.large_results:
                _hasten_inputs(cluster, call)
    for key, calls in freed.items():
        free(cluster, cluster.jobs[key], calls)


def did_not_succeed(cluster: Cluster, job: LiveJob, span: range, origin: TaskId | None = None) -> None:
    """They have ended for good. With `origin` they were skipped."""
    graph = job.graph
    if not graph:
        return
    cluster.graph_news += 1
    for position in span:
        graph.calls.pop(position, None)
        if origin:
            graph.origins[position] = origin
        for call in graph.consumers.pop(position, ()):
            if _is_current(cluster, call):
                _doom(cluster, call, origin or TaskId(job.record.id, position))


def runs_again(cluster: Cluster, origin: TaskId) -> bool:
    """Whether it has been retried since it kept others from running."""
    return origin.job in cluster.jobs and _phase_of(cluster, origin) not in UNSUCCESSFUL


def first_unmet(cluster: Cluster, call: Call) -> TaskId | None:
    return next((each for each in call.inputs if _phase_of(cluster, each) is not Phase.SUCCEEDED), None)


def _graph_of(job: LiveJob) -> CallGraph:
    if job.graph is None:
        job.graph = CallGraph()
    return job.graph


def _is_yet_to_be_looked_up(job: LiveJob, position: int) -> bool:
    state = job.tasks[position]
    earlier = _graph_of(job).calls.get(position)
    is_new = state.phase in (Phase.READY, Phase.BLOCKED) and not state.attempts
    return is_new and (earlier is None or earlier.awaits_cache)


def _phase_of(cluster: Cluster, task: TaskId) -> Phase:
    job = cluster.jobs.get(task.job)
    return job.tasks[task.position].phase if job else Phase.SUCCEEDED


def _is_current(cluster: Cluster, call: Call) -> bool:
    job = cluster.jobs.get(call.job)
    return bool(job and job.graph and job.graph.calls.get(call.position) is call)


def _await_inputs(cluster: Cluster, job: LiveJob, call: Call, unsuccessful: Container[TaskId]) -> None:
    input_jobs = _graph_of(job).input_jobs
    origin = None
    for each in call.inputs:
        input_jobs.add(each.job)
        maker = cluster.jobs.get(each.job)
        if not maker:
            if each in unsuccessful:
                call.unmet += 1
                origin = origin or each
            continue
        phase = maker.tasks[each.position].phase
        if phase is Phase.SUCCEEDED:
            continue
        call.unmet += 1
        graph = _graph_of(maker)
        if phase in UNSUCCESSFUL:
            earlier_origin = graph.origins.get(each.position, each) if phase is Phase.SKIPPED else each
            origin = origin or (each if runs_again(cluster, earlier_origin) else earlier_origin)
            continue
        graph.consumers.setdefault(each.position, []).append(call)
        earlier = graph.calls.get(each.position)
        call.depth = max(call.depth, earlier.depth + 1 if earlier else 1)
    if origin:
        _doom(cluster, call, origin)


def _doom(cluster: Cluster, call: Call, origin: TaskId) -> None:
    cluster.to_skip.append(Skip(cluster.jobs[call.job], range(call.position, call.position + 1), origin))


def free(cluster: Cluster, job: LiveJob, calls: list[Call]) -> None:
    graph = _graph_of(job)
    _move(job, [call.position for call in calls], Phase.BLOCKED, Phase.READY)
    for call in calls:
        call.ready_step = cluster.steps
        if cluster.large_results:
            _find_home(cluster, call)
        if call.home and not job.apart:  # its nodes are now to be judged for it alone
            job.apart = True
            cluster.leave_line(job)
        graph.hasten(call.position, call.depth, call.home)
    cluster.touch_job(job)


def _find_home(cluster: Cluster, call: Call) -> None:
    large = list(filter(None, map(cluster.large_results.get, call.inputs)))
    held_bytes = Counter[str]()
    for result in large:
        held_bytes[result.node] += result.size_bytes
    call.large_inputs = len(large)
    call.home = max(held_bytes, key=held_bytes.__getitem__, default=None)


def _hasten_inputs(cluster: Cluster, consumer: Call) -> None:
    """A large result stays until the calls that take it have run. So what else they need goes first."""
    consumer.is_hastened = True
    waiting = [consumer]
    while waiting:
        for each in waiting.pop().inputs:
            phase = _phase_of(cluster, each)
            if phase not in (Phase.READY, Phase.BLOCKED):
                continue
            graph = _graph_of(cluster.jobs[each.job])
            call = graph.calls.get(each.position)
            if not call and phase is Phase.READY:
                graph.hasten(each.position, 0, None)
            elif call and not call.is_hastened:
                call.is_hastened = True
                waiting.append(call)


def _move(job: LiveJob, positions: Iterable[int], was: Phase, phase: Phase) -> None:
    for span in spans_of(positions):
        job.tasks.move(span, was, phase)
