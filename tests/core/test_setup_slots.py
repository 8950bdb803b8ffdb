"""Slots in the setup role, which a job's workers on each node are forked from."""

import pytest

from rota.core.inputs.jobs import AddCalls, CloseJob, HoldJob, ReleaseJob, UseNode
from rota.core.inputs.slots import NoteArrived, SlotEnded
from rota.model.cluster.nodes import SlotRole
from rota.model.jobs.job import Constraints, Trouble
from rota.model.jobs.node_setup import NodeUse, Note, NoteKind

from support.core_model import World


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.join(cpus=1)
    return world


@pytest.fixture
def job(world):
    job = world.submit(None, constraints=Constraints(forked=True))
    tell(world, AddCalls(job, "client", 0, 1, 0))
    return job


def tell(world, input):
    world.apply(input)
    world.step()


def setup_slot(world, job):
    return world.live(job).setup_slots["n1"].record


def say(world, job, kind, version=0):
    tell(world, NoteArrived(setup_slot(world, job).id, 0, Note(kind, number=version)))


def open_roles(world):
    return [slot.role for slot in world.cluster.slots.values() if not slot.record.closing]


def test_workers_start_once_it_is_ready_and_it_closes_after_them(world, job):
    assert open_roles(world) == [SlotRole.SETUP] and world.cluster.nodes["n1"].taken.cpus == 0
    assert str(world.reason(job)) == "n1 is running the job's setup"
    say(world, job, NoteKind.READY)
    assert open_roles(world) == [SlotRole.SETUP, SlotRole.WORKER]
    tell(world, CloseJob(job))
    world.end(*world.slots(job))
    assert open_roles(world) == [SlotRole.SETUP]
    world.close_slots()
    assert open_roles(world) == [] and world.job(job).state == "running"
    world.close_slots()
    assert world.job(job).state == "succeeded"


def test_a_job_that_is_released_gets_one_before_it_has_any_call(world):
    job = world.submit(None, constraints=Constraints(forked=True))
    tell(world, HoldJob(job))
    tell(world, SlotEnded(setup_slot(world, job).id))
    assert open_roles(world) == []
    tell(world, ReleaseJob(job))
    assert open_roles(world) == [SlotRole.SETUP]


def test_a_failure_counts_only_for_the_round_that_the_client_asked_for_last(world, job):
    tell(world, UseNode(job, NodeUse("n1", version=1, round=1), stop=False))
    say(world, job, NoteKind.SETUP_FAILED)
    world.close_slots()
    assert setup_slot(world, job).allocation.setup_round == 1 and not world.job(job).cancelled_for
    say(world, job, NoteKind.SETUP_FAILED)
    assert world.job(job).cancelled_for is Trouble.SETUP_FAILED
