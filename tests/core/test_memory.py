"""Placement beside tasks that have booked no memory."""

import pytest

from rota.model import reasons
from rota.model.jobs.tasks import Cause, Ending

from support.core_model import CoreModel

G = 1 << 30


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join(cpus=4, memory_bytes=8 * G)
    return core


def test_a_booking_waits_for_memory_that_is_used_and_starts_when_it_is_given_back(core):
    [slot] = core.slots(unbooked := core.submit())
    core.use({slot: 5 * G})
    booked = core.submit(memory_bytes=4 * G)
    assert str(core.reason(booked)) == (
        "needs 4G of memory; n1 has 3G of memory free, as tasks without --mem take 5G; job 1 holds the rest"
    )
    core.use({slot: G})
    assert core.running() == [unbooked, booked]


def test_a_task_does_not_start_where_it_would_be_stopped_at_once(core):
    booked, unbooked = core.submit(memory_bytes=8 * G), core.submit()
    assert core.reason(unbooked) == reasons.NoCapacity(
        "memory_bytes", 128 << 20, 0, "n1", is_guess=True, holders=(1,)
    )
    core.finish(booked)
    assert core.running() == [unbooked]


def test_a_sweep_that_is_too_large_for_what_is_free_loses_two_tasks_and_then_waits(core):
    booked, sweep = core.submit(cpus=3, memory_bytes=7 * G), core.submit(100)
    for _ in range(2):
        [slot] = core.slots(sweep)
        core.end(slot, Ending(Cause.OUT_OF_MEMORY))
        core.close_slots()
    assert core.running() == [booked] and core.reason(sweep).is_guess
    core.finish(booked)
    assert core.running() == [sweep] * 4


def test_a_sweep_runs_as_many_tasks_at_once_as_its_last_ones_show_to_fit(core):
    sweep = core.submit(100)
    for _ in range(12):
        slot = min(core.slots(sweep), key=lambda slot: min(slot.batches))
        core.use({slot: 3 * G})
        core.end(slot)
        core.close_slots()
    assert core.running() == [sweep] * 2
    for _ in range(2):
        core.use({})
        core.end(core.slots(sweep)[0])
    core.end(core.slots(sweep)[-1])
    assert core.running() == [sweep] * 4
