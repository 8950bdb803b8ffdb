"""Calls that the server looks up in the cache before they run. To the graph that is one more input, and the last."""

from collections.abc import Iterator, Mapping

from rota.core.inputs.jobs import Hit
from rota.core.jobs import call_inputs
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob
from rota.model.events import AttemptsEnded
from rota.model.jobs.tasks import Cause, Ending, Phase, TaskId, TaskState, spans_of

_SUCCESS = Ending(Cause.SUCCESS)
_ROW_BYTES = 1 << 20


def take_lookups(cluster: Cluster, most: int) -> dict[TaskId, tuple[TaskId, ...]]:
    calls = (cluster.to_look_up.popleft() for _ in range(min(most, len(cluster.to_look_up))))
    return {TaskId(call.job, call.position): call.inputs for call in calls}


def answered(cluster: Cluster, job: LiveJob, answers: Mapping[int, Hit | None]) -> None:
    """A call may have been cancelled meanwhile."""
    misses = []
    hits = {}
    for position, hit in answers.items():
        call = job.graph.calls.get(position) if job.graph else None
        if not (call and call.awaits_cache and call.unmet == 1):
            continue
        call.awaits_cache = False
        call.unmet = 0
        if hit:
            hits[position] = hit
        else:
            misses.append(call)
    for span in _rows(hits):
        job.tasks.set(span.start, span.stop, TaskState(Phase.SUCCEEDED))
        values = [hits[position].value for position in span]
        reported = [hits[position].reported for position in span]
        cluster.events.append(
            AttemptsEnded(job.record.id, span.start, span.stop, 0, _SUCCESS, values=values, reported=reported)
        )
        call_inputs.succeeded(cluster, job, span)
        cluster.note_ended(job, span)
    call_inputs.free(cluster, job, misses)


def _rows(hits: Mapping[int, Hit]) -> Iterator[range]:
    """Neighbours share a row, as far as one message can carry their results."""
    for span in spans_of(hits):
        first = span.start
        size_bytes = 0
        for position in span:
            value = hits[position].value
            size_bytes += len(value) if isinstance(value, bytes) else 0
            if size_bytes >= _ROW_BYTES or position == span[-1]:
                yield range(first, position + 1)
                first = position + 1
                size_bytes = 0
