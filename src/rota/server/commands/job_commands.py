"""What users ask of jobs. Each function runs inside one of the writer's rounds."""

from collections.abc import Callable, Iterable

from msgspec import msgpack
from msgspec.structs import replace

from rota.core import queries
from rota.core.inputs.jobs import (
    AddCalls,
    CancelJob,
    CancelTasks,
    CredentialChanged,
    HoldJob,
    ReleaseJob,
    RequestsAnswered,
    RequeueTasks,
    ReviveJob,
    RowsStored,
    SubmitJob,
    UseNode,
)
from rota.core.queries import admission
from rota.core.state.clock import Now
from rota.core.state.live import LiveJob, LiveSlot
from rota.errors import DeniedError, NotFoundError, RefusedError, UnreachableError
from rota.model.cluster.nodes import Slot, check_node_name
from rota.model.input_limits import MAX_CPUS, MAX_ID, MAX_MACHINES, check_count, check_number
from rota.model.jobs.job import DEFAULT_QUEUE, Answered, Job, JobPolicy, State
from rota.model.jobs.node_setup import NodeUse, check_files
from rota.model.jobs.notifying import NotifyOn
from rota.model.jobs.submissions import Submission
from rota.model.jobs.task_choice import TaskChoice
from rota.model.jobs.task_credentials import CredentialState
from rota.model.jobs.task_spec import Command, Inputs
from rota.server.auth.guard import Caller
from rota.server.commands import call_graphs, charging, dependencies
from rota.server.files import shared_directories
from rota.server.links import waiting_tasks
from rota.server.queries import chosen_tasks, job_queries
from rota.server.writer import Writer
from rota.wire.api import Cancel
from rota.wire.calls import Use

_MOST_ANSWERED = 16
_ROWS_TOGETHER = 256
_ROW_BYTES_TOGETHER = 256 << 10


def submit(writer: Writer, caller: Caller, submission: Submission, now: Now, *, listening: bool) -> int:
    payloads = writer.store.payloads
    owner = caller.user
    if repeated := payloads.job_with_key(owner, submission.key):
        return repeated
    writer.disk.check(sum(len(value) for row in submission.rows for value in row))
    parent = waiting_tasks.slot_named(writer.cluster, submission.parent, owner)
    submission = replace(submission, policy=_admitted(writer, caller, _with_notify_on(submission), parent))
    submission = replace(
        submission, policy=replace(submission.policy, after=dependencies.paired(writer, submission))
    )
    check_blobs(writer, owner, submission.spec.blobs())
    submission = shared_directories.locate(writer, owner, submission, listening=listening)
    check_possible(writer, owner, submission.policy)
    finished = dependencies.finished_states(writer, submission.policy.after_as_whole)
    total = submission.total if isinstance(submission.spec.program, Command) else None
    key = writer.apply(
        SubmitJob(
            submission.name, owner, submission.policy, total, finished, parent.record.id if parent else None
        )
    )
    if submission.hold:
        writer.apply(HoldJob(key))
    if credential := submission.spec.credential:
        state = CredentialState(submission.credential_source, credential.written_at, credential.expires_at)
        writer.apply(CredentialChanged(key, state))
    spec = replace(submission.spec, inherited=None, fresh_after=0, snapshot_at=now.wall)
    payloads.add_submission(key, owner, submission.key, spec)
    for piece in _pack(submission.rows):
        payloads.add_inputs(key, piece)
        writer.apply(RowsStored(key, piece.stop, piece.weight_bytes))
    dependencies.await_tasks_and_files(writer, writer.cluster.jobs[key].record, [range(total or 0)])
    return key


def check(writer: Writer, caller: Caller, policy: JobPolicy, parent: str) -> None:
    """Refuse as `submit` would, and change nothing. Whether the job's files can reach a node is not judged."""
    policy = _admitted(writer, caller, policy, waiting_tasks.slot_named(writer.cluster, parent, caller.user))
    check_possible(
        writer, caller.user, replace(policy, constraints=replace(policy.constraints, snapshot_bytes=0))
    )


