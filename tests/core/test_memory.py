"""Placement beside tasks that have booked no memory."""

import pytest

from rota.model import reasons
from rota.model.jobs.tasks import Cause, Ending

from support.core_model import World

G = 1 << 30


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.join(cpus=4, memory_bytes=8 * G)
    return world


def test_a_booking_waits_for_memory_that_is_used_and_starts_when_it_is_given_back(world):
    [slot] = world.slots(unbooked := world.submit())
    world.use({slot: 5 * G})
    booked = world.submit(memory_bytes=4 * G)
    assert str(world.reason(booked)) == (
        "needs 4G of memory; n1 has 3G of memory free, as tasks without --mem take 5G"
    )
    world.use({slot: G})
    assert world.running() == [unbooked, booked]


def test_a_task_does_not_start_where_it_would_be_stopped_at_once(world):
    booked, unbooked = world.submit(memory_bytes=8 * G), world.submit()
    assert world.reason(unbooked) == reasons.NoCapacity("memory_bytes", 128 << 20, 0, "n1", is_guess=True)
    world.finish(booked)
    assert world.running() == [unbooked]


def test_a_sweep_that_is_too_large_for_what_is_free_loses_two_tasks_and_then_waits(world):
    booked, sweep = world.submit(cpus=3, memory_bytes=7 * G), world.submit(100)
    for _ in range(2):
        [slot] = world.slots(sweep)
        world.end(slot, Ending(Cause.OUT_OF_MEMORY))
        world.close_slots()
    assert world.running() == [booked] and world.reason(sweep).is_guess
    world.finish(booked)
    assert world.running() == [sweep] * 4


def test_a_sweep_runs_as_many_tasks_at_once_as_its_last_ones_show_to_fit(world):
    sweep = world.submit(100)
    for _ in range(12):
        slot = min(world.slots(sweep), key=lambda slot: min(slot.batches))
        world.use({slot: 3 * G})
        world.end(slot)
        world.close_slots()
    assert world.running() == [sweep] * 2
    for _ in range(2):
        world.use({})
        world.end(world.slots(sweep)[0])
    world.end(world.slots(sweep)[-1])
    assert world.running() == [sweep] * 4
