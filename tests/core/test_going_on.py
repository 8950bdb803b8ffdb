"""What follows a time limit and a memory limit."""

import pytest
from msgspec.structs import replace

from rota import RefusedError, UsageError
from rota.core.inputs.jobs import AlterJob
from rota.core.jobs import lifecycle
from rota.model.cluster.queues import QueuePolicy
from rota.model.jobs.tasks import Cause, Ending

from support.core_model import CoreModel

OUT_OF_MEMORY, TIME_LIMIT = Ending(Cause.OUT_OF_MEMORY), Ending(Cause.TIME_LIMIT)


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join(memory_bytes=100)
    return core


def sizes(core, job):
    return {task: s.record.allocation.memory_bytes for s in core.slots(job) for [task] in s.batches.values()}


def restart(core):
    core.restart()
    core.join(memory_bytes=100)


def test_memory_doubles_up_to_the_most_and_spends_no_retry(core):
    job = core.submit(memory_bytes=10, max_memory_bytes=50, retries=3)
    had = []
    while job in core.cluster.jobs:
        had += sizes(core, job).values()
        core.end(core.slots(job)[0], OUT_OF_MEMORY)
        restart(core)
        core.close_slots()
    assert had == [10, 20, 40, 50] and core.job(job).state == "failed"


def test_only_the_task_that_ran_out_gets_more(core):
    job = core.submit(total=4, memory_bytes=10, max_memory_bytes=80)
    core.end(core.slots(job)[0], OUT_OF_MEMORY)
    had = {}
    while job in core.cluster.jobs:
        had |= sizes(core, job)
        core.end(core.slots(job)[0])
        core.close_slots()
    assert had == {0: 20, 1: 10, 2: 10, 3: 10}


def test_a_warm_slot_with_more_memory_is_used_at_once_although_someone_waits(core):
    core.set_queue(policy=QueuePolicy.EASY)
    job = core.submit(total=None, memory_bytes=10, max_memory_bytes=80)
    lifecycle.add_calls(core.cluster, core.live(job), "c", 0, 2, 1)
    core.step()
    core.end(core.slots(job)[0], OUT_OF_MEMORY)
    core.close_slots()
    small, large = core.slots(job)
    core.pass_time(1)
    core.end(large)
    core.submit(cpus=2, owner="bob")
    lifecycle.add_calls(core.cluster, core.live(job), "c", 2, 3, 1)
    core.end(small, OUT_OF_MEMORY)
    assert small.batches and large.batches


def test_retries_do_not_repeat_it_with_the_same_memory(core):
    job = core.submit(memory_bytes=10, retries=3)
    core.end(core.slots(job)[0], OUT_OF_MEMORY)
    assert core.job(job).tasks.failed == 1


def test_a_retry_does_follow_if_the_job_has_been_given_more_meanwhile(core):
    job = core.submit(memory_bytes=10, retries=1)
    policy = core.job(job).policy
    core.apply(AlterJob(job, replace(policy, request=replace(policy.request, memory_bytes=30)), None))
    core.end(core.slots(job)[0], OUT_OF_MEMORY)
    core.close_slots()
    core.pass_time(1)
    assert sizes(core, job) == {0: 30}


def test_a_most_that_cannot_work_is_refused(core):
    with pytest.raises(UsageError, match="none to start from"):
        core.submit(max_memory_bytes=50)
    with pytest.raises(UsageError, match="is less than --mem"):
        core.submit(memory_bytes=60, max_memory_bytes=50)
    with pytest.raises(RefusedError, match="also with --max-mem"):
        core.submit(memory_bytes=60, max_memory_bytes=500)


def test_a_task_resumes_at_once_so_often_and_then_spends_its_retries(core):
    job = core.submit(time_s=5, resume=2, retries=1)
    for _ in range(3):
        assert core.running() == [job]
        core.end(core.slots(job)[0], TIME_LIMIT)
        restart(core)
    assert not core.running()
    core.close_slots()
    core.pass_time(1)
    core.end(core.slots(job)[0], TIME_LIMIT)
    assert core.job(job).tasks.failed == 1
