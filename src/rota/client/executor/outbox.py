"""Commands that the server has not yet committed, in order.

Neighbouring calls of one function join in one command, and neighbouring cancels in one span.
"""

from collections import deque

from msgspec.structs import replace

from rota.client.pickling.by_value import Parts
from rota.client.pickling.call_texts import Signature
from rota.model.jobs.task_spec import INPUT_BYTES, Arguments, CallTexts, Inputs
from rota.model.jobs.tasks import NEVER_SUBMITTED, TaskId, Value
from rota.wire import calls

_PIECE_CALLS = 1_024
_PIECE_BYTES = 256 << 10
_MESSAGE_COMMANDS = 5_000
_MESSAGE_BYTES = 4 << 20
_TEXT_BYTES = 200  # of one argument
_OTHER_COMMAND_BYTES = 16 << 10  # what any command but `Add` is taken to weigh


# What the server keeps of a call apart from its pickle. The last is its key, or None in a job without a cache.
About = tuple[Signature, Arguments, bytes | None]
UNKNOWN: About = Signature("", ()), (), None


class Outbox:
    def __init__(self) -> None:
        self.size_bytes = 0
        self.added_bytes = 0  # of all arguments and blobs so far, sent or not
        self.in_flight: list[calls.Command] = []  # sent again after a reconnect
        self.blobs: dict[str, Parts] = {}  # to send before the calls that use them
        self.held_from: int | None = None  # the position of the first call that may not be sent yet
        # Counts of commands, for whoever waits for a commit.
        self.queued = 0
        self.committed = 0
        self._waiting: deque[calls.Command] = deque()
        self._piece: Inputs | None = None  # the last command's, while calls may join it
        self._piece_signature: Signature | None = None
        self._piece_bytes = 0
        self._lost: set[int] = set()  # positions
        self._cut_commands = 0  # of those in flight. Each counts as committed only with its rest

    def __bool__(self) -> bool:
        return self.committed < self.queued

    @property
    def has_message(self) -> bool:
        return bool(self.in_flight or (self._waiting and not self._is_held(self._waiting[0])))

    def add_call(
        self,
        position: int,
        function: Value,
        item: bytes,
        blobs: tuple[str, ...],
        node: str | None,
        inputs: tuple[TaskId, ...] = (),
        about: About = UNKNOWN,
    ) -> bool:
        """True if this began a new command."""
        signature, arguments, cache_key = about
        piece = self._piece
        size_bytes = len(item) + INPUT_BYTES * len(inputs)
        self.size_bytes += size_bytes
        self.added_bytes += size_bytes
        is_new = (
            piece is None
            or piece.function != function
            or piece.blobs != blobs
            or piece.node != node
            or self._piece_signature != signature
            or len(piece.items) >= _PIECE_CALLS
            or self._piece_bytes >= _PIECE_BYTES
        )
        if piece is None or is_new:
            piece = Inputs(
                position, [], function, blobs, node, texts=CallTexts(signature.function, signature.names, [])
            )
            self.add(calls.Add(piece))
            self._piece = piece
            self._piece_signature = signature
            self._piece_bytes = 0
            self.size_bytes += piece.weight_bytes
        piece.items.append(item)
        piece.texts.arguments.append(arguments)  # type: ignore[union-attr]
        self._piece_bytes += size_bytes
        if cache_key is not None:
            piece.cache_keys.append(cache_key)
        if inputs or cache_key is not None:  # it is looked up as a call with inputs is freed
            piece.depends_on[position] = inputs
        return is_new

    def lose_input(self, position: int) -> None:
        """This held call has an input that will never reach the server, which is then to skip the call."""
        self._lost.add(position)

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
                if self._is_held(self._waiting[0]):
                    break
                command = self._waiting.popleft()
                if isinstance(command, calls.Add):
                    command = calls.Add(self._sendable(command.inputs))
                    size += command.inputs.weight_bytes + _most_text_bytes(command.inputs)
                else:
                    size += _OTHER_COMMAND_BYTES
                self.in_flight.append(command)
        return self.in_flight

    def _is_held(self, command: calls.Command) -> bool:
        return isinstance(command, calls.Add) and command.inputs.first == self.held_from

    def _sendable(self, piece: Inputs) -> Inputs:
        """The calls that are not held. The others go back to the front."""
        if piece is self._piece:
            self._piece = None
        if self.held_from is None and not self._lost:
            return piece
        self.size_bytes -= piece.weight_bytes
        if self.held_from is not None and self.held_from < piece.stop:
            rest = _part(piece, self.held_from, piece.stop)
            piece = _part(piece, piece.first, self.held_from)
            self._waiting.appendleft(calls.Add(rest))
            self.size_bytes += rest.weight_bytes
            self._cut_commands += 1
        for position in self._lost.intersection(piece.depends_on):
            piece.depends_on[position] = (NEVER_SUBMITTED,)
            self._lost.remove(position)
        self.size_bytes += piece.weight_bytes
        return piece

    def accept(self) -> list[calls.Command]:
        accepted, self.in_flight = self.in_flight, []
        self.committed += len(accepted) - self._cut_commands
        self._cut_commands = 0
        for command in accepted:
            if isinstance(command, calls.Add):
                self.size_bytes -= command.inputs.weight_bytes
        return accepted


def _part(piece: Inputs, first: int, stop: int) -> Inputs:
    depends_on = {
        position: inputs for position, inputs in piece.depends_on.items() if first <= position < stop
    }
    part = slice(first - piece.first, stop - piece.first)
    texts = piece.texts and replace(piece.texts, arguments=piece.texts.arguments[part])
    return replace(
        piece,
        first=first,
        items=piece.items[part],
        depends_on=depends_on,
        texts=texts,
        cache_keys=piece.cache_keys[part],
    )


def _most_text_bytes(piece: Inputs) -> int:
    return _TEXT_BYTES * sum(map(len, piece.texts.arguments)) if piece.texts else 0
