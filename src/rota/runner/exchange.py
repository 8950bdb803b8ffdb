"""Keeping a worker's copy in step with the submit directory.

What calls have written is sent before their endings, with a numbered note on which the client lands it. What has
changed in the directory comes with the next batch, and is put in place before that starts. Such news may be older
than what the worker itself has written since, so each batch also says which of the notes the client had acted on.
A file that the worker has sent after those stays as it is, until the client has caught up.
"""

from msgspec.structs import replace

from rota.model.files import LEFT_OUT, REMOVED, Entry, Stamp
from rota.model.tasks import Cause, Ending
from rota.model.uses import Note, Told
from rota.runner import appends, collecting
from rota.runner.link import Journal
from rota.runner.program import CannotStartError
from rota.runner.surroundings import Surroundings
from rota.wire import archives
from rota.wire.slots import Ended, Made, Noted, Run


class Exchange:
    def __init__(self, around: Surroundings, journal: Journal) -> None:
        self._around, self._journal, self._opens = around, journal, appends.OfWorker(around)
        self._notes = self._landed = 0
        self._sent_in: dict[str, int] = {}  # by path, the last note that was for a change to it
        self._own: dict[str, set[Stamp]] = {}  # the worker's versions since it was last given one
        self._due: dict[str, Entry] = {}
        self._rows: dict[str, int] = {}  # of the newest that it has heard, since orders may be repeated
        # A snapshot without a time is from a client that lands files only at the end.
        self._is_heeded = bool(around.snapshot and around.snapshot.taken_at)

    def hear(self, run: Run) -> None:
        for piece in run.inputs:
            self._landed = max(self._landed, piece.landed.get(run.slot, 0))
        for row, entries in run.changes:
            for entry in entries:
                if row > self._rows.get(entry.path, 0) and not archives.flaw(entry):
                    self._rows[entry.path], self._due[entry.path] = row, entry

    def catch_up(self, run: Run) -> None:
        workdir = self._around.workdir
        if not workdir or not self._due:
            return
        if not self._sent_in.keys().isdisjoint(self._due):  # a thread may have written on
            self._send(run.batch, None)
        # Children are removed before their parents, and made after them.
        removed = sorted((path for path, entry in self._due.items() if entry.mode == REMOVED), reverse=True)
        try:
            for path in (*removed, *sorted(self._due.keys() - removed)):
                entry, version = self._due[path], workdir.version(path)
                if not self._is_newer(entry, version, is_retry=run.attempt > 1):
                    continue
                if not self._is_own(entry, version):
                    workdir.update(entry, in_place=path in self._sent_in)
                    self._own.pop(path, None)
                del self._due[path]
        except OSError as error:
            raise CannotStartError(
                f"its files cannot be set up on {self._around.place.node}: {error}"
            ) from None

    def send_before(self, endings: list[Ended]) -> list[Ended]:
        """Gives the endings to report. If files are lost, the last call takes the blame."""
        if not self._is_heeded:
            return endings
        *earlier, last = endings
        task = last.first + len(last.usage) - 1
        lost = self._send(last.batch, task)
        if not lost or last.ending.cause is not Cause.SUCCESS:
            return endings
        if task > last.first:
            earlier.append(replace(last, usage=last.usage[:-1], values=last.values[:-1]))
        return [*earlier, Ended(last.batch, task, Ending(Cause.FILES_LOST, detail=lost), last.usage[-1:])]

    def finish(self) -> None:
        """For what a cleanup wrote, or what was still in a buffer."""
        self._is_heeded = False
        self._send(0, None)

    def _send(self, batch: int, task: int | None) -> str | None:
        """Says why some did not go, if so."""
        entries, _, lost = collecting.results(self._around, self._opens.creation)
        if lost:
            self._journal.add(Made(batch, None, [], lost))
        if not entries:
            return lost
        self._notes += 1
        for entry in entries:
            self._sent_in[entry.path] = self._notes
            self._own.setdefault(entry.path, set()).add(entry.stamp)
        self._journal.add_files(Made(batch, None, entries))
        if self._is_heeded:
            note = Note(Told.FILES, task, text=str(self._around.opened.slot), number=self._notes)
            self._journal.add(Noted(batch, note))
        return lost

    def _is_newer(self, entry: Entry, version: Entry | None, *, is_retry: bool) -> bool:
        path = entry.path
        if path not in self._own or self._sent_in[path] <= self._landed:
            return True
        if not version or not entry.is_file or entry.stamp in self._own[path]:
            return False
        # Its own appends are safe on the server, and a call must not miss those of calls that ended before it.
        if version.append and self._opens.is_appended_to(path):
            return True
        return is_retry and entry.mtime_ns > version.mtime_ns

    def _is_own(self, entry: Entry, version: Entry | None) -> bool:
        """Whether it is the file that the worker has, come back."""
        if not version or entry.path not in self._own:
            return False
        return entry.stamp == version.stamp and entry.mode in (version.mode, LEFT_OUT)
