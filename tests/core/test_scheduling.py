import pytest

from rota import RefusedError
from rota.core.jobs import attempts, lifecycle
from rota.model import reasons
from rota.model.cluster.nodes import Grant
from rota.model.events import BatchAssigned
from rota.model.jobs.job import After, Condition, Constraints
from rota.model.jobs.tasks import Cause, Ending

from support.core_model import FAILURE, SUCCESS, World


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.join()
    return world


def sizes(happened):
    return [event.stop - event.first for event in happened if isinstance(event, BatchAssigned)]


def test_a_batch_is_one_task_until_measured_and_then_some_milliseconds(world):
    job = world.submit(10_000, max_running=1)
    assert sizes(world.events) == [1]
    assert sizes(world.end(*world.slots(job), wall_s=0.001)) == [70, 70]


def test_slow_tasks_and_those_that_may_not_be_rerun_are_never_sent_ahead(world):
    slow, once = world.submit(99, max_running=1), world.submit(99, rerun=False)
    assert sizes(world.end(*world.slots(slow), wall_s=5)) == [1]
    assert sizes(world.end(*world.slots(once), wall_s=0.001)) == [1]


def test_what_a_late_batch_gives_back_goes_to_another_slot_one_at_a_time(world):
    job = world.submit(None)
    live = world.live(job)
    lifecycle.add_calls(world.cluster, live, "c", 0, 1, 0)
    world.step()
    world.end(*world.slots(job), wall_s=1e-5)
    lifecycle.add_calls(world.cluster, live, "c", 1, 5, 0)
    assert sizes(world.step()) == [4]
    [slot] = world.slots(job)
    attempts.started(world.cluster, slot, 2, 1, 0)
    attempts.returned(world.cluster, slot, 2, 2)
    assert sizes(world.step()) == [1]
    assert world.job(job).tasks.running == 2


def test_heavy_inputs_bound_a_batch(world):
    job = world.submit(None, max_running=1)
    for first in range(100):
        lifecycle.add_calls(world.cluster, world.live(job), "c", first, first + 1, 1 << 20)
    world.step()
    assert sizes(world.end(*world.slots(job), wall_s=1e-6)) == [3, 4]


def test_the_pause_before_a_retry_doubles(world):
    job = world.submit(retries=2)
    for pause_s in (1, 2):
        world.end(*world.slots(job), FAILURE)
        world.close_slots()
        assert not sizes(world.pass_time(pause_s - 0.25))
        assert world.reason(job) == reasons.Backoff(1)
        assert sizes(world.pass_time(0.25))
    world.end(*world.slots(job), FAILURE)
    world.close_slots()
    assert world.job(job).state == "failed"


def test_losses_have_a_finite_budget_apart_from_the_users_retries(world):
    job = world.submit(retries=1)
    for _ in range(3):
        attempts.slot_ended(world.cluster, *world.slots(job), "killed", world.now)
        world.step()
    assert world.live(job).tasks[0].failures == 0
    attempts.slot_ended(world.cluster, *world.slots(job), "killed", world.now)
    world.step()
    assert world.job(job).state == "failed"


def test_a_silent_node_gets_no_work_and_keeps_its_tasks_until_a_deadline_that_restarts_with_the_server(world):
    job = world.submit()
    world.silence()
    assert world.reason(world.submit()) == reasons.NoNode()
    world.pass_time(119)
    world.restart()
    world.pass_time(119)
    assert world.job(job).tasks.running == 1
    world.pass_time(1)
    assert world.job(job).tasks.running == 0
    assert world.live(job).tasks[0].losses == 1


@pytest.mark.parametrize(("incarnation", "state"), [("a", "running"), ("rebooted", "failed")])
def test_a_slot_that_an_agent_lacks_is_lost_only_if_it_could_have_forgotten(world, incarnation, state):
    job = world.submit(rerun=False)
    world.join(held=(), incarnation=incarnation)
    assert world.job(job).state == state


def test_a_warm_slot_gives_way_only_where_that_frees_enough(world):
    busy, warm = world.submit(), world.submit(None)
    lifecycle.add_calls(world.cluster, world.live(warm), "c", 0, 1, 0)
    world.step()
    world.end(*world.slots(warm))
    wide = world.submit(cpus=2)
    assert not world.slots(warm)[0].record.closing
    assert world.reason(wide) == reasons.NoCapacity("cpus", 2, 0, "n1")
    world.end(*world.slots(busy))
    world.close_slots()
    world.close_slots()
    assert world.job(wide).state == "running"


