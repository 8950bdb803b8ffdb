"""`rota nodes maintain` and `rota nodes windows`."""

import click

from rota.cli.printing import json_option, moment, note, print_json, print_table, report
from rota.client.api.client import Client
from rota.errors import UsageError
from rota.model.cluster.windows import WindowView
from rota.model.text import listed
from rota.model.units import counted, format_duration

reason_option = click.option("--reason", metavar="TEXT", help="Why. Everyone sees it beside the node.")


@click.command()
@click.argument("names", metavar="NODE...", nargs=-1, required=True)
@click.option("--start", metavar="TIME", help="Like '2027-01-09 08:00', 'saturday 8am', 2h or now.")
@click.option("--duration", metavar="DURATION", help="How long it lasts, like 4h.")
@reason_option
@click.option("--cancel", is_flag=True, help="Cancel their window, or end it. --start chooses among several.")
@click.option("--all", "every", is_flag=True, help="With --cancel: all their windows.")
@json_option
def maintain(
    names: tuple[str, ...],
    start: str | None,
    duration: str | None,
    reason: str | None,
    cancel: bool,
    every: bool,
    as_json: bool,
) -> None:
    """Keep these nodes free of tasks for a time.

    No task starts that would run into the window, and none is stopped. Afterwards the nodes take tasks again.
    """
    if cancel:
        if duration is not None or reason is not None:
            raise UsageError("--cancel takes no --duration or --reason", "--start chooses the window")
        cancelled = Client().cancel_maintenance(names, start=start, all=every)
        report(cancelled, f"cancelled {'; '.join(map(_describe, cancelled))}", as_json)
        return
    if every:
        raise UsageError("--all goes only with --cancel", "'*' names every node")
    if start is None or duration is None:
        raise UsageError("a window needs --start and --duration", "like --start 'saturday 8am' --duration 4h")
    window = Client().maintain(names, start=start, duration=duration, reason=reason)
    report(window, f"planned {_describe(window)}", as_json)
    if window.overruns and not as_json:
        _print_overruns(window)


@click.command()
@json_option
def windows(as_json: bool) -> None:
    """List the maintenance windows, and the tasks that may run into them."""
    found = Client().windows()
    if as_json:
        print_json(found)
    elif found:
        print_table([("START", "END", "DURATION", "NODES", "REASON"), *map(_row, found)])
        for window in found:
            if window.overruns:
                _print_overruns(window)
    else:
        note("no maintenance is planned; `rota nodes maintain` plans some")


def _row(window: WindowView) -> tuple[object, ...]:
    length = format_duration(window.ends_at - window.starts_at)
    return (
        moment(window.starts_at),
        moment(window.ends_at),
        length,
        listed(window.nodes, most=8),
        window.reason,
    )


def _describe(window: WindowView) -> str:
    return (
        f"maintenance of {listed(window.nodes)} from {moment(window.starts_at)} to {moment(window.ends_at)}"
    )


def _print_overruns(window: WindowView) -> None:
    note(f"{counted(window.overrun_count, 'task')} may still run at {moment(window.starts_at)}:")
    rows = [
        (f"{task.job}.{task.task}", task.owner, task.node, moment(task.stops_at) or "none")
        for task in window.overruns
    ]
    print_table([("TASK", "OWNER", "NODE", "TIME LIMIT"), *rows], err=True)
    note("the window stops none; `rota requeue TASK` queues one again", label="hint")


COMMANDS = maintain, windows
