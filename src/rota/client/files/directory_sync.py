"""Keeping an Executor's directory and its workers' copies in step. `runner/files/directory_sync.py` is the other side.

The directory is the truth. What calls wrote lands there before their futures resolve, and what has changed there goes
to the server before the calls that were submitted after the change. The search for changes is made by the sending
thread, once for all the calls of a message, so it slows no submit.

In a graph the server lays what calls wrote over these changes, and must know which of it they contain already. So they
are found and sent under the directory's lease, when nothing can land.
"""

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from rota.client.files import fetching
from rota.client.files.directory_changes import DirectoryChanges, Found
from rota.client.transport.connection import Connection
from rota.errors import RotaError, UnreachableError
from rota.host.files import archives
from rota.model import os_errors
from rota.model.files.snapshots import Entry
from rota.model.jobs.node_setup import Note
from rota.model.jobs.tasks import NEVER_SUBMITTED
from rota.model.text import listed, shown
from rota.model.views import JobDetail
from rota.net.file_download import FileDownloader
from rota.wire import api, calls

_ENTRIES_TOGETHER = 1_000


class DirectorySync:
    def __init__(self, connection: Connection, job: int) -> None:
        self._connection = connection
        self._job = job
        self._landed: dict[int, int] = {}  # by slot, its last note. Replaced whole, since two threads use it
        self._looked_after: dict[int, int] = {}  # the same, when the last search began
        self._told = fetching.ToldClashes()
        self._has_looked = False
        # By job, of the rows that have landed, the last that a search has known of.
        self._cursors: dict[int, int] = {}
        self._is_graph = False
        self._takes_from_others = False  # some calls have inputs in other jobs
        self._untold: str | None = None  # trouble with its own files that landed along with theirs
        self._landing = threading.Lock()  # so that neither thread has to poll for the other's lease

    def land(self, notes: list[Note]) -> str | None:
        """Says why some files are not in the directory, if so."""
        untold, self._untold = self._untold, None
        return self._land(notes) or untold

    def land_inputs(self) -> None:
        """Before results. The sessions of other jobs may not have landed what these calls' inputs wrote yet."""
        if self._takes_from_others:
            self._untold = self.land([])

    def _land(self, notes: list[Note]) -> str | None:
        if not self._home:
            return None
        try:
            with self._landing:
                outcome = self._connection.persist(lambda: self._downloader().deliver(), resuming=True)
        except UnreachableError:
            raise
        except (RotaError, OSError) as error:
            return (
                error.message
                if isinstance(error, RotaError)
                else os_errors.explain(error, self._home.directory)
            )
        self._landed = self._landed | {int(note.text): note.number for note in notes}
        if outcome.conflicts:
            return (
                f"a call changed {shown(outcome.conflicts[0])} without seeing the version that is here, "
                "so both are kept; each worker has its own copy of the directory, so give each call its own file, "
                "write a shared table's header before the calls, and name one that is ignored in `send`"
            )
        self._told.tell(outcome)  # at once, since the program may read these files next
        return listed(outcome.skipped) if outcome.skipped else None

    def finish(self, connection: Connection, job: JobDetail) -> None:
        """The job has ended. Land what is left, and tell what has not been told yet."""
        fetching.bring_back(connection, job, self._told)

    def prepare(self, commands: list[calls.Command], *, should_look: bool) -> list[calls.Command]:
        makers = _makers(commands)
        self._takes_from_others |= bool(makers - {self._job})
        if (should_look or makers) and self._changes:
            landed = self._landed
            has_news = landed != self._looked_after or not self._has_looked
            written = self._written_by_calls(makers) if has_news or makers or self._is_graph else ()
            self._has_looked = True
            self._send_changes(self._changes, {entry.path: entry for entry in written})
            self._looked_after = landed
        return [
            calls.Add(replace(each.inputs, landed=self._looked_after))
            if isinstance(each, calls.Add)
            else each
            for each in commands
        ]

    @cached_property
    def _home(self) -> api.Lease | None:
        """None for a program that has attached from a machine without the directory."""
        where = self._connection.persist(lambda: self._downloader().destination(), resuming=True)
        return where if fetching.is_here(where) else None

    @cached_property
    def _changes(self) -> DirectoryChanges | None:
        if not self._home or not (taken := self._home.taken) or not taken.at:
            return None
        manifest = archives.decode_manifest(self._connection.get_blob(self._job, taken.manifest))
        earlier = self._connection.request(
            "GET", f"/jobs/{self._job}/files/changes", api.Changes, resuming=True
        )
        return DirectoryChanges(self._home.directory, manifest, taken, earlier.entries)

    def _downloader(self) -> FileDownloader:
        return FileDownloader(self._connection.address, self._job)

    def _written_by_calls(self, makers: set[int]) -> Iterator[Entry]:
        """Of the rows that have landed since the last search."""
        has_more = True
        while has_more:
            asked = api.AskWritten(sorted(makers), self._cursors)
            page = self._connection.request(
                "POST", f"/jobs/{self._job}/files/written", api.Written, body=asked, resuming=True
            )
            yield from page.entries
            self._cursors = page.cursors
            self._is_graph = page.is_graph
            has_more = page.has_more

    def _send_changes(self, changes: DirectoryChanges, written: dict[str, Entry]) -> None:
        seen_at_ns = time.time_ns()
        found = changes.find(written)
        if found and self._is_graph:
            with self._landing, contextlib.ExitStack() as held:
                self._connection.persist(
                    lambda: held.enter_context(self._downloader().leased()), resuming=True
                )
                self._send(changes, changes.find(written), written, seen_at_ns)
        elif found:
            self._send(changes, found, written, seen_at_ns)

    def _send(
        self, changes: DirectoryChanges, found: Found, written: dict[str, Entry], seen_at_ns: int
    ) -> None:
        connection = self._connection
        try:
            with tempfile.TemporaryDirectory(prefix="rota-changes-") as temporary:
                packer = archives.Packer(Path(temporary), large="copy")
                entries = changes.pack(found, written, packer, seen_at_ns)
                for blob, path in packer.blobs.items():
                    with path.open("rb") as file:
                        connection.put_blob(blob, file, self._job, resuming=True)
        except OSError as error:
            raise os_errors.of_staging(
                error, f"cannot send the files that have changed to job {self._job}"
            ) from None
        for first in range(0, len(entries), _ENTRIES_TOGETHER):
            body = api.Changes(entries[first : first + _ENTRIES_TOGETHER])
            connection.request("POST", f"/jobs/{self._job}/files/changes", bool, body=body, resuming=True)


def _makers(commands: list[calls.Command]) -> set[int]:
    """The jobs whose calls these take as inputs."""
    pieces = (each.inputs for each in commands if isinstance(each, calls.Add))
    jobs = {each.job for piece in pieces for inputs in piece.depends_on.values() for each in inputs}
    return jobs - {NEVER_SUBMITTED.job}
