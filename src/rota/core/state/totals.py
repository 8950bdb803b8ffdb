"""Sums of allotments: what is taken on a node, or what a user holds in a queue."""

from dataclasses import dataclass, field

from rota.model.cluster.nodes import Allocation


@dataclass(slots=True)
class Tally:
    cpus: int = 0
    memory_bytes: int = 0
    gpu_parts: int = 0
    cost: int = 0
    exclusive: int = 0
    gpu_devices: dict[str, int] = field(default_factory=dict)  # the parts of each
    jobs: dict[int, int] = field(default_factory=dict)  # the slots of each

    def add(self, job: int, allocation: Allocation, sign: int = 1) -> None:
        self.cpus += sign * allocation.cpus
        self.memory_bytes += sign * allocation.memory_bytes
        self.cost += sign * allocation.cost
        self.exclusive += sign * allocation.exclusive
        for gpu in allocation.gpu_devices:
            self.gpu_parts += sign * allocation.gpu_shares
            self.gpu_devices[gpu] = self.gpu_devices.get(gpu, 0) + sign * allocation.gpu_shares
        if slots := self.jobs.get(job, 0) + sign:
            self.jobs[job] = slots
        else:
            del self.jobs[job]

    def copy(self) -> "Tally":
        sums = self.cpus, self.memory_bytes, self.gpu_parts, self.cost, self.exclusive
        return Tally(*sums, self.gpu_devices.copy(), self.jobs.copy())


NOTHING = Tally()  # never added to
