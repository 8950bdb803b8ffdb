"""`rota projects`."""

from typing import Any

import click

from rota.cli.arguments import given, stacked
from rota.cli.cluster.queues_and_users import describe_limits
from rota.cli.printing import json_option, note, print_json, print_table, report
from rota.client.api.client import Client
from rota.errors import UsageError
from rota.model.text import listed
from rota.model.views import ProjectView

_SHOWN_MEMBERS = 8
_name = click.argument("name")
_options = stacked(
    click.option("--members", multiple=True, metavar="USERS", help="All who may charge it, like ada,bob."),
    click.option(
        "--member", "--add-member", "add_members", multiple=True, metavar="USER", help="Add one to those."
    ),
    click.option("--weight", metavar="N", help="With one, its jobs take turns as one user's would."),
    click.option("--max-cpus", metavar="N", help="The most CPUs that all its jobs hold at once."),
    click.option("--max-gpus", metavar="N", help="The most GPUs."),
    click.option("--max-mem", metavar="SIZE", help="The most memory."),
    click.option("--max-jobs", metavar="N", help="The most running jobs."),
    click.option("--ban/--unban", "banned", default=None, help="Refuse new jobs, or take them."),
    json_option,
)


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def projects(context: click.Context, as_json: bool) -> None:
    """List the projects; the subcommands let admins change them.

    A job is charged to one with --project. USAGE is in CPU hours, decayed as fair share sees it.
    """
    if context.invoked_subcommand:
        return
    found = Client().projects()
    if as_json:
        print_json(found)
    elif found:
        header = ("NAME", "WEIGHT", "USAGE", "CPUS", "GPUS", "RUNNING", "WAITING", "LIMITS", "MEMBERS")
        print_table([header, *map(_row, found)])
    else:
        note("there are none, so a job may name any; `rota projects add` makes one")


def _row(project: ProjectView) -> tuple[object, ...]:
    held = project.held
    return (
        project.name,
        project.weight and f"{project.weight:g}",
        f"{project.usage_cpu_hours:,.2f}",
        *(held.cpus, f"{held.gpus:g}", held.running_jobs, held.waiting_jobs),
        describe_limits(project.limits) or None,
        _members(project),
    )


def _members(project: ProjectView) -> str:
    return listed(project.members, most=_SHOWN_MEMBERS) or "everyone"


def _changes(options: dict[str, Any]) -> Any:
    changes = given(options)
    return changes | {"banned": None} if changes.get("banned") is False else changes


@projects.command()
@_name
@_options
def add(name: str, as_json: bool, **options: Any) -> None:
    """Create a project. Anyone may charge it, unless it lists members.

    Once there is a project, a job that names an unknown one is refused.
    """
    project = Client().add_project(name, **_changes(options))
    report(project, f"added project {project.name}, for {_members(project)}", as_json)


@projects.command("set")
@_name
@click.option(
    "--remove-member", "remove_members", multiple=True, metavar="USER", help="Their unfinished jobs go on."
)
@_options
def set_(name: str, as_json: bool, **options: Any) -> None:
    """Change a project. The word none clears a value."""
    if not given(options):
        raise UsageError("there is nothing to set", "--help lists what can be")
    project = Client().set_project(name, **_changes(options))
    # With its members, since a first --member closes it to everyone else.
    report(project, f"changed project {project.name}, for {_members(project)}", as_json)


@projects.command()
@_name
@json_option
def rm(name: str, as_json: bool) -> None:
    """Delete a project that has no unfinished job. Its usage stays on record."""
    Client().remove_project(name)
    report(name, f"deleted project {name}", as_json)
