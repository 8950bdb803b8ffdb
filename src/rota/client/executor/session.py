"""An Executor's link to its job: the threads, lock and socket around `SessionState`, which makes the decisions.

One thread sends what is queued, and one receives. Whoever tells the state what has happened holds the lock, and carries
out the instructions after releasing it, because a future's callbacks may submit.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import msgpack

from rota.client.api.client import Client
from rota.client.executor import session_state
from rota.client.executor.events import Event, Events
from rota.client.executor.futures import Future, call_back
from rota.client.executor.outbox import About
from rota.client.executor.results import Resolver
from rota.client.executor.session_state import Input, Instruction, SessionState
from rota.client.executor.values.downloads import Downloads
from rota.client.executor.values.dropped import Claim
from rota.client.notices import tell
from rota.client.pickling.by_value import Parts
from rota.client.transport import own_task
from rota.errors import RotaError, UnreachableError
from rota.model.jobs.node_setup import Note
from rota.model.jobs.tasks import Value
from rota.model.version import PROTOCOL
from rota.model.views import NodeWork
from rota.net import silence
from rota.wire import calls

if TYPE_CHECKING:
    from rota.client.files.directory_sync import DirectorySync
    from rota.client.transport.websocket import WebSocket

_TO_CLIENT = msgpack.Decoder(list[calls.ToClient])
_MOST_REFUSED_LINKS = 20
_MOST_UNSENT_BYTES = 256 << 20

# An input is held weakly, to learn whether the program drops it before its call has ended.
_Held = Future[Any] | weakref.ref[Future[Any]]


class Session:
    def __init__(
        self, client: Client, job: int, owner: str, total: int, sync: "DirectorySync | None" = None
    ) -> None:
        """`total` is the number of calls that the job already has."""
        self.client = client
        self.connection = client._connection
        self.job = job
        self.owner = owner
        self.sync = sync
        self.downloads = Downloads(self.connection, job)
        self.events = Events(self.connection, job, self.downloads)
        self.inherited = [self._inherit(position) for position in range(total)]
        # Maps with input left. Each is told whether it may still submit and wait for results.
        self.before_close: list[Callable[[bool], None]] = []
        self._state = SessionState[_Held](list(self.inherited))
        self._resolver = Resolver(self.downloads, self.events)
        self._lock = threading.RLock()  # a garbage-collected Executor closes its session from any thread
        self._changed = threading.Condition(self._lock)
        self._name = os.urandom(8).hex()
        self._link: WebSocket | None = None
        self._should_look = False
        self._followers = weakref.WeakSet[Session]()  # those with calls that take the results of this one's
        self._at_end: list[Callable[[], None]] | None = []  # None once they have run
        self._on_end: Callable[[bool], None] = lambda finished: None
        self._last_work: list[NodeWork] | None = None
        self._receiver = threading.Thread(target=self._receive, name=f"rota-{job}-receive", daemon=True)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Executor cannot be pickled")

    def start(self, on_end: Callable[[bool], None]) -> None:
        """`on_end` is told whether the job has finished."""
        self._on_end = on_end
        self._receiver.start()
        threading.Thread(target=self._send, name=f"rota-{self.job}-send", daemon=True).start()

    @property
    def added_bytes(self) -> int:
        return self._state.outbox.added_bytes

    @property
    def next_position(self) -> int:
        return self._state.next_position

    @property
    def ended(self) -> bool:
        return self._state.ended

    def add(
        self,
        function: Value,
        item: bytes,
        blobs: tuple[str, ...],
        node: str | None,
        inputs: Sequence[Input],
        about: About,
    ) -> Future[Any]:
        future: Future[Any] = Future()
        future._session = self
        with self._lock:
            future._position = self._state.next_position
            if self._state.submit(future, function, item, blobs, node, inputs, about):
                self._changed.notify_all()
                if threading.current_thread() is not self._receiver:
                    self._changed.wait_for(self._may_queue_more)
        return future

    def claim(self, future: Future[Any], taker: "Session", position: int) -> None:
        """One of this session's futures is an input of that call."""
        with self._lock:
            if not future._claim:
                if future._position < len(self.inherited) or (future.done() and not future._is_unfetched):
                    return
                future._claim = Claim(self.downloads, future._position)
                if not future._has_callbacks and not self.events.listeners:
                    self._state.replace(future._position, weakref.ref(future))
            future._claim.add_taker(taker, position)

    def hold(self, future: Future[Any]) -> None:
        with self._lock:
            self._state.replace(future._position, future)

    def will_accept(self, position: int) -> bool:
        """Waits until the server has this call, or never will."""
        with self._lock:
            while position >= (progress := self._state.progress).accepted_calls and not progress.is_final:
                self._changed.wait()
        return position < progress.accepted_calls

    def tell_progress_to(self, other: "Session") -> str:
        """From now on it hears which of this one's calls the server has. Gives the name under which it does."""
        if other not in self._followers:
            with self._lock:
                self._followers.add(other)
            self._tell_followers()
        return self._name

    def add_blob(self, digest: str, data: Parts) -> None:
        with self._lock:
            self._state.outbox.add_blob(digest, data)

    def look_for_changes(self) -> None:
        """Calls that are added from now on will find the directory as it is now, or later."""
        self._should_look = True

    def check_open(self) -> None:
        self._state.check_open()

    def send(self, command: calls.Command) -> None:
        with self._lock:
            self._state.command(command)
            self._changed.notify_all()

    def withdraw(self, position: int) -> bool:
        with self._lock:
            was_pending = self._state.cancel(position)
            if was_pending:
                self._changed.notify_all()
        return was_pending

    def output(self, task: str, stream: str) -> str:
        return self.client.output(task, stream)

    def work(self) -> list[NodeWork]:
        return self.client.work(self.job) if self._last_work is None else self._last_work

    def listen(self, listener: Callable[[Event], None]) -> None:
        """It first hears of the nodes that are known."""
        with self._lock:
            self.events.listeners += (listener,)
            known = list(self.events.nodes.values())
            self._state.watch_nodes()
            self._changed.notify_all()
        for event in known:
            listener(event)

    def at_end(self, action: Callable[[], None]) -> None:
        with self._lock:
            if self._at_end is not None:
                self._at_end.append(action)
                return
        action()

    def flush(self) -> None:
        if threading.current_thread() is self._receiver:
            raise RuntimeError("a future's callback cannot wait for the server")
        with self._lock:
            mark = self._state.mark()
            self._changed.wait_for(lambda: self._state.is_settled(mark))
            self._state.check_accepted(mark)

    def close(self, *, cancel_unstarted: bool = False) -> None:
        if not self._state.ended:
            may_submit = not cancel_unstarted and threading.current_thread() is not self._receiver
            for finish in self.before_close.copy():
                finish(may_submit)
        with self._lock:
            self._state.close(cancel_unstarted=cancel_unstarted)
            self._changed.notify_all()

    def join(self) -> None:
        if threading.current_thread() is not self._receiver:
            self._receiver.join()

    def disown(self) -> None:
        """In a forked child, which has none of the threads and must leave the socket alone."""
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._link = None
        self._state.forked()

    def abandon(self, error: BaseException | None = None) -> None:
        """End now. Pending futures get the error, or without one are cancelled here and only here."""
        with self._lock:
            instructions = self._state.abandon(error)
            if self._link:
                self._link.interrupt()
            self._changed.notify_all()
        self._tell_followers()
        self._carry_out(instructions)

    def _tell_followers(self) -> None:
        """Never with the lock, since two sessions may follow each other."""
        with self._lock:
            progress = self._state.progress
            followers = list(self._followers)
        for follower in followers:
            with follower._lock:
                follower._state.source_progressed(self._name, progress)
                follower._changed.notify_all()

    def _inherit(self, position: int) -> Future[Any]:
        future: Future[Any] = Future()
        future._session = self
        future._position = position
        return future

    def _may_queue_more(self) -> bool:
        outbox = self._state.outbox
        return outbox.size_bytes < _MOST_UNSENT_BYTES or self._state.ended or not outbox

    # The sending thread.

    def _send(self) -> None:
        state = self._state
        try:
            while True:
                with self._lock:
                    self._changed.wait_for(lambda: state.ended or state.can_send)
                    if state.ended:
                        return
                    link = self._link
                    commands = state.next_message()
                    should_look, self._should_look = self._should_look, False
                if self.sync:
                    commands = self.sync.prepare(commands, should_look=should_look)
                for command in commands:
                    if isinstance(command, calls.Add):
                        self._upload(command.inputs.blobs)
                assert link
                link.send(msgpack.encode(commands))
        except BaseException as error:
            self.abandon(error)

    def _upload(self, digests: tuple[str, ...]) -> None:
        outbox = self._state.outbox
        for digest in digests:
            if digest in outbox.blobs:
                self.connection.put_blob(digest, outbox.blobs[digest], self.job, resuming=True)
                with self._lock:
                    outbox.drop_blob(digest)

    # The receiving thread.

    @silence.reported_to(tell)
    def _receive(self) -> None:
        try:
            self._stay_connected()
        except BaseException as error:
            if isinstance(error, RotaError) and not self.connection.private:
                error.hint = f"`rota.Executor.attach({self.job})` collects what the server has accepted"
            self.abandon(error)
        finally:
            self._end()

    def _stay_connected(self) -> None:
        refused_links = 0
        while not self._state.ended:
            link = self.connection.persist(self._connect, resuming=True)
            try:
                self._read(link)
                refused_links = 0
            except UnreachableError:  # the server is short of descriptors, which may pass
                refused_links += 1
                if refused_links > _MOST_REFUSED_LINKS:
                    raise
                time.sleep(1)

    def _connect(self) -> "WebSocket":
        from rota.client.transport.websocket import WebSocket

        query = (
            f"protocol={PROTOCOL}&client={self._name}&waiter={own_task.slot()}"
            f"&cursor={self._state.results_cursor}&notes={self._state.notes_cursor}"
        )
        return WebSocket(self.connection.address, f"/jobs/{self.job}/calls?{query}")

    def _read(self, link: "WebSocket") -> None:
        """Returns when the session has ended or the link has broken."""
        with self._lock:
            self._link = link
            self._state.connected()
            self._changed.notify_all()
        try:
            while not self._state.ended:
                try:
                    received = link.receive()
                except OSError:
                    return
                for data in received:
                    self._handle_all(_TO_CLIENT.decode(data))
        finally:
            with self._lock:
                self._link = None
                self._state.disconnected()
            link.close()

    def _handle_all(self, messages: list[calls.ToClient]) -> None:
        if self.sync and calls.Results in map(type, messages):
            self.sync.land_inputs()
        for message in messages:
            self._handle(message)
        with self._lock:
            self._state.received_all()
            if self._state.ended:
                self._changed.notify_all()

    def _handle(self, message: calls.ToClient) -> None:
        with self._lock:
            instructions = self._state.received(message)
            if isinstance(message, calls.Accepted):  # no other message ends a wait
                self._changed.notify_all()
        if self._followers and isinstance(message, calls.Accepted):
            self._tell_followers()
        self._carry_out(instructions)

    def _carry_out(self, instructions: list[Instruction[_Held]]) -> None:
        for instruction in instructions:
            match instruction:
                case session_state.Resolve(results, held):
                    self._resolver.resolve(results, _futures(held))
                case session_state.Fail(held, error):
                    for future in filter(None, _futures(held)):
                        future._fail(error)
                case session_state.Cancel(held):
                    for future in filter(None, _futures(held)):
                        future._set_cancelled()
                case session_state.Repeat(results):
                    self._handle(results)
                case session_state.Land(notes):
                    self._land(notes)
                case session_state.Announce(news):
                    self.events.announce(news, self._pending)

    def _pending(self, position: int) -> Future[Any] | None:
        return _futures([self._state.pending(position)])[0]

    def _land(self, notes: list[Note]) -> None:
        trouble = self.sync.land(notes) if self.sync else None
        if trouble:
            with self._lock:
                held = self._state.files_lost(notes)
            self._resolver.fail_for_files(list(filter(None, _futures(held))), trouble)

    def _end(self) -> None:
        finished = self._state.job_finished
        if finished and self.connection.private:  # which is about to go
            with contextlib.suppress(RotaError, OSError):
                self._last_work = self.work()
        with self._lock:
            actions = self._at_end or []
            self._at_end = None
        for action in actions:
            call_back(lambda run: run(), action)
        self.downloads.end()
        self._on_end(finished)


def _futures(held: Iterable[_Held | None]) -> list[Future[Any] | None]:
    return [each() if isinstance(each, weakref.ref) else each for each in held]
