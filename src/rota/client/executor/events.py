"""What an Executor hears besides results: of its nodes, its setup and its running calls."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rota import inside
from rota.client.executor.futures import Future, call_back
from rota.client.notices import tell
from rota.client.pickling import serialize
from rota.errors import RotaError
from rota.inside import warning_filters
from rota.model import os_errors
from rota.model.jobs.node_setup import Note, Told, check_file_name
from rota.model.jobs.tasks import Blob
from rota.wire import calls

if TYPE_CHECKING:
    from rota.client.executor.session import Session

_MOST_WARNINGS = 100


class Event(NamedTuple):
    """docs/python.md lists the kinds, and the value of each."""

    kind: str
    node: str | None = None
    future: Future[Any] | None = None
    value: Any = None


class Events:
    """All of it runs on the session's receiving thread."""

    def __init__(self, session: "Session") -> None:
        self.listeners: tuple[Callable[[Event], None], ...] = ()
        self.nodes: dict[str, Event] = {}  # the last of each that is not lost
        self.failure: str | None = None  # the last setup's
        self._session, self._cwd = session, os.getcwd()
        self._said: set[str] = set()
        self._warned: set[str] = set()

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            call_back(listener, event)

    def hear_nodes(self, news: calls.Nodes) -> None:
        events = [Event("node_up", view.name, value=view) for view in news.up]
        events += (Event("node_silent", name) for name in news.silent)
        listed = {event.node for event in events}
        lost = {*news.lost, *(name for name in self.nodes if news.whole and name not in listed)}
        for event in (*events, *(Event("node_lost", name) for name in sorted(lost))):
            assert event.node
            was = self.nodes.pop(event.node, Event("node_lost"))
            if event.kind != "node_lost":
                self.nodes[event.node] = event
            if event.kind != was.kind:
                self.emit(event)

    def hear(self, note: Note, future: Future[Any] | None) -> None:
        value: Any = note.text or None
        if note.kind is Told.WARNING:
            self._warn(note.text)
            return
        if note.kind is Told.PROVISIONAL:
            if not future:
                return
            value = self._load(note)
            future._report(value)
        elif note.kind is Told.FILE:
            if not (value := self._fetch(note)):
                return
        elif note.kind is not Told.READY:
            what = "setup" if note.kind is Told.SETUP_FAILED else "cleanup"
            said = f"the {what} of job {self._session.job} failed on {note.node}"
            self.failure = f"on {note.node}: {note.text}" if what == "setup" else self.failure
            tell(f"{said} in the same way") if note.text in self._said else tell(f"{said}:", note.text)
            self._said.add(note.text)
        self.emit(Event(note.kind.value, note.node, future, value))

    def _warn(self, text: str) -> None:
        """It has passed the program's filters in the worker, so here it is only shown."""
        if text in self._warned or len(self._warned) > _MOST_WARNINGS:
            return
        self._warned.add(text)
        if len(self._warned) > _MOST_WARNINGS:
            tell(f"more warnings are in `rota logs {self._session.job}`")
            return
        module, name, file_name, line, message = text.split("\n", 4)
        category = warning_filters.named(module, name)
        call_back(lambda shown: warnings.showwarning(shown, category, file_name, int(line)), Warning(message))

    def _load(self, note: Note) -> object:
        """The error stands in for a value that cannot be had."""
        try:
            return serialize.load_result(self._session.fetch(note.value or b""), self._session.fetch)
        except (RotaError, OSError, MemoryError) as error:
            return error.with_traceback(None)

    def _fetch(self, note: Note) -> Path | None:
        assert isinstance(note.value, Blob)
        connection, job, digest = self._session.client._connection, self._session.job, note.value.digest
        try:
            check_file_name(note.text)
            target = Path(self._cwd, note.text)

            def fetch() -> None:
                with connection.open_blob(job, digest) as source:
                    inside.place(source, target, note.number & 0o777)

            connection.persist(fetch, resuming=True)
        except (RotaError, OSError) as error:
            why = os_errors.explain(error, self._cwd) if isinstance(error, OSError) else error
            tell(f"the file {note.text!r} from {note.node} was not saved: {why}")
            return None
        return target
