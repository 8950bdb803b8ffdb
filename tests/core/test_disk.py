"""Booking scratch disk, on a fake clock."""

import pytest
from msgspec.structs import replace

from rota import RefusedError
from rota.core.inputs.nodes import StatusReported
from rota.core.jobs import lifecycle
from rota.model.cluster.nodes import Status
from rota.model.cluster.queues import QueuePolicy

from support.core_model import CoreModel

G = 1 << 30


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join(cpus=8, memory_bytes=64 * G, disk_bytes=100 * G)
    return core


def measure(core, bookable_bytes):
    core.apply(StatusReported("n1", Status(0, 64 * G, 0, bookable_disk_bytes=bookable_bytes)))
    core.step()


def test_a_task_waits_while_the_disk_is_booked_out_and_others_go_on(core):
    first, second = core.submit(disk_bytes=60 * G), core.submit(disk_bytes=60 * G)
    plain = core.submit()
    assert core.running() == [first, plain]
    assert str(core.reason(second)) == (
        "needs 60G of scratch disk; n1 has 40G of scratch disk free; job 1 holds the rest"
    )
    assert "`rota alter 2 --disk 40G` fits what is free on n1" in core.why(second).advice
    core.finish(first)
    assert core.running() == [second, plain]


def test_bookings_outlast_a_restart(core):
    sweep = core.submit(5, disk_bytes=40 * G)
    core.restart()
    core.join(cpus=8, memory_bytes=64 * G, disk_bytes=100 * G)
    assert core.running() == [sweep, sweep]


def test_a_request_that_no_node_could_hold_is_refused_with_the_largest(core):
    core.join("n2", cpus=1, disk_bytes=500 * G)
    with pytest.raises(RefusedError, match="no node has 1T of scratch disk: the largest, n2, has 500G"):
        core.submit(disk_bytes=1024 * G)
    with pytest.raises(RefusedError, match="200G of scratch disk with 2 CPUs: the largest, n1, has 100G"):
        core.submit(cpus=2, disk_bytes=200 * G)


def test_an_agent_that_reports_no_disk_gets_only_tasks_that_ask_for_none(tmp_path):
    core = CoreModel(tmp_path)
    core.join("old")
    with pytest.raises(RefusedError, match="the largest, old, has none") as raised:
        core.submit(disk_bytes=G)
    assert "upgraded" in raised.value.hint
    core.join("new", disk_bytes=G)
    booking, plain = core.submit(2, disk_bytes=G), core.submit(3)
    assert [slot.record.node for slot in core.slots(booking)] == ["new"]
    assert len(core.slots(plain)) == 3


def test_no_task_starts_where_other_files_have_filled_the_disk(core):
    measure(core, 30 * G)
    job, plain = core.submit(disk_bytes=50 * G), core.submit()
    assert core.running() == [plain]
    assert "n1 has 30G of scratch disk free, as other files take 70G" in str(core.reason(job))
    measure(core, 50 * G)
    assert core.running() == [job, plain]


def test_a_sweep_keeps_only_the_slots_that_a_filled_disk_still_holds(core):
    sweep, plain = core.submit(9, disk_bytes=40 * G), core.submit(9, max_running=1)
    measure(core, 50 * G)
    for slot in (*core.slots(sweep), *core.slots(plain)):
        core.end(slot)
    core.close_slots()
    assert core.running() == [sweep, plain]


def test_a_node_offers_what_has_come_free_since_its_agent_started(core):
    measure(core, 300 * G)
    measure(core, 200 * G)
    core.restart()
    assert core.reason(core.submit(disk_bytes=300 * G))


@pytest.mark.parametrize("policy", QueuePolicy)
def test_a_stream_of_small_bookings_does_not_starve_a_large_one(core, policy):
    core.set_queue(policy=policy)
    small = []
    for _ in range(3):
        core.pass_time(30)
        small.append(core.submit(disk_bytes=30 * G, time_s=100))
    large = core.submit(disk_bytes=90 * G, time_s=100)
    for job in small:
        core.pass_time(30)
        core.submit(disk_bytes=30 * G, time_s=100)
        core.finish(job)
    assert core.running() == [large]


def test_a_job_that_waits_for_disk_lets_others_backfill_and_reserve_cpus(core):
    holder = core.submit(disk_bytes=60 * G, time_s=9_000)
    core.submit(disk_bytes=90 * G)
    short, spare = core.submit(disk_bytes=30 * G, time_s=100), core.submit(disk_bytes=10 * G)
    assert core.running() == [holder, short, spare]
    wide = core.submit(cpus=6, time_s=100)
    core.submit(5, time_s=5_000)
    core.finish(short)
    assert wide in core.running()


def test_as_few_preemptible_tasks_are_stopped_as_free_the_disk(core):
    core.submit(3, disk_bytes=30 * G, preemptible=True)
    idle = core.submit(preemptible=True)
    job = core.submit(disk_bytes=35 * G, owner="bob")
    core.stop_preempted()
    assert core.running() == [1, 1, idle, job]


def test_a_task_on_several_nodes_books_it_on_each(core):
    core.join("n2", disk_bytes=10 * G)
    with pytest.raises(RefusedError, match="needs 2 nodes with 1 CPU and 60G of scratch disk each"):
        core.submit(nodes=2, disk_bytes=60 * G)
    core.join("n3", disk_bytes=70 * G)
    core.submit(2, nodes=2, disk_bytes=60 * G)
    assert [node.taken.disk_bytes for node in core.cluster.nodes.values()] == [60 * G, 0, 60 * G]


def test_an_altered_request_holds_for_the_tasks_that_start_afterwards(core):
    job = core.cluster.jobs[core.submit(9, disk_bytes=60 * G)]
    policy = job.record.policy
    less = replace(policy, request=replace(policy.request, disk_bytes=20 * G))
    lifecycle.alter(core.cluster, job, less, None, core.now)
    core.step()
    assert sorted(slot.counted.disk_bytes for slot in job.slots.values()) == [20 * G, 20 * G, 60 * G]


def test_why_names_the_waiting_task_that_holds_the_disk_which_its_job_needs(core):
    [parent] = core.slots(core.submit(cpus=8, disk_bytes=60 * G))
    child = core.submit(disk_bytes=60 * G, parent=parent)
    core.wait(parent, child)
    assert core.reason(child).waiter == parent.record.job and core.reason(child).resource == "disk_bytes"
