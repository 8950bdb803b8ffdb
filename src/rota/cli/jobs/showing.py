"""`rota show`."""

import shlex
import textwrap
import time
from itertools import islice

import click
import msgspec
from msgspec.structs import replace

from rota.cli import printing
from rota.cli.arguments import one_job
from rota.cli.jobs import outcomes
from rota.cli.printing import duration, json_option, moment, note, print_json, print_table
from rota.client.api.client import Client
from rota.errors import UsageError
from rota.model.jobs.job import DEFAULT_QUEUE
from rota.model.options import table
from rota.model.results import sizing, summaries
from rota.model.results.table import describe
from rota.model.text import listed
from rota.model.units import format_hours
from rota.model.views import AttemptView, JobDetail, NodeWork, TaskView, UsageRow

_SHOWN_ATTEMPTS = 30
_JSON_ATTEMPTS = 10_000
_VALUES_WIDTH = 60
# The options that `show` takes from what every user may see of a job. Any other gets a row of its own.
_IN_OTHER_ROWS = {
    *("name", "cpus", "mem", "time", "gpus", "gpu_mem", "exclusive", "queue", "priority", "urgent"),
    *("begin", "pool", "node", "label", "retries", "max_running", "nodes", "preemptible", "disk", "project"),
    *(option.name for option in table.CLOUDS),
}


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
    usage = None if task else _usage(client, detail)
    if as_json:
        about = _as_json(task) if task else {"usage": usage}
        print_json(msgspec.to_builtins(detail) | about | {"attempts": attempts, "more_attempts": more})
        return
    facts = _facts(detail) + [("Files", line) for line in client._file_notes(detail)]
    print_table(
        facts + (_facts_of_task(task) if task else _facts_of_usage(usage) + _facts_of_use(client, detail))
    )
    if detail.failures and not task:
        click.echo()
        print_table(outcomes.failure_rows(detail))
    if attempts:
        click.echo()
        header = ("TASK", "ATTEMPT", "NODE", "STARTED", "TOOK", "CPU TIME", "PEAK MEMORY", "VALUES", "CAUSE")
        hidden = () if any(attempt.parameters for attempt in attempts) else ("VALUES",)
        print_table([header, *map(_attempt_row, attempts)], hidden=hidden)
    if more:
        note(
            f"these are the first {most} attempts; --all lists all, and `rota show {detail.id}.TASK` one task's"
        )


def _as_json(task: TaskView) -> dict[str, object]:
    own = {"task": task.task, "task_state": task.state, "task_command": task.command}
    return own | {
        name: getattr(task, name) for name in ("parameters", "function", "reported", "report_error", "cached")
    }


def _facts_of_task(task: TaskView) -> list[tuple[str, object]]:
    facts = {
        "Task": f"{task.task}, {task.state}" + ", from the cache" * task.cached,
        "": task.message,
        "Values": task.command is not None and describe(task.parameters),
        "Call" if task.command is None else "Command": outcomes.what_it_runs(task),
        "Reported": describe(task.reported) or task.report_error,
        "Code": task.edited and f"it started after an edit of {', '.join(task.edited)}",
        "Writes to": ", ".join(dict.fromkeys(task.output_files.values())),
    }
    return [(name, value) for name, value in facts.items() if value]


def _usage(client: Client, job: JobDetail) -> UsageRow | None:
    try:
        return client.job_usage(job.id)
    except UsageError:  # the last release's server has no such route
        return None


def _facts_of_usage(usage: UsageRow | None) -> list[tuple[str, object]]:
    if not usage:
        return []
    held = {"CPU": usage.cpu_hours, "GPU": usage.gpu_hours, "GiB": usage.memory_gib_hours}
    parts = {"CPU time": usage.cpu_efficiency, "memory": usage.memory_efficiency}
    facts = {
        "Held": [f"{format_hours(count)} {unit} hours" for unit, count in held.items() if count],
        "Efficiency": [f"{part:.0%} of the {what}" for what, part in parts.items() if part is not None],
    }
    return [(name, ", ".join(said)) for name, said in facts.items() if said]


def _facts_of_use(client: Client, job: JobDetail) -> list[tuple[str, object]]:
    if not job.started_at or not job.tasks.finished:
        return []
    try:
        used = client._used(job.id)
    except UsageError:  # the last release's server has no such route
        return []
    so_far = "" if job.state.finished else " so far"
    facts: list[tuple[str, object]] = [("Used", f"at most {sizing.describe(used, job.request)}{so_far}")]
    # The time limit of a job that resumes is meant to be reached.
    request = replace(job.request, time_s=None) if job.options.get("resume") else job.request
    if options := sizing.suggestions(used, request):
        facts.append(
            (
                "Next time",
                f"{' '.join(options)} would suit {'its tasks' if job.tasks.total > 1 else 'it'} better",
            )
        )
    return facts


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
        "State": f"{job.state}: {job.message}"
        if job.message and not job.tasks.running
        else job.state + ", and held" * job.held,
        "Tasks": summaries.of_counts(job.tasks)
        + (f"; {job.cached_tasks:,} from the cache" if job.cached_tasks else ""),
        "Runs": "shown only to its owner and admins" if job.private else command or "Python calls",
        "In": "the home directory" if job.batch_compat and job.batch_compat.at_home else job.cwd,
        "Commit": job.commit and job.commit + ", with uncommitted changes" * job.is_dirty,
        "Edited": "; ".join(summaries.of_edits(job)),
        "Output": job.batch_compat and job.batch_compat.stdout,
        "Request": printing.describe_request(job.request) + (", a node alone" if job.exclusive else ""),
        "Project": job.project,
        "Queue": job.queue != DEFAULT_QUEUE and job.queue,
        "Priority": "urgent" if job.urgent else job.priority,
        "Pool": job.pool,
        "Cloud": printing.describe_cloud_options(job.cloud_options),
        "Nodes": " ".join(job.nodes + job.labels),
        "Running on": job.request.node_count > 1 and listed(job.running_on, job.nodes_in_use),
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
        "Notification": job.notification,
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
        textwrap.shorten(describe(attempt.parameters), _VALUES_WIDTH, placeholder=" ..."),
        attempt.message or "running",
    )
