"""`rota server`, `agent`, `login` and `down`."""

import faulthandler
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from rota.cli.printing import json_option, note, print_json, print_table
from rota.client.api.client import Client
from rota.client.transport import logins
from rota.errors import UsageError
from rota.model.cluster.nodes import Tolerance, parse_label
from rota.model.units import counted, parse_duration, parse_load, parse_size

if TYPE_CHECKING:
    from rota.agent.options import Options
    from rota.server.net import tls_port

_EXIT_S = 15

_print_unit = click.option(
    "--print-unit", is_flag=True, help="Print a systemd unit for this command instead."
)


def _show_unit(daemon: str) -> None:
    from rota.cli.cluster import systemd_units

    click.echo(
        systemd_units.for_current_command(daemon, logins.home_path(of_node=daemon == "agent")), nl=False
    )


def read_token(token: str | None) -> str | None:
    return sys.stdin.read(10_000) or "nothing" if token == "-" else token


def port_options(given: dict[str, Any]) -> "tls_port.Options | None":
    """From the options of `rota server`."""
    from rota.server.net import tls_port

    if given["listen"] is None and any(given[name] for name in ("advertise", "announce", "cert", "key")):
        raise UsageError("--advertise, --announce, --cert and --key need --listen")
    if given["key"] and not given["cert"]:
        raise UsageError("--key needs --cert")
    if given["listen"] is None:
        return None
    options = tls_port.Options(
        given["listen"], given["advertise"], given["announce"], given["cert"], given["key"]
    )
    options.check()
    return options


def agent_options(given: dict[str, Any]) -> "Options":
    from rota.agent.options import Options

    return Options(
        name=given["name"],
        cpus=given["cpus"],
        memory_bytes=given["mem"] and parse_size(given["mem"]),
        gpus=given["gpus"],
        gpu_memory_bytes=parse_size(given["gpu_mem"]) if given["gpu_mem"] is not None else None,
        labels=dict(map(parse_label, given["label"])),
        tolerance=Tolerance(given["max_load"] and parse_load(given["max_load"])),
        scratch=given["scratch"],
        disk_bytes=parse_size(given["disk"]) if given["disk"] is not None else None,
        health_check=given["health_check"],
        max_transfer_bytes=given["max_transfer"] and parse_size(given["max_transfer"]),
        keeps_files=given["allow_keep"],
        use_cgroups=not given["no_cgroups"],
        allowed_accounts=given["allow_account"],
        makes_accounts=given["make_accounts"],
        spot_metadata_url=given["spot_metadata"],
    )


@click.command()
@click.option(
    "--listen", metavar="HOST:PORT", help="Open a TLS port for other machines; :7682 is every address."
)
@click.option(
    "--advertise", multiple=True, metavar="HOST:PORT", help="The address that others use, behind NAT."
)
@click.option(
    "--announce", is_flag=True, help="Let agents find the server by mDNS, also if its address changes."
)
@click.option("--cert", type=click.Path(), help="A certificate to use, not one of rota's own making.")
@click.option("--key", type=click.Path(), help="Its private key, if that is in another file.")
@_print_unit
def server(print_unit: bool, **given: Any) -> None:
    """Run the server in the foreground.

    Its state is in ROTA_HOME, where this machine's agents and accounts find it. It takes over from a personal
    server. With --listen it prints the command with which other machines join.
    """
    from rota.cli.cluster import systemd_units
    from rota.server import main

    options = port_options(given)

    def invite(token: str) -> None:
        if os.getuid() != 0:
            note("for the next 24 hours, this joins a machine to run only your jobs")
            note("`rota nodes token --everyone` makes a token for everyone's", label="hint")
        elif systemd_units.prints_to_journal():  # which others than root may read
            note("`rota nodes token --everyone` makes the token with which a machine joins")
            return
        else:
            note("for the next 24 hours, this joins a machine; run as root there, it runs everyone's jobs")
        click.echo(f"rota agent {token}")

    if print_unit:
        _show_unit("server")
    else:
        main.run(options, invite)


