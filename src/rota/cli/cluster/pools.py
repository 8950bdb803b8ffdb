"""`rota pools` and its subcommands."""

import contextlib
import sys
import time
from collections import Counter

import click

from rota.cli.cluster.pools_import import import_
from rota.cli.printing import json_option, note, print_json, print_table, report, size
from rota.client.api.client import Client
from rota.client.api.pools import parse_settings
from rota.errors import NotFoundError
from rota.model.cluster.clouds import format_money
from rota.model.cluster.pools import COMING, Stage
from rota.model.text import plain
from rota.model.units import counted, format_duration, format_gpus, format_roughly
from rota.model.views import MachineView, PoolView

_OF_CLOUDS = ("USER", "BOOTED AS", "SPENT")
_name = click.argument("name")


@click.group(invoke_without_command=True)
@click.option("--machines", is_flag=True, help="List each machine instead.")
@json_option
@click.pass_context
def pools(context: click.Context, machines: bool, as_json: bool) -> None:
    """List the pools; the subcommands change them.

    A pool asks an engine such as Slurm for machines while jobs wait, and gives them back when they are idle.
    """
    if context.invoked_subcommand:
        return
    found = Client().pools()
    if as_json:
        print_json([machine for pool in found for machine in pool.machines] if machines else found)
    elif not found:
        note("there are no pools; `rota pools add`, or [pools.NAME] in rota.toml, makes one")
    elif machines:
        header = ("NAME", "STAGE", "FOR", "ENGINE'S ID", "USER", "BOOTED AS", "NOTE")
        _print([header, *(_machine_row(machine) for pool in found for machine in pool.machines)])
    else:
        settings = ("NAME", "KIND", "QUEUE", "PRIORITY", "STATE", "MACHINE")
        _print([(*settings, "UP", "STARTING", "LEAVING", "MOST", "SPENT", "NOTE"), *map(_row, found)])


def _print(rows: list[tuple[object, ...]]) -> None:
    """Without the columns that only clouds fill, if there is none."""
    columns = (column for column in zip(*rows, strict=True) if column[0] not in _OF_CLOUDS or any(column[1:]))
    print_table(list(zip(*columns, strict=True)))


def _machine_row(machine: MachineView) -> tuple[object, ...]:
    lasted = format_duration(max(round(time.time() - machine.since), 0))
    said = machine.cannot_stop or machine.failure or machine.message
    return (
        machine.node,
        machine.stage,
        lasted,
        machine.engine_id,
        machine.user,
        machine.shape and str(machine.shape),
        said,
    )


def _row(pool: PoolView) -> tuple[object, ...]:
    spec = pool.spec
    stages = Counter(machine.stage for machine in pool.machines)
    spent = None
    shape = [
        spec.cpus and counted(spec.cpus, "CPU"),
        size(spec.memory_bytes),
        spec.gpus and format_gpus(spec.gpus),
        spec.disk_bytes and f"{size(spec.disk_bytes)} of disk",
    ]
    if cloud := spec.cloud:
        shape = [cloud.types[0].name if len(cloud.types) == 1 else counted(len(cloud.types), "type")]
        if cloud.types[0].price is not None or pool.spent:
            spent = format_money(pool.spent) + (
                "" if cloud.budget is None else f" of {format_money(cloud.budget)}"
            )
    return (
        *(spec.name, spec.kind, "HTCondor" if spec.demand else spec.queue, spec.priority, pool.state),
        ", ".join(part for part in shape if part) or None,
        pool.nodes if spec.is_standing else stages[Stage.UP],
        sum(stages[stage] for stage in COMING),
        stages[Stage.DRAINING] + stages[Stage.STOPPING],
        None if spec.is_standing else spec.max_machines,
        spent,
        "" if pool.state == "ready" else pool.message,
    )


@pools.command()
@click.argument("subject", metavar="[IMAGE]", required=False)
@click.option("--pool", metavar="NAME", help="Only this cloud's.")
@click.option("--clear", is_flag=True, help="Lift them.")
@json_option
def bans(subject: str | None, pool: str | None, clear: bool, as_json: bool) -> None:
    """List the images and instance types that clouds do not boot for now, because they have failed."""
    client = Client()
    if clear:
        if not (lifted := client.clear_bans(pool, subject)) and subject:
            raise NotFoundError(f"there is no ban of {subject[:100]}", "`rota pools bans` lists them")
        report(lifted, f"lifted {counted(len(lifted), 'ban')}", as_json)
        return
    found = client.bans(pool, subject)
    if as_json:
        print_json(found)
    elif not found:
        note("there are no bans")
    else:
        rows = [
            (
                ban.pool,
                ban.subject,
                ban.failures,
                format_roughly(ban.until - time.time()),
                ban.why,
            )
            for ban in found
        ]
        print_table([("POOL", "NOT BOOTED", "FAILURES", "FOR", "WHY"), *rows])


@pools.command()
@_name
@click.argument("settings", metavar="KEY=VALUE...", nargs=-1, required=True)
@json_option
def add(name: str, settings: tuple[str, ...], as_json: bool) -> None:
    """Add a pool, or replace the settings of one that was added so. They are those of rota.toml.

    \b
        rota pools add hpc kind=slurm partition=long cpus=32 max_machines=4 'setup=module load R'
    """
    client = Client()
    parsed = parse_settings(list(settings))
    verb = "replaced" if any(pool.spec.name == name for pool in client.pools()) else "added"
    pool = client.add_pool(name, **parsed)
    report(
        pool,
        f"{verb} pool {name}" + (f"; `rota pools test {name}` tries it" if not pool.spec.is_standing else ""),
        as_json,
    )


@pools.command()
@_name
@json_option
def rm(name: str, as_json: bool) -> None:
    """Remove a pool. Its machines finish their tasks first."""
    Client().remove_pool(name)
    report(name, f"removed pool {name}", as_json)


@pools.command()
@_name
@json_option
def pause(name: str, as_json: bool) -> None:
    """Start no more machines."""
    report(Client().pause_pool(name), f"paused pool {name}", as_json)


@pools.command()
@_name
@json_option
def resume(name: str, as_json: bool) -> None:
    """End a pause, also one after failures."""
    report(Client().resume_pool(name), f"resumed pool {name}", as_json)


@pools.command()
@json_option
def reload(as_json: bool) -> None:
    """Read the pools in rota.toml again. One that is no longer there drains."""
    found = Client().reload_pools()
    in_file = sum(pool.in_file and pool.state != "removed" for pool in found)
    report(found, f"rota.toml has {counted(in_file, 'pool')}", as_json)


@pools.command()
@_name
@json_option
def test(name: str, as_json: bool) -> None:
    """Start one machine, run a task on it and give it back, and say which step fails."""
    steps = []
    with contextlib.closing(Client().test_pool(name)) as trial:
        for step in trial:
            if step.passed is None:
                note(f"waiting at {step.name}: {step.message}")
                continue
            steps.append(step)
            if not as_json:
                click.echo(
                    f"{step.name:8}{'ok' if step.passed else 'FAILED':8}{plain(step.message)}".rstrip()
                )
    if as_json:
        print_json([step._asdict() for step in steps])
    sys.exit(int(not all(step.passed for step in steps)))


pools.add_command(import_)
