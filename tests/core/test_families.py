"""Families of scheduling classes spare a pass work, and change none of its decisions."""

import contextlib
import math
import random
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from rota.core.apply import apply
from rota.core.explain import start_estimate
from rota.core.inputs.cluster import PutQueue, PutUser, Tick
from rota.core.inputs.jobs import CancelJob, HoldJob, ReleaseJob, SubmitJob
from rota.core.inputs.nodes import NodeJoined
from rota.core.inputs.slots import SlotEnded, TasksEnded
from rota.core.jobs import lifecycle
from rota.core.scheduler import backlog, placement
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.queued import class_families, queues
from rota.model.cluster.nodes import Gpu, Grant, NodeInfo
from rota.model.cluster.queues import Queue, QueuePolicy
from rota.model.cluster.users import Limits, User
from rota.model.files.sites import Origin, Site
from rota.model.jobs.job import Constraints, JobPolicy, Resources
from rota.model.jobs.tasks import Usage

from support.core_model import SUCCESS, seeds

MEMORY = 1 << 20
DISK = 1_200
NODES = {
    "large": NodeInfo(6, MEMORY, "a", site=Site("large", has={"a": 0, "b": 0}), disk_bytes=DISK),
    "small": NodeInfo(2, MEMORY // 2, "a", site=Site("small", has={"a": 0}), max_transfer_bytes=500),
    "gpu": NodeInfo(
        4, MEMORY, "a", site=Site("gpu"), gpus=(Gpu("0"),), max_transfer_bytes=900, disk_bytes=DISK // 2
    ),
}


class Core:
    """Without a store, which long queues would make slow."""

    def __init__(self, policy):
        self.cluster, self.now = Cluster(), Now(1e9, 0)
        self.apply(PutQueue(Queue("default", policy=policy)))
        for name, info in NODES.items():
            self.apply(NodeJoined(name, info, Grant(), ()))

    def apply(self, input):
        return apply(self.cluster, input, self.now)

    def submit(self, policy, owner="ada", tasks=1):
        return self.apply(SubmitJob("job", owner, policy, tasks, {}, None))

    def pass_time(self, seconds):
        self.now = Now(self.now.wall + seconds, self.now.monotonic + seconds)
        return self.apply(Tick())

    def end(self, slot):
        """Its task, or else the slot itself."""
        if slot.batches:
            batch, span = next(iter(slot.batches.items()))
            usage = [Usage(0, self.now.wall - slot.fed_at + 1)]
            self.apply(TasksEnded(slot.record.id, batch, span.start, SUCCESS, usage, []))
        else:
            self.apply(SlotEnded(slot.record.id))


def any_policy(dice, *, is_plain, with_disk):
    request = Resources(
        cpus=dice.choice([1, 1, 1, 1, 2, 6]),
        memory_bytes=dice.choice([None, dice.randint(1, MEMORY // 8), *[dice.randint(1, MEMORY)] * 3]),
        gpus=None if is_plain else dice.choice([None] * 9 + [0.5]),
        time_s=dice.choice([None, 100, *[dice.randint(1, 2_000)] * 4]),
        disk_bytes=dice.choice([None, dice.randint(1, DISK // 6), dice.randint(1, DISK)])
        if with_disk
        else None,
    )
    origin = Origin("login", keys=(dice.choice("abc"),))
    constraints = Constraints(origin=origin, snapshot_bytes=dice.choice([100, dice.randint(1, 1_000)]))
    priority = 0 if is_plain else dice.choice([0] * 9 + [1])
    return JobPolicy(
        request, dice.choice(["default", "default", "other"]), constraints=constraints, priority=priority
    )


def history(seed):
    """Each step's events, the nodes that it left reserved, and now and then what `rota why` says."""
    dice, core = random.Random(seed), Core(list(QueuePolicy)[seed % len(QueuePolicy)])
    cluster, owners = core.cluster, dice.choice([["ada"], ["ada", "bob"]])
    # A job that is overdue, jumps its owner's line or is a sweep moves its owner's turn even if it gets nothing.
    is_plain = len(owners) > 1
    new_policy = partial(any_policy, dice, is_plain=is_plain, with_disk=seed % 3 != 1)
    cluster.set_tuning(replace(cluster.tuning, overdue_after_s=1e9 if is_plain else 500))
    limits = Limits(dice.choice([None, None, 7]), max_memory_bytes=dice.choice([None, None, MEMORY]))
    core.apply(PutUser(User("ada", limits=limits)))
    other = Queue(
        "other", dice.choice(list(QueuePolicy)), priority=dice.choice([0, 1]), node_patterns=("large", "gpu")
    )
    core.apply(PutQueue(other))
    for step in range(200):
        for _ in range(50 if len(cluster.jobs) < 20 else dice.choice([0, 0, 0, 1])):
            tasks = 1 if is_plain else dice.choice([1, 1, 1, 3])
            core.submit(new_policy(), dice.choice(owners), tasks)
        job = dice.choice(list(cluster.jobs))
        match dice.randrange(30):
            case 0:
                core.apply(CancelJob(job, "asked"))
            case 1:
                core.apply(HoldJob(job))
                core.apply(ReleaseJob(job))
            case 2:
                lifecycle.alter(cluster, cluster.jobs[job], new_policy(), None, core.now)
            case _ if cluster.slots:
                core.end(dice.choice(list(cluster.slots.values())))
        yield core.pass_time(dice.choice([0, 1, 30]))
        holds = cluster.group_of("default").holds
        yield {node.record.name: [(hold.job.record.id, hold.at) for hold in holds[node]] for node in holds}
        if step % 50 == 0 and job in cluster.jobs:
            yield start_estimate.of(cluster, cluster.jobs[job], core.now)


@contextlib.contextmanager
def every_class_tried():
    with patch.object(queues, "family_key", lambda key: key), patch.object(backlog, "_FEW", math.inf):
        yield


@contextlib.contextmanager
def every_family_searched():
    with (
        patch.multiple(backlog, _FEW=0, _FEW_IN_A_FAMILY=1),
        patch.object(backlog.Backlog, "worth_trying", lambda self, waiting: waiting),
        patch.object(class_families, "_MOST_CHILDREN", 4),
    ):
        yield


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_a_search_decides_as_trying_every_class_would(seed):
    with every_class_tried():
        expected = list(history(seed))
    with every_family_searched():
        for step, found in enumerate(history(seed)):
            assert found == expected[step], step


@pytest.mark.parametrize("in_disk", [False, True])
@pytest.mark.parametrize("policy", QueuePolicy)
def test_a_pass_tries_few_of_many_jobs_that_all_differ(policy, in_disk):
    dice, core = random.Random(0), Core(policy)
    for _ in range(1_000):
        request = Resources(
            dice.choice([1, 4]), dice.randint(MEMORY // 9, MEMORY), time_s=dice.randint(9, 999)
        )
        if in_disk:
            request = Resources(request.cpus, time_s=request.time_s, disk_bytes=dice.randint(DISK // 9, DISK))
        core.submit(JobPolicy(request))
    core.pass_time(0)
    turn = placement._Pass._take_turn
    with patch.object(placement._Pass, "_take_turn", autospec=True, side_effect=turn) as turns:
        for _ in range(40):
            core.end(next(iter(core.cluster.slots.values())))
            core.pass_time(1)
    assert core.cluster.last_slot >= 20
    assert turns.call_count < 40 * 10


def test_nothing_stays_of_jobs_that_were_cancelled_behind_one_that_waits():
    core = Core(QueuePolicy.FAIR)
    first, *others = [core.submit(JobPolicy(Resources(9, time_s=seconds))) for seconds in range(1, 100)]
    core.pass_time(0)
    for job in others:
        core.apply(CancelJob(job, "asked"))
    core.pass_time(0)
    queue = core.cluster.queues["default"]
    assert [len(family) for family in queue.families.values()] == [1] == [len(queue.scheduling_classes)]
    core.apply(CancelJob(first, "asked"))
    core.pass_time(0)
    assert not (queue.families or queue.scheduling_classes or queue.family_of)
