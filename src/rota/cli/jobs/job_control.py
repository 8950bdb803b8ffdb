"""`rota cancel`, `retry`, `requeue`, `hold`, `release`, `renew` and `alter`."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from rota.cli.arguments import many_jobs
from rota.cli.jobs import choosing, job_options
from rota.cli.printing import json_option, moment, note, note_error, print_json
from rota.client.api.client import Client, Target
from rota.client.transport import own_task
from rota.errors import NotFoundError, RefusedError, UsageError
from rota.model.options import table
from rota.model.units import counted

_STOPPING_S = 10


@contextlib.contextmanager
def _noting_refusal() -> Iterator[None]:
    try:
        yield
    except (NotFoundError, RefusedError) as error:
        note_error(error)


def _for_each(
    jobs: Sequence[str],
    as_json: bool,
    act: Callable[[Client, Target], str],
    *,
    until_ended: bool = False,
    **choice: Any,
) -> None:
    """One job's refusal does not keep the others from their turn. `choice` is for `Client.choose`."""
    client = Client()
    targets = []
    done = []
    for job in jobs:
        with _noting_refusal():
            targets.append(client.choose(job, **choice))
    for target in sorted(targets, key=lambda target: own_task.is_own(target.job, target.task)):
        with _noting_refusal():
            note(act(client, target))
            done.append(target)
    deadline = time.monotonic() + _STOPPING_S
    for target in done if until_ended else ():
        with contextlib.suppress(TimeoutError):
            (_until_stopped if target.choice else Client._until_finished)(
                client, target, deadline - time.monotonic()
            )
            continue
        note(
            f"{target} is still being stopped"
            + f"; `rota wait {target}` waits for that" * (not target.choice)
        )
    if as_json:
        print_json([client.show(target.job) for target in done])
    sys.exit(1 if len(done) < len(jobs) else 0)


def _until_stopped(client: Client, target: Target, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(
        tasks.stopping
        for status in client.statuses([target.job], finished=False).values()
        if status
        for tasks in status.tasks
    ):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)


def _unfinished(jobs: Sequence[str], filters: dict[str, Any], *, held: bool | None = None) -> list[str]:
    kind = {None: "unfinished", True: "held", False: "unheld"}[held]
    found = choosing.chosen_jobs(Client(), jobs, filters, lambda job: held in (None, job.held), kind=kind)
    if not found:
        note(f"no {kind} job matches")
    return found


@click.command()
@choosing.jobs_or_filters
@json_option
def cancel(jobs: tuple[str, ...], as_json: bool, **filters: Any) -> None:
    """Cancel jobs or tasks.

    What runs gets SIGTERM, and SIGKILL a few seconds later. This returns when it is gone. A name that several
    unfinished jobs have is refused. After the id or name of a job, --state chooses among its tasks.

    \b
        rota cancel 12 13.7-9 'fit*'
        rota cancel --state waiting
    """
    task_states = ()
    if jobs and not any(map(choosing.is_pattern, jobs)):
        task_states, filters["state"] = filters["state"], ()

    def act(client: Client, target: Target) -> str:
        if target.choice:
            client._cancel(target)
            return f"cancelled the {' and '.join(target.choice.states) or 'unfinished'} tasks of {target}"
        state = (client.show(target.job) if target.task is None else client.task(str(target))).state
        client._cancel(target)
        return f"{target} had already finished: it is {state}" if state.finished else f"cancelled {target}"

    chosen = _unfinished(jobs, filters)
    _for_each(chosen, as_json, act, until_ended=True, state=task_states, unfinished=True, unique=True)


@click.command()
@many_jobs
@click.option(
    "--refresh/--no-refresh",
    default=None,
    help="Insist on the script and snapshot as they are now, or keep the stored ones.  [default: as they are now]",
)
@click.option("--cancelled", is_flag=True, help="Run cancelled tasks again too.")
@choosing.group_option
@json_option
def retry(
    jobs: tuple[str, ...], refresh: bool | None, cancelled: bool, group: str | None, as_json: bool
) -> None:
    """Run failed tasks again, with the code as it is now.

    The jobs that were cancelled because one of these failed come back too. Retrying one of those retries the job
    that it waited for.
    """
    by_chain: dict[int, int] = {}

    def act(client: Client, target: Target) -> str:
        count = by_chain.get(target.job)
        if count is None:
            counts = client._retry(target, refresh, cancelled)
            count = counts.pop(target.job, 0)
            by_chain.update(counts)
        if not count:
            return f"job {target.job} has nothing to retry"
        return f"{counted(count, 'task')} of job {target.job} will run again"

    _for_each(jobs, as_json, act, group=group)


@click.command()
@many_jobs
@json_option
def requeue(jobs: tuple[str, ...], as_json: bool) -> None:
    """Stop running tasks, and let them wait again. That spends no retry."""

    def act(client: Client, target: Target) -> str:
        own_task.outlast(target.job, target.task)
        return f"{counted(client.requeue(str(target)), 'task')} of job {target.job} will run again"

    _for_each(jobs, as_json, act)


@click.command()
@choosing.jobs_or_filters
@json_option
def hold(jobs: tuple[str, ...], as_json: bool, **filters: Any) -> None:
    """Start no more tasks of these jobs; running ones go on."""
    _for_each(
        _unfinished(jobs, filters, held=False),
        as_json,
        lambda client, target: f"holding job {client.hold(str(target)).id}",
    )


@click.command()
@choosing.jobs_or_filters
@json_option
def release(jobs: tuple[str, ...], as_json: bool, **filters: Any) -> None:
    """Let held jobs go on."""
    _for_each(
        _unfinished(jobs, filters, held=True),
        as_json,
        lambda client, target: f"released job {client.release(str(target)).id}",
    )


@click.command(params=job_options.of(table.CREDENTIAL))
@many_jobs
@json_option
def renew(jobs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Send jobs' credentials again.

    They are renewed from this machine from now on. The command runs first if it is due. With --credential, these
    options replace the job's own.
    """

    def act(client: Client, target: Target) -> str:
        job = client.renew(str(target), **options)
        assert job.credential
        return f"the credential of job {job.id} lasts until {moment(job.credential.expires_at)}"

    _for_each(jobs, as_json, act)


@click.command(cls=job_options.TakesJobOptions, params=job_options.of_alter())
@many_jobs
@click.option("--any-node", is_flag=True, help="Drop the --node, --exclude, --label and --pool that it has.")
@json_option
def alter(jobs: tuple[str, ...], any_node: bool, as_json: bool, **options: Any) -> None:
    """Change the options of jobs.

    Waiting tasks get the change, and so do failed ones when they are retried. Tasks that already run keep their
    request and their nodes. The word none clears a value, as in --time none.
    """
    changes = job_options.typed(options, alters=True)
    if any_node:
        changes = dict.fromkeys(("node", "exclude", "label", "pool")) | changes
    if not changes:
        raise UsageError("there is nothing to change", "`rota alter --help` lists what can be")

    def act(client: Client, target: Target) -> str:
        job = client.alter(str(target), **changes)
        return f"altered job {job.id}; it is {job.state}" + (f": {job.message}" if job.message else "")

    _for_each(jobs, as_json, act)
