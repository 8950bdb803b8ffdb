"""The measures of fair share, for placement and for the autoscaler.

Both look at what a user holds, and at their decayed usage, each divided by the user's weight. They differ in what
they divide. Placement (`ordering`) hands out single slots, which cost little to take back, so it goes by usage
first. The autoscaler (`cloud/rebalancing`) hands out whole machines, which are slow and dear to move and count while
they boot, so it goes by what is held, and usage only breaks ties.
"""

from collections.abc import Container, Iterable, Iterator
from typing import Literal, NamedTuple

from rota.core.state.cluster import Cluster
from rota.core.state.holders import LiveProject, LiveUser
from rota.core.state.live import LiveJob, LiveNode
from rota.core.state.task_groups import TaskGroup
from rota.model.cluster.nodes import WHOLE, Allocation

Resource = Literal["cpus", "memory", "gpus", "disk"]
Sharer = LiveUser | LiveProject
_PREEMPTIBLE_PARTS = 4  # such work is charged one of so many


def sharer(cluster: Cluster, job: LiveJob) -> Sharer:
    """Whose share the job runs on."""
    project = cluster.project_of(job)
    return project if project and project.record.weight else job.user


def holding_in(cluster: Cluster, queues: Container[str]) -> Iterator[Sharer]:
    """Those on whose shares slots are held there. One may come several times."""
    for user in cluster.holders.values():
        for queue, tally in user.held.items():
            if queue in queues and cluster.projects:
                yield from (sharer(cluster, cluster.jobs[key]) for key in tally.jobs)
            elif queue in queues:
                yield user


def weight(holder: Sharer) -> float:
    return holder.record.weight or 1


def usage(cluster: Cluster, holder: Sharer, wall: float) -> float:
    """Decayed CPU seconds, for their weight."""
    return holder.usage(wall, cluster.tuning.half_life_s) / weight(holder)


def has_waited(job: LiveJob, wall: float, patience_s: float) -> bool:
    """Whether it could have run for longer than this, and has not."""
    ready_at = job.record.ready_at
    return ready_at is not None and wall - ready_at > patience_s


class Size(NamedTuple):
    """Of the nodes in a queue that run everyone's jobs. A user's own cost them nothing."""

    cpus: int
    memory_bytes: int
    gpus: int
    disk_bytes: int

    @classmethod
    def of(cls, nodes: Iterable[LiveNode]) -> "Size":
        cpus = memory_bytes = gpus = disk_bytes = 0
        for node in nodes:
            if node.record.grant.owner is None:
                cpus += node.record.cpus
                memory_bytes += node.record.memory_bytes
                gpus += len(node.record.info.gpus)
                disk_bytes += node.record.info.disk_bytes or 0
        return cls(cpus, memory_bytes, gpus, disk_bytes)

    def cost(self, allocation: Allocation) -> int:
        """Its largest share of any resource, as that share of the CPUs.

        Disk is free, since a booking of it keeps out no task that has not asked for some.
        """
        for_memory = allocation.memory_bytes * WHOLE * self.cpus // (self.memory_bytes or 1)
        for_gpus = allocation.gpu_parts * self.cpus // (self.gpus or 1)
        return max(allocation.cpus * WHOLE, for_memory, for_gpus)

    def cost_on(self, node: LiveNode, allocation: Allocation) -> int:
        record = node.record
        if record.grant.owner and not record.shape:  # everyone pays for a cloud's machine, whoever may use it
            return 0
        charged = allocation
        if allocation.exclusive:
            every_gpu = tuple(gpu.id for gpu in record.info.gpus)
            charged = Allocation(record.cpus, record.memory_bytes, every_gpu, WHOLE)
        return self.cost(charged) // (_PREEMPTIBLE_PARTS if allocation.preemptible else 1)

    def scarcest(self, group: TaskGroup) -> Resource:
        """The resource that the group mainly waits for."""
        request = group.request
        if group.constraints.exclusive:
            return "cpus"
        if request.wants_gpus:
            return "gpus"
        has_more_of_memory = (request.memory_bytes or 0) * self.cpus > request.cpus * self.memory_bytes
        if has_more_of_memory:
            return "memory"
        has_more_of_disk = (request.disk_bytes or 0) * self.cpus > request.cpus * self.disk_bytes
        return "disk" if has_more_of_disk else "cpus"
