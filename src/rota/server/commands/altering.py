"""Changing the options of a job that has been submitted.

The new values go to the fields that the table of options names, and the result is checked as a submit is. `plan` does
that and changes nothing, so a refusal leaves the job as it was. `commit` then cannot fail.
"""

import math

from msgspec.structs import replace

from rota.core import queries
from rota.core.fit import windows
from rota.core.inputs.jobs import AlterJob, SpecReplaced
from rota.core.queries import admission
from rota.core.state.clock import Now
from rota.errors import RefusedError
from rota.model.jobs import submissions
from rota.model.jobs.dialects import Dialect
from rota.model.jobs.job import Job, JobPolicy, State
from rota.model.jobs.submissions import Submission
from rota.model.jobs.task_spec import Command
from rota.model.options import storing
from rota.model.options.table import OPTIONS
from rota.server.auth.guard import Caller
from rota.server.commands import job_commands
from rota.server.queries import job_queries
from rota.server.writer import Writer, clock
from rota.wire.alter import Alter


def alter(writer: Writer, caller: Caller, job_id: int, asked: Alter, now: Now) -> None:
    """A failed job can be altered too, for its retry."""
    record = job_queries.find(writer, job_id)
    if record.state is not State.FAILED:
        job_commands.unfinished(writer, job_id)
        _check_has_effect(record, asked)
    altered = plan(writer, caller, record, asked)
    job_commands.revive(writer, record, now)
    commit(writer, record, altered)


def plan(
    writer: Writer, caller: Caller, record: Job, asked: Alter, unlimited: tuple[str, ...] | None = None
) -> Submission:
    """The job as it is to be. `unlimited` replaces the parts of the request for which it wants no limit."""
    values = asked.values()
    for option in (OPTIONS[name] for name, value in values.items() if value):
        if record.calls and option.not_for_calls:
            raise RefusedError(
                f"{option.flag} is for commands, and job {record.id} runs Python calls", option.not_for_calls
            )
    spec = writer.store.payloads.spec(record.id)
    if "warn" in values:  # otherwise it stays where the last release's runners look for it
        spec = job_queries.as_submitted(record, spec).spec
    was = Submission("", record.name, spec, admission.as_asked(record.policy))
    altered = storing.store(was, values)
    if "disk" in values:  # a job of 0.1.0 has its --disk among the options for clouds
        altered = storing.replace_at(altered, ["policy", "constraints", "cloud_options", "disk_bytes"], None)
    submissions.check_options(altered)
    submissions.check_preemptible(altered.policy)
    _check_suits_job(record, altered.policy)
    policy = _admitted(writer, caller, record, altered.policy, unlimited)
    return _with_batch_compat_in_step(replace(altered, policy=policy), was)


def commit(writer: Writer, record: Job, altered: Submission) -> None:
    """The job must be in the core. `record` is how it was."""
    payloads = writer.store.payloads
    writer.apply(AlterJob(record.id, altered.policy, altered.name))
    has_new_spec = altered.spec != payloads.spec(record.id)
    if has_new_spec:
        payloads.replace_spec(record.id, altered.spec)
    # A slot is told the spec, the name and whether there are retries only when it opens.
    gains_retries = altered.policy.has_retries and not record.policy.has_retries
    if has_new_spec or altered.name != record.name or gains_retries:
        writer.apply(SpecReplaced(record.id))


def _check_has_effect(record: Job, asked: Alter) -> None:
    if record.tasks.waiting or record.open or record.policy.has_retries:
        return
    for option in (OPTIONS[name] for name in asked.values()):
        if not option.live:
            raise RefusedError(
                f"job {record.id} has no waiting task, and a task that runs keeps its {option.flag}",
                f"to start it again with the new value, hold the job, `rota requeue {record.id}`, alter and release it",
            )


def _check_suits_job(record: Job, policy: JobPolicy) -> None:
    if policy.interactive and (policy.rerun or policy.again_on or policy.hold_on):
        raise RefusedError(f"job {record.id} has a terminal, so it is never run again in its owner's absence")


