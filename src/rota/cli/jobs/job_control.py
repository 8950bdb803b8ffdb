"""`rota cancel`, `retry`, `requeue`, `hold`, `release`, `renew` and `alter`."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from rota.cli.arguments import many_jobs
from rota.cli.jobs import job_options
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
    jobs: tuple[str, ...],
    as_json: bool,
    act: Callable[[Client, Target], str],
    *,
    until_ended: bool = False,
    **naming: bool,
) -> None:
    """One job's refusal does not keep the others from their turn. `naming` is for `Client.resolve`."""
    client = Client()
    targets = []
    done = []
    for job in jobs:
        with _noting_refusal():
            targets.append(client.resolve(job, **naming))
    for target in sorted(targets, key=lambda target: own_task.is_own(target.job, target.task)):
        with _noting_refusal():
            note(act(client, target))
            done.append(target)
    deadline = time.monotonic() + _STOPPING_S
    for target in done if until_ended else ():
        with contextlib.suppress(TimeoutError):
            client._until_finished(target, deadline - time.monotonic())
            continue
        note(f"{target} is still being stopped; `rota wait {target}` waits for that")
    if as_json:
        print_json([client.show(target.job) for target in done])
    sys.exit(1 if len(done) < len(jobs) else 0)


@click.command()
@many_jobs
@json_option
def cancel(jobs: tuple[str, ...], as_json: bool) -> None:
    """Cancel jobs or tasks.

    What runs gets SIGTERM, and SIGKILL a few seconds later. This returns when it is gone. A name that several
    unfinished jobs have is refused.
    """

    def act(client: Client, target: Target) -> str:
        state = (client.show(target.job) if target.task is None else client.task(str(target))).state
        client.cancel(str(target))
        return f"{target} had already finished: it is {state}" if state.finished else f"cancelled {target}"

    _for_each(jobs, as_json, act, until_ended=True, unfinished=True, unique=True)


@click.command()
@many_jobs
@click.option(
    "--refresh/--no-refresh",
    default=None,
    help="Insist on the script and snapshot as they are now, or keep the stored ones.  [default: as they are now]",
)
@click.option("--cancelled", is_flag=True, help="Run cancelled tasks again too.")
@json_option
def retry(jobs: tuple[str, ...], refresh: bool | None, cancelled: bool, as_json: bool) -> None:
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

    _for_each(jobs, as_json, act)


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
@many_jobs
@json_option
def hold(jobs: tuple[str, ...], as_json: bool) -> None:
    """Start no more tasks of these jobs; running ones go on."""
    _for_each(jobs, as_json, lambda client, target: f"holding job {client.hold(str(target)).id}")


@click.command()
@many_jobs
@json_option
def release(jobs: tuple[str, ...], as_json: bool) -> None:
    """Let held jobs go on."""
    _for_each(jobs, as_json, lambda client, target: f"released job {client.release(str(target)).id}")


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