def add_calls(writer: Writer, job: LiveJob, client: str, piece: Inputs) -> None:
    check_blobs(writer, job.record.owner, piece.blobs)
    if piece.node is not None:
        check_node_name(piece.node)
    if piece.depends_on:
        call_graphs.check(writer, job, piece)
    if not job.record.open:
        job_queries.check_can_run(writer, job.record)
    if piece.stop > job.tasks.total:  # a queue that closes lets an open job finish, but a ban does not
        writer.disk.check(sum(map(len, piece.items)))
        admission.check_open(
            writer.cluster, job.record.owner, job.record.policy.queue, if_closed=job.record.open
        )
        charging.check_more_work(writer.cluster, job.record)
    if writer.apply(AddCalls(job.record.id, client, piece.first, piece.stop, piece.weight_bytes, piece.node)):
        writer.store.payloads.add_inputs(job.record.id, piece)
        if piece.cache_keys:
            keys = zip(range(piece.first, piece.stop), piece.cache_keys, strict=False)
            writer.store.cache.add(job.record.id, {position: key for position, key in keys if key})
        if piece.depends_on:
            call_graphs.note_upstream(writer, job, piece.depends_on)
            call_graphs.await_inputs(writer, job.record.id, piece.depends_on)


def use_node(writer: Writer, job: LiveJob, asked: Use) -> None:
    check_node_name(asked.node)
    check_number("a node's CPUs", asked.cpus or 0, -MAX_CPUS, MAX_CPUS)
    check_number("a version", asked.version, 0, MAX_ID)
    was = job.uses.get(asked.node) or NodeUse(asked.node)
    check_count("nodes", len(job.uses) + (asked.node not in job.uses), MAX_MACHINES)
    if asked.version <= was.version:
        return
    files = {file.name: file for file in (() if asked.restart else was.files)}
    files |= {file.name: replace(file, version=asked.version) for file in asked.files}
    use = NodeUse(
        asked.node,
        was.cpus if asked.cpus is None else asked.cpus,
        asked.args or was.args,
        tuple(files.values()),
        was.paused if asked.paused is None else asked.paused,
        asked.version,
        was.round + (asked.restart or asked.args not in (None, was.args)),  # a setup that has run had others
    )
    check_files(use.files)
    check_blobs(writer, job.record.owner, use.blobs)
    writer.store.payloads.keep_blobs(job.record.id, use.blobs)
    writer.apply(UseNode(job.record.id, use, asked.stop))


def cancel(writer: Writer, user: str, job_id: int, asked: Cancel) -> None:
    """Cancelling what has finished changes nothing, so a repeat is harmless."""
    record = job_queries.find(writer, job_id)
    spans = chosen_tasks.of_request(writer, record, asked.task, asked.choice)
    if job_id not in writer.cluster.jobs:
        return
    if asked.task is None and not asked.choice:
        writer.apply(CancelJob(job_id, (asked.because or f"cancelled by {user}")[:1_000]))
        return
    # One that was chosen as waiting may have started an instant ago.
    spares_running = asked.choice and asked.choice.states and State.RUNNING not in asked.choice.states
    for span in spans:
        writer.apply(CancelTasks(job_id, span, kill=not spares_running))


def requeue(writer: Writer, job_id: int, task: int | None, choice: TaskChoice | None = None) -> int:
    job = unfinished(writer, job_id)
    return writer.apply(RequeueTasks(job_id, chosen_tasks.of_request(writer, job.record, task, choice)))


def to_signal(writer: Writer, job_id: int, task: int | None, key: str) -> tuple[int, list[Slot]]:
    """The number of running tasks that the request is for, and the slots of those that still run.

    The first may have been committed and never sent, so a repeat is sent too. A runner knows it by its key.
    """

    def running(job: LiveJob, batches: int) -> list[LiveSlot]:
        span = job_queries.span_of(writer, job.record, task)
        started = ((slot, slot.record.running) for leader in job.busy.values() for slot in leader.parts)
        return [s for s, at in started if at is not None and at in span and job.tasks[at].batch <= batches]

    def count() -> int:
        job = unfinished(writer, job_id)
        for slot in (found := running(job, job.record.batches)):
            if not slot.node.connected:
                raise RefusedError(f"{slot.record.node}, where job {job_id} runs, is silent")
        return len({slot.record.running for slot in found})

    answered = once(writer, job_id, key, count)
    job = writer.cluster.jobs.get(job_id)
    left = running(job, answered.batches) if job else []
    for slot in left:
        if not slot.node.connected:  # as just after a restart, so the client should ask again
            raise UnreachableError(f"{slot.record.node} is silent, and may or may not have had the signal")
    return answered.tasks, [slot.record for slot in left]


