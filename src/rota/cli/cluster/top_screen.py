"""What `rota top` shows. Users' text goes in as `Text`, so that nothing in it is markup."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rota.model.dashboard_views import Amounts, Curves, Overview, RunningTask
from rota.model.results import summaries
from rota.model.results.table import describe
from rota.model.text import listed, plain
from rota.model.units import format_duration, format_roughly, format_size

_BLOCKS = " ▁▂▃▄▅▆▇█"
_COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "red")
_BAR = 20
_JOBS = 5
_NODE_NOTES = 3


class Sight(NamedTuple):
    overview: Overview
    curves: Curves
    tasks: list[RunningTask]


def render(sight: Sight, width: int, height: int | None = None, chosen: int | None = None) -> RenderableType:
    """`chosen` is an index in the running tasks. With no height, all is shown."""
    seen = sight.overview
    most = _JOBS if height is None or height < 40 else 2 * _JOBS
    colours = {user: _COLOURS[index % len(_COLOURS)] for index, user in enumerate(sorted(seen.held))}
    nodes = (
        ", ".join(f"{count:,} {state}" for state, count in seen.nodes.items())
        or "none; `rota agent` starts one"
    )
    jobs = (
        ", ".join(f"{count:,} {state}" for state, count in seen.jobs.items() if count)
        or "none; `rota run` starts one"
    )
    lines: list[Text] = [Text(f"Nodes   {nodes}")]
    for note in seen.node_notes[: _NODE_NOTES if height else None]:
        lines.append(Text(plain(f"        {listed(note.nodes, note.count, most=3)}: {note.message}"), "dim"))
    lines.append(Text(f"Jobs    {jobs}"))
    for title, name in zip(("CPUs", "Memory", "GPUs"), Amounts.__struct_fields__, strict=True):
        if getattr(seen.capacity, name):
            lines.append(_gauge(sight, title, name, colours, width))
    if colours:
        users = (Text(f"{plain(user)} {seen.held[user].cpus:g}", colour) for user, colour in colours.items())
        lines.append(Text("Users   ") + Text("  ").join(users))
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    running = [
        (
            job.id,
            job.name,
            job.owner,
            summaries.of_counts(job.tasks),
            job.remaining_s and format_duration(job.remaining_s),
        )
        for job in seen.running[: most if height is None or height >= 30 else 2]
    ]
    waiting = [(job.id, job.name, job.owner, job.message) for job in seen.waiting[:most]]
    tables: list[tuple[Sequence[object], Table]] = [
        (rows, _table(header, rows))
        for header, rows in (("RUNNING NAME OWNER TASKS LEFT", running), ("WAITING NAME OWNER WHY", waiting))
        if rows
    ]
    task_rows = (
        max(height - len(lines) - sum(len(rows) + 2 for rows, _ in tables) - 3, 1)
        if height
        else len(sight.tasks)
    )
    first = max((chosen or 0) - task_rows + 1, 0)
    rows = [
        (
            f"{t.job}.{t.task}",
            f"{t.name} {describe(t.parameters)[:60]}".rstrip(),
            t.owner,
            t.node,
            t.cpus,
            t.gpus and f"{t.gpus:g}",
            _age(t),
        )
        for t in sight.tasks[first : first + task_rows]
    ]
    if rows:
        tables.append(
            (
                rows,
                _table(
                    "TASK NAME OWNER NODE CPUS GPUS TIME", rows, None if chosen is None else chosen - first
                ),
            )
        )
    return Group(*lines, *(part for _, table in tables for part in (Text(), table)))


def _age(task: RunningTask) -> str:
    return format_roughly(time.time() - task.started_at)


def _gauge(sight: Sight, title: str, name: str, colours: dict[str, str], width: int) -> Text:
    """Now, by user, and then the last hour."""
    whole = getattr(sight.overview.capacity, name)
    line = Text(f"{title:8}")
    used = 0.0
    for user, colour in colours.items():
        before = used
        used += getattr(sight.overview.held[user], name)
        line.append("█" * (min(round(_BAR * used / whole), _BAR) - round(_BAR * before / whole)), colour)
    line.append("·" * (8 + _BAR - len(line)), "dim")
    amounts = (format_size(int(each)) if name == "memory_bytes" else f"{each:g}" for each in (used, whole))
    line.append(f" {' of '.join(amounts):17}")
    totals = [
        sum(values) for values in zip(*(getattr(curve, name) for curve in sight.curves.curves), strict=True)
    ]
    if totals and (cells := min(width - len(line) - 10, 60)) > 0:
        parts = (totals[len(totals) * n // cells : len(totals) * (n + 1) // cells] for n in range(cells))
        line.append("".join(_BLOCKS[min(round(8 * max(part) / whole), 8)] for part in parts), "cyan")
        line.append(" last hour", "dim")
    return line


def _table(header: str, rows: Iterable[Sequence[object]], chosen: int | None = None) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold", expand=False)
    for title in header.split():
        is_long = title in ("WHY", "TASKS")
        table.add_column(title, no_wrap=not is_long, max_width=None if is_long else 24)
    for index, row in enumerate(rows):
        cells = (Text(plain(str(cell or "-")), no_wrap=True, overflow="ellipsis") for cell in row)
        table.add_row(*cells, style="reverse" if index == chosen else None)
    return table
