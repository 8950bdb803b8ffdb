"""`rota nodes` and its subcommands."""

import time
from collections import defaultdict

import click

from rota.cli.cluster import maintenance, ssh_hosts
from rota.cli.printing import json_option, note, print_json, print_table, report, size
from rota.client.api.change_options import says_none
from rota.client.api.client import Client
from rota.errors import UsageError
from rota.model.cluster.nodes import parse_label
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.text import listed
from rota.model.units import counted, format_duration, format_gpus, format_size
from rota.model.views import NodeView

_NOTABLE_SKEW_S = 2
_names = click.argument("names", metavar="NODE...", nargs=-1, required=True)


def _count_or_none(text: str) -> int:
    return 0 if says_none(text) else click.INT(text)


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def nodes(context: click.Context, as_json: bool) -> None:
    """List the nodes; the subcommands change them.

    A NODE is a name, or a pattern like 'ws[01-40]' or 'gpu*'. LOAD is the CPUs that other programs use.
    """
    if context.invoked_subcommand:
        return
    found = Client().nodes()
    if as_json:
        print_json(found)
    elif found:
        header = ("NAME", "QUEUE", "STATE", "CPUS", "MEMORY", "GPUS", "DISK", "HELD BY")
        shown = {
            "QUEUE": any(node.queues != (DEFAULT_QUEUE,) for node in found),
            "GPUS": any(node.gpus for node in found),
            "DISK": any(node.disk_bytes for node in found),
            "CONTAINERS": any(node.container_runtimes for node in found),
        }
        print_table(
            [(*header, "LOAD", "FREE DISK", "LIMITS BY", "CONTAINERS", "LABELS", "NOTE"), *map(_row, found)],
            hidden=[name for name, matters in shown.items() if not matters],
        )
    else:
        note("no node has joined; `rota agent` starts one")


def _row(node: NodeView) -> tuple[object, ...]:
    wall = time.time()
    skew_s = node.clock_skew_s or 0
    notes = [
        node.message,
        next((each.describe(wall) for each in node.windows if wall < each.starts_at), None),
        abs(skew_s) > _NOTABLE_SKEW_S
        and f"clock {format_duration(abs(skew_s))} {'ahead' if skew_s > 0 else 'behind'}",
        f"for job {node.job}" if node.job else node.pool and f"pool {node.pool}",
        node.ends_at and f"ends in {format_duration(max(round(node.ends_at - wall), 0))}",
        node.shell_cpus and f"keeps {counted(node.shell_cpus, 'CPU')} for shells",
        f"only {node.owner}'s jobs" if node.owner else not node.isolated and "users are not isolated",
        (outside := sum(gpu.busy_outside for gpu in node.gpus))
        and f"other programs use {format_gpus(outside)}",
    ]
    return (
        node.name,
        ",".join(node.queues),
        node.state,
        f"{node.cpus_used}/{node.cpus}",
        f"{format_size(node.memory_used_bytes)}/{format_size(node.memory_bytes)}",
        f"{sum(gpu.used for gpu in node.gpus):g}/{len(node.gpus)}" if node.gpus else None,
        f"{format_size(node.disk_used_bytes)}/{format_size(node.disk_bytes)}" if node.disk_bytes else None,
        ",".join(f"{user}:{cpus}" for user, cpus in node.held_by.items()) or None,
        None if node.load is None else f"{node.load:.1f}",
        size(node.free_disk_bytes),
        node.enforcement,
        ",".join(node.container_runtimes) or None,
        ",".join(f"{key}={value}" if value else key for key, value in node.labels.items()),
        "; ".join(text for text in notes if text),
    )


def _report(verb: str, names: list[str], as_json: bool) -> None:
    report(names, f"{verb} {', '.join(names)}", as_json)


@nodes.command()
@_names
@click.option("--now", is_flag=True, help="Also stop the tasks that run there, and queue them again.")
@maintenance.reason_option
@json_option
def drain(names: tuple[str, ...], now: bool, reason: str | None, as_json: bool) -> None:
    """Start no more tasks on these nodes."""
    _report("draining", Client().drain(names, now=now, reason=reason), as_json)


@nodes.command()
@_names
@json_option
def resume(names: tuple[str, ...], as_json: bool) -> None:
    """Use drained or quarantined nodes again."""
    client = Client()
    resumed = client.resume(names)
    _report("resumed", resumed, as_json)
    still_out = defaultdict[str, list[str]](list)
    for node in client.nodes():
        if node.message and node.state in ("benched", "draining", "maintenance") and node.name in resumed:
            still_out[node.message].append(node.name)
    for message, out in still_out.items():
        note(f"{listed(out)}: still {message}")


@nodes.command("set")
@_names
@click.option("--cpus", type=int, metavar="N", help="Use this many CPUs; 0 goes back to the agent's number.")
@click.option("--label", multiple=True, metavar="KEY[=VALUE]", help="Add a label. May be repeated.")
@click.option(
    "--queue",
    multiple=True,
    metavar="NAME[,NAME...]",
    help="Put them in just these. Running tasks finish first.",
)
@click.option(
    "--shell-cpus", type=_count_or_none, metavar="N", help="Keep this many CPUs of each for `rota shell`."
)
@click.option("--unlabel", multiple=True, metavar="KEY", help="Remove a label. May be repeated.")
@json_option
def set_(
    names: tuple[str, ...],
    cpus: int | None,
    label: tuple[str, ...],
    unlabel: tuple[str, ...],
    queue: tuple[str, ...],
    shell_cpus: int | None,
    as_json: bool,
) -> None:
    """Change the CPUs, labels or queues of nodes. This lasts across restarts."""
    if cpus is None and shell_cpus is None and not queue and not label and not unlabel:
        raise UsageError(
            "there is nothing to set", "give --cpus, --queue, --shell-cpus, --label or --unlabel"
        )
    labels: dict[str, str | None] = {**dict.fromkeys(unlabel), **dict(map(parse_label, label))}
    changed = Client().set_nodes(names, cpus=cpus, labels=labels, queue=queue or None, shell_cpus=shell_cpus)
    _report("changed", changed, as_json)


@nodes.command()
@_names
@json_option
def rm(names: tuple[str, ...], as_json: bool) -> None:
    """Remove nodes, and revoke their credentials."""
    _report("removed", Client().remove_nodes(names), as_json)


@nodes.command()
@click.option(
    "--expires", default="24h", metavar="DURATION", show_default=True, help="How long it can be used to join."
)
@click.option(
    "--everyone", is_flag=True, help="Let the nodes run every user's jobs, not only yours. For admins."
)
def token(expires: str, everyone: bool) -> None:
    """Print a token with which `rota agent TOKEN` joins."""
    click.echo(Client().join_token(expires=expires, everyone=everyone))
    if not everyone:
        note("a node that joins with this runs only your own jobs; an admin's --everyone is for a shared one")


for command in (*maintenance.COMMANDS, *ssh_hosts.COMMANDS):
    nodes.add_command(command)
