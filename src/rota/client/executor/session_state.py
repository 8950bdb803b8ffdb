"""What an Executor's session decides, with no I/O: something happens, and instructions come out.

Each call has a position in the job, and a future that is pending until the call's ending is known. A future leaves
this state exactly once, and whoever is handed it resolves it. So a result that comes twice, or that comes after a
cancel, finds no future and changes nothing.

Commands wait in an outbox, and go to the server one message at a time. The next is sent only once the server has
answered that the last is committed. After a reconnect the unanswered message is sent again, which the server knows
for a repeat, and the server goes on with results and notes from the cursors that are kept here.

Two clients may add calls to one job, and the server refuses the one that comes second to a position. Until it has
accepted a position, a result for that position may be the other client's. Such a result is held back until the answer.

A call may take the results of calls that another session is still sending, which is their *source*. The server knows
only of calls that it has, so such a call stays in the outbox, with all behind it, until its source has got that far.

A refusal is final: it fails the calls of its message, and no more can be added. The session ends when it has been
closed, the server has all its commands, no future is pending, and the job has either finished or been left open
for another client. It can also be abandoned at any time.
"""

from collections import deque
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from rota.client.executor.outbox import UNKNOWN, About, Outbox
from rota.model.jobs.node_setup import Note, NoteKind
from rota.model.jobs.tasks import TaskId, Value
from rota.wire import calls

F = TypeVar("F")  # a future, which is only kept and handed back


class Resolve(Struct, Generic[F], frozen=True):
    """Give each future its call's ending. They are in the order of the results, with None where none is pending."""

    results: calls.Results
    futures: list[F | None]


class Fail(Struct, Generic[F], frozen=True):
    futures: list[F]
    error: BaseException


class Cancel(Struct, Generic[F], frozen=True):
    """Cancel these futures in this process only. Their calls are left as they are."""

    futures: list[F]


class Repeat(Struct, frozen=True):
    """These results were held back. Pass them to `received` again."""

    results: calls.Results


class Land(Struct, frozen=True):
    """Put the files that these notes announce into the directory. If that fails, answer with `files_lost`."""

    notes: list[Note]


class Announce(Struct, frozen=True):
    """Tell the program. No future ends by it."""

    news: calls.Running | calls.Nodes | Note


Instruction = Resolve[F] | Fail[F] | Cancel[F] | Repeat | Land | Announce


class Mark(NamedTuple):
    """How much had been queued at some moment."""

    commands: int
    calls: int


class Input(NamedTuple):
    task: TaskId
    source: str | None  # None for a call of this session


class Progress(NamedTuple):
    """Of a source."""

    accepted_calls: int = 0
    is_final: bool = False  # the server will get no more of them


class _Gate(NamedTuple):
    """The call at this position may be sent once its input has been."""

    position: int
    source: str
    task: TaskId


