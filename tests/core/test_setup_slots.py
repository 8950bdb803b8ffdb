"""Slots in the setup role, which a job's workers on each node are forked from."""

import pytest

from rota.core.inputs.jobs import AddCalls, CloseJob, HoldJob, ReleaseJob, UseNode
from rota.core.inputs.slots import NoteArrived, SlotEnded
from rota.model.cluster.nodes import SlotRole
from rota.model.jobs.job import Constraints, Trouble
from rota.model.jobs.node_setup import NodeUse, Note, NoteKind

from support.core_model import CoreModel


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join(cpus=1)
    return core


@pytest.fixture
def job(core):
    job = core.submit(None, constraints=Constraints(forked=True))
    tell(core, AddCalls(job, "client", 0, 1, 0))
    return job


def tell(core, input):
    core.apply(input)
    core.step()


def setup_slot(core, job):
    return core.live(job).setup_slots["n1"].record


def say(core, job, kind, version=0):
    tell(core, NoteArrived(setup_slot(core, job).id, 0, Note(kind, number=version)))


def open_roles(core):
    return [slot.role for slot in core.cluster.slots.values() if not slot.record.closing]


def test_workers_start_once_it_is_ready_and_it_closes_after_them(core, job):
    assert open_roles(core) == [SlotRole.SETUP] and core.cluster.nodes["n1"].taken.cpus == 0
    assert str(core.reason(job)) == "n1 is running the job's setup"
    say(core, job, NoteKind.READY)
    assert open_roles(core) == [SlotRole.SETUP, SlotRole.WORKER]
    tell(core, CloseJob(job))
    core.end(*core.slots(job))
    assert open_roles(core) == [SlotRole.SETUP]
    core.close_slots()
    assert open_roles(core) == [] and core.job(job).state == "running"
    core.close_slots()
    assert core.job(job).state == "succeeded"


def test_a_job_that_is_released_gets_one_before_it_has_any_call(core):
    job = core.submit(None, constraints=Constraints(forked=True))
    tell(core, HoldJob(job))
    tell(core, SlotEnded(setup_slot(core, job).id))
    assert open_roles(core) == []
    tell(core, ReleaseJob(job))
    assert open_roles(core) == [SlotRole.SETUP]


def test_a_failure_counts_only_for_the_round_that_the_client_asked_for_last(core, job):
    tell(core, UseNode(job, NodeUse("n1", version=1, round=1), stop=False))
    say(core, job, NoteKind.SETUP_FAILED)
    core.close_slots()
    assert setup_slot(core, job).allocation.setup_round == 1 and not core.job(job).cancelled_for
    say(core, job, NoteKind.SETUP_FAILED)
    assert core.job(job).cancelled_for is Trouble.SETUP_FAILED
