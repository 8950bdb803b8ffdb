"""Sums of allotments: what is taken on a node, or what a user holds in a queue."""

from dataclasses import dataclass, field

from rota.model.cluster.nodes import Allotment


@dataclass(slots=True)
class Tally:
    cpus: int = 0
    memory_bytes: int = 0
    gpu_parts: int = 0
    cost: int = 0
    exclusive: int = 0
    cards: dict[str, int] = field(default_factory=dict)  # the parts of each
    jobs: dict[int, int] = field(default_factory=dict)  # the slots of each

    def add(self, job: int, allotment: Allotment, sign: int = 1) -> None:
        self.cpus += sign * allotment.cpus
        self.memory_bytes += sign * allotment.memory_bytes
        self.cost += sign * allotment.cost
        self.exclusive += sign * allotment.exclusive
        for card in allotment.cards:
            self.gpu_parts += sign * allotment.card_parts
            self.cards[card] = self.cards.get(card, 0) + sign * allotment.card_parts
        if slots := self.jobs.get(job, 0) + sign:
            self.jobs[job] = slots
        else:
            del self.jobs[job]

    def copy(self) -> "Tally":
        sums = self.cpus, self.memory_bytes, self.gpu_parts, self.cost, self.exclusive
        return Tally(*sums, self.cards.copy(), self.jobs.copy())


NOTHING = Tally()  # never added to
