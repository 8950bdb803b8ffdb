"""Random histories of users, runners, faults and restarts. `CoreModel` checks the invariants after each step."""

import contextlib
import random

import pytest
from msgspec.structs import replace

from rota import RefusedError
from rota.core.inputs.slots import TasksEnded
from rota.core.jobs import attempts, cancellation, lifecycle, retries
from rota.core.nodes import membership, scratch_disk, unbooked_memory
from rota.model.cluster.nodes import Drain, Grant
from rota.model.cluster.queues import Placement, QueuePolicy
from rota.model.cluster.users import Limits
from rota.model.jobs.job import After, Condition, Constraints, Resources
from rota.model.jobs.tasks import Cause, Ending, Usage

from support.core_model import FAILURE, SUCCESS, CoreModel, seeds

NODES = {
    "n1": {"cpus": 2},
    "n2": {"cpus": 3, "gpus": (8, 16), "disk_bytes": 10},
    "n3": {"cpus": 3, "gpus": (16, 16), "disk_bytes": 10},
}
USERS, QUEUES = ("ada", "bob", "eve"), ("default", "other")
PROJECTS = ("moon", "mars")


def any_request(dice):
    gpus, gpu_mem = dice.choice([(None, None)] * 5 + [(0.6, None), (1, None), (2, None), (None, 6), (1, 12)])
    return Resources(
        dice.choice([1, 1, 2, 3]),
        dice.choice([None, 3, 8]),
        gpus,
        dice.choice([None, 5, 500]),
        gpu_mem,
        disk_bytes=dice.choice([None, None, None, 4, 7]),
    )


def any_limits(dice):
    counts = (dice.choice([None, None, 1, 2, 4]) for _ in range(3))
    return Limits(*counts, max_memory_bytes=dice.choice([None, None, 4, 9]))


def an_admin_acts(core, dice):
    cluster, node = core.cluster, core.cluster.nodes[dice.choice(list(NODES))]
    match dice.randrange(8):
        case 0:
            core.set_queue(
                dice.choice(QUEUES),
                policy=dice.choice(list(QueuePolicy)),
                placement=dice.choice(list(Placement)),
                priority=dice.choice([0, 0, 1]),
            )
        case 1:
            core.set_queue(dice.choice(QUEUES), limits=dice.choice([Limits(), any_limits(dice)]))
        case 2:
            in_queues = {dice.choice(QUEUES): any_limits(dice)}
            core.set_user(
                dice.choice(USERS), weight=dice.choice([1, 3]), limits=any_limits(dice), in_queues=in_queues
            )
        case 3:
            membership.move(cluster, node, dice.choice([QUEUES, QUEUES, ["default"], ["other"]]))
        case 4:
            cluster.set_busy_gpus(node, frozenset(dice.choice([(), (), ("gpu0",)])))
            if node.record.info.disk_bytes:
                scratch_disk.report(cluster, node, dice.choice([10, 10, 5, 0]))
        case 5:
            core.set_queue(dice.choice(QUEUES), total=dice.choice([Limits(), any_limits(dice)]))
        case 6:
            core.set_project(dice.choice(PROJECTS), weight=dice.choice([None, 2]), limits=any_limits(dice))
        case 7:
            membership.keep_for_shells(cluster, node, dice.choice([0, 1]))


def alter(core, dice, job):
    changes = [{"priority": dice.randint(-1, 1)}, {"urgent": True}, {"queue": dice.choice(QUEUES)}]
    was = job.record.policy.request
    request = replace(any_request(dice), nodes=was.nodes, preemptible=was.preemptible)
    policy = replace(job.record.policy, **dice.choice([*changes, {"request": request}]))
    lifecycle.alter(core.cluster, job, policy, None, core.now)


