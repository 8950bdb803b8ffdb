"""`rota logs`."""

import codecs
import sys
from collections.abc import Iterable
from itertools import groupby

import click
import msgspec

from rota.cli.arguments import one_job
from rota.cli.jobs import choosing, following, outcomes
from rota.cli.printing import INTERRUPTED, note
from rota.client.api import interrupts
from rota.client.api.client import Client
from rota.model.results.table import describe
from rota.model.views import OutputPiece, TaskView


@click.command()
@one_job
@click.option("--follow", "-f", is_flag=True, help="Go on showing output until the job ends.")
@click.option(
    "--tail", "-n", type=click.IntRange(0, 10**9), metavar="N", help="Only each task's last N lines."
)
@click.option("--attempt", type=click.IntRange(1, 10**9), metavar="N", help="This attempt, not the latest.")
@choosing.task_filters
@click.option("--tag", is_flag=True, help="Start each line with its task's number.")
@click.option("--json", "as_json", is_flag=True, help="Print each piece as a line of JSON.")
def logs(
    job: str,
    follow: bool,
    tail: int | None,
    attempt: int | None,
    failed: bool,
    state: tuple[str, ...],
    group: str | None,
    tag: bool,
    as_json: bool,
) -> None:
    """Print what a job or some of its tasks wrote.

    Its stdout goes to stdout, and its stderr to stderr. Where tasks are chosen, as by 12.7-9 or --failed, a line on
    stderr names each.
    """
    client = Client()
    try:
        target = client.choose(job, state=state + ("failed",) * failed, group=group)
        view = client.show(target.job)
        if files := view.options.get("stdout") or (view.batch_compat and view.batch_compat.stdout):
            note(f"job {view.id} writes its output to {files}")
        if follow and attempt is None and not as_json:
            following.follow(client, target, view, tag=tag, tail=tail)
            return
        pages = client._output_pages(target, follow=follow, attempt=attempt, tail=tail)
        pieces = (piece for page in pages for piece in page.pieces)
        if as_json:
            _print_pieces(pieces)
            return
        lines = following.Lines(apart=target.task is None and view.tasks.total > 1, tag=tag)
        has_headings = target.choice or (
            target.task is not None and view.tasks.total > 1 and sys.stderr.isatty()
        )
        count = 0
        for task, own in groupby(pieces, key=lambda piece: piece.task):
            count += 1
            if has_headings:
                _print_heading(client.task(f"{view.id}.{task}"))
            lines.write(own)
            lines.finish()
        if target.choice and not count:
            note(f"no output is kept of these tasks; `rota results {view.id}` says how each has ended")
    except KeyboardInterrupt:
        note(interrupts.leave(job) if follow else "interrupted; nothing was cancelled")
        sys.exit(INTERRUPTED)


def _print_heading(task: TaskView) -> None:
    values = f" ({describe(task.parameters)})" if task.parameters and task.command is not None else ""
    note(f"task {task.job}.{task.task}{values}, {task.state}: {outcomes.what_it_runs(task) or 'a call'}")


def _print_pieces(pieces: Iterable[OutputPiece]) -> None:
    decoders: dict[tuple[object, ...], codecs.IncrementalDecoder] = {}  # a character may span two pieces
    for piece in pieces:
        key = piece.task, piece.attempt, piece.stream
        decoder = decoders.pop(key, None) or codecs.getincrementaldecoder("utf-8")("replace")
        if text := decoder.decode(piece.data, final=not piece.data):
            click.echo(
                msgspec.json.encode(
                    {"task": piece.task, "attempt": piece.attempt, "stream": piece.stream, "text": text}
                )
            )
        if decoder.getstate()[0]:
            decoders[key] = decoder
