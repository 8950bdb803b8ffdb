"""How a job ended, in words and as an exit status."""

from rota.cli.printing import describe_counts, failure_rows, note, print_table
from rota.client.api.client import Client, Target
from rota.model.jobs.job import State
from rota.model.units import format_duration
from rota.model.views import JobDetail


def report(client: Client, target: Target, job: JobDetail, *, also_success: bool = False) -> int:
    """Say what went wrong, and give the exit status: for one task, that task's own."""
    if target.task is not None:
        return _report_task(client, target, client.task(str(target)).state, None)
    if job.tasks.total == 1:
        return _report_task(client, target, job.state, job.message)
    if job.state is State.SUCCEEDED and not also_success:
        return 0
    took = f" in {format_duration(job.ended_at - job.started_at)}" if job.ended_at and job.started_at else ""
    note(f"job {job.id}: {describe_counts(job.tasks)}{took}" + (f"; {job.message}" if job.message else ""))
    if job.failures:
        print_table(failure_rows(job), err=True)
        example = f"{job.id}.{job.failures[0].tasks[0]}"
        note(
            f"`rota logs {example}` shows one; `rota retry {job.id}` runs the failed tasks again",
            label="hint",
        )
    return int(job.state is not State.SUCCEEDED)


def _report_task(client: Client, target: Target, state: State, message: str | None) -> int:
    if state is State.SUCCEEDED:
        return 0
    what = f"{'job' if target.task is None else 'task'} {target}"
    if state is State.CANCELLED:
        note(
            f"{what} was cancelled"
            + (f": {message}" if message and not message.startswith("cancelled") else "")
        )
        return 1
    *_, last = client.attempts(str(target))
    note(f"{what} failed" + (f" {last.attempt} times" if last.attempt > 1 else "") + f": {last.message}")
    return last.exit_status or 1
