"""Answers about jobs and tasks, from the core for what is live and from the store for the rest."""

import heapq
import re
from collections.abc import Iterable
from functools import partial
from itertools import islice

from msgspec.structs import asdict, replace

from rota.core import queries
from rota.core.explain import start_estimate, wait_reasons
from rota.errors import NotFoundError, RefusedError
from rota.model.input_limits import MAX_ID
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import Job, JobFilter, State
from rota.model.jobs.submissions import Submission
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.model.jobs.tasks import FINAL, NEVER_SUBMITTED, Cause, Phase, TaskId
from rota.model.units import format_duration
from rota.model.views import AttemptView, Estimate, JobView, TaskView
from rota.server.queries import origins
from rota.server.writer import Writer, clock
from rota.wire.api import AttemptPage

_SHOWN_NODES = 3
_TASKS_IN_A_PAGE = 2_000
TRIM_AFTER_S = 7 * 86_400


def find(writer: Writer, job_id: int) -> Job:
    if live := writer.cluster.jobs.get(job_id):
        return live.record
    if record := writer.store.records.job(job_id):
        return record
    raise NotFoundError(f"there is no job {job_id}", "`rota ls --all` lists the jobs")


def upstream(writer: Writer, job: Job, makers: Iterable[int]) -> tuple[int, ...]:
    """What the job has upstream once its calls also take inputs from these. Only its owner's jobs count."""
    found = set(job.upstream)
    for maker in map(partial(find, writer), makers):
        if maker.owner == job.owner:
            found.update((maker.id, *maker.upstream))
    return tuple(sorted(found))


def find_kept(writer: Writer, job_id: int) -> Job:
    job = find(writer, job_id)
    check_kept(writer, job)
    return job


def check_kept(writer: Writer, job: Job) -> None:
    if job.state.finished and writer.store.records.expired(job.id):
        raise RefusedError(
            f"the inputs, output and results of job {job.id} have been deleted", _deleters(writer)
        )


def _deleters(writer: Writer) -> str:
    if (keep_s := writer.settings.keep_results_s) is None:
        return "`rota rm` does that"
    return f"`rota rm` does that, and keep_results in rota.toml after {format_duration(keep_s)}"


def check_can_run(writer: Writer, job: Job) -> None:
    if job.state.finished and writer.store.records.expired(job.id):
        raise RefusedError(
            f"job {job.id} cannot run again, because its code and inputs have been deleted with its results",
            f"submit it again; {_deleters(writer)}",
        )
    if job.ended_at is not None and writer.store.records.trimmed(job.id):
        raise RefusedError(
            f"job {job.id} ended more than {format_duration(TRIM_AFTER_S)} ago, so its environment has been deleted",
            "submit it again",
        )


def numbering(writer: Writer, job: Job) -> Numbering:
    return Numbering(writer.store.payloads.spec(job.id).array)


def span_of(writer: Writer, job: Job, task: int | None) -> range:
    """The position of the task with this number, or with None those of all."""
    if task is None:
        return range(job.tasks.total)
    position = numbering(writer, job).position(task)
    if position is None or position >= job.tasks.total:
        raise NotFoundError(f"job {job.id} has no task {task}", f"`rota show {job.id}` lists its tasks")
    return range(position, position + 1)


def job_views(writer: Writer, jobs: Iterable[Job]) -> list[JobView]:
    known: wait_reasons.Known = {}
    return [job_view(writer, job, known) for job in jobs]


def job_view(writer: Writer, job: Job, known: wait_reasons.Known | None = None) -> JobView:
    live = writer.cluster.jobs.get(job.id)
    policy = job.policy
    reason = wait_reasons.first(writer.cluster, live, known) if live else None
    slots = [part.record for slot in live.busy.values() for part in slot.parts] if live else []
    nodes = {slot.node for slot in slots}
    return JobView(
        id=job.id,
        name=job.name,
        owner=job.owner,
        queue=policy.queue,
        project=policy.project,
        state=job.state,
        request=policy.request,
        tasks=job.tasks,
        reason=reason,
        message=str(reason) if reason else job.cancelled_because or _skipped_because(writer, job),
        retries=policy.retries,
        max_running=policy.max_running,
        priority=policy.priority,
        urgent=policy.urgent,
        exclusive=policy.constraints.exclusive,
        pool=policy.constraints.pool,
        nodes=policy.constraints.nodes,
        labels=policy.constraints.labels,
        after=policy.after,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        cloud_options=policy.constraints.cloud_options,
        interactive=policy.interactive,
        begin_at=policy.begin_at,
        held=job.held and not job.state.finished,
        cpus_in_use=sum(slot.allocation.cpus for slot in slots),
        nodes_in_use=len(nodes),
        running_on=tuple(heapq.nsmallest(_SHOWN_NODES, nodes)),
        remaining_s=queries.remaining_s(live) if live else None,
        undelivered_files=0
        if policy.constraints.snapshot_bytes is None
        else writer.store.files.undelivered(job.id),
    )


def _skipped_because(writer: Writer, job: Job) -> str | None:
    if not job.tasks.cancelled or job.tasks.failed:
        return None
    position = writer.store.history.first_skipped(job.id)
    return None if position is None else why_skipped(writer, job, position)


