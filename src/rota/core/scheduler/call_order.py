"""Which calls of a graph a slot gets next.

The deepest ready call goes first, so that results are used soon after they are made. A call whose large inputs were
made on some node is at *home* there, and goes elsewhere only when its home cannot take it.

A batch is neighbouring calls, as ever. It goes on through blocked ones whose missing inputs are all in the batch
itself: the worker passes those results on, and a chain then needs no round trip for each link.
"""

from msgspec.structs import replace

from rota.core.jobs import call_inputs
from rota.core.state.live import LiveJob
from rota.model.jobs.tasks import Phase

_MOST_LARGE_INPUTS = 16  # of one batch, which starts only when they are all on its node
_MOST_RESULT_BYTES = 16 << 20  # that one batch should make before the calls that take them get a turn


def is_ordered(job: LiveJob) -> bool:
    """Pinned calls have their own order, by node."""
    return job.graph is not None and not job.groups.are_several


def next_for(job: LiveJob, node: str) -> int:
    """The position of a ready call. There must be one."""
    graph = job.graph
    assert graph
    candidates = graph.most_urgent(node, job.tasks), graph.most_urgent(None, job.tasks)
    if best := min(filter(None, candidates), default=None):
        return best.position
    first, _, _ = job.tasks.first_ready()
    return first


def homes(job: LiveJob) -> list[str]:
    """The nodes at which ready calls are at home."""
    if not (job.graph and is_ordered(job)):
        return []
    return [home for home in list(job.graph.urgent) if home and job.graph.most_urgent(home, job.tasks)]


def belongs_elsewhere(job: LiveJob, node: str) -> bool:
    """Whether the call that this node would get is at home on another."""
    if not (job.graph and is_ordered(job) and job.tasks.counts[Phase.READY]):
        return False
    return job.graph.home_of(next_for(job, node)) not in (None, node)


def batch_stop(job: LiveJob, first: int, most_ready: int, most: int) -> int:
    """Where the batch that begins with this ready call ends. It has `most` calls, of which `most_ready` are ready."""
    graph = job.graph
    assert graph
    ready_state = job.tasks[first]
    blocked_state = replace(ready_state, phase=Phase.BLOCKED)
    may_send_ahead = graph.sends_ahead and not job.needs_setup  # each forked call has a process of its own
    home = graph.home_of(first)
    ready = 0
    large_inputs = 0
    if graph.result_bytes and first in graph.consumers:
        most = min(most, max(_MOST_RESULT_BYTES // graph.result_bytes, 1))
    stop = min(first + most, job.tasks.total)
    for position in range(first, stop):
        state = job.tasks[position]
        call = graph.calls.get(position)
        large_inputs += call.large_inputs if call else 0
        if state == ready_state:
            ready += 1
            fits = ready <= most_ready and graph.home_of(position) == home
        elif call and may_send_ahead and state == blocked_state:
            fits = call_inputs.lacks_only(call, range(first, position))
        else:
            fits = False
        if position > first and not (fits and large_inputs <= _MOST_LARGE_INPUTS):
            return position
    return stop
