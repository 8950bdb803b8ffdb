"""Showing a job's output and progress while it runs."""

import sys
import time
from collections.abc import Iterable

from rota.cli.printing import note
from rota.client import progress
from rota.client.api.client import Client, Target
from rota.model.jobs.job import State
from rota.model.jobs.tasks import Stream
from rota.model.reasons import Scaling
from rota.model.units import counted
from rota.model.views import JobView, OutputPiece

_LONGEST_LINE_BYTES = 1 << 20
_REFRESH_S = 0.25
_QUIET_S = 1.0  # a job that waits for longer says why


class Lines:
    """Writes pieces of output. Where tasks share the screen, no line holds parts of two."""

    def __init__(self, *, apart: bool, tag: bool, all_to_stderr: bool = False) -> None:
        self._apart = apart or tag
        self._tag = tag
        stdout = sys.stderr if all_to_stderr else sys.stdout
        self._files = {Stream.STDOUT: stdout.buffer, Stream.STDERR: sys.stderr.buffer}
        self._partial: dict[tuple[int, int, Stream], bytes] = {}

    def write(self, pieces: Iterable[OutputPiece]) -> None:
        last = None
        for piece in pieces:
            if last and last is not piece.stream:  # so that a shared terminal shows them in order
                self._files[last].flush()
            last = piece.stream
            self._write(self._whole_lines(piece) if self._apart else piece.data, piece.stream)
        if last:
            self._files[last].flush()

    def finish(self) -> None:
        """End the lines of attempts that were cut off, or are still running."""
        self.write([OutputPiece(*key, b"") for key in self._partial])

    def _write(self, data: bytes, stream: Stream) -> None:
        rest = memoryview(data)
        while rest:  # with PYTHONUNBUFFERED the file is raw, and may take only a part
            rest = rest[self._files[stream].write(rest) or 0 :]

    def _whole_lines(self, piece: OutputPiece) -> bytes:
        key = piece.task, piece.attempt, piece.stream
        data = self._partial.pop(key, b"") + piece.data
        cut = data.rfind(b"\n") + 1
        whole, rest = data[:cut], data[cut:]
        if rest and (not piece.data or len(rest) > _LONGEST_LINE_BYTES):
            whole = data + b"\n"
        elif rest:
            self._partial[key] = rest
        if not self._tag:
            return whole
        return b"".join(b"%d\t%b\n" % (piece.task, line) for line in whole.split(b"\n")[:-1])


class _JobProgress:
    def __init__(self, job: JobView) -> None:
        self.bar = progress.TerminalBar(f"job {job.id}")
        # The rate counts from when the job was first seen to have started.
        self._since: float | None = None
        self._finished_before = 0

    def show(self, job: JobView) -> None:
        tasks = job.tasks
        parts = [f"{tasks.finished:,}/{tasks.total:,}", f"{tasks.running:,} running"]
        if tasks.failed:
            parts.append(f"{tasks.failed:,} failed")
        if job.started_at and self._since is None:
            self._since = time.monotonic()
            self._finished_before = tasks.finished
        done = tasks.finished - self._finished_before
        if self._since is not None and done > 0 and job.state is State.RUNNING:
            parts.append(
                progress.time_left(tasks.total - tasks.finished, done, time.monotonic() - self._since)
            )
        if job.message and not tasks.running:
            parts.append(job.message)
        self.bar.show(tasks.finished, tasks.total, ", ".join(parts))


class _WaitNotes:
    """Says why a job has not started: once, and again for each new trouble of a pool, which may need mending."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._explained: set[str | None] = set()

    def show(self, job: JobView) -> None:
        if job.started_at or not job.reason or time.monotonic() - self._since <= _QUIET_S:
            return
        trouble = None
        if isinstance(job.reason, Scaling) and job.reason.state not in ("starting", "ready", "full"):
            trouble = (job.message or "").partition(": ")[2]
        if trouble not in self._explained:
            self._explained.add(trouble)
            note(f"job {job.id} with {counted(job.tasks.total, 'task')} has not started: {job.message}")


def follow(
    client: Client,
    target: Target,
    job: JobView,
    *,
    tag: bool,
    tail: int | None = None,
    all_to_stderr: bool = False,
) -> None:
    """Returns when the job or task has finished and all its output is shown."""
    several = target.task is None and job.tasks.total != 1
    lines = Lines(apart=several, tag=tag, all_to_stderr=all_to_stderr)
    if sys.stderr.isatty() and not several:
        note(f"job {job.id}")
    shown = _JobProgress(job) if several and sys.stderr.isatty() else None
    status = shown or _WaitNotes()
    pages = client._output_pages(target, follow=True, wait_s=_REFRESH_S if shown else _QUIET_S, tail=tail)
    try:
        for page in pages:
            if shown and page.pieces:
                shown.bar.hide()
            try:
                lines.write(page.pieces)
            except OSError as error:
                error.add_note(
                    f"job {job.id} is not affected, and `rota logs -f {target}` shows all its output"
                )
                raise
            status.show(page.job)
    finally:
        if shown:
            shown.bar.hide()
    lines.finish()
