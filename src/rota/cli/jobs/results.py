"""`rota results`."""

import sys
from collections.abc import Iterator, Sequence
from itertools import islice

import click
import msgspec

from rota.cli import printing
from rota.cli.arguments import one_job
from rota.cli.jobs import choosing, outcomes
from rota.cli.printing import json_option, note
from rota.client.api.client import Client
from rota.errors import UsageError
from rota.model.results import table
from rota.model.results.table import Column, Scalar, Source
from rota.model.text import plain

_AT_ONCE = 1_000
_HEADERS = {"elapsed_s": "took", "peak_memory_bytes": "memory"}

_Rows = Iterator[list[Scalar]]


@click.command()
@one_job
@click.option("--sort", metavar="[-]COLUMN", help="Sort by this column; with a - the largest comes first.")
@choosing.task_filters
@click.option("--csv", "as_csv", is_flag=True, help="Report as CSV.")
@json_option
def results(
    job: str,
    sort: str | None,
    failed: bool,
    state: tuple[str, ...],
    group: str | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """List each task's parameters and what it reported.

    A command reports by writing a JSON object to the file $ROTA_RESULT, and a Python call by returning a number or a
    dict.

    \b
        rota results 12 --sort -accuracy | head
        rota results 12 --csv > results.csv
    """
    if as_csv and as_json:
        raise UsageError("give only one of --csv and --json")
    client = Client()
    target = client.choose(job, state=state + ("failed",) * failed, group=group)
    columns, rows = client._table(target, sort)
    detail = client.show(target.job)
    outcomes.tell_edits(detail)  # first, since a reader like `head` may end this command
    if not detail.state.finished:
        note(
            f"job {detail.id} has not finished: {detail.tasks.finished:,} of its {detail.tasks.total:,} tasks have"
        )
    (_print_json if as_json else _print_csv if as_csv else _print_table)(columns, rows)
    if (
        not (as_csv or as_json)
        and detail.tasks.succeeded
        and not any(c.source is Source.REPORTED for c in columns)
    ):
        how = (
            "writes a JSON object to the file $ROTA_RESULT"
            if detail.command is not None
            else "returns a number or a dict"
        )
        note(f"to have scores here, a task {how}", label="hint")


def _pages(rows: _Rows) -> Iterator[list[list[Scalar]]]:
    while page := list(islice(rows, _AT_ONCE)):
        yield page


def _print_json(columns: Sequence[Column], rows: _Rows) -> None:
    """A row to a line."""
    separator = b"[\n"
    for page in _pages(rows):
        lines = (msgspec.json.encode(table.as_object(row, columns, for_json=True)) for row in page)
        click.echo(separator + b",\n".join(lines), nl=False)
        separator = b",\n"
    click.echo("[]" if separator == b"[\n" else "\n]")


def _print_csv(columns: Sequence[Column], rows: _Rows) -> None:
    def write(page: Sequence[Sequence[Scalar]]) -> None:
        text = table.as_csv(page)
        click.echo(
            "\n".join(map(plain, text.splitlines())) + "\n" if sys.stdout.isatty() else text.encode(),
            nl=False,
        )

    write([[column.name for column in columns]])
    for page in _pages(rows):
        write(page)


def _print_table(columns: Sequence[Column], rows: _Rows) -> None:
    """A column is as wide as the rows so far need."""
    widths = [0] * len(columns)
    header = [[plain(_HEADERS.get(column.name, column.name)) for column in columns]]
    for page in _pages(rows):
        cells = header + [list(map(_cell, row, columns)) for row in page]
        header = []
        widths = [
            max(width, *map(len, column))
            for width, column in zip(widths, zip(*cells, strict=True), strict=True)
        ]
        click.echo(
            "\n".join("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip() for row in cells)
        )
    if header:
        note("no task matches")


def _cell(value: Scalar, column: Column) -> str:
    if value is None:
        return "" if column.name == "error" else "-"
    if column.name == "elapsed_s":
        return printing.duration(float(value)) or ""
    if column.name == "peak_memory_bytes":
        return printing.size(int(value)) or ""
    return f"{value:.6g}" if type(value) is float and column.source is Source.REPORTED else plain(str(value))
