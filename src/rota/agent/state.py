"""What an agent decides, with no I/O: something happens, and instructions come out.

The agent holds a slot from the order that opens it until the server says to forget it. It forwards each
slot's journal from where the server has it, and says that a slot has ended only after all of that.
"""

from dataclasses import dataclass

from msgspec import Struct

from rota.model.cluster.nodes import NodeInfo
from rota.model.version import UNSTATED_PROTOCOL
from rota.wire import slots


class Send(Struct, frozen=True):
    message: slots.FromAgent


class Start(Struct, frozen=True):
    opened: slots.Open


class Tell(Struct, frozen=True):
    order: slots.Order


class Read(Struct, frozen=True):
    """Read the journal from this offset, and answer with `was_read`."""

    slot: int
    offset: int


class Trim(Struct, frozen=True):
    """The journal before this offset is committed, and its space can go."""

    slot: int
    offset: int


class Discard(Struct, frozen=True):
    """End whatever is left of the slot, and remove its files."""

    slot: int


Instruction = Send | Start | Tell | Read | Trim | Discard


@dataclass
class _Held:
    sent: int = 0  # this and the next are offsets in its journal
    acknowledged: int = 0
    reading: bool = False
    unread: bool = True  # the journal may hold more than the last read saw
    ending: slots.SlotEnded | None = None
    ending_sent: bool = False


class AgentState:
    def __init__(self, name: str, info: NodeInfo, adopted: list[int]) -> None:
        self.name = name
        self._info = info
        self._held = {slot: _Held() for slot in adopted}
        self._welcomed = False
        self._server_counts_memory = False
        self._used_bytes: dict[int, int] = {}
        self._told_bytes: dict[int, int] = {}

    def connected(
        self, busy_gpus: tuple[str, ...] = (), runners: dict[int, slots.HeldRunner] | None = None
    ) -> list[Instruction]:
        self._told_bytes = self._used_bytes
        hello = slots.Hello(
            self.name, self._info, list(self._held), busy_gpus, runners or {}, self._used_bytes
        )
        return [Send(hello)]

    def memory_measured(self, used_bytes: dict[int, int]) -> list[Instruction]:
        self._used_bytes = used_bytes
        if not (self._welcomed and self._server_counts_memory) or used_bytes == self._told_bytes:
            return []
        self._told_bytes = used_bytes
        return [Send(slots.MemoryUsed(used_bytes))]

    def disconnected(self) -> None:
        self._welcomed = False

    def received(
        self, message: slots.Order | slots.Welcome | slots.Received | slots.Forget
    ) -> list[Instruction]:
        if isinstance(message, slots.Welcome):
            self._server_counts_memory = message.protocol > UNSTATED_PROTOCOL
            return self._welcome(message.received)
        held = self._held.get(message.slot)
        if held is None:
            if isinstance(message, slots.Open):
                self._held[message.slot] = _Held(unread=False)
                return [Start(message)]
            return []
        if isinstance(message, slots.Forget):
            del self._held[message.slot]
            return [Discard(message.slot)]
        if isinstance(message, slots.Received):
            held.acknowledged = max(held.acknowledged, message.offset)
            return [Trim(message.slot, message.offset), *self._forward(message.slot)]
        # A recall also ends the wait of a result that has found no disk space.
        return [] if held.ending and not isinstance(message, slots.Recall) else [Tell(message)]

    def journal_grew(self, slot: int) -> list[Instruction]:
        if slot not in self._held:
            return []
        self._held[slot].unread = True
        return self._forward(slot)

    def runner_ended(self, slot: int, lost_because: str | None) -> list[Instruction]:
        """The runner and all its processes are gone."""
        if slot in self._held:
            self._held[slot].ending = slots.SlotEnded(slot, lost_because)
        return self.journal_grew(slot)

    def refused(self, slot: int, because: str) -> list[Instruction]:
        self._held[slot].ending = slots.SlotEnded(slot, None, because)
        return self._forward(slot)

    def faulted(self, slot: int, fault: str) -> list[Instruction]:
        """The node could not set the slot up, so nothing of it ran."""
        self._held[slot].ending = slots.SlotEnded(slot, None, fault=fault)
        return self._forward(slot)

    def was_read(self, reports: slots.Reports, more: bool) -> list[Instruction]:
        held = self._held.get(reports.slot)
        if held is None:
            return []
        held.reading = False
        if not self._welcomed or reports.offset != held.sent:  # the link broke during the read
            return self.journal_grew(reports.slot)
        held.sent = reports.end
        held.unread = held.unread or more
        further = self._forward(reports.slot)
        return [Send(reports), *further] if reports.reports else further

    def _welcome(self, received: dict[int, int]) -> list[Instruction]:
        self._welcomed = True
        instructions: list[Instruction] = []
        for slot, held in list(self._held.items()):
            if slot in received:
                held.sent = held.acknowledged = received[slot]
                held.ending_sent = False
                if held.sent:
                    instructions.append(Trim(slot, held.sent))
                instructions += self.journal_grew(slot)
            else:
                del self._held[slot]
                instructions.append(Discard(slot))
        return instructions

    def _forward(self, slot: int) -> list[Instruction]:
        held = self._held[slot]
        if not self._welcomed or held.reading or held.sent - held.acknowledged >= slots.WINDOW_BYTES:
            return []
        if held.unread:
            held.reading = True
            held.unread = False
            return [Read(slot, held.sent)]
        if held.ending and not held.ending_sent:
            held.ending_sent = True
            return [Send(held.ending)]
        return []