def a_user_acts(core, dice):
    cluster = core.cluster
    if not cluster.last_job or dice.random() < 0.3:
        earlier = dice.sample(
            range(1, cluster.last_job + 1), min(cluster.last_job, dice.choice([0, 0, 1, 2]))
        )
        request = any_request(dice)
        total = dice.choice([None, 1, 3, 40])
        preemptible = dice.random() < 0.25
        core.submit(
            total,
            *(request.cpus, request.memory_bytes, dice.choice(USERS)),
            *(request.gpus, request.time_s, request.gpu_memory_bytes),
            queue=dice.choice([*QUEUES, "default", "default"]),
            project=dice.choice([None, *PROJECTS]),
            interactive=dice.random() < 0.1,
            retries=dice.choice([0, 2]),
            rerun=preemptible or dice.random() < 0.8,
            nodes=dice.choice([None, None, 1, 2, 2, 3]) if total else None,
            preemptible=preemptible,
            disk_bytes=request.disk_bytes,
            resume=dice.choice([0, 1]),
            max_memory_bytes=dice.choice([None, 8]) if request.memory_bytes else None,
            max_running=dice.choice([None, 1, 2]),
            constraints=Constraints(
                nodes=dice.choice([(), (), ("n2",)]),
                per_host=dice.choice([None, None, 1]),
                exclusive=dice.random() < 0.1,
            ),
            after=tuple(After(job, dice.choice(list(Condition))) for job in earlier),
        )
        return
    job = core.live(dice.randint(1, cluster.last_job))
    total, finished = job.tasks.total, core.finished(job.record.policy.after)
    first = dice.randint(0, total)
    span = range(first, min(first + dice.choice([1, 5, 99]), total))

    def retry():
        if spans := retries.to_retry(job.record, job.tasks, span, cancelled=dice.random() < 0.5):
            retries.retry(cluster, job, spans, finished)

    actions = [
        lambda: cancellation.cancel_tasks(cluster, job, span.start, span.stop, kill=dice.random() < 0.5),
        retry,
        lambda: dice.choice([lifecycle.hold, lifecycle.release, lifecycle.release])(cluster, job),
        lambda: dice.random() < 0.3 and cancellation.cancel(cluster, job, "asked"),
        lambda: job.record.open and lifecycle.add_calls(cluster, job, "c", total, total + 9, 1 << 20),
        lambda: dice.random() < 0.3 and lifecycle.close(cluster, job),
        lambda: alter(core, dice, job),
    ]
    dice.choice(actions)()


def a_runner_reports(core, dice, said):
    cluster, now = core.cluster, core.now
    if not cluster.slots:
        return
    slot = dice.choice(list(cluster.slots.values()))
    if dice.random() < 0.15:
        unbooked = [key for key, each in slot.node.slots.items() if not each.record.allocation.memory_bytes]
        unbooked_memory.report(cluster, slot.node, {key: dice.choice([0, 1, 1, 3, 9]) for key in unbooked})
    elif slot.record.closing:
        attempts.slot_ended(cluster, slot, None, now)
    elif not slot.has_begun:
        core.ready(*dice.sample(slot.parts, dice.randint(1, len(slot.parts))))
    elif slot.batches:
        batch, span = next(iter(slot.batches.items()))
        usage = [Usage(0, dice.choice([0.001, 0.001, 0.001, 2]))] * dice.randint(1, len(span))
        ending = dice.choice(
            [SUCCESS] * 5
            + [FAILURE, Ending(Cause.OUT_OF_MEMORY), Ending(Cause.CANCELLED), Ending(Cause.SIGNAL, signal=9)]
            + [Ending(Cause.TIME_LIMIT)]
            + [Ending(Cause.PREEMPTED)] * 9 * bool(slot.record.preempted_for)
        )
        reports = [
            (attempts.ended, (TasksEnded(slot.record.id, batch, span.start, ending, usage, []), now))
        ] * 4
        reports += [
            (attempts.started, (batch, span.start, 1)),
            (attempts.returned, (batch, dice.choice(span), now)),
        ]
        report, arguments = dice.choice(reports)
        report(cluster, slot, *arguments)
        said.append((report, slot.record.id, arguments))


def a_task_acts(core, dice):
    cluster = core.cluster
    if not (busy := [slot for slot in cluster.slots.values() if slot.batches]):
        return
    slot, roll = dice.choice(busy), dice.random()
    if roll < 0.6:
        request = dice.choice([Resources(), any_request(dice)])
        child = core.submit(
            *(dice.choice([1, 3]), request.cpus, request.memory_bytes, slot.job.record.owner, request.gpus),
            parent=slot,
            queue=dice.choice([slot.record.queue] * 3 + [*QUEUES]),
            constraints=Constraints(exclusive=dice.random() < 0.1),
        )
        core.wait(slot, child)
    else:
        core.wait(slot, *([dice.choice(list(cluster.jobs))] if roll < 0.8 else []))


