"""`rota setup head` and `rota setup node`."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from rota.cli.cluster import daemons, systemd_units
from rota.cli.printing import note
from rota.cli.setup import services
from rota.cli.setup.plan import FAMILIES, Plan
from rota.cli.setup.services import Service
from rota.client import site
from rota.errors import RefusedError, UsageError

F = TypeVar("F", bound=Callable[..., Any])
_HOME = Path("/var/lib/rota")
_JOINING_S = 10


def _options_of(daemon: click.Command) -> list[click.Parameter]:
    """Those that make sense in a unit."""
    options = (each for each in daemon.params if isinstance(each, click.Option))
    return [each for each in options if not each.hidden and each.name not in ("print_unit", "lease")]


def _common_options(command: F) -> F:
    options = [
        click.option(
            "--home",
            type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
            envvar="ROTA_HOME",
            help=f"Where to keep the state.  [default: where it is, or {_HOME}]",
        ),
        click.option(
            "--bin-dir",
            type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
            default="/usr/local/bin",
            show_default=True,
            help="Where `rota` and the stand-ins go.",
        ),
        click.option(
            "--stand-ins",
            multiple=True,
            type=click.Choice([*FAMILIES, "all", "none"], case_sensitive=False),
            help="Whose commands to stand in for.  [default: each scheduler that is not installed]",
        ),
        click.option("--reset", is_flag=True, help="Drop the options that an earlier run was given."),
        click.option("--dry-run", is_flag=True, help="Only show what would be written."),
        click.option("--yes", "-y", is_flag=True, help="Do not ask."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group()
def setup() -> None:
    """Make this machine a head node or a compute node.

    Each shows what it will write, and asks. Run it again to change an option, or after moving rota; that stops
    no task.

    \b
        sudo rota setup head
        sudo rota setup node TOKEN
    """


@setup.command(params=[*_options_of(daemons.server), *_options_of(daemons.agent)])
@click.option("--compute", is_flag=True, help="Also run tasks here. Any of the agent's options implies it.")
@_common_options
def head(compute: bool, **given: Any) -> None:
    """Run the server here, for all of this machine's accounts.

    It listens on :7682 unless --listen says otherwise, and prints the command for the compute nodes.
    """
    named = site.site_server()
    if named and not os.path.isabs(named):
        raise RefusedError(
            f"this machine belongs to the cluster at {named}",
            f"if it has left, take that out of {site.SITE_SETTINGS}",
        )
    home = _choose_home(given["home"], "server")
    if named and Path(named).resolve() != home:
        raise RefusedError(
            f"{site.SITE_SETTINGS} says that this machine's cluster is in {named}, not in {home}",
            "leave out --home and ROTA_HOME, or change that file",
        )
    server = _service(daemons.server, home, given)
    server.values["listen"] = server.values["listen"] or ":7682"
    site.check_listen(server.values["listen"])
    daemons.port_options(server.values)
    wanted = [server]
    if compute or _chosen(daemons.agent, given) or services.installed("agent"):
        wanted.append(_service(daemons.agent, home, given))
        _node_name(wanted[-1])
    plan, changed = _plan(wanted, str(home), given)
    if not _agreed(plan, wanted, given):
        return
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    plan.write()
    _start(wanted, changed)
    token = services.join_token(server)
    click.echo("\nOn each compute node, within 24 hours:")
    click.echo(f"    sudo {_rota()} setup node {token}")


@setup.command(params=_options_of(daemons.agent))
@click.argument("token", required=False)
@_common_options
def node(token: str | None, **given: Any) -> None:
    """Join this machine to a cluster, for all of its accounts.

    TOKEN is from `rota setup head` or `rota nodes token --everyone`, and is needed only once. - reads it from
    stdin, which keeps it out of `ps`.
    """
    from rota.agent import main

    named = site.site_server()
    if named and os.path.isabs(named):
        raise RefusedError("this machine is a head node", "`rota setup head --compute` runs tasks here too")
    if token == "-" and not (given["yes"] or given["dry_run"]):
        raise UsageError("with the token on stdin, nothing can be asked", "add --yes or --dry-run")
    token = daemons.read_token(token)
    home = _choose_home(given["home"], "agent")
    agent = _service(daemons.agent, home, given)
    name = _node_name(agent)
    if token:
        main.check_in_no_other_cluster(home, name, token)
    server = site.server_of(token) if token else main.joined_server(home, name)
    if not server:
        raise UsageError(f"{name} has joined no cluster yet", "give the TOKEN that `rota setup head` prints")
    plan, changed = _plan([agent], server, given)
    if not _agreed(plan, [agent], given):
        return
    # First, so that a bad token leaves the machine as it was.
    joined = main.join(home, name, token, _JOINING_S)
    assert joined
    plan.write()
    _start([agent], [agent] if token else changed)
    click.echo(f"\n{joined.name} has joined the cluster at {server}, and runs {joined.whose} jobs.")


def _choose_home(given: Path | None, daemon: str) -> Path:
    """Another than before would begin a new cluster, or a new node."""
    unit = services.installed(daemon)
    return given or (unit and unit.home) or site.home_in_use() or _HOME


def _chosen(daemon: click.Command, given: dict[str, Any]) -> dict[str, Any]:
    source = click.get_current_context().get_parameter_source
    names = (option.name or "" for option in _options_of(daemon))
    return {name: given[name] for name in names if source(name) is ParameterSource.COMMANDLINE}


def _service(daemon: click.Command, home: Path, given: dict[str, Any]) -> Service:
    """With the options of its unit, where they are not given anew."""
    unit = None if given["reset"] else services.installed(daemon.name or "")
    earlier = daemon.make_context(daemon.name, unit.arguments if unit else []).params
    return Service(daemon, home, earlier | _chosen(daemon, given))


def _node_name(agent: Service) -> str:
    """This also checks the options."""
    from rota.agent import main

    return main.check(daemons.agent_options(agent.values))


def _plan(wanted: list[Service], server: str, given: dict[str, Any]) -> tuple[Plan, list[Service]]:
    """With the services whose units change."""
    plan = Plan(given["bin_dir"])
    changed = []
    for service in wanted:
        text = systemd_units.unit(service.daemon, str(service.home), service.argv)
        hint = f"move it away, and give its ROTA_HOME as --home; `systemctl edit {service.name}` keeps changes apart"
        if plan.add(services.unit_path(service.daemon), text, hint).changes:
            changed.append(service)
    plan.name_server(server)
    plan.add_rota()
    plan.add_stand_ins(given["stand_ins"])
    if personal := site.personal_home():
        plan.notes.append(
            f"you have a personal cluster here, and what was set in it does not carry over; "
            f"`ROTA_HOME={personal} rota down` stops it"
        )
    if owner := site.other_owner():
        plan.notes.append(f"{owner[0]} owns {owner[1]}, and so can change what the services run as root")
    return plan, changed


def _agreed(plan: Plan, wanted: list[Service], given: dict[str, Any]) -> bool:
    if os.geteuid() == 0:
        _check_machine(wanted)
    elif not given["dry_run"]:
        raise RefusedError(
            "only root can set a machine up for all its accounts",
            f"run it with `sudo {_rota()}`; `rota {wanted[0].daemon} --print-unit` gives a unit of your own",
        )
    plan.show()
    if services.has_systemd():
        click.echo(f"enable and start {' and '.join(service.name for service in wanted)}")
    for text in plan.notes:
        note(text)
    if given["dry_run"]:
        return False
    if not given["yes"]:
        _ask()
    os.umask(0o022)  # every account must be able to read what is written
    return True


def _check_machine(wanted: list[Service]) -> None:
    if why := site.why_others_cannot_run():
        raise RefusedError(
            f"other accounts cannot run this installation of rota: {why}",
            "install it where all can read it, as in a virtual environment /opt/rota of the system's Python",
        )
    if services.has_systemd():
        for service in wanted:
            service.check_not_run_by_hand()


def _ask() -> None:
    try:
        is_agreed = click.confirm("Go ahead?", err=True)
    except click.Abort:
        click.echo(err=True)
        is_agreed = False
    if not is_agreed:
        raise RefusedError("nothing was changed", None if sys.stdin.isatty() else "--yes goes ahead unasked")


def _start(wanted: list[Service], changed: list[Service]) -> None:
    if services.has_systemd():
        for service in wanted:
            service.start(anew=service in changed)
        return
    outdated = [pid for service in changed if (pid := service.pid)]
    due = [service for service in wanted if not service.pid or service in changed]
    if due:
        click.echo("\nsystemd does not run here, so nothing is started.")
    if outdated:
        click.echo("As root, stop what runs with the old options, just this once:")
    for pid in outdated:
        click.echo(f"    kill {pid}; while [ -e /proc/{pid} ]; do sleep 0.1; done")
    if due:
        click.echo("As root, run this now and at each boot:")
    for service in due:
        service.make_log()
        click.echo(f"    {service.by_hand()}")


def _rota() -> str:
    """By its path, since it is not yet on a bare machine's PATH, and seldom on sudo's."""
    script = Path(sys.executable).with_name("rota")
    return shlex.join([str(script)] if script.exists() else [sys.executable, "-m", "rota"])
