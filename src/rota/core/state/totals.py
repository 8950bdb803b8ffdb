"""Sums of allocations: what is taken on a node, or what a user holds in a queue."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from rota.model.cluster.nodes import Allocation


@dataclass(slots=True)
class Tally:
    cpus: int = 0
    memory_bytes: int = 0
    gpu_parts: int = 0
    cost: int = 0
    exclusive: int = 0  # slots that have their node alone
    gpu_devices: dict[str, int] = field(default_factory=dict)  # the parts of each
    jobs: dict[int, int] = field(default_factory=dict)  # the slots of each
    preemptible: "Tally | None" = None  # the part of all this that is, if any has been
    interactive: "Tally | None" = None  # and the same
    disk_bytes: int = 0
    limited_bytes: int = 0  # the memory that limits count
    unused_gpu_parts: int = 0  # of the nodes that slots have alone

    @property
    def limited_gpu_parts(self) -> int:
        return self.gpu_parts + self.unused_gpu_parts

    def add(self, job: int, allocation: Allocation, count: int = 1) -> None:
        """Count so many more slots of the job. A negative count takes them out."""
        self.cpus += count * allocation.cpus
        self.memory_bytes += count * allocation.memory_bytes
        self.disk_bytes += count * allocation.disk_bytes
        self.limited_bytes += count * max(allocation.memory_bytes, allocation.node_bytes)
        self.cost += count * allocation.cost
        if allocation.exclusive:
            self.exclusive += count
            self.unused_gpu_parts += count * allocation.unused_gpu_parts
        for gpu in allocation.gpu_devices:
            parts = count * allocation.gpu_shares
            self.gpu_parts += parts
            self.gpu_devices[gpu] = self.gpu_devices.get(gpu, 0) + parts
        slots = self.jobs.get(job, 0) + count
        if slots:
            self.jobs[job] = slots
        else:
            del self.jobs[job]
        if allocation.interactive:
            self.interactive = self.interactive or Tally()
            self.interactive.add(job, Allocation(allocation.cpus, allocation.memory_bytes), count)
        if allocation.preemptible:
            self.preemptible = self.preemptible or Tally()
            self.preemptible.add(job, replace(allocation, preemptible=False), count)
        elif allocation.limited_loans:
            self.preemptible = self.preemptible or Tally()
            self.preemptible.cpus -= count * allocation.limited_loans

    def copy(self) -> "Tally":
        return Tally(
            self.cpus,
            self.memory_bytes,
            self.gpu_parts,
            self.cost,
            self.exclusive,
            self.gpu_devices.copy(),
            self.jobs.copy(),
            self.preemptible and self.preemptible.copy(),
            self.interactive and self.interactive.copy(),
            self.disk_bytes,
            self.limited_bytes,
            self.unused_gpu_parts,
        )


NOTHING = Tally()  # never added to
