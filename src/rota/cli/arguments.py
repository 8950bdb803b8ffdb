"""Arguments and options that commands share."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import click

from rota.client.api.client import Client
from rota.errors import NotFoundError, RotaError
from rota.model.cluster.projects import project_name
from rota.model.views import JobView

F = TypeVar("F", bound=Callable[..., Any])


def complete_job(ctx: click.Context, param: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    try:  # pressing Tab must neither start a cluster nor hang
        jobs = Client()._connection.request_once("GET", "/jobs", list[JobView], {"limit": 50}, timeout_s=1)
    except RotaError:
        return []
    words = {str(job.id): f"{job.name}, {job.state}" for job in jobs}
    if typed:
        words |= {job.name: f"job {job.id}" for job in jobs}
    return [CompletionItem(word, help=text) for word, text in words.items() if word.startswith(typed)]


one_job = click.argument("job", shell_complete=complete_job)
many_jobs = click.argument("jobs", metavar="JOB...", nargs=-1, required=True, shell_complete=complete_job)


def given(options: dict[str, Any]) -> Any:
    """The options that were typed, for a command that leaves the rest as they are."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


def stacked(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Options that several commands share."""
    return lambda function: reduce(lambda inner, decorator: decorator(inner), reversed(decorators), function)


def check_names(client: Client, filters: dict[str, Any]) -> None:
    """For a report that came out empty, which a misspelt name must not pass for."""
    for queue in client.queues() if filters.get("queue") else ():
        if queue.name != filters["queue"] and queue.answers_to(filters["queue"]):
            raise NotFoundError(
                f"{filters['queue']} stands for queue {queue.name}", f"give --queue {queue.name}"
            )
    for kind, listing in (("user", client.users), ("queue", client.queues), ("node", client.nodes)):
        if filters.get(kind) and filters[kind] not in {each.name for each in listing()}:
            raise NotFoundError(f"there is no {kind} {filters[kind]}", f"`rota {kind}s` lists them")
    if filters.get("project"):  # while there are none, a job may name any
        known = {project.name for project in client.projects()}
        if known and project_name(filters["project"]) not in known:
            raise NotFoundError(f"there is no project {filters['project']}", "`rota projects` lists them")
