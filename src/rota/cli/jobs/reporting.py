"""`rota ls`, `why` and `wait`."""

import sys
import time
from typing import Any

import click

from rota.cli.arguments import check_names, many_jobs, one_job
from rota.cli.jobs import outcomes
from rota.cli.printing import INTERRUPTED, duration, json_option, moment, note, print_json, print_table
from rota.client.api import interrupts
from rota.client.api.client import Client
from rota.client.transport import personal_cluster
from rota.errors import NotFoundError, RotaError, UsageError
from rota.model.input_limits import MAX_ID, MAX_JOBS_AHEAD
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.text import listed
from rota.model.units import counted, format_duration, parse_duration
from rota.model.views import Estimate, JobView

_RECENT_JOBS = 20
_SCREENFUL = 200


@click.command()
@click.argument("ids", metavar="[ID...]", nargs=-1, type=click.IntRange(0, MAX_ID))
@click.option("--all", "-a", "everything", is_flag=True, help="List every job, however old.")
@click.option("--user", "-u", metavar="NAME", help="Only this user's jobs.")
@click.option("--project", metavar="NAME", help="Only those charged to this project.")
@click.option("--queue", metavar="NAME", help="Only those in this queue.")
@click.option(
    "--state", multiple=True, metavar="STATE", help="Only those in these states, like failed,cancelled."
)
@click.option("--since", metavar="WHEN", help="Only those submitted since a date, or within an age like 7d.")
@click.option("--until", metavar="WHEN", help="Only those submitted until a date, or longer ago than an age.")
@json_option
def ls(ids: tuple[int, ...], everything: bool, as_json: bool, **filters: Any) -> None:
    """List jobs.

    These are the unfinished ones and the 20 newest, or those with the ids that are given. CPUS is what a job holds
    while it runs, and otherwise what each task asks for.
    """
    client = Client()
    unknown = []
    if ids:
        if any(filters.values()):
            raise UsageError("give either ids or filters")
        known = client.statuses(ids, finished=False)
        found = [status.job for status in known.values() if status]
        unknown = [str(key) for key, status in known.items() if not status]
    elif everything or filters["since"] or filters["until"]:
        found = client.ls(**filters)
    else:
        found = client.ls(unfinished=True, limit=None if as_json else _SCREENFUL + 1, **filters)
        if not as_json and len(found) > _SCREENFUL:
            running = client.running(limit=_SCREENFUL) if not any(filters.values()) else []
            known = client.statuses({task.job for task in running}, finished=False) if running else {}
            found = found[:_SCREENFUL] + [status.job for status in known.values() if status]
            note(
                f"of the unfinished jobs, only the newest {_SCREENFUL} and some that run are shown; --all shows all"
            )
        found += client.ls(limit=_RECENT_JOBS, **filters)
    jobs = sorted({job.id: job for job in found}.values(), key=lambda job: job.id)
    home = client._connection.home
    elsewhere = (
        personal_cluster.jobs_elsewhere(home, running_only=bool(jobs and not unknown)) if home else None
    )
    if as_json:
        print_json(jobs)
    elif jobs:
        header = (
            "ID",
            "NAME",
            "OWNER",
            "PROJECT",
            "QUEUE",
            "STATE",
            "DONE",
            "CPUS",
            "NODES",
            "PRIORITY",
            "SUBMITTED",
            "TOOK",
            "NOTE",
        )
        hidden = [] if any(job.queue != DEFAULT_QUEUE for job in jobs) else ["QUEUE"]
        hidden += [] if any(job.project for job in jobs) else ["PROJECT"]
        print_table([header, *map(_row, jobs)], hidden=hidden)
    elif not ids:
        check_names(client, filters)
        if any(filters.values()):
            note("no job matches")
        else:
            note(
                "there are no jobs here" if elsewhere else "there are no jobs yet; try `rota run -- hostname`"
            )
    if unknown:
        raise NotFoundError(f"there is no job {', '.join(unknown)}", elsewhere)
    if elsewhere:
        note(elsewhere)


