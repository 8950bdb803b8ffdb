"""What an Executor hears besides results: of its nodes, its setup and its running calls."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rota import inside
from rota.client.executor.futures import Future, call_back
from rota.client.executor.values.downloads import Downloads
from rota.client.notices import tell
from rota.client.pickling import serialize
from rota.client.transport.connection import Connection
from rota.errors import RotaError
from rota.inside import warning_filters
from rota.model import os_errors
from rota.model.jobs.node_setup import Note, NoteKind, check_file_name
from rota.model.jobs.tasks import Blob
from rota.net import silence
from rota.wire import calls

_MOST_WARNINGS = 100
_Pending = Callable[[int], Future[Any] | None]


class Event(NamedTuple):
    """docs/python.md lists the kinds, and the value of each."""

    kind: str
    node: str | None = None
    future: Future[Any] | None = None
    value: Any = None


class Events:
    """All of it runs on the session's receiving thread."""

    def __init__(self, connection: Connection, job: int, downloads: Downloads) -> None:
        self.listeners: tuple[Callable[[Event], None], ...] = ()
        self.nodes: dict[str, Event] = {}  # the last of each that is not lost
        self.setup_failure: str | None = None  # the last
        self._connection = connection
        self._job = job
        self._downloads = downloads
        self._cwd = os.getcwd()
        self._failures_told: set[str] = set()
        self._warned: set[str] = set()

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            call_back(listener, event)

    def announce(self, news: calls.Running | calls.Nodes | Note, pending: _Pending) -> None:
        """`pending` finds a call's future. It is asked each time, since a listener may have stopped the call."""
        if isinstance(news, calls.Running):
            if news.warning:
                silence.warn(news.warning)
            for position, node in news.tasks.items():
                self._mark_started(pending(position), node)
        elif isinstance(news, calls.Nodes):
            self._hear_nodes(news)
        else:
            future = None if news.task is None else pending(news.task)
            self._mark_started(future, news.node)
            self._hear_note(news, future)

    def _mark_started(self, future: Future[Any] | None, node: str) -> None:
        if future and not future._started:
            future._started = True
            self.emit(Event("started", node, future))

    def _hear_nodes(self, news: calls.Nodes) -> None:
        events = [Event("node_up", view.name, value=view) for view in news.up]
        events += [Event("node_silent", name) for name in news.silent]
        lost = set(news.lost)
        if news.whole:
            listed = {event.node for event in events}
            lost.update(name for name in self.nodes if name not in listed)
        events += [Event("node_lost", name) for name in sorted(lost)]
        for event in events:
            assert event.node
            last = self.nodes.pop(event.node, Event("node_lost"))
            if event.kind != "node_lost":
                self.nodes[event.node] = event
            if event.kind != last.kind:
                self.emit(event)

    def _hear_note(self, note: Note, future: Future[Any] | None) -> None:
        value: Any = note.text or None
        match note.kind:
            case NoteKind.WARNING:
                self._warn(note.text)
                return
            case NoteKind.PROVISIONAL:
                if not future:
                    return
                value = self._load(note)
                future._report(value)
            case NoteKind.FILE:
                value = self._save_file(note)
                if not value:
                    return
            case NoteKind.SETUP_FAILED:
                self.setup_failure = f"on {note.node}: {note.text}"
                self._tell_failure("setup", note)
            case NoteKind.CLEANUP_FAILED:
                self._tell_failure("cleanup", note)
        self.emit(Event(note.kind.value, note.node, future, value))

    def _tell_failure(self, what: str, note: Note) -> None:
        said = f"the {what} of job {self._job} failed on {note.node}"
        if note.text in self._failures_told:
            tell(f"{said} in the same way")
        else:
            tell(f"{said}:", note.text)
        self._failures_told.add(note.text)

    def _warn(self, text: str) -> None:
        """It has passed the program's filters in the worker, so here it is only shown."""
        if text in self._warned or len(self._warned) > _MOST_WARNINGS:
            return
        self._warned.add(text)
        if len(self._warned) > _MOST_WARNINGS:
            tell(f"more warnings are in `rota logs {self._job}`")
            return
        module, name, file_name, line, message = text.split("\n", 4)
        category = warning_filters.named(module, name)
        call_back(lambda shown: warnings.showwarning(shown, category, file_name, int(line)), Warning(message))

    def _load(self, note: Note) -> object:
        """The error stands in for a value that cannot be had."""
        try:
            if isinstance(note.value, Blob):
                return serialize.load_contents(self._downloads.fetch(note.value.digest), self._downloads.open)
            return serialize.load_result(note.value or b"", self._downloads.open)
        except (RotaError, OSError, MemoryError) as error:
            return error.with_traceback(None)

    def _save_file(self, note: Note) -> Path | None:
        assert isinstance(note.value, Blob)
        digest = note.value.digest
        try:
            check_file_name(note.text)
            target = Path(self._cwd, note.text)

            def download() -> None:
                with self._connection.open_blob(self._job, digest) as source:
                    inside.place(source, target, note.number & 0o777)

            self._connection.persist(download, resuming=True)
        except (RotaError, OSError) as error:
            why = os_errors.explain(error, self._cwd) if isinstance(error, OSError) else error
            tell(f"the file {note.text!r} from {note.node} was not saved: {why}")
            return None
        return target
