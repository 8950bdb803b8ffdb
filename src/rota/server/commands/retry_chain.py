"""Running a job's tasks again, together with the chain that it is part of.

A retry reaches back to the jobs whose failure keeps it from running, and forward to those that were cancelled for any
of these. It does the same for single tasks: back to the inputs that failed, and forward to what was skipped for them.
It keeps to one owner's jobs, and undoes no person's cancel unless it is asked to.
"""

import contextlib
from collections import defaultdict

from msgspec.structs import replace

from rota.core import queries
from rota.core.inputs.jobs import AlterJob, AwaitFiles, RetryTasks, SpecReplaced
from rota.core.queries import admission
from rota.core.state.clock import Now
from rota.core.state.live import LiveJob
from rota.core.state.taskmap import TaskMap
from rota.errors import RefusedError, RotaError
from rota.model.jobs.job import Condition, Job
from rota.model.jobs.task_spec import Command, Python, TaskSpec
from rota.model.jobs.tasks import NEVER_SUBMITTED, Phase, joined
from rota.server.auth.guard import Caller
from rota.server.commands import altering, call_graphs, job_commands
from rota.server.files import inheritance
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.wire.retry_requests import ChainRetry, Code, Plan, Step


class _Chain:
    """The jobs that a retry would run again. Working that out changes nothing."""

    def __init__(self, writer: Writer, job_id: int, task: int | None, cancelled: bool) -> None:
        self._writer = writer
        self.jobs: dict[int, Job] = {}
        self.spans: dict[int, list[range]] = {}  # the tasks of each
        self.blocked: dict[int, int] = {}  # jobs that stay cancelled, each with the one that it still needs
        self._task_maps: dict[int, TaskMap] = {}
        record = job_queries.find(writer, job_id)
        span = job_queries.span_of(writer, record, task)
        if spans := self._spans(record, span, cancelled):
            self._add(record, spans)
            self._reach_inputs(record, cancelled)
            self._reach_back(cancelled)
            self._reach_skipped(record.owner)
            self._reach_forward(record.owner)
            self.spans = {key: joined(spans) for key, spans in self.spans.items()}
        elif not self._may_be_back_already(record, cancelled):
            raise queries.nothing_to_retry(record, self._tasks(record), span)

    def count(self, job_id: int) -> int:
        return sum(map(len, self.spans.get(job_id, ())))

    def _may_be_back_already(self, record: Job, cancelled: bool) -> bool:
        """Someone who retries a chain job by job finds that the first retry has done it all."""
        is_waiting = bool(record.waits_for) and not record.state.finished
        return bool(record.policy.after) and not record.tasks.cancelled and (cancelled or is_waiting)

    def _reach_inputs(self, record: Job, cancelled: bool) -> None:
        spans = self.spans[record.id]
        setbacks = call_graphs.setbacks_before(self._writer, record.id, spans)
        lost = {each for each, phase in setbacks.items() if phase is Phase.CANCELLED and not cancelled}
        lost |= setbacks.keys() & {NEVER_SUBMITTED}
        runs = (run for span in spans for run in self._tasks(record).runs(span.start, span.stop))
        if (
            lost
            and Phase.FAILED not in setbacks.values()
            and all(s.phase is Phase.SKIPPED for _, _, s in runs)
        ):
            if NEVER_SUBMITTED in lost:
                raise RefusedError(
                    f"job {record.id} needs an input that was never submitted", "submit it again"
                )
            raise RefusedError(
                f"job {record.id} needs the result of {min(lost).as_call}, which was cancelled",
                "--cancelled also runs that",
            )
        by_job = defaultdict[int, list[range]](list)
        for each in setbacks.keys() - lost:
            by_job[each.job].append(range(each.position, each.position + 1))
        for key, more in by_job.items():
            self._add(job_queries.find(self._writer, key), more)

    def _reach_skipped(self, owner: str) -> None:
        skipped = call_graphs.SkippedTasks(self._writer.store.history.skipped(owner))
        waiting = [(key, joined(spans)) for key, spans in self.spans.items()]
        while waiting:
            for each in skipped.take(*waiting.pop()):
                record = self.jobs.get(each.job) or job_queries.find(self._writer, each.job)
                if record.cancelled_because and record.id not in self.jobs:
                    continue
                with contextlib.suppress(RotaError):  # one that cannot run again does not hold up the rest
                    # Some may have been retried in this very round.
                    runs = self._tasks(record).runs(each.span.start, each.span.stop)
                    spans = [
                        range(first, stop) for first, stop, state in runs if state.phase is Phase.SKIPPED
                    ]
                    self._add(record, spans)
                    waiting.append((each.job, spans))

    def _reach_back(self, cancelled: bool) -> None:
        waiters = list(self.jobs.values())
        while waiters:
            waiter = waiters.pop()
            for condition, needed in self._unmet(waiter):
                problem = (
                    f"job {waiter.id} runs on the {condition} of job {needed.id}, which is {needed.state}"
                )
                spans = self._spans(needed, range(needed.tasks.total), cancelled)
                if needed.owner != waiter.owner:
                    raise RefusedError(problem, f"it is {needed.owner}'s, who can retry it")
                if condition is Condition.FAILURE or not (needed.tasks.failed or needed.tasks.cancelled):
                    raise RefusedError(problem, "submit the job again, without that --after")
                if not spans or (needed.tasks.cancelled and not needed.stranded and not cancelled):
                    raise RefusedError(
                        problem, f"--cancelled also runs the cancelled tasks of job {needed.id}"
                    )
                self._add(needed, spans)
                waiters.append(needed)

    def _reach_forward(self, owner: str) -> None:
        # Oldest first, so that each is judged after all that it waits for.
        for record in self._writer.store.accounting.stranded(owner, after=min(self.jobs)):
            if record.id in self.jobs or not any(after.job in self.jobs for after in record.policy.after):
                continue
            if record.id in self._writer.cluster.jobs:  # another retry in this round has taken it
                continue
            if unmet := self._unmet(record):
                _, needed = unmet[0]
                self.blocked[record.id] = needed.id
                continue
            with contextlib.suppress(RotaError):  # one that cannot run again does not hold up the rest
                self._add(record, self._spans(record, range(record.tasks.total), cancelled=False))

    def _unmet(self, record: Job) -> list[tuple[Condition, Job]]:
        """The jobs outside the chain that have ended in a way that keeps this one from running."""
        others = [after for after in queries.awaited_again(record) if after.job not in self.jobs]
        found = [(after.on, job_queries.find(self._writer, after.job)) for after in others]
        return [(on, needed) for on, needed in found if needed.state.finished and not on.met_by(needed.state)]

    def _add(self, record: Job, spans: list[range]) -> None:
        if record.id not in self.jobs:
            job_queries.check_can_run(self._writer, record)
            admission.check_open(self._writer.cluster, record.owner, record.policy.queue)
            self.jobs[record.id] = record
        self.spans.setdefault(record.id, []).extend(spans)

    def _spans(self, record: Job, span: range, cancelled: bool) -> list[range]:
        return queries.to_retry(record, self._tasks(record), span, cancelled=cancelled)

    def _tasks(self, record: Job) -> TaskMap:
        if record.id not in self._task_maps:
            self._task_maps[record.id] = call_graphs.tasks_of(self._writer, record)
        return self._task_maps[record.id]


