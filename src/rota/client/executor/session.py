"""An Executor's link to its job: one thread sends what is queued, and one resolves the futures.

Whoever takes a future out of `_pending` is the one who resolves it. Futures are resolved outside the lock,
because their callbacks may submit. The receiving thread ends when the job is closed and nothing is pending.
"""

import concurrent.futures
import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import msgpack

from rota.client.api.client import Client
from rota.client.executor.events import Event, Events
from rota.client.executor.futures import Future, call_back
from rota.client.executor.outbox import Outbox
from rota.client.notices import tell
from rota.client.pickling import serialize
from rota.client.pickling.by_value import Parts
from rota.client.transport import own_task
from rota.client.transport.websocket import WebSocket
from rota.errors import CallError, RotaError, UnreachableError
from rota.model.jobs.node_setup import Note, Told
from rota.model.jobs.tasks import Blob, Cause, Value
from rota.model.version import PROTOCOL
from rota.model.views import NodeWork
from rota.net import silence
from rota.wire import calls

if TYPE_CHECKING:
    from rota.client.files.directory_sync import DirectorySync

_TO_CLIENT = msgpack.Decoder(list[calls.ToClient])
_MOST_REFUSALS = 20
_MOST_UNSENT_BYTES = 256 << 20


class Session:
    def __init__(self, client: Client, job: int, total: int, sync: "DirectorySync | None" = None) -> None:
        self.client, self.job, self._sync = client, job, sync
        self._should_look = False
        self._name = os.urandom(8).hex()
        self._on_end: Callable[[bool], None] = lambda finished: None
        self._lock = threading.RLock()  # a garbage-collected Executor closes its session from any thread
        self._changed = threading.Condition(self._lock)
        self._outbox = Outbox()
        # Maps with input left. Each is told whether it may still submit and wait for results.
        self.before_close: list[Callable[[bool], None]] = []
        self._pending: dict[int, Future[Any]] = {}
        self._total = 0
        self._link: WebSocket | None = None
        self._awaiting_reply = False
        self._cursor = self._notes_cursor = 0
        self._watches = False
        self._at_end: list[Callable[[], None]] | None = []
        self._last_work: list[NodeWork] | None = None
        self.events = Events(self)
        self._early: list[calls.Results] = []
        self._refusal: BaseException | None = None  # why no more calls can be added
        self._closing = self._finished = self._left_open = self._ended = False
        self.inherited = [self._new_future() for _ in range(total)]
        self._accepted_total = total
        self._receiver = threading.Thread(target=self._receive, name=f"rota-{job}-receive", daemon=True)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Executor and its futures cannot be pickled")

    def start(self, on_end: Callable[[bool], None]) -> None:
        """`on_end` is told whether the job has finished."""
        self._on_end = on_end
        self._receiver.start()
        threading.Thread(target=self._send, name=f"rota-{self.job}-send", daemon=True).start()

    def add(
        self, function: Value, item: bytes, blobs: tuple[str, ...], node: str | None = None
    ) -> Future[Any]:
        with self._lock:
            self.check_open()
            future = self._new_future()
            if self._outbox.add_call(future._position, function, item, blobs, node):
                self._changed.notify_all()
                if threading.current_thread() is not self._receiver:
                    self._changed.wait_for(lambda: self._outbox.size_bytes < _MOST_UNSENT_BYTES or self._idle)
            return future

    def look_for_changes(self) -> None:
        """Calls that are added from now on will find the directory as it is now, or later."""
        self._should_look = True

    def add_blob(self, digest: str, data: Parts) -> None:
        with self._lock:
            self._outbox.add_blob(digest, data)

    @property
    def added_bytes(self) -> int:
        return self._outbox.added_bytes

    @property
    def ended(self) -> bool:
        return self._ended

    def send(self, command: calls.Command) -> None:
        with self._lock:
            if not self._ended:
                self._outbox.add(command)
                self._changed.notify_all()

    def listen(self, listener: Callable[[Event], None]) -> None:
        """It first hears of the nodes that are known."""
        with self._lock:
            self.events.listeners += (listener,)
            known = list(self.events.nodes.values())
            if not self._watches:
                self._watches = True
                self.send(calls.Watch())
        for event in known:
            listener(event)

    def at_end(self, action: Callable[[], None]) -> None:
        with self._lock:
            if self._at_end is not None:
                self._at_end.append(action)
                return
        action()

    def work(self) -> list[NodeWork]:
        return self.client.work(self.job) if self._last_work is None else self._last_work

    def fetch(self, value: Value) -> bytes:
        return self.client._connection.get_blob(self.job, value.digest) if isinstance(value, Blob) else value

    def check_open(self) -> None:
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._refusal:
            raise self._refusal

    def withdraw(self, position: int) -> bool:
        with self._lock:
            if self._pending.pop(position, None) is None:
                return False
            self._outbox.add_cancel(position)
            self._changed.notify_all()
            return True

    def flush(self) -> None:
        with self._lock:
            queued, total = self._outbox.queued, self._total
            if threading.current_thread() is self._receiver:
                raise RuntimeError("a future's callback cannot wait for the server")
            self._changed.wait_for(lambda: self._outbox.committed >= queued or self._ended)
            if self._refusal and self._accepted_total < total:
                raise self._refusal

    def close(self, *, cancel_unstarted: bool = False) -> None:
        for finish in [] if self._ended else self.before_close.copy():
            finish(not cancel_unstarted and threading.current_thread() is not self._receiver)
        with self._lock:
            if cancel_unstarted and self._pending:
                self._outbox.add(calls.Cancel([(min(self._pending), self._total)], kill=False))
            if not self._closing:
                self._closing = True
                self._outbox.add(calls.Close())
            self._changed.notify_all()

    def join(self) -> None:
        if threading.current_thread() is not self._receiver:
            self._receiver.join()

    def disown(self) -> None:
        """In a forked child, which has none of the threads and must leave the socket alone."""
        self._changed = threading.Condition(lock := threading.RLock())
        self._lock, self._link, self._ended = lock, None, True
        self._refusal = RuntimeError("an Executor cannot be used in a forked process; make a new one there")

    def abandon(self, error: BaseException | None = None) -> None:
        """End now. Pending futures get the error, or without one are cancelled here and only here."""
        with self._lock:
            self._ended, self._refusal = True, self._refusal or error
            self._closing = self._closing or error is None
            pending, self._pending = self._pending, {}
            if self._link:
                self._link.interrupt()
            self._changed.notify_all()
        for future in pending.values():
            future._fail(error) if error else future._set_cancelled()

    @property
    def _idle(self) -> bool:
        return self._ended or not self._outbox

    def _new_future(self) -> Future[Any]:
        future: Future[Any] = Future()
        future._session, future._position = self, self._total
        self._pending[self._total] = future
        self._total += 1
        return future

    def _send(self) -> None:
        outbox = self._outbox
        try:
            while True:
                with self._lock:
                    self._changed.wait_for(
                        lambda: self._ended or (outbox and self._link and not self._awaiting_reply)
                    )
                    if self._ended:
                        return
                    link, commands, self._awaiting_reply = self._link, outbox.take(), True
                    should_look, self._should_look = self._should_look, False
                if self._sync:
                    commands = self._sync.prepare(commands, should_look=should_look)
                for command in commands:
                    for digest in command.inputs.blobs if isinstance(command, calls.Add) else ():
                        if digest in outbox.blobs:
                            self.client._connection.put_blob(
                                digest, outbox.blobs[digest], self.job, resuming=True
                            )
                            with self._lock:
                                outbox.drop_blob(digest)
                assert link
                link.send(msgpack.encode(commands))
        except BaseException as error:
            self.abandon(error)

    @silence.reported_to(tell)
    def _receive(self) -> None:
        connection = self.client._connection
        refusals = 0
        try:
            while not self._ended:
                link = connection.persist(self._connect, resuming=True)
                try:
                    self._listen(link)
                    refusals = 0
                except UnreachableError:  # the server is short of descriptors, which may pass
                    if (refusals := refusals + 1) > _MOST_REFUSALS:
                        raise
                    time.sleep(1)
        except RotaError as error:
            if not connection.private:
                error.hint = f"`rota.Executor.attach({self.job})` collects what the server has accepted"
            self.abandon(error)
        except BaseException as error:
            self.abandon(error)
        finally:
            if connection.private and self._finished:  # which is about to go
                with contextlib.suppress(RotaError, OSError):
                    self._last_work = self.work()
            with self._lock:
                actions, self._at_end = self._at_end or [], None
            for action in actions:
                call_back(lambda run: run(), action)
            self._on_end(self._finished)

    def _connect(self) -> WebSocket:
        query = f"protocol={PROTOCOL}&client={self._name}&cursor={self._cursor}&notes={self._notes_cursor}"
        query += f"&waiter={own_task.slot()}"
        return WebSocket(self.client._connection.address, f"/jobs/{self.job}/calls?{query}")

    def _listen(self, link: WebSocket) -> None:
        with self._lock:
            self._link, self._awaiting_reply = link, False
            if self._watches:
                self._outbox.add(calls.Watch())
            self._changed.notify_all()
        try:
            while not self._ended:
                try:
                    received = link.receive()
                except OSError:
                    return
                for data in received:
                    self._handle(_TO_CLIENT.decode(data))
        finally:
            with self._lock:
                self._link = None
            link.close()

    def _handle(self, messages: list[calls.ToClient]) -> None:
        for message in messages:
            match message:
                case calls.Results():
                    self._sort(message)
                case calls.Accepted():
                    self._accept(message)
                    early, self._early = self._early, []
                    for results in early:
                        self._sort(results)
                case calls.Running(tasks, warning):
                    if warning:
                        silence.warn(warning)
                    for position, node in tasks.items():
                        self._start(position, node)
                case calls.Notes(cursor, notes):
                    self._notes_cursor = cursor
                    self._land([note for note in notes if note.kind is Told.FILES])
                    for note in (note for note in notes if note.kind is not Told.FILES):
                        self.events.hear(
                            note, None if note.task is None else self._start(note.task, note.node)
                        )
                case calls.Nodes():
                    self.events.hear_nodes(message)
                case calls.Finished():
                    self._finished = True
                case _:
                    raise message.error()
        with self._lock:
            if (
                self._closing
                and not self._outbox
                and not self._pending
                and (self._finished or self._left_open)
            ):
                self._ended = True
                self._changed.notify_all()

    def _land(self, notes: list[Note]) -> None:
        """Before the results of the calls that wrote the files. In place, those would have failed to write."""
        if not notes or not self._sync or not (trouble := self._sync.land(notes)):
            return
        with self._lock:
            futures = [self._pending.pop(note.task, None) for note in notes if note.task is not None]
        for future in filter(None, futures):
            future._fail(
                CallError(
                    f"call {future.task} has ended, but files that calls wrote did not land as in place: {trouble}",
                    f"`rota fetch {self.job} --to DIR` gets the files, and `Executor.attach({self.job})` the result",
                    cause=Cause.FILES_LOST,
                )
            )
            self.events.emit(Event("ended", future=future))

    def _start(self, position: int, node: str) -> Future[Any] | None:
        if (future := self._pending.get(position)) and not future._started:
            future._started = True
            self.events.emit(Event("started", node, future))
        return future

    def _accept(self, reply: calls.Accepted) -> None:
        with self._lock:
            added = [command.inputs for command in self._outbox.accept() if isinstance(command, calls.Add)]
            self._awaiting_reply, self._finished, self._left_open = False, False, reply.open
            refused = []
            if reply.refusal:
                self._refusal = self._refusal or reply.refusal.error()
                refused = [
                    self._pending.pop(p, None) for piece in added for p in range(piece.first, piece.stop)
                ]
                self._left_open = True  # the close may have been refused too, so no end is waited for
            elif added:
                self._accepted_total = added[-1].stop
            self._changed.notify_all()
        for future in filter(None, refused):
            future._fail(self._refusal)

    def _sort(self, results: calls.Results) -> None:
        """A position that is not yet accepted may turn out to be another client's, so its result waits."""
        self._cursor = max(self._cursor, results.cursor)
        self._resolve(results)
        if results.stop > self._accepted_total and self._outbox:
            self._early.append(results)

    def _resolve(self, results: calls.Results) -> None:
        ending, pop = results.ending, self._pending.pop
        with self._lock:
            futures = [
                pop(position, None)
                for position in range(results.first, min(results.stop, self._accepted_total))
            ]
        for index, future in enumerate(futures):
            if future is None:
                continue
            try:
                if ending.cause is Cause.SUCCESS:
                    value = results.values[index]
                    future.set_result(
                        serialize.load_result(
                            value if type(value) is bytes else self.fetch(value), self.fetch
                        )
                    )
                elif ending.cause is Cause.EXCEPTION:
                    future.set_exception(
                        serialize.load_exception(self.fetch(results.values[index]), self.fetch)
                    )
                elif ending.cause is Cause.CANCELLED:
                    future._set_cancelled()
                else:
                    # Only a setup that failed everywhere keeps a call from reaching any node.
                    lacked_setup = ending.cause is Cause.COULD_NOT_START and results.node is None
                    why = f"; {self.events.failure}" if lacked_setup and self.events.failure else ""
                    raise CallError(f"call {future.task} failed: {ending.message}{why}", cause=ending.cause)
            except concurrent.futures.InvalidStateError:  # the program has set it itself
                pass
            except BaseException as error:  # it has left `_pending`, so nothing else would end it
                error.__traceback__ = None  # whose frames may hold most of the memory
                future._fail(error if isinstance(error, RotaError) else self._not_loaded(future, error))
            if self.events.listeners:
                self.events.emit(Event("ended", results.node, future))

    def _not_loaded(self, future: Future[Any], error: BaseException) -> CallError:
        why = "it does not fit in this process's memory" if isinstance(error, MemoryError) else repr(error)
        is_kept = not self.client._connection.private
        failure = CallError(
            f"call {future.task} has ended, but its result cannot be loaded: {why}",
            f"the server keeps it for `rota.Executor.attach({self.job})`" if is_kept else None,
        )
        failure.__cause__ = error
        return failure
