"""`rota nodes`, `server`, `agent` and `down`."""

import click

from rota.cli.printing import json_option, note, print_json, print_table
from rota.client.client import Client
from rota.model.units import counted, format_size, parse_size


@click.command()
@json_option
def nodes(as_json: bool) -> None:
    """List the nodes, and what is taken of each."""
    found = Client().nodes()
    rows = [
        (
            node.name,
            node.state,
            f"{node.cpus_used}/{node.cpus}",
            f"{format_size(node.memory_used_bytes)}/{format_size(node.memory_bytes)}",
            node.enforcement,
        )
        for node in found
    ]
    if as_json:
        print_json(found)
    elif found:
        print_table([("NAME", "STATE", "CPUS", "MEMORY", "LIMITS BY"), *rows])
    else:
        note("no node has joined; `rota agent` starts one")


@click.command()
def server() -> None:
    """Run the server in the foreground.

    Its state is in ROTA_HOME, where agents and clients find it. It takes over from a personal server.
    """
    from rota.server.main import run

    run()


@click.command()
@click.option("--name", help="The node's name.  [default: the host's]")
@click.option("--cpus", type=int, metavar="N", help="CPUs to offer.  [default: all]")
@click.option("--mem", metavar="SIZE", help="Memory to offer.  [default: all]")
@click.option("--no-cgroups", is_flag=True, help="Enforce limits by watching, even where cgroups would work.")
def agent(name: str | None, cpus: int | None, mem: str | None, no_cgroups: bool) -> None:
    """Run this machine's agent in the foreground.

    It joins the server that has the same ROTA_HOME. Tasks outlive it, and the next agent adopts them.
    """
    from rota.agent.main import run

    run(
        name=name,
        cpus=cpus,
        memory_bytes=None if mem is None else parse_size(mem),
        use_cgroups=not no_cgroups,
    )


@click.command()
@click.option("--cancel", is_flag=True, help="Cancel every unfinished job first.")
@json_option
def down(cancel: bool, as_json: bool) -> None:
    """Stop the server and its agents.

    Nothing is lost: running tasks finish, and waiting ones start when the cluster is next used.
    """
    result = Client().down(cancel=cancel)
    if as_json:
        print_json(result)
    elif result is None:
        note("no cluster is running")
    elif result.unfinished_jobs:
        note(
            f"the cluster is down; it keeps {counted(result.unfinished_jobs, 'unfinished job')} for its next start, "
            f"with {counted(result.running_tasks, 'task')} still running"
        )
        note("`rota down --cancel` ends them", label="hint")
    else:
        cancelled = f"; {counted(result.cancelled_jobs, 'job')} cancelled" if result.cancelled_jobs else ""
        note(f"the cluster is down{cancelled}")


COMMANDS = [nodes, server, agent, down]
