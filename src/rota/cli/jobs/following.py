"""Showing a job's output and progress while it runs."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator

from rota.cli.printing import note
from rota.client.api.client import Client, Target
from rota.model.jobs.job import State
from rota.model.jobs.tasks import Stream
from rota.model.reasons import Scaling
from rota.model.units import counted, format_roughly
from rota.model.views import JobView, OutputPiece

_LONGEST_LINE_BYTES = 1 << 20
_REFRESH_S = 0.25
_QUIET_S = 1.0  # a job that waits for longer says why


class Lines:
    """Writes pieces of output. Where tasks share the screen, no line holds parts of two."""

    def __init__(self, *, apart: bool, tag: bool, all_to_stderr: bool = False) -> None:
        self._apart, self._tag = apart or tag, tag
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


class _Bar:
    def __init__(self, job: JobView) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._progress = Progress(
            TextColumn(f"job {job.id}"),
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("")
        self._first: tuple[float, int] | None = None

    def show(self, job: JobView) -> None:
        tasks, now = job.tasks, time.monotonic()
        parts = [f"{tasks.finished:,}/{tasks.total:,}", f"{tasks.running:,} running"]
        if tasks.failed:
            parts.append(f"{tasks.failed:,} failed")
        if job.started_at:
            since, done_then = self._first = self._first or (now, tasks.finished)
            if tasks.finished > done_then and job.state is State.RUNNING:
                left_s = (tasks.total - tasks.finished) * (now - since) / (tasks.finished - done_then)
                parts.append(f"about {format_roughly(left_s)} left")
        if job.message and not tasks.running:
            parts.append(job.message)
        self._progress.update(
            self._task, total=tasks.total, completed=tasks.finished, description=", ".join(parts)
        )
        self._progress.start()
        self._progress.refresh()

    def hide(self) -> None:
        self._progress.stop()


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
    started, explained = time.monotonic(), set[object]()
    if sys.stderr.isatty() and not several:
        note(f"job {job.id}")
    with _progress(job, several and sys.stderr.isatty()) as bar:
        for page in client._output_pages(
            target, follow=True, wait_s=_REFRESH_S if bar else _QUIET_S, tail=tail
        ):
            if bar and page.pieces:
                bar.hide()
            try:
                lines.write(page.pieces)
            except OSError as error:
                error.add_note(
                    f"job {job.id} is not affected, and `rota logs -f {target}` shows all its output"
                )
                raise
            job = page.job
            if bar:
                bar.show(job)
            elif not job.started_at and job.reason and time.monotonic() - started > _QUIET_S:
                # Once, and again for each new trouble of a pool, which the user may have to mend.
                trouble = isinstance(job.reason, Scaling) and job.reason.state not in (
                    "starting",
                    "ready",
                    "full",
                )
                if (said := trouble and (job.message or "").partition(": ")[2]) not in explained:
                    explained.add(said)
                    note(
                        f"job {job.id} with {counted(job.tasks.total, 'task')} has not started: {job.message}"
                    )
    lines.finish()


@contextlib.contextmanager
def _progress(job: JobView, wanted: bool) -> Iterator[_Bar | None]:
    bar = _Bar(job) if wanted else None
    try:
        yield bar
    finally:
        if bar:
            bar.hide()