def a_fault_strikes(core, dice, said):
    cluster, name = core.cluster, dice.choice(list(NODES))
    match dice.randrange(9):
        case 0:
            core.restart()
            for name, info in NODES.items():
                core.join(name, **info)
        case 1:
            core.silence(name)
        case 2 | 3:
            core.join(name, **NODES[name], held=dice.choice([None, None, ()]), incarnation=dice.choice("aab"))
        case 4 if cluster.slots:
            attempts.slot_ended(cluster, dice.choice(list(cluster.slots.values())), "killed", core.now)
        case 5 if said:
            report, slot, arguments = dice.choice(said)
            if slot in cluster.slots and report is not attempts.started:
                report(cluster, cluster.slots[slot], *arguments)
                assert not cluster.touched_jobs, "a repeated report changes nothing"
        case 6 if name in cluster.nodes:
            membership.drain(cluster, cluster.nodes[name], dice.choice([*Drain, Drain.NO]))
        case 7 if name in cluster.nodes and dice.random() < 0.3:
            membership.remove(cluster, cluster.nodes[name], core.now)
            core.step()
            core.join(name, **NODES[name], grant=Grant(pool=dice.choice([None, "lab"])))
        case _:
            core.pass_time(dice.choice([1, 70, 130]))


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_invariants_hold_and_every_job_finishes_once_faults_stop(seed, tmp_path):
    core, dice, said = CoreModel(tmp_path), random.Random(seed), []
    for name, info in NODES.items():
        core.join(name, **info)
    core.set_queue("other")
    if seed % 4 < 2:
        core.set_queue("other", node_patterns=("n*",))
        core.set_queue("other", node_patterns=())
    for _ in range(300):
        roll = dice.random()
        if roll < 0.3:
            with contextlib.suppress(RefusedError):
                (a_task_acts if seed % 2 and dice.random() < 0.4 else a_user_acts)(core, dice)
        elif roll < 0.35:
            an_admin_acts(core, dice)
        elif roll < 0.88:
            a_runner_reports(core, dice, said)
        else:
            a_fault_strikes(core, dice, said)
        core.pass_time(dice.choice([0, 0, 0.3]))
        if core.cluster.jobs:
            job = dice.choice(list(core.cluster.jobs))
            assert bool(core.why(job).blockers) == bool(core.reason(job))

    for name, info in NODES.items():
        core.join(name, **info)
        membership.drain(core.cluster, core.cluster.nodes[name], Drain.NO)
        membership.move(core.cluster, core.cluster.nodes[name], ["other" if name == "n3" else "default"])
        membership.keep_for_shells(core.cluster, core.cluster.nodes[name], 0)
        core.cluster.set_busy_gpus(core.cluster.nodes[name], frozenset())
    for name, queue in (("n4", "default"), ("n5", "other"), ("n6", "other")):
        core.join(name)
        membership.move(core.cluster, core.cluster.nodes[name], [queue])
    for name in QUEUES:
        core.set_queue(name, limits=Limits(), total=Limits())
    for name in PROJECTS:
        core.set_project(name, limits=Limits())
    for name in USERS:
        core.set_user(name, limits=Limits(), in_queues={})
    for job in list(core.cluster.jobs.values()):
        if job.record.policy.constraints.nodes:
            lifecycle.alter(core.cluster, job, replace(job.record.policy, queue="default"), None, core.now)
        if job.record.policy.request.nodes:  # which now has enough nodes wherever it is
            fitting = {
                "request": Resources(nodes=job.record.policy.request.nodes),
                "constraints": Constraints(),
            }
            lifecycle.alter(core.cluster, job, replace(job.record.policy, **fitting), None, core.now)
        lifecycle.close(core.cluster, job)
        lifecycle.release(core.cluster, job)
    for _ in range(2_000):
        core.pass_time(1)
        core.close_slots()
        for slot in list(core.cluster.slots.values()):
            if slot.batches and not slot.has_begun:
                core.ready(slot)
            elif slot.batches:
                core.end(slot, count=99, wall_s=0.001)
        if not core.cluster.jobs:
            break
    assert not core.cluster.jobs and not core.cluster.slots
    for job in map(core.job, range(1, core.cluster.last_job + 1)):
        assert job.state.finished
        assert job.tasks.finished == job.tasks.total
        assert all(core.final_results[job.id, task] == 1 for task in range(job.tasks.total))