def plan(writer: Writer, job_id: int, task: int | None, *, cancelled: bool) -> Plan:
    chain = _Chain(writer, job_id, task, cancelled)
    steps = []
    for key in sorted(chain.jobs):
        spec = writer.store.payloads.spec(key)
        script = spec.program.script if isinstance(spec.program, Command) else None
        steps.append(Step(key, chain.count(key), script, spec.packages))
    return Plan(steps, chain.blocked)


def retry(writer: Writer, caller: Caller, job_id: int, asked: ChainRetry, now: Now) -> int:
    """Gives the number of this job's own tasks that will run again."""
    payloads = writer.store.payloads
    if (repeated := payloads.retried_with_key(job_id, asked.key)) is not None:
        return repeated
    chain = _Chain(writer, job_id, asked.task, asked.cancelled)
    code = dict(asked.code)
    if asked.refresh or asked.script or asked.snapshot:
        code[job_id] = Code(asked.script, asked.snapshot)
    specs = {}
    altered = {}
    for key in code.keys() & chain.jobs.keys():
        spec = payloads.spec(key)
        if changes := code[key].policy:
            altered[key] = altering.plan(writer, caller, chain.jobs[key], changes, code[key].unlimited)
            spec = altered[key].spec
        specs[key] = _with_code(spec, code[key], chain.jobs[key].tasks.total)
        job_commands.check_blobs(writer, chain.jobs[key].owner, specs[key].blobs())

    # Nothing below refuses. Oldest first, so that each finds what it waits for unfinished.
    for key, record in sorted(chain.jobs.items()):
        finished = job_commands.finished_states(writer, queries.awaited_again(record))
        job = job_commands.revive(writer, record, now)
        writer.apply(RetryTasks(key, chain.spans[key], finished))
        if key in altered:
            altering.commit(writer, record, altered[key])
        if key in specs:
            writer.apply(SpecReplaced(key))
            _replace_spec(writer, job, specs[key], now)
        if inheritance.is_needed(writer, job.record):
            writer.apply(AwaitFiles(key))
    for key, spans in chain.spans.items():  # only now, since an input may be of a younger job
        call_graphs.await_again(writer, key, spans)
    payloads.note_retry(job_id, asked.key, chain.count(job_id))
    return chain.count(job_id)


def _replace_spec(writer: Writer, job: LiveJob, spec: TaskSpec, now: Now) -> None:
    key = job.record.id
    files = writer.store.files
    snapshot = spec.snapshot
    if snapshot and snapshot != writer.store.payloads.spec(key).snapshot:
        # What has landed is in the new snapshot, unless its owner has deleted it.
        fresh_after = spec.fresh_after if files.undelivered(key) else files.last_row(key)
        files.empty_changes(key)
        spec = replace(spec, inherited=None, snapshot_at=now.wall, fresh_after=fresh_after)
        policy = job.record.policy
        constraints = replace(
            policy.constraints, snapshot_bytes=snapshot.size_bytes, needs_directory=snapshot.is_partial
        )
        writer.apply(AlterJob(key, replace(policy, constraints=constraints)))
    elif not snapshot:  # it takes the directory as it is now, with any conflict between its inputs' files
        spec = replace(spec, snapshot_at=now.wall)
    writer.store.payloads.replace_spec(key, spec)


def _with_code(spec: TaskSpec, code: Code, total: int) -> TaskSpec:
    program = spec.program
    if code.script and isinstance(program, Command):
        program = replace(program, script=code.script)
    if code.modules and isinstance(program, Python):
        program = replace(program, retried_modules=code.modules, retried_stop=total)
    return replace(
        spec,
        program=program,
        snapshot=spec.snapshot and (code.snapshot or spec.snapshot),
        packages=code.packages or spec.packages,
        env={name: value for name, value in (spec.env | code.variables).items() if value is not None},
    )
