"""Running a job's tasks again, together with the chain that it is part of.

A retry reaches back to the jobs whose failure keeps it from running, and forward to those that were cancelled for any
of these. It does the same for single tasks: back to the inputs and counterparts that failed, and forward to what was
skipped for them. It keeps to one owner's jobs, and undoes no person's cancel unless it is asked to.
"""

import contextlib
import heapq
from collections import defaultdict

from msgspec.structs import replace

from rota.core import queries
from rota.core.inputs.jobs import AlterJob, RetryTasks, SpecReplaced
from rota.core.queries import admission
from rota.core.state.clock import Now
from rota.core.state.live import LiveJob
from rota.core.state.taskmap import TaskMap
from rota.errors import RefusedError, RotaError
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import After, Condition, Job
from rota.model.jobs.task_choice import TaskChoice
from rota.model.jobs.task_spec import Command, Python, TaskSpec
from rota.model.jobs.tasks import NEVER_SUBMITTED, UNSUCCESSFUL, Phase, joined, without
from rota.server.auth.guard import Caller
from rota.server.commands import altering, call_graphs, charging, dependencies, job_commands
from rota.server.queries import chosen_tasks, job_queries
from rota.server.writer import Writer
from rota.wire.retry_requests import ChainRetry, Code, Plan, Step


