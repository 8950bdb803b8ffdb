"""Tasks without --mem that grow beyond a limit on memory."""

import pytest

from rota.core.jobs import attempts
from rota.model import events
from rota.model.cluster.users import Limits
from rota.model.jobs.tasks import Cause, Ending, StopReason

from support.core_model import CoreModel

GIB = 1 << 30


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join(cpus=4, memory_bytes=16 * GIB)
    core.set_user("ada", limits=Limits(max_memory_bytes=4 * GIB))
    return core


def grow(core, job, *sizes_gib):
    slots = core.slots(job)
    for slot in slots:
        [(batch, span)] = slot.batches.items()
        attempts.started(core.cluster, slot, batch, span.start, core.now.wall)
    core.use({slot: size * GIB for slot, size in zip(slots, sizes_gib, strict=True)})
    return slots


def stops(core):
    recalls = (event for event in core.events if isinstance(event, events.BatchRecalled))
    return [(event.slot.id, event.reason) for event in recalls if event.kill != (0, 0)]


def last_ending(core):
    return [event for event in core.events if isinstance(event, events.AttemptsEnded)][-1].ending


def test_a_task_beyond_its_owners_limit_is_stopped_for_a_job_that_it_keeps_out(core):
    hers = core.submit()
    other = core.submit(cpus=3, owner="eve")
    his = core.submit(owner="bob", memory_bytes=8 * GIB)
    [slot] = grow(core, hers, 15)
    assert not stops(core), "he lacks a CPU too"
    core.finish(other)
    core.submit(owner="eve", memory_bytes=9 * GIB)
    assert stops(core) == [(slot.record.id, StopReason.OUT_OF_MEMORY)]
    core.end(slot, Ending(Cause.OUT_OF_MEMORY))
    core.close_slots()
    assert core.running() == [his] and core.job(hers).state == "failed"
    assert last_ending(core).detail == (
        "ada may have 4G of memory and had 15G, which kept others waiting; book what it needs with --mem"
    )


def test_only_as_many_tasks_of_a_sweep_are_stopped_as_it_takes_and_they_run_again(core):
    sweep = core.submit(3)
    _, largest, _ = grow(core, sweep, 3, 4, 3)
    his = core.submit(owner="bob", memory_bytes=10 * GIB)
    core.end(largest, Ending(Cause.CANCELLED))
    core.close_slots()
    assert stops(core) == [(largest.record.id, StopReason.REQUEUED)]
    assert core.running() == [sweep, sweep, his] and core.job(sweep).tasks.waiting == 1
    assert "ada may have 4G of memory and had 10G" in last_ending(core).detail


def test_a_stopped_task_waits_until_the_limit_has_room_for_what_it_used(core):
    sweep = core.submit(2)
    stopped, kept = grow(core, sweep, 3, 2)
    his = core.submit(owner="bob", memory_bytes=12 * GIB)
    core.end(stopped, Ending(Cause.CANCELLED))
    core.close_slots()
    assert core.running() == [sweep, his]
    core.end(kept)
    core.close_slots()
    assert sorted(core.running()) == [sweep, his] and not core.job(sweep).tasks.waiting


@pytest.mark.parametrize(
    "asked",
    [
        {"owner": "ada", "memory_bytes": 2 * GIB},
        {"owner": "bob", "memory_bytes": GIB},
        {"owner": "bob", "memory_bytes": 13 * GIB},
        {"owner": "bob", "memory_bytes": 8 * GIB, "preemptible": True},
    ],
)
def test_it_runs_on_while_the_excess_keeps_nobody_else_out(core, asked):
    grow(core, core.submit(), 15)
    core.submit(**asked)
    assert not stops(core)


def test_why_names_a_limit_once(core):
    grow(core, core.submit(), 5)
    [said] = core.why(core.submit()).blockers
    assert said.message.startswith("ada may have 4G of memory, has 5G")


def test_lowering_a_limit_stops_no_task_that_has_stopped_growing(core):
    [slot] = grow(core, core.submit(owner="eve"), 15)
    core.set_user("eve", limits=Limits(max_memory_bytes=4 * GIB))
    core.submit(owner="bob", memory_bytes=8 * GIB)
    core.use({slot: 14 * GIB})
    assert not stops(core)


def test_a_queues_total_leaves_memory_to_another_queue_and_the_stop_outlasts_a_broken_link(core):
    core.set_queue("long", node_patterns=("*",), total=Limits(max_memory_bytes=8 * GIB))
    [slot] = grow(core, core.submit(owner="eve", queue="long"), 15)
    core.submit(owner="bob", memory_bytes=2 * GIB, queue="long")
    assert not stops(core)
    core.submit(owner="bob", memory_bytes=2 * GIB)
    core.silence()
    core.join(cpus=4, memory_bytes=16 * GIB)
    assert stops(core) == [(slot.record.id, StopReason.OUT_OF_MEMORY)] * 2
