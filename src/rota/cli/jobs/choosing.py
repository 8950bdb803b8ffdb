"""The options with which a command chooses several jobs, or some of a job's tasks."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from rota.cli.arguments import check_names, complete_job, stacked
from rota.client.api.client import Client
from rota.client.api.job_lookup import parse_states
from rota.errors import NotFoundError, UsageError
from rota.model.input_limits import MAX_NAME_LENGTH
from rota.model.views import JobView

jobs_or_filters = stacked(
    click.argument("jobs", metavar="[JOB...]", nargs=-1, shell_complete=complete_job),
    click.option("--all", "-a", "everything", is_flag=True, help="All your jobs."),
    click.option("--user", "-u", metavar="NAME", help="This user's jobs, and not yours."),
    click.option(
        "--state", multiple=True, metavar="STATE", help="Only those in these states, like waiting,held."
    ),
)
group_option = click.option(
    "--group",
    metavar="N|TEXT",
    help="Only the failed tasks of this group: its number in `rota show`, or its words.",
)
task_filters = stacked(
    click.option("--failed", is_flag=True, help="Only the tasks that have failed."),
    click.option("--state", multiple=True, metavar="STATE", help="Only the tasks in these states."),
    group_option,
)


def is_pattern(job: str) -> bool:
    return any(sign in job for sign in "*?[")


def chosen_jobs(
    client: Client,
    words: Sequence[str],
    filters: dict[str, Any],
    wanted: Callable[[JobView], bool],
    *,
    kind: str,
) -> list[str]:
    """The words, with each pattern replaced by the ids that it matches.

    Patterns and filters choose only among the jobs that are `wanted`, and that `kind` describes.
    """
    has_filters = any(filters.values())
    if not words and not has_filters:
        raise UsageError(
            "no job is given", "name one, or choose some with a pattern like 'fit*', --state or --all"
        )
    # A job may be named so.
    patterns = [
        word for word in words if is_pattern(word) and not client.ls(name=word[:MAX_NAME_LENGTH], limit=1)
    ]
    named = [word for word in words if word not in patterns]
    if named and has_filters:
        raise UsageError(
            "give either jobs or filters", f"to choose by name too, use a pattern like '{named[0]}*'"
        )
    if named and not patterns:
        return named
    from fnmatch import fnmatchcase

    user = filters["user"] or client.whoami()
    found = _in_states(client, user, parse_states(filters["state"]), unfinished=kind != "finished")
    jobs = [job for job in reversed(found) if wanted(job)]
    if not jobs:
        check_names(client, filters)
    for pattern in patterns:
        if not any(fnmatchcase(job.name, pattern) for job in jobs):
            raise NotFoundError(f"no {kind} job of {user}'s matches {pattern}", "nothing was changed")
    return named + [
        str(job.id)
        for job in jobs
        if not patterns or any(fnmatchcase(job.name, pattern) for pattern in patterns)
    ]


def _in_states(client: Client, user: str, states: list[str], *, unfinished: bool) -> list[JobView]:
    """A held job's last tasks may still run. It is one listing, or a job that changed between two would be missed."""
    listed = [*states, "running"] if "held" in states else states
    found = client.ls(user=user, state=listed, unfinished=unfinished)
    return [job for job in found if not states or job.state in states or (job.held and "held" in states)]
