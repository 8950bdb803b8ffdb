"""Tasks on several nodes: how they are placed, and how their attempts end."""

import pytest

from rota import RefusedError
from rota.core.inputs.jobs import CancelJob
from rota.core.inputs.nodes import DrainNode
from rota.core.inputs.slots import SlotEnded
from rota.model import events, reasons
from rota.model.cluster.nodes import Drain, Grant
from rota.model.cluster.queues import QueuePolicy
from rota.model.cluster.users import Limits
from rota.model.jobs.tasks import Cause, Ending, StopReason

from support.core_model import FAILURE, SUCCESS, CoreModel

STOPPED = Ending(Cause.CANCELLED)


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    for name in ("n1", "n2", "n3"):
        core.join(name)
    return core


def begun(core, nodes=3, **options):
    job = core.submit(cpus=2, nodes=nodes, **options)
    [leader] = core.slots(job)
    core.ready(*leader.parts)
    return job, *leader.parts


def of_kind(happened, kind):
    return [event for event in happened if isinstance(event, kind)]


def endings(core):
    return [event.ending for event in of_kind(core.events, events.AttemptsEnded)]


def stops(happened):
    return {event.slot.node: event.reason for event in of_kind(happened, events.BatchRecalled)}


def rejoin(core):
    core.restart()
    return [event for name in ("n1", "n2", "n3") for event in core.join(name)]


def test_no_node_gets_the_task_until_all_are_ready(core):
    [leader] = core.slots(core.submit(cpus=2, nodes=3))
    first, second, third = leader.parts
    assert not of_kind(core.events + core.ready(first, third), events.BatchAssigned)
    assert not of_kind(rejoin(core), events.BatchAssigned)
    assigned = of_kind(core.ready(second), events.BatchAssigned)
    assert [event.slot.node for event in assigned] == ["n1", "n2", "n3"]


def test_two_wide_tasks_take_turns_and_hold_nothing_meanwhile(core):
    first, second = core.submit(cpus=2, nodes=2), core.submit(cpus=2, nodes=2)
    assert core.running() == [first] and len(core.cluster.slots) == 2
    assert core.reason(second) == reasons.TooFewNodes(needed=2, free=1, usable=3)
    core.finish(first)
    assert core.running() == [second]


def test_others_backfill_on_its_nodes_only_if_they_end_in_time(core):
    core.set_queue(policy=QueuePolicy.EASY)
    long = core.submit(cpus=2, time_s=100)
    wide = core.submit(cpus=2, nodes=3, time_s=100)
    late, brief = core.submit(time_s=200), core.submit(time_s=50)
    assert core.running() == [long, brief]
    assert core.reason(late).job == wide
    assert core.why(wide).estimated_start == core.now.wall + 100
    core.finish(brief, after_s=50)
    core.finish(long, after_s=50)
    assert core.running() == [wide]


@pytest.mark.parametrize("policy", [QueuePolicy.FAIR, QueuePolicy.EASY, QueuePolicy.ROUND_ROBIN])
def test_a_stream_of_small_jobs_without_limits_does_not_starve_it(core, policy):
    core.set_queue(policy=policy)
    for _ in range(6):
        core.submit(owner="bob")
        core.pass_time(7)
    wide = core.submit(cpus=2, nodes=3)
    for _ in range(60):
        if core.running() == [wide]:
            return
        core.submit(owner="bob")
        core.finish(core.running()[0], after_s=7)
    pytest.fail("it never started")


def test_limits_and_usage_count_every_node(core):
    core.set_user("ada", limits=Limits(max_cpus=5))
    with pytest.raises(RefusedError, match="may have 5 CPUs, and the job needs 6"):
        core.submit(cpus=2, nodes=3)
    first, second = core.submit(cpus=1, nodes=3), core.submit(cpus=1, nodes=3)
    assert core.running() == [first] and isinstance(core.reason(second), reasons.OverLimit)
    core.pass_time(100)
    assert core.cluster.users["ada"].usage(core.now.wall, 1e12) == pytest.approx(300, rel=0.01)


def test_more_nodes_than_can_run_together_are_refused(core):
    core.join("lent", grant=Grant(pool="lab"))
    with pytest.raises(
        RefusedError, match="needs 4 nodes with 1 CPU each, and there are 3 such that can run"
    ):
        core.submit(nodes=4)


def test_the_attempt_ends_only_when_it_has_on_every_node(core):
    job, leader, second, third = begun(core)
    assert stops(core.end(leader)) == dict.fromkeys(["n1", "n2", "n3"], StopReason.FINISHED)
    core.end(second)
    assert stops(rejoin(core)) == dict.fromkeys(["n1", "n3"], StopReason.FINISHED)
    assert not endings(core)
    core.end(core.cluster.slots[third.record.id])
    core.close_slots()
    assert endings(core) == [SUCCESS] and core.job(job).state == "succeeded"


def test_the_first_failure_stops_the_others_and_is_the_cause(core):
    _, leader, second, third = begun(core)
    assert set(stops(core.end(third, Ending(Cause.OUT_OF_MEMORY))).values()) == {StopReason.PEER_FAILED}
    core.end(leader, FAILURE)
    core.end(second, STOPPED)
    assert endings(core) == [Ending(Cause.OUT_OF_MEMORY, detail="on n3")]


def test_a_lost_node_is_the_cause_although_the_command_fails_first(core):
    job, leader, second, _ = begun(core)
    core.silence("n3")
    core.end(leader, FAILURE)
    core.end(second, STOPPED)
    core.pass_time(120)
    assert endings(core) == [Ending(Cause.NODE_LOST, detail="n3 was silent for 2m")]
    assert core.job(job).tasks.waiting == 1


def test_a_lost_leader_has_its_members_closed(core):
    job, leader, *members = begun(core)
    core.apply(SlotEnded(leader.record.id, "its runner was killed"))
    core.step()
    assert [ending.cause for ending in endings(core)] == [Cause.NODE_LOST]
    assert all(member.record.closing for member in members)
    core.close_slots()
    assert core.running() == [job]


@pytest.mark.parametrize("index", [0, 1])
def test_a_node_that_fails_before_the_start_costs_no_attempt(core, index):
    job = core.submit(cpus=2, nodes=2)
    broken = core.slots(job)[0].parts[index]
    core.apply(SlotEnded(broken.record.id, fault="it has no room"))
    core.step()
    core.close_slots()
    [leader] = core.slots(job)
    assert not endings(core) and broken.node not in [part.node for part in leader.parts]


def test_a_cancel_before_the_start_closes_every_slot(core):
    job = core.submit(cpus=2, nodes=3)
    core.apply(CancelJob(job, "asked"))
    core.step()
    core.close_slots()
    assert core.job(job).state == "cancelled" and not core.cluster.slots


def test_draining_any_of_its_nodes_stops_it_on_all(core):
    job, *parts = begun(core, nodes=2)
    core.apply(DrainNode("n2", Drain.NOW))
    assert stops(core.step()) == dict.fromkeys(["n1", "n2"], StopReason.DRAINED)
    core.end_everywhere(parts[0], STOPPED)
    core.close_slots()
    assert {part.record.node for part in core.slots(job)[0].parts} == {"n1", "n3"}


def test_a_task_lends_its_cpus_to_a_wide_job_that_it_waits_for(core):
    [parent] = core.slots(core.submit(cpus=2))
    child = core.submit(cpus=2, nodes=3, parent=parent)
    core.wait(parent, child)
    assert child in core.running()
