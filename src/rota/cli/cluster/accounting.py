"""`rota usage` and `rota simulate`."""

import sys
from typing import Any

import click
from msgspec.structs import replace

from rota.cli.arguments import check_names
from rota.cli.printing import json_option, note, print_json, print_table
from rota.client.api.client import Client
from rota.client.api.queues_and_users import GROUPS, grouped_by
from rota.errors import UsageError
from rota.model.cluster.clouds import format_money
from rota.model.cluster.queues import Placement, QueuePolicy
from rota.model.units import format_duration, format_hours
from rota.model.views import UsageRow

_HOURS = ("cpu_hours", "gpu_hours", "memory_gib_hours")
_FIGURES = (
    *("cpu_hours", "gpu_hours", "jobs", "spent"),
    *("memory_gib_hours", "used_cpu_hours", "cpu_efficiency", "memory_efficiency"),
)


@click.command()
@click.option(
    "--by",
    multiple=True,
    metavar="GROUPS",
    help="Any of user, project, queue and node, and one of day, week, month and year.  [default: user]",
)
@click.option(
    "--since", metavar="WHEN", help="A date like 2026-03, or an age.  [default: 30 days before --until]"
)
@click.option("--until", metavar="WHEN", help="A date, which is included, or an age.  [default: now]")
@click.option("--user", "-u", metavar="NAME", help="Only this user's.")
@click.option("--project", metavar="NAME", help="Only this project's.")
@click.option("--queue", metavar="NAME", help="Only this queue's.")
@click.option("--node", metavar="NAME", help="Only this node's.")
@click.option("--csv", "as_csv", is_flag=True, help="Report as CSV.")
@json_option
def usage(by: tuple[str, ...], as_csv: bool, as_json: bool, **filters: Any) -> None:
    """Report CPU, GPU and memory hours, efficiency, and what clouds have cost.

    The hours are those that jobs have held, running ones included. Efficiency is the part of that CPU time which tasks
    used, and their peaks as a part of the memory that they booked.

    \b
        rota usage --by project,month --since 2026 --csv
        rota usage --by node --since 7d
    """
    if as_csv and as_json:
        raise UsageError("give only one of --csv and --json")
    client = Client()
    if not (rows := client.usage(by or "user", **filters)):
        check_names(client, filters)
    groups = grouped_by(by or "user")
    names = ["period"] if groups.difference(GROUPS) else []
    names += [name for name in GROUPS if name in groups]
    if as_json:
        print_json(rows)
    elif as_csv:
        _print_csv(rows, names)
    elif rows:
        _print_table(rows, names)
    else:
        note("nothing ran in that time")


def _print_csv(rows: list[UsageRow], names: list[str]) -> None:
    import csv

    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*names, *_FIGURES])
    for row in rows:
        cells = [row.period if name == "period" else _as_text(getattr(row, name)) for name in names]
        figures = [getattr(row, name) for name in _FIGURES]
        writer.writerow([*cells, *(figure and round(figure, 6) for figure in figures)])


def _print_table(rows: list[UsageRow], names: list[str]) -> None:
    table = [
        [
            *(getattr(row, name) for name in names),
            *(format_hours(getattr(row, name)) for name in _HOURS),
            *(
                None if part is None else f"{part:.0%}"
                for part in (row.cpu_efficiency, row.memory_efficiency)
            ),
            *(row.jobs, format_money(row.spent)),
        ]
        for row in rows
    ]
    spent = sum(row.spent for row in rows)
    if len(rows) > 1:
        totals = [format_hours(sum(getattr(row, name) for row in rows)) for name in _HOURS]
        table.append(["total", *[""] * (len(names) - 1), *totals, "", "", "", format_money(spent)])
    header = ("CPU HOURS", "GPU HOURS", "GIB HOURS", "CPU EFFICIENCY", "MEMORY EFFICIENCY", "JOBS", "SPENT")
    print_table([[*map(str.upper, names), *header], *table], hidden=() if spent else ("SPENT",))


def _as_text(name: str | None) -> str | None:
    """A spreadsheet would run =cmd, and would make a number of 1e5 or a date of 3-4, quoted or not."""
    return name if not name or name[:1].isalpha() or name.startswith("_") else f"'{name}"


@click.command()
@click.argument("trace", required=False, type=click.Path(readable=False))
@click.option(
    "--history", is_flag=True, help="Replay this cluster's finished jobs on today's nodes, not a TRACE."
)
@click.option(
    "--policy",
    type=click.Choice([p.value for p in QueuePolicy], False),
    help="[default: fair; with --history, each queue's own]",
)
@click.option("--placement", type=click.Choice([p.value for p in Placement], False), help="With --history.")
@click.option("--since", metavar="WHEN", help="With --history: from this date or age on.")
@click.option(
    "--cpus", type=int, metavar="N", help="The size of the TRACE's machine.  [default: its MaxProcs]"
)
@click.option("--nodes", type=int, metavar="N", help="Divide those CPUs among this many nodes.  [default: 1]")
@json_option
def simulate(
    trace: str | None,
    history: bool,
    since: str | None,
    cpus: int | None,
    nodes: int | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Try a policy on a recorded workload.

    This uses the server's own scheduler. TRACE is in Standard Workload Format, plain or gzipped. The policy never
    sees a run time before the job ends.

    \b
        rota simulate KTH-SP2-1996.swf --policy easy
        rota simulate --history --since 30d --policy fifo
    """
    import dataclasses

    from rota.simulator import replay, traces

    if history == (trace is not None):
        raise UsageError("give either a trace or --history")
    if (history and (cpus, nodes) != (None, None)) or (since and not history):
        raise UsageError("--cpus and --nodes go with a trace, and --since with --history")
    if trace is None:
        setting, jobs, left_out = Client()._history(since)
        tuning = {"half_life_s": setting.half_life_s, "overdue_after_s": setting.overdue_after_s}
        workload = replay.Workload(
            jobs, setting.nodes, setting.queues, setting.users, left_out, tuning, setting.projects
        )
    else:
        workload = traces.read(trace, cpus, 1 if nodes is None else nodes)
    kinds = {"policy": QueuePolicy, "placement": Placement}
    changes = {name: kinds[name](value) for name, value in chosen.items() if value}
    result = replay.replay(
        dataclasses.replace(workload, queues=[replace(q, **changes) for q in workload.queues])
    )
    if as_json:
        print_json(result)
        return
    print_table(
        [
            (
                "Jobs",
                f"{result.jobs:,}"
                + (f", and {result.left_out:,} that never ran or do not fit" if result.left_out else ""),
            ),
            ("Mean wait", format_duration(result.mean_wait_s)),
            ("Longest wait", format_duration(result.max_wait_s)),
            ("Mean bounded slowdown", f"{result.mean_bounded_slowdown:.1f}"),
            ("Utilisation", f"{result.utilisation:.0%}"),
        ]
    )