class SessionState(Generic[F]):
    def __init__(self, inherited: list[F]) -> None:
        """`inherited` has a future for each call that the job already has."""
        self.outbox = Outbox()
        self.next_position = len(inherited)
        self.results_cursor = 0
        self.notes_cursor = 0
        self.job_finished = False
        self.ended = False
        self._pending = dict(enumerate(inherited))
        self._accepted_calls = len(inherited)
        self._held_back: list[calls.Results] = []
        self._refusal: BaseException | None = None  # why no more calls can be added
        self._connected = False
        self._awaiting_answer = False
        self._watches_nodes = False
        self._closing = False
        self._job_left_open = False
        self._sources: dict[str, Progress] = {}
        self._gates: deque[_Gate] = deque()

    # What the program does.

    def check_open(self) -> None:
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._refusal:
            raise self._refusal

    def submit(
        self,
        future: F,
        function: Value,
        item: bytes,
        blobs: tuple[str, ...],
        node: str | None,
        inputs: Sequence[Input] = (),
        about: About = UNKNOWN,
    ) -> bool:
        """The call takes `next_position`. True if it began a new command, and False if it joined the last."""
        if self._closing or self._refusal:
            self.check_open()
        position = self.next_position
        self._pending[position] = future
        self.next_position = position + 1
        if not inputs:
            return self.outbox.add_call(position, function, item, blobs, node, (), about)
        is_new = self.outbox.add_call(
            position, function, item, blobs, node, tuple(each.task for each in inputs), about
        )
        self._gates += (_Gate(position, source, task) for task, source in inputs if source)
        self._open_gates()
        return is_new

    def cancel(self, position: int) -> bool:
        """True if its future was pending. It is then the caller's to cancel."""
        if self._pending.pop(position, None) is None:
            return False
        self.outbox.add_cancel(position)
        return True

    def replace(self, position: int, future: F) -> None:
        if position in self._pending:
            self._pending[position] = future

    def command(self, command: calls.Command) -> None:
        if not self.ended:
            self.outbox.add(command)

    def watch_nodes(self) -> None:
        if not self._watches_nodes:
            self._watches_nodes = True
            self.command(calls.Watch())

    def close(self, *, cancel_unstarted: bool = False) -> None:
        """Only the server knows which calls have started, so their futures stay pending until it says."""
        if cancel_unstarted and self._pending:
            self.outbox.add(calls.Cancel([(min(self._pending), self.next_position)], kill=False))
        if not self._closing:
            self._closing = True
            self.outbox.add(calls.Close())

    def abandon(self, error: BaseException | None = None) -> list[Instruction[F]]:
        """End now. Pending futures get the error, or without one are cancelled."""
        self.ended = True
        self._refusal = self._refusal or error
        pending, self._pending = self._pending, {}
        if error is not None:
            return [Fail(list(pending.values()), error)]
        self._closing = True
        return [Cancel(list(pending.values()))]

    def forked(self) -> None:
        """This is a child's copy of the state. The futures are still the parent's to resolve."""
        self.ended = True
        self._refusal = RuntimeError("an Executor cannot be used in a forked process; make a new one there")

    # What the program may wait for.

    def pending(self, position: int) -> F | None:
        return self._pending.get(position)

    def mark(self) -> Mark:
        return Mark(self.outbox.queued, self.next_position)

    def is_settled(self, mark: Mark) -> bool:
        """Whether the server has answered all that was queued by then, or never will."""
        return self.ended or self.outbox.committed >= mark.commands

    def check_accepted(self, mark: Mark) -> None:
        if self._refusal and self._accepted_calls < mark.calls:
            raise self._refusal

    # Other sessions.

    @property
    def progress(self) -> Progress:
        return Progress(self._accepted_calls, self.ended or self._refusal is not None)

    def source_progressed(self, source: str, progress: Progress) -> None:
        """Two threads may tell of it, in either order."""
        self._sources[source] = max(progress, self._sources.get(source, progress))
        self._open_gates()

    def _open_gates(self) -> None:
        while self._gates:
            gate = self._gates[0]
            progress = self._sources.get(gate.source, Progress())
            if gate.task.position >= progress.accepted_calls:
                if not progress.is_final:
                    break
                self.outbox.lose_input(gate.position)
            self._gates.popleft()
        self.outbox.held_from = self._gates[0].position if self._gates else None

    # The link.

    def connected(self) -> None:
        self._connected = True
        self._awaiting_answer = False
        if self._watches_nodes:  # the server remembers that only for one link
            self.outbox.add(calls.Watch())

    def disconnected(self) -> None:
        self._connected = False

    @property
    def can_send(self) -> bool:
        return self._connected and not self._awaiting_answer and self.outbox.has_message

    def next_message(self) -> list[calls.Command]:
        """The commands to send now. They are asked for, not handed out, so that calls gather until the last moment."""
        self._awaiting_answer = True
        return self.outbox.take()

    def received(self, message: calls.ToClient) -> list[Instruction[F]]:
        """Carry out the instructions, in their order, before the next message is passed in."""
        match message:
            case calls.Results():
                return [self._results(message)]
            case calls.Accepted():
                return self._accepted(message)
            case calls.Running() | calls.Nodes():
                return [Announce(message)]
            case calls.Notes():
                return self._notes(message)
            case calls.Finished():
                self.job_finished = True
                return []
            case _:
                raise message.error()

    def received_all(self) -> None:
        """The messages that came together have been dealt with. Only now may the session end."""
        has_nothing_left = self._closing and not self.outbox and not self._pending
        if has_nothing_left and (self.job_finished or self._job_left_open):
            self.ended = True

    def files_lost(self, notes: list[Note]) -> list[F]:
        """The futures of the calls that wrote those files. They are now the caller's to fail."""
        return self._take([note.task for note in notes if note.task is not None])

    def _results(self, results: calls.Results) -> Resolve[F]:
        self.results_cursor = max(self.results_cursor, results.cursor)
        if results.stop > self._accepted_calls and self.outbox:
            self._held_back.append(results)
        pop = self._pending.pop
        positions = range(results.first, min(results.stop, self._accepted_calls))
        return Resolve(results, [pop(position, None) for position in positions])

    def _accepted(self, answer: calls.Accepted) -> list[Instruction[F]]:
        added = [command.inputs for command in self.outbox.accept() if isinstance(command, calls.Add)]
        self._awaiting_answer = False
        self.job_finished = False  # these commands may have opened it again
        self._job_left_open = answer.open
        instructions: list[Instruction[F]] = []
        if answer.refusal:
            self._refusal = self._refusal or answer.refusal.error()
            self._job_left_open = True  # the close may have been refused too, so no end is waited for
            refused = [position for inputs in added for position in range(inputs.first, inputs.stop)]
            instructions.append(Fail(self._take(refused), self._refusal))
        elif added:
            self._accepted_calls = added[-1].stop
        held_back, self._held_back = self._held_back, []
        return [*instructions, *map(Repeat, held_back)]

    def _notes(self, message: calls.Notes) -> list[Instruction[F]]:
        self.notes_cursor = message.cursor
        of_files = [note for note in message.notes if note.kind is NoteKind.FILES]
        instructions: list[Instruction[F]] = [Land(of_files)] if of_files else []
        instructions += [Announce(note) for note in message.notes if note.kind is not NoteKind.FILES]
        return instructions

    def _take(self, positions: list[int]) -> list[F]:
        futures = [self._pending.pop(position, None) for position in positions]
        return [future for future in futures if future is not None]
