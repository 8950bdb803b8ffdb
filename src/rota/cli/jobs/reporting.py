"""`rota ls`, `show`, `why`, `logs` and `wait`."""

import codecs
import shlex
import sys
import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

import click
import msgspec

from rota.cli import printing
from rota.cli.arguments import check_names, many_jobs, one_job
from rota.cli.jobs import following, outcomes
from rota.cli.printing import INTERRUPTED, duration, json_option, moment, note, print_json, print_table
from rota.client.api import interrupts
from rota.client.api.client import Client
from rota.client.transport import personal_cluster
from rota.errors import NotFoundError, RotaError, UsageError
from rota.model.input_limits import MAX_ID, MAX_JOBS_AHEAD
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.options import table
from rota.model.units import counted, format_duration, parse_duration
from rota.model.views import AttemptView, Estimate, JobDetail, JobView, NodeWork, OutputPiece

_RECENT_JOBS = 20
_SCREENFUL = 200
_SHOWN_ATTEMPTS = 30
_JSON_ATTEMPTS = 10_000
# The options that `show` takes from what every user may see of a job. Any other gets a row of its own.
_IN_OTHER_ROWS = {
    *("name", "cpus", "mem", "time", "gpus", "gpu_mem", "exclusive", "queue", "priority", "urgent"),
    *("begin", "pool", "node", "label", "retries", "max_running", *(option.name for option in table.CLOUDS)),
}


