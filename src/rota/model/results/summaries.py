"""How a job has gone, in words that the command line and notifications share."""

from msgspec.structs import asdict

from rota.model.jobs.job import Counts
from rota.model.results.table import describe
from rota.model.text import listed, plain
from rota.model.units import counted, format_duration
from rota.model.views import FailureGroup, JobDetail


def of_counts(tasks: Counts) -> str:
    parts = [f"{count:,} {state}" for state, count in asdict(tasks).items() if count]
    return ", ".join(parts[1:]) or "no tasks"


def of_job(job: JobDetail) -> str:
    took = f" in {format_duration(job.ended_at - job.started_at)}" if job.ended_at and job.started_at else ""
    cached = f", {job.cached_tasks:,} from the cache" if job.cached_tasks else ""
    return f"{of_counts(job.tasks)}{took}{cached}" + (f"; {job.message}" if job.message else "")


def of_members(group: FailureGroup) -> str:
    numbers = ", ".join(map(str, group.tasks)) + (", ..." if group.count > len(group.tasks) else "")
    tasks = f"{'tasks' if group.count > 1 else 'task'} {numbers}"
    everyone = "both" if group.count == 2 else f"all {group.count:,}"
    return f"{everyone} have {describe(group.shared, ' and ')}; {tasks}" if group.shared else tasks


def ungrouped(job: JobDetail) -> int:
    """How many have failed in ways too rare to be listed."""
    return max(job.tasks.failed - sum(group.count for group in job.failures), 0)


def of_edits(job: JobDetail) -> list[str]:
    edits = job.edits
    if not edits:
        return []
    tasks = f"{counted(edits.count, 'task')} ({edits.tasks})" if job.tasks.total > 1 else "its task"
    files = f"{listed(edits.files)} {'was' if len(edits.files) == 1 else 'were'} edited"
    lines = [f"{tasks} started after {files}, and so did not run the code that was submitted"]
    if not edits.are_retries:
        lines.append("with --snapshot, every task runs the code as it was at the submit")
    return lines


def of_ending(job: JobDetail) -> list[str]:
    lines = [of_job(job)]
    for group in job.failures:
        lines.append(f"{group.count:,} failed: {group.message} ({of_members(group)})")
    if others := ungrouped(job):
        lines.append(f"{others:,} failed in other ways")
    if job.undelivered_files:
        lines.append(job.undelivered)
    return list(map(plain, lines + of_edits(job)))