def why_skipped(writer: Writer, job: Job, position: int) -> str:
    origin = origins.of(writer, TaskId(job.id, position))
    name = f"{job.id}.{numbering(writer, job).number(position)}"
    if origin.task == NEVER_SUBMITTED:
        return f"{name} did not run: a call that it depends on was never submitted"
    other = find(writer, origin.task.job)
    needed = f"{other.id}.{numbering(writer, other).number(origin.task.position)}"
    ended = "was cancelled" if origin.ending and origin.ending.cause is Cause.CANCELLED else "failed"
    return f"{name} did not run: it depends on {needed}, which {ended}"


def as_submitted(job: Job, spec: TaskSpec) -> Submission:
    """The job's options as they are now, where the table of options looks for them."""
    program = spec.program
    if isinstance(program, Command) and program.batch_compat and program.batch_compat.warning_signal:
        # The last release stored it there, where `alter` could not take it away.
        program = replace(program, batch_compat=replace(program.batch_compat, warning_signal=None))
        spec = replace(spec, program=program, warning=spec.warning_signal)
    return Submission("", job.name, spec, job.policy)


def attempts_for_others(attempts: list[AttemptView]) -> list[AttemptView]:
    return [replace(attempt, message=attempt.cause and attempt.cause.words) for attempt in attempts]


def newest(writer: Writer, wanted: JobFilter, before: int, limit: int) -> list[Job]:
    """If the search is for an id, or for one of that job's tasks, the job heads the first page."""
    asked = re.fullmatch(r"([0-9]{1,15})(?:\.[0-9]+)?", wanted.search.strip())
    exact = asked and writer.store.records.job(int(asked[1]))
    if not exact or not replace(wanted, search="").passes(exact):
        return _newest(writer, wanted, before, limit)
    others = [job for job in _newest(writer, wanted, before, limit + 1) if job.id != exact.id]
    return ([exact] * (before == MAX_ID) + others)[:limit]


def _newest(writer: Writer, wanted: JobFilter, before: int, limit: int) -> list[Job]:
    if not wanted.states or any(state.finished for state in wanted.states):
        return writer.store.accounting.newest(wanted, before, limit)
    older = (job.record for key, job in reversed(writer.cluster.jobs.items()) if key < before)
    return list(islice(filter(wanted.passes, older), limit))


def task_view(writer: Writer, job: Job, task: int) -> TaskView:
    span = span_of(writer, job, task)
    [(_, task_state)] = writer.store.records.runs(job.id, span.start, span.stop)
    attempts = attempts_in(writer, job, span)
    if task_state.phase in FINAL:
        state = State(task_state.phase.shown)
    elif attempts and attempts[-1].cause is None:
        state = State.RUNNING
    else:
        state = State.HELD if job.held else State.WAITING
    message = None
    if task_state.phase is Phase.SKIPPED:
        message = why_skipped(writer, job, span.start)
    elif task_state.phase is Phase.BLOCKED and (live := writer.cluster.jobs.get(job.id)):
        message = str(wait_reasons.of_blocked(writer.cluster, live, span.start) or "") or None
    is_cached = state is State.SUCCEEDED and not task_state.attempts
    return TaskView(job.id, task, state, attempts, message, is_cached)


def why(writer: Writer, job: Job, task: int | None) -> Estimate:
    live = writer.cluster.jobs.get(job.id)
    if task is None:
        return start_estimate.of(writer.cluster, live, clock()) if live else Estimate(job.id, job.state)
    if not live:
        return Estimate(job.id, task_view(writer, job, task).state, task=task)
    position = span_of(writer, job, task).start
    return replace(start_estimate.of_task(writer.cluster, live, position, clock()), task=task)


def attempt_page(writer: Writer, job: Job, first: int) -> AttemptPage:
    runs = writer.store.records.runs(job.id, first, job.tasks.total)
    tried = (start for start, task_state in runs if task_state.attempts or task_state.slot)
    first = max(first, next(tried, job.tasks.total))  # a large array is mostly tasks that never ran
    stop = min(first + _TASKS_IN_A_PAGE, job.tasks.total)
    return AttemptPage(
        attempts_in(writer, job, range(first, stop)), str(stop) if stop < job.tasks.total else None
    )


def attempts_in(writer: Writer, job: Job, span: range, known: Numbering | None = None) -> list[AttemptView]:
    number = (known or numbering(writer, job)).number
    found = [
        AttemptView(
            task=number(task),
            attempt=attempt,
            node=node,
            ended_at=usage.started_at + usage.wall_s,
            cause=ending.cause,
            message=ending.message,
            exit_code=ending.exit_code,
            signal=ending.signal,
            **asdict(usage),
        )
        for task, attempt, node, ending, usage in writer.store.history.attempts(job.id, span.start, span.stop)
    ]
    if live := writer.cluster.jobs.get(job.id):
        held = (live.busy.get(task_state.slot) for _, _, task_state in live.tasks.runs(span.start, span.stop))
        for slot in {slot.record.id: slot.record for slot in held if slot}.values():
            if slot.running is not None and slot.running_since and slot.running in span:
                attempt = live.tasks[slot.running].attempts + 1
                found.append(AttemptView(number(slot.running), attempt, slot.node, slot.running_since))
    return sorted(found, key=lambda view: (view.task, view.attempt))
