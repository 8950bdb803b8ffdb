"""What `scontrol` shows of jobs, and its hold, release and requeue."""

import os

from rota.client.api.client import Client
from rota.client.transport import own_task
from rota.compat.shims import rows
from rota.compat.shims.rows import Row
from rota.compat.shims.slurm import slurm_fields
from rota.errors import NotFoundError, RefusedError, UsageError
from rota.model.jobs import dialects
from rota.model.jobs.job import State
from rota.model.views import JobDetail


def hold(client: Client, ids: list[str], *, held: bool) -> None:
    for job, numbers in slurm_fields.choices(ids):
        (client.hold if held else client.release)(f"{job}.{numbers[0][0]}" if numbers else job)


def requeue(client: Client, ids: list[str]) -> None:
    found, unknown = rows.of_jobs(client, slurm_fields.choices(ids), finished=True)
    if unknown:
        raise NotFoundError(f"Invalid job id specified for job {unknown[0]}")
    for job, own in rows.by_job(found).items():
        if (batch_compat := own[0].status.batch_compat) and not batch_compat.may_requeue:
            raise RefusedError(
                f"Requested operation is presently disabled for job {job}", "it has --no-requeue"
            )
        if not any(row.state.finished or row.attempt for row in own):
            raise RefusedError(f"Job is pending execution for job {job}")
    started = (task for row in found if row.state.finished or row.attempt for task in row.each())
    for task in sorted(started, key=rows.is_own):
        target = f"{task.job.id}.{task.numbers[0][0]}"
        if task.state is State.RUNNING:
            own_task.outlast(task.job.id, task.numbers[0][0])
            client.requeue(target)
        elif task.state is not State.SUCCEEDED:
            client.retry(target, cancelled=True, refresh=False)
        elif len(found) == 1:
            raise UsageError(
                f"job {slurm_fields.job_id(task)} has succeeded, and its result stays", "submit it again"
            )


def records(client: Client, ids: list[str]) -> list[list[str]]:
    if ids:
        found = rows.of_jobs(client, slurm_fields.choices(ids), finished=True)[0]
    else:
        found = rows.of_listing(client, client.ls(unfinished=True), finished=False)
    details = {job: client.show(job) for job in rows.by_job(found)}
    return [_lines(row, details[row.job.id]) for row in found]


def _lines(row: Row, detail: JobDetail) -> list[str]:
    job = row.job
    request = row.job.request
    array = f" ArrayJobId={job.id} ArrayTaskId={slurm_fields.index(row)}" if row.status.array else ""
    throttle = f" ArrayTaskThrottle={job.max_running}" if job.max_running else ""
    used, limit = (
        slurm_fields.duration(seconds, full=True) for seconds in (slurm_fields.elapsed_s(row), request.time_s)
    )
    started = slurm_fields.moment(slurm_fields.starts_at(row))
    ends = slurm_fields.moment(slurm_fields.ends_at(row))
    dependency = slurm_fields.dependency(row)
    return [
        f"JobId={slurm_fields.raw_id(row)}{array}{throttle} JobName={row.name}",
        f"UserId={job.owner}",
        f"Priority={job.priority} Nice={-job.priority} Account={row.account or '(null)'} QOS={row.qos or '(null)'}",
        f"JobState={slurm_fields.state(row)} Reason={slurm_fields.reason(row)} Dependency={dependency}",
        f"Restarts={row.attempt.attempt - 1 if row.attempt else 0} BatchFlag=1 ExitCode={slurm_fields.exit_code(row)}",
        f"RunTime={used} TimeLimit={limit}",
        f"SubmitTime={slurm_fields.moment(job.submitted_at)}",
        f"StartTime={started} EndTime={ends}",
        f"Partition={job.queue}",
        f"NodeList={row.node or '(null)'}",
        *([f"BatchHost={row.node}"] if row.node else []),
        f"NumNodes={request.node_count} NumCPUs={row.cpus}",
        f"MinMemoryNode={slurm_fields.memory(row)}",
        f"Command={detail.script if detail.script not in (None, '-') else '(null)'}",
        f"WorkDir={detail.cwd}",
        *([f"Comment={slurm_fields.comment(row)}"] if slurm_fields.comment(row) else []),
        *(f"{name}={path}" for name, path in _streams(row, detail).items()),
    ]


def _streams(row: Row, detail: JobDetail) -> dict[str, str]:
    if not (batch_compat := detail.batch_compat):
        return {}
    of = dialects.Identity(
        detail.id, row.numbers[0][0] if batch_compat.array else None, row.name, detail.owner, row.node
    )
    patterns = {
        "StdErr": batch_compat.stdout if batch_compat.joined else batch_compat.stderr,
        "StdIn": batch_compat.stdin or os.devnull,
        "StdOut": batch_compat.stdout,
    }
    return {
        name: os.path.join(detail.cwd, dialects.expand(batch_compat.dialect, pattern, of))
        for name, pattern in patterns.items()
        if pattern
    }