@pytest.mark.parametrize("ending", [SUCCESS, FAILURE])
@pytest.mark.parametrize("on", list(Condition))
def test_a_dependent_runs_or_is_cancelled_by_how_its_job_ended(world, on, ending):
    first = world.submit()
    before = world.submit(after=(After(first, on),))
    world.end(*world.slots(first), ending)
    world.close_slots()
    afterwards = world.submit(after=(After(first, on),))
    met = on == "any" or (on == "success") == (ending is SUCCESS)
    assert {world.job(before).state, world.job(afterwards).state} == {"running" if met else "cancelled"}


def test_a_long_chain_is_cancelled_in_one_step(world):
    jobs = [world.submit()]
    for _ in range(2_000):
        policy = world.job(jobs[0]).policy.__class__(after=(After(jobs[-1]),))
        jobs.append(lifecycle.submit(world.cluster, "link", "ada", policy, 1, {}, world.now).record.id)
    world.end(*world.slots(jobs[0]), FAILURE)
    world.close_slots()
    assert not world.cluster.jobs


def test_a_request_that_only_two_nodes_together_could_meet_is_refused(world):
    world.join("n2", cpus=1, memory_bytes=64)
    with pytest.raises(RefusedError, match="64B of memory with 2 CPUs: the largest, n1, has 8B"):
        world.submit(cpus=2, memory_bytes=64)


def fail_on(world, job, name, times):
    for _ in range(times):
        world.end(
            next(slot for slot in world.slots(job) if slot.record.node == name and slot.batches),
            FAILURE,
            wall_s=0.01,
        )


def test_a_node_that_fails_while_another_keeps_running_is_quarantined_for_longer_each_time(world):
    world.join("n2", cpus=1)
    job, node = world.submit(1_000), world.cluster.nodes["n2"]
    fail_on(world, job, "n2", 3)
    world.close_slots()
    for pause_s in (30, 60):
        assert not node.slots and not node.quarantine.certain
        world.pass_time(5)
        world.pass_time(pause_s - 1)
        assert node.quarantine.certain and not node.slots
        world.pass_time(1)
        fail_on(world, job, "n2", 1)
        world.close_slots()


def test_a_node_is_cleared_when_the_job_fails_on_its_witness_too(world):
    world.join("n2", cpus=1)
    job = world.submit(1_000)
    fail_on(world, job, "n2", 3)
    world.pass_time(5)
    fail_on(world, job, "n1", 1)
    assert not world.cluster.quarantined


def test_a_node_runs_only_what_its_grant_allows_and_a_jobs_own_goes_with_the_job(world):
    world.join("bobs", cpus=9, grant=Grant("bob"))
    ssh_hosts, other = world.submit(constraints=Constraints(ssh_hosts=True)), world.submit(9)
    assert world.reason(ssh_hosts) == reasons.NoNode(ssh_hosts=True)
    world.join("h1", cpus=9, grant=Grant("ada", job=ssh_hosts))
    assert [{slot.record.node for slot in world.slots(job)} for job in (ssh_hosts, other)] == [{"h1"}, {"n1"}]
    world.end(*world.slots(ssh_hosts))
    world.close_slots()
    world.restart()
    assert set(world.cluster.nodes) == {"n1", "bobs"}


def test_one_users_failures_quarantine_a_node_only_for_that_user_until_a_second_fails_there_too(world):
    world.join("n2", cpus=1)
    fail_on(world, world.submit(1_000, max_running=3), "n2", 3)
    world.close_slots()
    world.pass_time(5)
    other = world.submit(1_000, owner="bob")
    assert [slot.record.node for slot in world.slots(other)] == ["n2"]
    world.join("n3", cpus=4)
    fail_on(world, other, "n2", 3)
    world.close_slots()
    assert world.cluster.nodes["n2"].quarantine.owner is None and not world.cluster.nodes["n2"].slots


def test_what_everyone_is_told_of_a_quarantine_holds_nothing_that_the_job_wrote(world):
    world.join("n2", cpus=1)
    job, node = world.submit(1_000), world.cluster.nodes["n2"]
    for _ in range(3):
        world.end(
            *node.slots.values(), Ending(Cause.EXCEPTION, error_type="Hunter2", detail="hunter2"), wall_s=0.01
        )
    assert node.quarantine.why == f"3 tasks of job {job} in a row failed at once (exception)"