@click.command()
@click.argument("ids", metavar="[ID...]", nargs=-1, type=click.IntRange(0, MAX_ID))
@click.option("--all", "-a", "everything", is_flag=True, help="List every job, however old.")
@click.option("--user", "-u", metavar="NAME", help="Only this user's jobs.")
@click.option("--queue", metavar="NAME", help="Only those in this queue.")
@click.option(
    "--state", multiple=True, metavar="STATE", help="Only those in these states, like failed,cancelled."
)
@click.option("--since", metavar="WHEN", help="Only those submitted since a date, or within an age like 7d.")
@click.option("--until", metavar="WHEN", help="Only those submitted until a date, or longer ago than an age.")
@json_option
def ls(ids: tuple[int, ...], everything: bool, as_json: bool, **filters: Any) -> None:
    """List jobs.

    These are the unfinished ones and the 20 newest, or those with the ids that are given.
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
        header = ("ID", "NAME", "OWNER", "QUEUE", "STATE", "DONE", "SUBMITTED", "TOOK", "NOTE")
        hidden = () if any(job.queue != DEFAULT_QUEUE for job in jobs) else ("QUEUE",)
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
        f"{tasks.running:,} running" if tasks.running else job.message,
        f"{counted(job.undelivered_files, 'file')} not yet delivered" if job.undelivered_files else "",
    ]
    done = f"{tasks.finished:,}/{tasks.total:,}"
    return (
        job.id,
        job.name,
        job.owner,
        job.queue,
        job.state,
        done,
        moment(job.submitted_at),
        took,
        "; ".join(filter(None, notes)),
    )


@click.command()
@one_job
@click.option("--all", "-a", "everything", is_flag=True, help="List every attempt, however many.")
@click.option("--by-node", is_flag=True, help="List the tasks, time and bytes of each node instead.")
@json_option
def show(job: str, everything: bool, by_node: bool, as_json: bool) -> None:
    """Describe a job or task, and each of its attempts."""
    client = Client()
    target = client.resolve(job)
    if by_node:
        _show_work(client.work(target.job), as_json)
        return
    detail = client.show(target.job)
    most = None if everything else _JSON_ATTEMPTS if as_json else _SHOWN_ATTEMPTS
    found = client.attempts(str(target))
    attempts = list(islice(found, most))
    more = next(found, None) is not None
    task = None if target.task is None else client.task(str(target))
    if as_json:
        about_task = {"task": task.task, "task_state": task.state} if task else {}
        print_json(msgspec.to_builtins(detail) | about_task | {"attempts": attempts, "more_attempts": more})
        return
    facts = _facts(detail) + [("Files", line) for line in client._file_notes(detail)]
    if task:
        facts.append(("Task", f"{task.task}, {task.state}"))
        facts += [("", task.message)] if task.message else []
    print_table(facts)
    if detail.failures and not task:
        click.echo()
        print_table(printing.failure_rows(detail))
    if attempts:
        click.echo()
        header = ("TASK", "ATTEMPT", "NODE", "STARTED", "TOOK", "CPU TIME", "PEAK MEMORY", "CAUSE")
        print_table([header, *map(_attempt_row, attempts)])
    if more:
        note(
            f"these are the first {most} attempts; --all lists all, and `rota show {detail.id}.TASK` one task's"
        )


def _show_work(found: list[NodeWork], as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    rows = [
        (
            *(row.node, row.calls, printing.duration(row.busy_s), printing.size(row.sent_bytes)),
            *(printing.size(row.received_bytes), (row.failure or "").strip().rpartition("\n")[2]),
        )
        for row in found
    ]
    print_table([("NODE", "TASKS", "BUSY", "SENT", "RECEIVED", "SETUP OR CLEANUP"), *rows])


def _facts(job: JobDetail) -> list[tuple[str, object]]:
    command = (
        None if job.command is None else shlex.join([job.script, *job.command] if job.script else job.command)
    )
    facts: dict[str, object] = {
        "Job": f"{job.id} ({job.name}), owned by {job.owner}",
        "State": f"{job.state}: {job.message}" if job.message and not job.tasks.running else job.state,
        "Tasks": printing.describe_counts(job.tasks),
        "Runs": "shown only to its owner and admins" if job.private else command or "Python calls",
        "In": "the home directory" if job.batch_compat and job.batch_compat.at_home else job.cwd,
        "Output": job.batch_compat and job.batch_compat.stdout,
        "Request": printing.describe_request(job.request) + (", a node alone" if job.exclusive else ""),
        "Queue": job.queue != DEFAULT_QUEUE and job.queue,
        "Priority": "urgent" if job.urgent else job.priority,
        "Pool": job.pool,
        "Cloud": printing.describe_cloud_options(job.cloud_options),
        "Nodes": " ".join(job.nodes + job.labels),
        "After": ", ".join(f"{after.name} ({'each, ' * after.each}{after.on})" for after in job.after),
        "Snapshot": job.snapshot_bytes is not None and printing.size(job.snapshot_bytes),
        "Files": job.undelivered_files and job.undelivered,
        "Hosts": job.ssh_hosts and " ".join(job.ssh_hosts.hosts),
        "Packages": " ".join(job.packages or ()),
        "Credential": job.credential and f"good until {moment(job.credential.expires_at)}",
        "Not renewed": job.credential and job.credential.trouble,
        "Retries": job.retries,
        "Max running": job.max_running,
        **printing.option_rows(job.options, apart_from=_IN_OTHER_ROWS),
        "Submitted": moment(job.submitted_at),
        "Begins": moment(job.begin_at),
        "Started": moment(job.started_at),
        "Ended": moment(job.ended_at),
        "Results": job.results_expired and "deleted, with the output",
    }
    return [(name, value) for name, value in facts.items() if value]


def _attempt_row(attempt: AttemptView) -> tuple[object, ...]:
    wall_s = time.time() - attempt.started_at if attempt.wall_s is None else attempt.wall_s
    usage = duration(max(wall_s, 0)), duration(attempt.cpu_s), printing.size(attempt.peak_memory_bytes)
    return (
        attempt.task,
        attempt.attempt,
        attempt.node,
        moment(attempt.started_at),
        *usage,
        attempt.message or "running",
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
    sections = {
        kind.title(): [f"{name}, {estimate.state}"],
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
@one_job
@click.option("--follow", "-f", is_flag=True, help="Go on showing output until the job ends.")
@click.option(
    "--tail", "-n", type=click.IntRange(0, 10**9), metavar="N", help="Only each task's last N lines."
)
@click.option("--attempt", type=click.IntRange(1, 10**9), metavar="N", help="This attempt, not the latest.")
@click.option("--tag", is_flag=True, help="Start each line with its task's number.")
@click.option("--json", "as_json", is_flag=True, help="Print each piece as a line of JSON.")
def logs(job: str, follow: bool, tail: int | None, attempt: int | None, tag: bool, as_json: bool) -> None:
    """Print what a job or task wrote.

    Its stdout goes to stdout, and its stderr to stderr.
    """
    client = Client()
    try:
        target = client.resolve(job)
        view = client.show(target.job)
        if view.batch_compat and view.batch_compat.stdout:
            note(f"job {view.id} writes its output to {view.batch_compat.stdout}")
        if as_json:
            _print_pieces(client.logs(str(target), follow=follow, attempt=attempt, tail=tail))
        elif follow and attempt is None:
            following.follow(client, target, view, tag=tag, tail=tail)
        else:
            lines = following.Lines(apart=target.task is None and view.tasks.total > 1, tag=tag)
            lines.write(client.logs(str(target), follow=follow, attempt=attempt, tail=tail))
            lines.finish()
    except KeyboardInterrupt:
        note(interrupts.leave(job) if follow else "interrupted; nothing was cancelled")
        sys.exit(INTERRUPTED)


def _print_pieces(pieces: Iterable[OutputPiece]) -> None:
    decoders: dict[tuple[object, ...], codecs.IncrementalDecoder] = {}  # a character may span two pieces
    for piece in pieces:
        key = piece.task, piece.attempt, piece.stream
        decoder = decoders.pop(key, None) or codecs.getincrementaldecoder("utf-8")("replace")
        if text := decoder.decode(piece.data, final=not piece.data):
            click.echo(
                msgspec.json.encode(
                    {"task": piece.task, "attempt": piece.attempt, "stream": piece.stream, "text": text}
                )
            )
        if decoder.getstate()[0]:
            decoders[key] = decoder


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