def _admitted(
    writer: Writer, caller: Caller, record: Job, policy: JobPolicy, unlimited: tuple[str, ...] | None
) -> JobPolicy:
    """With its queue and that queue's defaults, if the caller may ask for it there."""
    was = admission.as_asked(record.policy)
    if _pools(policy) != _pools(was):
        policy = job_commands.in_pools_queue(writer, policy)
    policy = replace(policy, queue=queries.resolve_queue(writer.cluster, policy.queue))
    reshaped = (policy.request, policy.queue, policy.constraints) != (was.request, was.queue, was.constraints)
    reshaped |= policy.max_memory_bytes != was.max_memory_bytes
    if unlimited is not None:
        policy = replace(policy, unlimited=unlimited)
        reshaped = True
    if policy.urgent and not was.urgent:
        caller.need_admin("put a job ahead of other people's")
    if reshaped and was.urgent and not caller.is_admin:  # an admin put the job ahead as it then was
        policy = replace(policy, urgent=False)
    if was.constraints.ssh_hosts and _leaves_its_hosts(was, policy):
        raise RefusedError(f"job {record.id} runs on its own SSH hosts, so its queue and nodes are fixed")
    if policy.queue != was.queue:
        admission.check_open(writer.cluster, record.owner, policy.queue)
        job_commands.check_alone(writer, caller, policy)
    if not reshaped:
        return replace(policy, request=record.policy.request, from_queue=record.policy.from_queue)
    keeps_its_time = (policy.queue, policy.request.time_s) == (was.queue, was.request.time_s)
    gets_time_from_admin = caller.is_admin and policy.request.time_s != was.request.time_s
    policy = admission.complete(
        writer.cluster, record.owner, policy, may_take_longer=keeps_its_time or gets_time_from_admin
    )
    job_commands.check_possible(writer, record.owner, policy)
    if not caller.is_admin:
        _check_windows(writer, record, policy.request.time_s)
    return policy


def _check_windows(writer: Writer, record: Job, time_s: float | None) -> None:
    """A longer limit reaches running tasks, which started only because they would end in time."""
    job = writer.cluster.jobs.get(record.id)
    was_s = record.policy.request.time_s
    if not job or not was_s or (time_s or math.inf) <= was_s:
        return
    wall = clock().wall
    for slot in (part for leader in job.busy.values() for part in leader.parts):
        window = windows.upcoming(slot.node.record, wall)
        if window and window.starts_at <= (windows.stops_at(slot) or wall) - was_s + (time_s or math.inf):
            raise RefusedError(
                f"job {record.id} runs on {slot.record.node}, which is {window.describe(wall)}",
                "ask for a --time that ends before that; an admin may give more",
            )


def _pools(policy: JobPolicy) -> list[str | None]:
    return [policy.constraints.pool, *policy.constraints.cloud_options.clouds]


def _leaves_its_hosts(was: JobPolicy, policy: JobPolicy) -> bool:
    constraints = policy.constraints
    return bool(
        policy.queue != was.queue
        or constraints.nodes
        or constraints.avoided != was.constraints.avoided
        or constraints.labels
        or constraints.pool
        or constraints.cloud_options.needs_a_cloud
    )


def _with_batch_compat_in_step(altered: Submission, was: Submission) -> Submission:
    """Another scheduler's commands and variables report these two from a copy of their own."""
    program = altered.spec.program
    if not isinstance(program, Command) or not program.batch_compat:
        return altered
    batch_compat = program.batch_compat
    if altered.name != was.name:
        batch_compat = replace(batch_compat, name=altered.name)
    if altered.policy.rerun != was.policy.rerun and batch_compat.dialect is Dialect.SLURM:
        batch_compat = replace(batch_compat, may_requeue=altered.policy.rerun)
    return replace(altered, spec=replace(altered.spec, program=replace(program, batch_compat=batch_compat)))
