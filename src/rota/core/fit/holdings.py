"""What users, projects and queues hold: as it is, or as a pass or the autoscaler imagines it."""

from msgspec.structs import replace

from rota.core.state.cluster import Cluster
from rota.core.state.holders import Holder
from rota.core.state.live import LiveJob, LiveSlot
from rota.core.state.totals import Tally
from rota.model.cluster.nodes import Allocation
from rota.model.cluster.users import NO_LIMITS


class Holdings:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._imagined: dict[Holder, Holder] = {}  # only those that differ from the truth

    def of(self, holder: Holder) -> Holder:
        return self._imagined.get(holder, holder)

    def copy(self) -> "Holdings":
        copied = Holdings(self.cluster)
        copied._imagined = {holder: _copy(imagined) for holder, imagined in self._imagined.items()}
        return copied

    def imagine(self, job: LiveJob, queue: str, allocation: Allocation, count: int) -> None:
        """So many more slots of the job, or with a negative count fewer."""
        for holder in self._holders(job, queue):
            if holder not in self._imagined:
                self._imagined[holder] = _copy(holder)
            self._add(holder, job, queue, allocation, count)

    def imagine_cpus(self, slot: LiveSlot, cpus: int) -> None:
        """So many more for this slot."""
        self.imagine(slot.job, slot.record.queue, Allocation(cpus), 1)
        self.imagine(slot.job, slot.record.queue, Allocation(0), -1)

    def imagine_shared(self, slot: LiveSlot) -> None:
        """If it has its node alone, it counts only for the memory and the GPUs that it has itself."""
        if slot.counted.exclusive:
            own = replace(slot.counted, node_bytes=0, unused_gpu_parts=0)
            self.imagine(slot.job, slot.record.queue, own, 1)
            self.imagine(slot.job, slot.record.queue, slot.counted, -1)

    def note_grant(self, job: LiveJob, queue: str, allocation: Allocation) -> None:
        """The truth has it already."""
        for holder in self._holders(job, queue) if self._imagined else ():
            if holder in self._imagined:
                self._add(holder, job, queue, allocation, 1)

    def _add(self, holder: Holder, job: LiveJob, queue: str, allocation: Allocation, count: int) -> None:
        held = self._imagined[holder].held
        if queue not in held:
            held[queue] = Tally()
        held[queue].add(job.record.id, allocation, count)

    def _holders(self, job: LiveJob, queue: str) -> list[Holder]:
        cluster = self.cluster
        holders: list[Holder] = [job.user]
        if project := cluster.project_of(job):
            holders.append(project)
        if cluster.queues[queue].record.total != NO_LIMITS:  # or nobody asks, and it is the largest to copy
            holders.append(cluster.everyone)
        return holders


def _copy(holder: Holder) -> Holder:
    return Holder(held={queue: tally.copy() for queue, tally in holder.held.items()})
