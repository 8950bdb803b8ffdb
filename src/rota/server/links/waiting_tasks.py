"""Which tasks wait in rota, and for which jobs. A task waits for as long as a request of its own does."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from rota.core.inputs.slots import WaitsChanged
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode, LiveSlot
from rota.model.jobs.environment import slot_name
from rota.server.writer import Writer

_BETWEEN_REQUESTS_S = 2.0  # for which a task still counts as waiting
LONGEST_REQUEST_S = 5.0  # a client that is killed seems to wait until its request is answered


def slot_named(cluster: Cluster, name: str, user: str) -> LiveSlot | None:
    """The slot that a task names as its own, if it is this user's."""
    key = name.partition("-")[0]
    if not (key.isascii() and key.isdigit() and len(key) < 19):
        return None
    slot = cluster.slots.get(int(key))
    if not slot or slot.job.record.owner != user:
        return None
    return slot if name == slot_name(slot.record.id, slot.job.record.submitted_at) else None


class WaitingTasks:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._requests: dict[int, Counter[int]] = {}  # by slot, and by the job that they wait for

    @contextlib.contextmanager
    def during(self, name: str, user: str, job: int) -> Iterator[None]:
        """Around a request that waits for the job. `name` is of the slot that it comes from, if any."""
        if not (slot := slot_named(self._writer.cluster, name, user)):
            yield
            return
        self._count(slot.record.id, job, 1)
        try:
            yield
        finally:
            asyncio.get_running_loop().call_later(_BETWEEN_REQUESTS_S, self._count, slot.record.id, job, -1)

    def repeat(self, node: LiveNode) -> None:
        """Within a commit, as the node joins. After one that failed, the core has forgotten who waits."""
        for key in node.slots.keys() & self._requests.keys():
            self._tell(key)

    def _count(self, key: int, job: int, more: int) -> None:
        requests = self._requests.pop(key, Counter[int]())
        was = requests[job]
        requests[job] += more
        requests = +requests  # without the jobs that are down to none
        if requests:
            self._requests[key] = requests
        if not (was and requests[job]):  # it has begun or ceased to wait for this job
            # If this fails every node joins again, and so it is repeated.
            self._writer.commit(lambda now: self._tell(key)).add_done_callback(lambda done: done.exception())

    def _tell(self, key: int) -> None:
        if key in self._writer.cluster.slots:
            self._writer.apply(WaitsChanged(key, frozenset(self._requests.get(key, ()))))
