"""Keeping a worker's copy in step with the submit directory.

What calls have written is sent before their endings, with a numbered note on which the client lands it. What has
changed in the directory comes with the next batch, and is put in place before that starts. Such news may be older
than what the worker itself has written since, so each batch also says which of the notes the client had acted on.
A file that the worker has sent after those stays as it is, until the client has caught up.

In a graph the server merges those changes with what all workers have sent, and says how far it had read the journal.
"""

import os
from collections import deque

from msgspec.structs import replace

from rota.host.files import archives
from rota.host.files.mapped_files import MappedFiles
from rota.model.files.snapshots import LEFT_OUT, REMOVED, Entry, Stamp
from rota.model.jobs.node_setup import Note, NoteKind
from rota.model.jobs.tasks import Cause, Ending
from rota.model.text import shown
from rota.runner.files import collecting, write_modes
from rota.runner.files.workdir import Workdir
from rota.runner.limits.process_tree import children
from rota.runner.program import CannotStartError
from rota.runner.reports.journal import Journal
from rota.runner.task_setup.task_environment import TaskEnvironment
from rota.wire.slots import Change, Ended, Made, Noted, Run

_APPENDS_KEPT = 4  # of each file: more than a slot has batches


class DirectorySync:
    def __init__(self, task_env: TaskEnvironment, journal: Journal) -> None:
        self._task_env = task_env
        self._journal = journal
        self._opens = write_modes.OfPython(task_env)
        self._mapped = MappedFiles()
        self._notes = 0  # that it has sent
        self._landed = 0  # the last of them that the client has acted on
        self._sent_in: dict[str, int] = {}  # by path, the last note that was for a change to it
        self._own: dict[str, set[Stamp]] = {}  # the worker's versions since it was last given one
        # By path, where the journal ended after the last change to it, and after the last that was no append.
        self._changed_by: dict[str, int] = {}
        self._rewritten_by: dict[str, int] = {}
        self._last_appends: dict[str, deque[Entry]] = {}
        self._in_graph = False
        self._due: dict[str, Change] = {}
        self._rows: dict[str, int] = {}  # of the newest that it has heard, since orders may be repeated
        # A snapshot without a time is from a client that lands files only at the end.
        self._is_heeded = bool(task_env.snapshot and task_env.snapshot.taken_at)

    def hear(self, run: Run) -> None:
        self._in_graph |= run.in_graph
        for piece in run.inputs:
            self._landed = max(self._landed, piece.landed.get(run.slot, 0))
        for change in run.changes:
            path = change.entry.path
            is_news = change.journal_read is not None or change.row > self._rows.get(path, 0)
            if is_news and not archives.flaw(change.entry):
                self._rows[path] = change.row
                self._due[path] = change

    def catch_up(self, batch: int) -> None:
        workdir = self._task_env.workdir
        if not workdir or not self._due:
            return
        if not self._sent_in.keys().isdisjoint(self._due):  # a thread may have written on
            self._send(batch, None)
        # Children are removed before their parents, and made after them.
        removed = {path for path, change in self._due.items() if change.entry.mode == REMOVED}
        try:
            for path in (*sorted(removed, reverse=True), *sorted(self._due.keys() - removed)):
                self._apply(self._due[path], workdir)
        except OSError as error:
            node = self._task_env.config.node
            raise CannotStartError(f"its files cannot be set up on {node}: {error}") from None
        finally:
            self._mapped.changed(
                self._task_env.cwd, children(os.getpid())
            )  # which was not the worker's doing

    def send_before(self, endings: list[Ended]) -> list[Ended]:
        """Gives the endings to report. If files are lost, the last call takes the blame, or in a graph all do."""
        if not self._is_heeded:
            return endings
        *earlier, last = endings
        task = last.first + len(last.usage) - 1
        lost = self._send(last.batch, task)
        if lost and self._in_graph:
            return [each for ended in endings for each in _without_files(ended, lost)]
        if not lost or last.ending.cause is not Cause.SUCCESS:
            return endings
        if task > last.first:
            earlier.append(
                replace(last, usage=last.usage[:-1], values=last.values[:-1], reported=last.reported[:-1])
            )
        return [*earlier, Ended(last.batch, task, Ending(Cause.FILES_LOST, detail=lost), last.usage[-1:])]

    def finish(self) -> None:
        """For what a cleanup wrote, or what was still in a buffer."""
        self._is_heeded = False
        self._send(0, None)

    def _send(self, batch: int, task: int | None) -> str | None:
        """Says why some did not go, if so."""
        self._mapped.touch_changed(self._task_env.cwd, children(os.getpid()))
        entries, _, lost = collecting.results(self._task_env, self._opens.write_mode)
        if lost:
            self._journal.add(Made(batch, None, [], lost))
        if not entries:
            return lost
        self._notes += 1
        for entry in entries:
            self._sent_in[entry.path] = self._notes
            self._own.setdefault(entry.path, set()).add(entry.stamp)
        self._journal.add_files(Made(batch, None, entries))
        for entry in entries:
            self._changed_by[entry.path] = self._journal.end
            if entry.append:
                self._last_appends.setdefault(entry.path, deque(maxlen=_APPENDS_KEPT)).append(entry)
            else:
                self._rewritten_by[entry.path] = self._journal.end
        if self._is_heeded:
            note = Note(NoteKind.FILES, task, text=str(self._task_env.opened.slot), number=self._notes)
            self._journal.add(Noted(batch, note))
        return lost

    def _apply(self, change: Change, workdir: Workdir) -> None:
        path = change.entry.path
        version = workdir.version(path)
        is_newer = self._is_newer(change, version)
        if is_newer and not self._is_here(change, version):
            if workdir.is_open_database(path):
                raise CannotStartError(
                    f"{shown(path)} has changed, and SQLite has it open in this worker in WAL mode; "
                    "close the connection at the end of each call"
                )
            workdir.update(change.entry, in_place=bool(change.entry.edit) or path in self._sent_in)
            self._own.pop(path, None)
        # Only the client's may turn out to be the newer yet.
        if is_newer or change.is_from_worker or change.journal_read is not None:
            del self._due[path]

    def _is_newer(self, change: Change, version: Entry | None) -> bool:
        entry = change.entry
        path = change.entry.path
        if change.journal_read is not None:
            return self._is_newer_than_unread(entry, change.journal_read)
        if path not in self._own:
            return True
        if not change.is_from_worker and self._sent_in[path] <= self._landed:
            return True
        if not version or not entry.is_file or entry.stamp in self._own[path]:
            return False
        if change.is_from_worker:
            return entry.mtime_ns > version.mtime_ns
        # Its own appends are safe on the server, and a call must not miss those of calls that ended before it.
        return version.append is not None and self._opens.is_appended_to(path)

    def _is_newer_than_unread(self, entry: Entry, journal_read: int) -> bool:
        """What the server has not read of the worker's own changes will be laid over it."""
        path = entry.path
        if self._changed_by.get(path, 0) <= journal_read:
            return True
        if self._rewritten_by.get(path, 0) > journal_read:
            return False
        # Its own appends come back once they are merged, and a call must not miss those of its inputs.
        return not any(map(entry.is_same_version, self._last_appends[path]))

    def _is_here(self, change: Change, version: Entry | None) -> bool:
        """Whether it is the file that the worker has, come back."""
        entry = change.entry
        if version and change.journal_read is not None:
            return entry.is_same_version(version)
        if not version or entry.path not in self._own:
            return False
        return entry.stamp == version.stamp and entry.mode in (version.mode, LEFT_OUT)


def _without_files(ended: Ended, lost: str) -> list[Ended]:
    if ended.ending.cause is not Cause.SUCCESS:
        return [ended]
    ending = Ending(Cause.FILES_LOST, detail=lost)
    return [Ended(ended.batch, task, ending, [used]) for task, used in enumerate(ended.usage, ended.first)]