def _row(job: JobView) -> tuple[object, ...]:
    tasks = job.tasks
    took = duration(job.started_at and (job.ended_at or time.time()) - job.started_at)
    notes = [
        f"{tasks.failed:,} failed" if tasks.failed else "",
        f"{tasks.running:,} running" + ", held" * job.held if tasks.running else job.message,
        f"{counted(job.undelivered_files, 'file')} not yet delivered" if job.undelivered_files else "",
    ]
    done = f"{tasks.finished:,}/{tasks.total:,}"
    return (
        job.id,
        job.name,
        job.owner,
        job.project,
        job.queue,
        job.state,
        done,
        job.cpus_in_use or job.request.total_cpus,
        listed(job.running_on, job.nodes_in_use, most=2) or None,
        "urgent" if job.urgent else job.priority,
        moment(job.submitted_at),
        took,
        "; ".join(filter(None, notes)),
    )


@click.command()
@one_job
@json_option
def why(job: str, as_json: bool) -> None:
    """Say why a job or a task waits.

    That includes who is ahead, when it may start, and what would start it sooner.
    """
    client = Client()
    estimate = client.why(job)
    if as_json:
        print_json(estimate)
        return
    kind = "job" if estimate.task is None else "task"
    name = estimate.job if estimate.task is None else f"{estimate.job}.{estimate.task}"
    if not estimate.blockers:
        click.echo(f"{kind} {name} is {estimate.state}, and nothing of it waits")
        if estimate.state.finished:
            view = client.show(estimate.job) if estimate.task is None else client.task(str(name))
            if view.message:
                click.echo(view.message)
        return
    blocked = [blocker.message for blocker in estimate.blockers]
    if estimate.more_blockers:
        blocked.append("and so on, on more nodes")
    runs = None if estimate.task is None else outcomes.what_it_runs(client.task(str(name)))
    sections = {
        kind.title(): [f"{name}, {estimate.state}"],
        "Runs": [runs] if runs else [],
        "Blocked": blocked,
        "Ahead": _jobs_ahead(estimate) or ["no other job"],
        "Starts": [_start(estimate.estimated_start)],
        "Sooner": estimate.advice,
    }
    print_table(
        ("" if row else name, line) for name, lines in sections.items() for row, line in enumerate(lines)
    )


def _jobs_ahead(estimate: Estimate) -> list[str]:
    lines = [f"job {other.job} ({other.name}) of {other.owner}: {other.because}" for other in estimate.ahead]
    if more := estimate.jobs_ahead - len(lines):
        at_least = "at least " if estimate.jobs_ahead >= MAX_JOBS_AHEAD else ""
        lines.append(f"and {at_least}{counted(more, 'more job')}")
    return lines


def _start(at: float | None) -> str:
    if not at:
        return "unknown"
    wait_s = at - time.time()
    when = f"in about {format_duration(round(wait_s))}, at {moment(at)}" if wait_s >= 1 else "any moment"
    return f"{when}, if tasks take as long as earlier ones or their limits"


@click.command()
@many_jobs
@click.option("--timeout", metavar="DURATION", help="Give up after this long, like 30s.")
@json_option
def wait(jobs: tuple[str, ...], timeout: str | None, as_json: bool) -> None:
    """Wait until jobs or tasks have finished.

    Exits with 0 if all succeeded. For a single task, the exit status is the task's own.
    """
    deadline = None if timeout is None else time.monotonic() + parse_duration(timeout)
    client = Client()
    try:
        targets = [client.resolve(job) for job in jobs]
        for target in targets[1:]:  # a mistyped id is reported now, not hours later
            client.show(target.job)
        finished = [client.wait(str(target), deadline and deadline - time.monotonic()) for target in targets]
    except KeyboardInterrupt:
        note(interrupts.leave(" ".join(jobs)))
        sys.exit(INTERRUPTED)
    except TimeoutError as error:
        raise RotaError(
            f"{error} after {timeout}", "nothing was cancelled; `rota why JOB` says what it waits for"
        ) from None
    if as_json:
        print_json(finished)
    statuses = [outcomes.report(client, *ended) for ended in zip(targets, finished, strict=True)]
    sys.exit(statuses[0] if len(statuses) == 1 else int(any(statuses)))