class _Chain:
    """The jobs that a retry would run again. Working that out changes nothing."""

    def __init__(
        self, writer: Writer, job_id: int, task: int | None, choice: TaskChoice | None, cancelled: bool
    ) -> None:
        self._writer = writer
        self.jobs: dict[int, Job] = {}
        self.spans: dict[int, list[range]] = {}  # the tasks of each
        self.blocked: dict[int, int] = {}  # jobs that stay cancelled, each with the one that it still needs
        self._task_maps: dict[int, TaskMap] = {}
        self._numberings: dict[int, Numbering] = {}
        self._lost: list[tuple[Job, range]] = []  # counterparts that did not succeed, and stay as they are
        record = job_queries.find(writer, job_id)
        asked = chosen_tasks.of_request(writer, record, task, choice)
        if spans := joined(each for span in asked for each in self._spans(record, span, cancelled)):
            self._add(record, spans)
            self._reach_inputs(record, cancelled)
            self._reach_back(cancelled)
            self._check_some_can_run(record)
            self._reach_forward(record.owner)
            self.spans = {key: joined(spans) for key, spans in self.spans.items()}
        elif not self._may_be_back_already(record, cancelled):
            raise queries.nothing_to_retry(record, self._tasks(record), asked)

    def count(self, job_id: int) -> int:
        return sum(map(len, self.spans.get(job_id, ())))

    def _may_be_back_already(self, record: Job, cancelled: bool) -> bool:
        """Someone who retries a chain job by job finds that the first retry has done it all."""
        is_blocked = record.policy.after != record.policy.after_as_whole and record.tasks.waiting
        is_waiting = bool(record.waits_for or is_blocked) and not record.state.finished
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

    def _reach_back(self, cancelled: bool) -> None:
        # Youngest first, so that each is judged with all the tasks that later jobs need of it.
        waiters = sorted(-key for key in self.jobs)
        while waiters:
            waiter = self.jobs[-heapq.heappop(waiters)]
            found = [self._needed(waiter, after, cancelled) for after in self._unmet(waiter)]
            found += (self._counterparts(waiter, key, cancelled) for key in waiter.policy.needed_by_task)
            for needed, spans in found:
                if spans and needed.id not in self.jobs:
                    heapq.heappush(waiters, -needed.id)
                self._add(needed, spans)

    def _needed(self, waiter: Job, after: After, cancelled: bool) -> tuple[Job, list[range]]:
        needed = job_queries.find(self._writer, after.job)
        state = dependencies.state_of(self._writer, after)
        problem = f"job {waiter.id} runs on the {after.on} of {after.subject}, which is {state}"
        span = (
            range(needed.tasks.total) if after.position is None else range(after.position, after.position + 1)
        )
        spans = self._spans(needed, span, cancelled)
        tasks = self._tasks(needed)
        if needed.owner != waiter.owner:
            raise RefusedError(problem, f"it is {needed.owner}'s, who can retry it")
        if after.on is Condition.FAILURE or not tasks.spans_in(span, *UNSUCCESSFUL):
            raise RefusedError(problem, "submit the job again, without that --after")
        if not spans or (tasks.spans_in(span, Phase.CANCELLED) and not needed.stranded and not cancelled):
            raise RefusedError(problem, f"--cancelled also runs the cancelled tasks of job {needed.id}")
        return needed, spans

    def _counterparts(self, waiter: Job, key: int, cancelled: bool) -> tuple[Job, list[range]]:
        """Those in this job that the waiter's tasks need, and that can run again."""
        needed = job_queries.find(self._writer, key)
        wanted = self._numbering(waiter).counterparts(joined(self.spans[waiter.id]), self._numbering(needed))
        setbacks = [each for span in wanted for each in self._tasks(needed).spans_in(span, *UNSUCCESSFUL)]
        spans = []
        if needed.owner == waiter.owner:
            spans = joined(each for span in setbacks for each in self._spans(needed, span, cancelled))
        self._lost += ((needed, span) for span in without(setbacks, spans))
        return needed, spans

    def _check_some_can_run(self, record: Job) -> None:
        """Or they would only be skipped again."""
        needs_a_whole_job = bool(record.stranded) and len(self.jobs) > 1
        spares_some = sum(len(span) for _, span in self._lost) < self.count(record.id)
        if not self._lost or (spares_some and not needs_a_whole_job):
            return
        for key, spans in self.spans.items():
            job = self.jobs[key]
            own_setbacks = [Phase.FAILED] if job.stranded else [Phase.FAILED, Phase.CANCELLED]
            if any(self._tasks(job).spans_in(span, *own_setbacks) for span in spans):
                return
        needed, span = self._lost[0]
        problem = f"job {record.id} needs task {needed.id}.{self._numbering(needed).number(span.start)}"
        if needed.owner != record.owner:
            raise RefusedError(
                f"{problem}, which did not succeed", f"it is {needed.owner}'s, who can retry it"
            )
        raise RefusedError(f"{problem}, which was cancelled", "--cancelled also runs that")

    def _reach_forward(self, owner: str) -> None:
        store = self._writer.store
        with_skipped = store.history.with_skipped(owner)
        skipped_calls = call_graphs.SkippedTasks(store.history.skipped_calls(with_skipped))
        self._reach_skipped_calls(skipped_calls, list(self.jobs))
        first = min(self.jobs)
        later = {record.id: record for record in store.accounting.stranded(owner, after=first)}
        later |= {key: job_queries.find(self._writer, key) for key in with_skipped if key > first}
        # Oldest first, so that each is judged after all that it waits for.
        for key, record in sorted(later.items()):
            if not any(after.job in self.jobs for after in record.policy.after):
                continue
            with contextlib.suppress(RotaError):  # one that cannot run again does not hold up the rest
                # One that is back in the core has been taken by another retry in this round.
                if record.stranded and key not in self.jobs and key not in self._writer.cluster.jobs:
                    self._reach_stranded(record)
                    self._reach_skipped_calls(skipped_calls, [key] if key in self.jobs else [])
                if key in self.jobs or not record.cancelled_because:
                    self._reach_paired(record)

    def _reach_skipped_calls(self, skipped: call_graphs.SkippedTasks, origins: list[int]) -> None:
        waiting = [(key, joined(self.spans[key])) for key in origins]
        while waiting:
            for each in skipped.take(*waiting.pop()):
                record = self.jobs.get(each.job) or job_queries.find(self._writer, each.job)
                if record.cancelled_because and record.id not in self.jobs:
                    continue
                with contextlib.suppress(RotaError):
                    # Some may have been retried in this very round.
                    spans = self._tasks(record).spans_in(each.span, Phase.SKIPPED)
                    self._add(record, spans)
                    waiting.append((each.job, spans))

    def _reach_stranded(self, record: Job) -> None:
        if unmet := self._unmet(record):
            self.blocked[record.id] = unmet[0].job
        else:
            self._add(record, self._spans(record, range(record.tasks.total), cancelled=False))

    def _reach_paired(self, record: Job) -> None:
        for key in filter(self.jobs.__contains__, record.policy.needed_by_task):
            numbering = self._numbering(self.jobs[key])
            for span in numbering.counterparts(joined(self.spans[key]), self._numbering(record)):
                self._add(record, self._tasks(record).spans_in(span, Phase.SKIPPED))

    def _unmet(self, record: Job) -> list[After]:
        """What is outside the chain, and has ended in a way that keeps this job from running."""
        others = (after for after in queries.awaited_again(record) if not self._has(after))
        states = ((after, dependencies.state_of(self._writer, after)) for after in others)
        return [after for after, state in states if state.finished and not after.on.met_by(state)]

    def _has(self, after: After) -> bool:
        spans = self.spans.get(after.job, [])
        return bool(spans) if after.position is None else any(after.position in span for span in spans)

    def _add(self, record: Job, spans: list[range]) -> None:
        if not spans:
            return
        if record.id not in self.jobs:
            job_queries.check_can_run(self._writer, record)
            admission.check_open(self._writer.cluster, record.owner, record.policy.queue)
            self.jobs[record.id] = charging.for_retry(self._writer.cluster, record)
        self.spans.setdefault(record.id, []).extend(spans)

    def _spans(self, record: Job, span: range, cancelled: bool) -> list[range]:
        return queries.to_retry(record, self._tasks(record), span, cancelled=cancelled)

    def _tasks(self, record: Job) -> TaskMap:
        if record.id not in self._task_maps:
            self._task_maps[record.id] = call_graphs.tasks_of(self._writer, record)
        return self._task_maps[record.id]

    def _numbering(self, record: Job) -> Numbering:
        if record.id not in self._numberings:
            array = self._writer.store.payloads.spec(record.id).array
            self._numberings[record.id] = Numbering(array, record.tasks.total)
        return self._numberings[record.id]


