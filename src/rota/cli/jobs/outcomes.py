"""How a job ended, in words and as an exit status."""

import shlex

from rota.cli.printing import note, print_table
from rota.client.api.client import Client, Target
from rota.model.jobs.job import State
from rota.model.results import summaries, table
from rota.model.views import JobDetail, TaskView


def report(client: Client, target: Target, job: JobDetail, *, also_success: bool = False) -> int:
    """Say what went wrong, and give the exit status: for one task, that task's own."""
    tell_edits(job)
    if target.task is not None:
        task = client.task(str(target))
        return _report_task(client, target, task.state, None, table.describe(task.parameters))
    if job.tasks.total == 1:
        return _report_task(client, target, job.state, job.message)
    if job.state is State.SUCCEEDED and not also_success:
        return 0
    note(f"job {job.id}: {summaries.of_job(job)}")
    if job.failures:
        print_table(failure_rows(job), err=True)
        example = f"{job.id}.{job.failures[0].tasks[0]}"
        note(
            f"`rota logs {example}` shows one; `rota retry {job.id}` runs the failed tasks again",
            label="hint",
        )
    return int(job.state is not State.SUCCEEDED)


def tell_edits(job: JobDetail) -> None:
    for line, label in zip(summaries.of_edits(job), ("rota", "hint"), strict=False):
        note(f"in job {job.id}, {line}" if label == "rota" else line, label)


def failure_rows(job: JobDetail) -> list[tuple[str, str, str]]:
    """Numbered as --group takes them."""
    rows = []
    for number, group in enumerate(job.failures, 1):
        rows.append((f"  group {number}", f"{group.count:,} failed", group.message))
        rows.append(("", "", summaries.of_members(group)))
    if others := summaries.ungrouped(job):
        rows.append(("", f"{others:,} failed", f"in other ways; `rota results {job.id} --failed` lists all"))
    return rows


def what_it_runs(task: TaskView) -> str | None:
    if task.command is not None:
        return shlex.join(task.command)
    return task.function and f"{task.function}({table.describe(task.parameters, ', ')})"


def _report_task(client: Client, target: Target, state: State, message: str | None, values: str = "") -> int:
    if state is State.SUCCEEDED:
        return 0
    what = f"{'job' if target.task is None else 'task'} {target}" + (f" ({values})" if values else "")
    if state is State.CANCELLED:
        note(
            f"{what} was cancelled"
            + (f": {message}" if message and not message.startswith("cancelled") else "")
        )
        return 1
    *_, last = client.attempts(str(target))
    note(f"{what} failed" + (f" {last.attempt} times" if last.attempt > 1 else "") + f": {last.message}")
    return last.exit_status or 1