def once(writer: Writer, job_id: int, key: str, change: Callable[[], int | None]) -> Answered:
    """Make the change, unless a request with this key already has. It may give a number of tasks."""
    for earlier in job_queries.find(writer, job_id).answered:
        if earlier.key == key:
            return earlier
    tasks = change() or 0
    job = writer.cluster.jobs[job_id]
    answered = Answered(key, tasks, job.record.batches)
    if key:
        writer.apply(RequestsAnswered(job_id, (*job.record.answered, answered)[-_MOST_ANSWERED:]))
    return answered


def hold(writer: Writer, job_id: int) -> None:
    unfinished(writer, job_id)
    writer.apply(HoldJob(job_id))


def release(writer: Writer, job_id: int, now: Now) -> None:
    unfinished(writer, job_id)
    writer.apply(ReleaseJob(job_id))


def revive(writer: Writer, record: Job, now: Now) -> LiveJob:
    """The job in the core, whether or not it had finished."""
    if job := writer.cluster.jobs.get(record.id):
        return job
    job_queries.check_kept(writer, record)
    writer.apply(ReviveJob(writer.store.records.saved(record)))
    return writer.cluster.jobs[record.id]


def _with_notify_on(submission: Submission) -> JobPolicy:
    """From here on it is empty exactly if there is nobody to tell."""
    policy = submission.policy
    is_wanted = submission.spec.notify or submission.spec.mail
    return replace(policy, notify_on=(policy.notify_on or (NotifyOn.END,)) if is_wanted else ())


def _admitted(writer: Writer, caller: Caller, policy: JobPolicy, parent: LiveSlot | None) -> JobPolicy:
    """With its project, its queue and that queue's defaults, if the caller may ask for it there."""
    if policy.urgent:
        caller.need_admin("put a job ahead of other people's")
    policy = in_pools_queue(writer, replace(policy, after=dependencies.resolved(writer, policy.after)))
    policy = replace(policy, queue=queries.resolve_queue(writer.cluster, policy.queue))
    admission.check_open(writer.cluster, caller.user, policy.queue)
    check_alone(writer, caller, policy)
    project = charging.chosen(
        writer.cluster, caller.user, policy.project, parent.job.record if parent else None
    )
    policy = replace(policy, project=project)
    policy = queries.with_nodes_settled(writer.cluster, caller.user, policy)
    return admission.complete(writer.cluster, caller.user, policy)


def check_alone(writer: Writer, caller: Caller, policy: JobPolicy) -> None:
    if policy.alone and not caller.is_admin and not writer.cluster.queues[policy.queue].record.allow_alone:
        raise DeniedError(
            f"queue {policy.queue} does not let a job have it to itself",
            f"an admin can allow that with `rota queues set {policy.queue} --allow-alone`",
        )


def check_possible(writer: Writer, owner: str, policy: JobPolicy) -> None:
    if not queries.awaits_a_pool(writer.cluster, policy):
        admission.check_possible(writer.cluster, owner, policy)


def in_pools_queue(writer: Writer, policy: JobPolicy) -> JobPolicy:
    constraints = policy.constraints
    cloud_options = constraints.cloud_options
    for name, _ in (*cloud_options.images, *cloud_options.instance_types):
        if name:
            queries.find_pool(writer.cluster, name)
    named = [
        queries.find_pool(writer.cluster, name)
        for name in filter(None, (constraints.pool, *cloud_options.clouds))
    ]
    return (
        replace(policy, queue=named[0].record.spec.queue)
        if named and policy.queue == DEFAULT_QUEUE
        else policy
    )


def check_blobs(writer: Writer, owner: str, blobs: Iterable[str]) -> None:
    for blob in blobs:
        if not writer.store.blobs.path(owner, blob).exists():
            raise NotFoundError(f"the server has no file {blob}", "send it before the job that uses it")


def unfinished(writer: Writer, job_id: int) -> LiveJob:
    record = job_queries.find(writer, job_id)
    if job_id not in writer.cluster.jobs:
        raise RefusedError(f"job {job_id} has already finished: it is {record.state}")
    return writer.cluster.jobs[job_id]


def _pack(rows: list[list[str]]) -> Iterable[Inputs]:
    piece = Inputs(0, [])
    size = 0
    for row in rows:
        piece.items.append(msgpack.encode(row))
        size += len(piece.items[-1])
        if len(piece.items) >= _ROWS_TOGETHER or size >= _ROW_BYTES_TOGETHER:
            yield piece
            piece = Inputs(piece.stop, [])
            size = 0
    if piece.items:
        yield piece
