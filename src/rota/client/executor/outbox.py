"""Commands that the server has not yet committed, in order.

Neighbouring calls of one function join in one command, and neighbouring cancels in one span.
"""

from collections import deque

from rota.client.pickling.by_value import Parts
from rota.model.jobs.task_spec import Inputs
from rota.model.jobs.tasks import Value
from rota.wire import calls

_PIECE_CALLS = 1_024
_PIECE_BYTES = 256 << 10
_MESSAGE_COMMANDS = 5_000
_MESSAGE_BYTES = 4 << 20
_OTHER_COMMAND_BYTES = 16 << 10  # what any command but `Add` is taken to weigh


class Outbox:
    def __init__(self) -> None:
        self.size_bytes = 0
        self.added_bytes = 0  # of all arguments and blobs so far, sent or not
        self.in_flight: list[calls.Command] = []  # sent again after a reconnect
        self.blobs: dict[str, Parts] = {}  # to send before the calls that use them
        # Counts of commands, for whoever waits for a commit.
        self.queued = 0
        self.committed = 0
        self._waiting: deque[calls.Command] = deque()
        self._piece: Inputs | None = None  # the last command's, while calls may join it
        self._piece_bytes = 0

    def __bool__(self) -> bool:
        return self.committed < self.queued

    def add_call(
        self, position: int, function: Value, item: bytes, blobs: tuple[str, ...], node: str | None
    ) -> bool:
        """True if this began a new command."""
        piece = self._piece
        self.size_bytes += len(item)
        self.added_bytes += len(item)
        if (
            piece is not None
            and piece.function == function
            and piece.blobs == blobs
            and piece.node == node
            and len(piece.items) < _PIECE_CALLS
            and self._piece_bytes < _PIECE_BYTES
        ):
            piece.items.append(item)
            self._piece_bytes += len(item)
            return False
        piece = Inputs(position, [item], function, blobs, node)
        self.add(calls.Add(piece))
        self._piece = piece
        self._piece_bytes = len(item)
        self.size_bytes += piece.weight_bytes - len(item)
        return True

    def add_cancel(self, position: int) -> None:
        """Neighbours become one span, since `map` cancels all that is left one by one."""
        last = self._waiting[-1] if self._waiting else None
        if not isinstance(last, calls.Cancel) or not last.kill or len(last.spans) >= _PIECE_CALLS:
            self.add(calls.Cancel([(position, position + 1)], kill=True))
            return
        first, stop = last.spans[-1]
        if position in (first - 1, stop):
            last.spans[-1] = min(first, position), max(stop, position + 1)
        else:
            last.spans.append((position, position + 1))

    def add(self, command: calls.Command) -> None:
        self._waiting.append(command)
        self._piece = None
        self.queued += 1

    def add_blob(self, digest: str, data: Parts) -> None:
        if digest not in self.blobs:
            self.blobs[digest] = data
            self.size_bytes += data.size_bytes
            self.added_bytes += data.size_bytes

    def drop_blob(self, digest: str) -> None:
        self.size_bytes -= self.blobs.pop(digest).size_bytes

    def take(self) -> list[calls.Command]:
        """The next message's commands. They stay in flight until `accept`."""
        if not self.in_flight:
            size = 0
            while self._waiting and size < _MESSAGE_BYTES and len(self.in_flight) < _MESSAGE_COMMANDS:
                command = self._waiting.popleft()
                self.in_flight.append(command)
                size += (
                    command.inputs.weight_bytes if isinstance(command, calls.Add) else _OTHER_COMMAND_BYTES
                )
            if not self._waiting:
                self._piece = None
        return self.in_flight

    def accept(self) -> list[calls.Command]:
        accepted, self.in_flight = self.in_flight, []
        self.committed += len(accepted)
        for command in accepted:
            if isinstance(command, calls.Add):
                self.size_bytes -= command.inputs.weight_bytes
        return accepted