@click.command()
@click.argument("token", required=False)
@click.option("--name", help="The node's name.  [default: the host's]")
@click.option("--cpus", type=int, metavar="N", help="CPUs to offer; -2 leaves two free.  [default: all]")
@click.option("--mem", metavar="SIZE", help="Memory to offer.  [default: all]")
@click.option(
    "--gpus", type=int, metavar="N", help="GPUs to offer; without NVML this declares them.  [default: all]"
)
@click.option("--gpu-mem", metavar="SIZE", help="Memory to offer on each GPU.  [default: all]")
@click.option(
    "--label", multiple=True, metavar="KEY[=VALUE]", help="A label for jobs to select. May be repeated."
)
@click.option(
    "--max-load", metavar="CPUS", help="Take no tasks while other programs use more CPUs than this."
)
@click.option(
    "--scratch", type=click.Path(), help="Where tasks' copies and temporary files go.  [default: TMPDIR]"
)
@click.option("--disk", metavar="SIZE", help="Scratch disk to offer.  [default: what is free there]")
@click.option(
    "--health-check", metavar="COMMAND", help="Run this every minute, and take no tasks while it fails."
)
@click.option(
    "--max-transfer", metavar="SIZE", help="The most files for one task to bring, and to send back."
)
@click.option(
    "--allow-keep", is_flag=True, help="Let jobs leave files in the scratch directory, with --keep-files."
)
@click.option("--no-cgroups", is_flag=True, help="Enforce limits by watching, even where cgroups would work.")
@click.option(
    "--allow-account",
    multiple=True,
    metavar="NAME",
    help="As root, also run the jobs of this system account, or of root. May be repeated.",
)
@click.option(
    "--lease",
    metavar="DURATION",
    help="Keep no state, and end, with the tasks, after this long without the server.",
)
@click.option("--spot-metadata", hidden=True)  # a pool gives this to the spot machines that it boots
@click.option("--make-accounts", is_flag=True, hidden=True)  # and this to the shared ones
@_print_unit
def agent(token: str | None, print_unit: bool, **given: Any) -> None:
    """Run this machine's agent in the foreground.

    TOKEN (- reads it from stdin) joins a cluster on another machine, and is needed only once. Otherwise it
    joins the server with the same ROTA_HOME. Tasks outlive it, and the next agent adopts them. Run as root,
    it runs each task as its owner's Unix account.
    """
    from rota.agent import main

    options = agent_options(given)
    if (given["spot_metadata"] or given["make_accounts"]) and not given["lease"]:
        raise UsageError("--spot-metadata and --make-accounts are only for the machines that a pool boots")
    if print_unit and given["lease"]:
        raise UsageError("an agent with a --lease needs a token at every start, so it cannot be a unit")
    lease_s = given["lease"] and parse_duration(given["lease"])
    main.run(options, read_token(token), only_enrol=print_unit, lease_s=lease_s)
    # Python's exit waits for every thread, and one may be stuck on a dead link or mount. This names it, and ends.
    faulthandler.dump_traceback_later(_EXIT_S, exit=True)
    if print_unit:
        _show_unit("agent")


@click.command()
@click.argument("token", required=False)
@click.option("--server", metavar="HOST:PORT", help="Reach the server here, not where the token says.")
@click.option("--new-token", is_flag=True, help="Print a token with which another machine logs in as you.")
@click.option(
    "--expires", default="90d", metavar="DURATION", show_default=True, help="How long a new token lasts."
)
@click.option("--forget", is_flag=True, help="Go back to the personal cluster.")
def login(token: str | None, server: str | None, new_token: bool, expires: str, forget: bool) -> None:
    """Use a cluster on another machine from now on.

    Get TOKEN from an admin's `rota users add`, or with `rota login --new-token` on the server's machine.
    - reads it from stdin.
    """
    if (token is not None) + new_token + forget != 1:
        raise UsageError("give a token, --new-token or --forget")
    if new_token:
        click.echo(Client().login_token(expires=expires))
    elif forget:
        logins.login_file().unlink(missing_ok=True)
        note("commands now use the personal cluster")
    else:
        note(logins.log_in(read_token(token) or "", server))


@click.command()
@click.option("--cancel", is_flag=True, help="Cancel every unfinished job first.")
@click.option("--machines", is_flag=True, help="Destroy every pool's machines, busy ones too.")
@json_option
def down(cancel: bool, machines: bool, as_json: bool) -> None:
    """Stop the server and its agents.

    Nothing is lost: running tasks finish, and waiting ones start when the cluster is next used.
    An agent that joined with a token stays, and waits for the server.
    """
    result = Client().down(cancel=cancel, machines=machines)
    if as_json:
        print_json(result)
    elif result is None:
        note("no cluster is running")
    elif result.unfinished_jobs:
        note(
            f"the cluster is down; it keeps {counted(result.unfinished_jobs, 'unfinished job')} for its next start, "
            f"with {counted(result.running_tasks, 'task')} still running"
        )
        if result.tasks_on_ssh_hosts:
            note(
                "those on SSH hosts or in pools end when their lease does, and run again after `rota release JOB`"
            )
        note("`rota down --cancel` ends them", label="hint")
    else:
        cancelled = f"; {counted(result.cancelled_jobs, 'job')} cancelled" if result.cancelled_jobs else ""
        note(f"the cluster is down{cancelled}")
    if result and machines and not as_json:
        note(f"destroyed {counted(result.machines_ended, 'machine')}")
    if result and result.undestroyed:
        if not as_json:
            note("these could not be destroyed; end them by hand, or run this again")
            rows = [(each.pool, each.name, each.engine_id, each.why) for each in result.undestroyed]
            print_table([("POOL", "NAME", "ENGINE'S ID", "WHY"), *rows])
        sys.exit(1)
    if result and result.machines_left and not as_json:
        note(f"engines still hold {counted(result.machines_left, 'machine')}; the next start sees to them")