def plan(
    writer: Writer, job_id: int, task: int | None, choice: TaskChoice | None, *, cancelled: bool
) -> Plan:
    chain = _Chain(writer, job_id, task, choice, cancelled)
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
    chain = _Chain(writer, job_id, asked.task, asked.choice, asked.cancelled)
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
        finished = dependencies.finished_states(writer, queries.awaited_again(record))
        job = job_commands.revive(writer, record, now)
        writer.apply(RetryTasks(key, chain.spans[key], finished))
        if key in altered:
            altering.commit(writer, record, altered[key])
        if key in specs:
            writer.apply(SpecReplaced(key))
            _replace_spec(writer, job, specs[key], now)
        dependencies.await_tasks_and_files(writer, job.record, chain.spans[key])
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
        if job.record.calls:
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
    if job.record.policy.cache:  # what the new code gives is no result of the call that was submitted
        everything = range(job.tasks.total)
        writer.store.cache.forget(
            key, without([everything], joined(job.tasks.spans_in(everything, Phase.SUCCEEDED)))
        )


def _with_code(spec: TaskSpec, code: Code, total: int) -> TaskSpec:
    program = spec.program
    if code.script and isinstance(program, Command):
        program = replace(program, script=code.script)
    if code.modules and isinstance(program, Python):
        program = replace(program, retried_modules=code.modules, retried_stop=total)
    if code.packages and spec.ssh_hosts:  # the environment that was built for them has the former packages
        spec = replace(spec, ssh_hosts=replace(spec.ssh_hosts, environment=""))
    return replace(
        spec,
        program=program,
        snapshot=spec.snapshot and (code.snapshot or spec.snapshot),
        packages=code.packages or spec.packages,
        env={name: value for name, value in (spec.env | code.variables).items() if value is not None},
    )
