"""The promises, held against what the nodes did and what the database holds. It knows nothing of the core."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass

from msgspec import msgpack

from rota.model.jobs.job import Condition
from rota.model.jobs.tasks import Cause, Ending

LOST_AFTER_S = 25
MOST_CPUS = {"ada": 3, "bob": 99}


class BrokenPromiseError(Exception):
    pass


def hold(number, kept, words):
    if not kept:
        raise BrokenPromiseError(f"promise {number}: {words}")


@dataclass(eq=False)
class Run:
    """One start of a task on a node."""

    node: object
    runner: object
    job: int
    task: int
    attempt: int
    mark: bytes
    given: dict  # for each of its inputs, the mark of some run or the digest of that
    ending: Ending | None = None
    forfeit: bool = False  # its runner was killed, or its node wiped or silent for too long
    is_stored: bool = True  # or else its result never reached the server

    @property
    def digest(self):
        return hashlib.sha256(self.mark).hexdigest()

    @property
    def is_excused(self):
        return self.forfeit or self.node.silent_s >= LOST_AFTER_S


def _needed_tasks(policy, task):
    """Those of other arrays that must have succeeded. All arrays here count from 1."""
    of_tasks = (after for after in policy.after if after.on is Condition.SUCCESS)
    return [(after.job, task if after.each else after.task - 1) for after in of_tasks]


class Checker:
    def __init__(self):
        self.acknowledged, self.policy = {}, {}  # ids by key, and policies by name
        self.runs, self.live = defaultdict(list), {}
        self.members = defaultdict(list)  # the runs on a wide attempt's further nodes, by its key
        self.requeued = set()  # attempts that a user has asked to repeat, however they end
        self.inputs = {}  # of each call that was acknowledged

    def started(self, node, runner, task, given, wall):
        opened, earlier = runner.opened, self.runs[runner.opened.job, task]
        run = Run(
            node,
            runner,
            opened.job,
            task,
            runner.run.attempt,
            f"{opened.job}.{task} #{len(earlier)}\n".encode(),
            given,
        )
        for needed, value in given.items():
            made = [each for each in self.runs[needed] if each.ending and each.ending.cause is Cause.SUCCESS]
            is_made = any(value in (each.mark, each.digest) for each in made)
            hold(8, is_made, f"call {run.job}.{task} started before its input {needed} had succeeded")
        policy = self.policy[opened.name]
        hold(8, wall >= (policy.begin_at or 0), f"job {run.job} started before its begin time")
        for needed in _needed_tasks(policy, task):
            has_succeeded = any(
                each.ending and each.ending.cause is Cause.SUCCESS for each in self.runs[needed]
            )
            hold(8, has_succeeded, f"task {run.job}.{task} started before {needed} had succeeded")
        for other in earlier:
            has_failed = other.ending and (other.ending.cause is not Cause.SUCCESS or not other.is_stored)
            is_asked = (run.job, task, other.attempt) in self.requeued
            may = (
                has_failed
                or ((other.is_excused or self._has_lost_a_member(other)) and policy.rerun)
                or (is_asked and (other.ending or other.is_excused))
            )
            hold(2, may, f"task {run.job}.{task} ran again")
        if opened.node_rank is not None:
            self._check_nodes(run, policy)
        earlier.append(run)
        self._check_capacity(run)
        return run

    def member_started(self, node, runner, task):
        run = Run(node, runner, runner.opened.job, task, runner.run.attempt, b"", {})
        self.members[runner.opened.task_key].append(run)
        self._check_capacity(run)

    def _check_nodes(self, run, policy):
        nodes = {peer.node for peer in run.runner.run.peers}
        hold(9, len(nodes) == policy.request.nodes, f"{run.job}.{run.task} started without all its nodes")
        for earlier in self.runs[run.job, run.task]:
            left = [each for each in self.members[earlier.runner.opened.task_key] if each.runner in self.live]
            is_over = earlier.is_excused or all(each.is_excused for each in left)
            hold(9, is_over, f"{run.job}.{run.task} ran again beside its last attempt")

    def _has_lost_a_member(self, run):
        """Its command's success then does not count, since that may have overlooked the ranks that were stopped."""
        members = self.members[run.runner.opened.task_key]
        return any(
            each.is_excused or (each.ending and each.ending.cause is not Cause.SUCCESS) for each in members
        )

    def _check_capacity(self, run):
        node, opened = run.node, run.runner.opened
        self.live[run.runner] = run
        here = [each.runner.opened for each in self.live.values() if each.node is node]
        # No task here waits in rota, so none lends its CPUs. The histories in tests/core have those.
        hold(4, sum(each.request.cpus for each in here) <= node.info.cpus, f"{node.name} has too few CPUs")
        hold(
            4,
            sum(each.request.memory_bytes or 0 for each in here) <= node.info.memory_bytes,
            "too little memory",
        )
        booked_bytes = sum(each.request.disk_bytes or 0 for each in here)
        hold(4, booked_bytes <= node.info.disk_bytes, f"the scratch disk of {node.name} is overbooked")
        for gpu in opened.gpus:
            hold(
                4,
                sum(min(each.request.gpus, 1) for each in here if gpu in each.gpus) <= 1,
                "a GPU is overbooked",
            )
        counted = [each.runner.opened for each in self.live.values() if not each.is_excused]
        own = (each for each in counted if each.owner == opened.owner and not each.request.preemptible)
        cpus = sum(each.request.cpus for each in own)
        hold(4, cpus <= MOST_CPUS[opened.owner], f"{opened.owner} is over their limit")
        hold(
            4,
            sum(each.job == opened.job and not each.node_rank for each in counted)
            <= (self.policy[opened.name].max_running or 99),
            "too many run at once",
        )

    def ended(self, runner, ending):
        self.live.pop(runner).ending = ending
        may_be_stopped = self.policy[runner.opened.name].request.preemptible
        hold(10, ending.cause is not Cause.PREEMPTED or may_be_stopped, "an ordinary task was preempted")

    def discarded(self, runner):
        if run := self.live.pop(runner, None):
            hold(2, run.is_excused, f"task {run.job}.{run.task} was killed")
            run.forfeit = True

    def excuse(self, runners):
        for run in (
            run
            for runs in (*self.runs.values(), *self.members.values())
            for run in runs
            if run.runner in runners
        ):
            run.forfeit = True

    def requeue(self, job, sql):
        query = "SELECT running, (SELECT attempts FROM tasks WHERE job = slots.job AND slot = slots.id) FROM slots"
        self.requeued |= {(job, task, (ended or 0) + 1) for task, ended in sql(f"{query} WHERE job = {job}")}

    def restarted(self, sql):
        stored = dict(sql("SELECT key, job FROM submissions"))
        hold(1, self.acknowledged.items() <= stored.items(), "an acknowledged job is gone")

    def looked(self, views):
        """At every job, as a user would."""
        for view in views:
            hold(6, view.reason or not view.tasks.waiting, f"job {view.id} waits for no reason")
        finished = {view.id for view in views if view.state.finished}
        for run in self.live.values():
            hold(5, run.job not in finished or run.is_excused, f"a process outlives job {run.job}")

    def settled(self, sql, nodes, machines):
        self.restarted(sql)
        hold(1, len(sql("SELECT id FROM jobs")) == len(self.acknowledged), "a submission made two jobs")
        hold(7, not sql("SELECT id FROM jobs WHERE ended_at IS NULL"), "a job never finished")
        hold(
            7,
            not machines and not sql("SELECT id FROM machines WHERE NOT gone"),
            "a machine was never released",
        )
        hold(5, not any(node.runners for node in nodes), "a runner is left")
        hold(5, not sql("SELECT id FROM slots WHERE ended_at IS NULL"), "a slot is left")
        output = defaultdict(bytes)
        for *key, data in sql("SELECT job, task, attempt, data FROM output ORDER BY id"):
            output[tuple(key)] += data
        results = Counter()
        for job, first, stop, attempt, cause in sql(
            "SELECT job, first, stop, attempt, cause FROM attempts WHERE final"
        ):
            for task in range(first, stop):
                results[job, task] += 1
                ended = [run for run in self.runs[job, task] if run.ending]
                real = [run.mark for run in ended if run.ending.cause == cause and run.is_stored]
                said = output[job, task, attempt]
                if cause in (Cause.SUCCESS, Cause.EXIT_CODE):
                    is_real = said in real or (real and b"cancelled while the server's disk was full" in said)
                    hold(3, is_real, f"the result of {job}.{task} is not that of one run")
                if cause == Cause.FILES_LOST:
                    hold(3, not all(run.is_stored for run in ended), f"{job}.{task} failed for nothing")
        totals = sql("SELECT id, json_extract(record, '$.tasks.total') FROM jobs")
        hold(
            3,
            results == {(job, task): 1 for job, total in totals for task in range(total)},
            "not one result each",
        )
        self._check_graphs(sql)

    def _check_graphs(self, sql):
        causes, values = {}, {}
        for job, first, stop, cause, results in sql(
            "SELECT job, first, stop, cause, results FROM attempts WHERE final"
        ):
            causes |= {(job, task): cause for task in range(first, stop)}
            if cause == Cause.SUCCESS and results:  # a blob is stored as a list of its digest
                stored = [each[0] if isinstance(each, list) else each for each in msgpack.decode(results)]
                values |= {(job, task): value for task, value in enumerate(stored, first)}
        policies = {job: self.policy[name] for name, job in self.acknowledged.items()}
        for (job, task), cause in causes.items():
            if needed := _needed_tasks(policies[job], task):
                could_run = all(causes[each] == Cause.SUCCESS for each in needed)
                hold(
                    8,
                    could_run or cause in (Cause.DEPENDENCY, Cause.CANCELLED),
                    f"{job}.{task} was not skipped",
                )
                hold(8, not could_run or cause != Cause.DEPENDENCY, f"{job}.{task} was skipped for nothing")
        cancelled = sql("SELECT id FROM jobs WHERE json_extract(record, '$.cancelled_because') IS NOT NULL")
        for call, inputs in self.inputs.items():
            could_run = all(causes[each] == Cause.SUCCESS for each in inputs)
            hold(
                8, could_run or causes[call] in (Cause.DEPENDENCY, Cause.CANCELLED), f"{call} was not skipped"
            )
            is_wanted = could_run and (call[0],) not in cancelled  # retrying an input undoes nobody's cancel
            hold(8, not is_wanted or causes[call] != Cause.DEPENDENCY, f"{call} was skipped for nothing")
            if causes[call] == Cause.SUCCESS:
                [run] = [run for run in self.runs[call] if values[call] in (run.mark, run.digest)]
                is_right = run.given == {each: values[each] for each in inputs}
                hold(8, is_right, f"the result of {call} was not made from the results of its inputs")
