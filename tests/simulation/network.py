"""A clock that jumps to whatever is next, and links that keep order but delay, repeat and break."""

import asyncio

from litestar.exceptions import WebSocketDisconnect
from msgspec import msgpack

from rota.wire import slots

EPOCH = 1_800_000_000


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now, self._selector, self._clock_resolution = 1.0, self, 1e-6

    def time(self):
        return self._now

    def select(self, timeout):
        self._now += timeout
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class Link:
    """To the server it is a WebSocket. Each end learns of a break in its own time."""

    def __init__(self, simulation, node):
        self._simulation, self._node, self._inbox = simulation, node, asyncio.Queue()
        self._due = {"up": 0, "down": 0}
        self._reports = []
        self.is_cut = self.is_ending = False

    async def accept(self):
        pass

    async def receive_bytes(self):
        if (data := await self._inbox.get()) is None:
            raise WebSocketDisconnect(detail="the link broke")
        return data

    async def send_bytes(self, data):
        for message in slots.for_agent(data):
            self._carry("down", self._node.hear, self, self._maybe_twice(message))

    async def close(self):
        self._node.note_down(self)
        self._carry("down", self._node.hang_up, self)

    def send(self, message):
        chance, messages = self._simulation.chance, self._maybe_twice(message)
        if self._reports and self._simulation.is_faulty and chance.random() < 0.1:
            messages.append(chance.choice(self._reports))
        self._reports += [message] * isinstance(message, slots.Reports | slots.SlotEnded)
        if isinstance(message, slots.Hello) and self._simulation.is_faulty and chance.random() < 0.2:
            self._due["up"] = self._simulation.loop.time() + chance.uniform(
                0, 15
            )  # so that a later one may overtake it
        self._carry("up", self._inbox.put_nowait, msgpack.encode(messages))

    def cut(self):
        """What is on its way is lost."""
        self.is_cut, later = True, self._simulation.later
        self._node.note_down(self)
        later(0, 4, self._inbox.put_nowait, None)
        later(0, 4, self._node.hang_up, self)

    def abandon(self):
        """The agent has gone, and what it sent may still arrive."""
        self._carry("up", self._inbox.put_nowait, None)

    def _maybe_twice(self, message):
        return [message] * (1 + (self._simulation.is_faulty and self._simulation.chance.random() < 0.1))

    def _carry(self, way, deliver, *arguments):
        simulation = self._simulation
        is_slow = simulation.is_faulty and simulation.chance.random() < 0.04
        self._due[way] = max(
            self._due[way] + 1e-5,
            simulation.loop.time() + simulation.chance.uniform(0, 6 if is_slow else 0.02),
        )
        simulation.loop.call_at(self._due[way], lambda: self.is_cut or deliver(*arguments))
