import pytest

from rota import RefusedError
from rota.core.inputs.slots import TasksEnded
from rota.core.jobs import attempts, lifecycle
from rota.core.state.clock import Now
from rota.model import reasons
from rota.model.cluster.nodes import Grant
from rota.model.events import BatchAssigned
from rota.model.jobs.job import After, Condition, Constraints
from rota.model.jobs.tasks import Cause, Ending, Usage

from support.core_model import FAILURE, SUCCESS, CoreModel


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join()
    return core


def sizes(happened):
    return [event.stop - event.first for event in happened if isinstance(event, BatchAssigned)]


def test_a_batch_is_one_task_until_measured_and_then_some_milliseconds(core):
    job = core.submit(10_000, max_running=1)
    assert sizes(core.events) == [1]
    assert sizes(core.end(*core.slots(job), wall_s=0.001)) == [70, 70]


def test_slow_tasks_and_those_that_may_not_be_rerun_are_never_sent_ahead(core):
    slow, once = core.submit(99, max_running=1), core.submit(99, rerun=False)
    assert sizes(core.end(*core.slots(slow), wall_s=5)) == [1]
    assert sizes(core.end(*core.slots(once), wall_s=0.001)) == [1]


def test_what_a_late_batch_gives_back_goes_to_another_slot_one_at_a_time(core):
    job = core.submit(None)
    live = core.live(job)
    lifecycle.add_calls(core.cluster, live, "c", 0, 1, 0)
    core.step()
    core.end(*core.slots(job), wall_s=1e-5)
    lifecycle.add_calls(core.cluster, live, "c", 1, 5, 0)
    assert sizes(core.step()) == [4]
    [slot] = core.slots(job)
    attempts.started(core.cluster, slot, 2, 1, 0)
    attempts.returned(core.cluster, slot, 2, 2, core.now)
    assert sizes(core.step()) == [1]
    assert core.job(job).tasks.running == 2


def test_heavy_inputs_bound_a_batch(core):
    job = core.submit(None, max_running=1)
    for first in range(100):
        lifecycle.add_calls(core.cluster, core.live(job), "c", first, first + 1, 1 << 20)
    core.step()
    assert sizes(core.end(*core.slots(job), wall_s=1e-6)) == [3, 4]


def test_the_pause_before_a_retry_doubles(core):
    job = core.submit(retries=2)
    for pause_s in (1, 2):
        core.end(*core.slots(job), FAILURE)
        core.close_slots()
        assert not sizes(core.pass_time(pause_s - 0.25))
        assert core.reason(job) == reasons.Backoff(1)
        assert sizes(core.pass_time(0.25))
    core.end(*core.slots(job), FAILURE)
    core.close_slots()
    assert core.job(job).state == "failed"


def test_losses_have_a_finite_budget_apart_from_the_users_retries(core):
    job = core.submit(retries=1)
    for _ in range(3):
        attempts.slot_ended(core.cluster, *core.slots(job), "killed", core.now)
        core.step()
    assert core.live(job).tasks[0].failures == 0
    attempts.slot_ended(core.cluster, *core.slots(job), "killed", core.now)
    core.step()
    assert core.job(job).state == "failed"


def test_a_silent_node_gets_no_work_and_keeps_its_tasks_until_a_deadline_that_restarts_with_the_server(core):
    job = core.submit()
    core.silence()
    assert core.reason(core.submit()) == reasons.NoNode()
    core.pass_time(119)
    core.restart()
    core.pass_time(119)
    assert core.job(job).tasks.running == 1
    core.pass_time(1)
    assert core.job(job).tasks.running == 0
    assert core.live(job).tasks[0].losses == 1


@pytest.mark.parametrize(("incarnation", "state"), [("a", "running"), ("rebooted", "failed")])
def test_a_slot_that_an_agent_lacks_is_lost_only_if_it_could_have_forgotten(core, incarnation, state):
    job = core.submit(rerun=False)
    core.join(held=(), incarnation=incarnation)
    assert core.job(job).state == state


def test_a_warm_slot_gives_way_only_where_that_frees_enough(core):
    busy, warm = core.submit(), core.submit(None)
    lifecycle.add_calls(core.cluster, core.live(warm), "c", 0, 1, 0)
    core.step()
    core.end(*core.slots(warm))
    wide = core.submit(cpus=2)
    assert not core.slots(warm)[0].record.closing
    assert core.reason(wide) == reasons.NoCapacity("cpus", 2, 0, "n1", holders=(1, 2))
    core.end(*core.slots(busy))
    core.close_slots()
    core.close_slots()
    assert core.job(wide).state == "running"


@pytest.mark.parametrize("ending", [SUCCESS, FAILURE])
@pytest.mark.parametrize("on", list(Condition))
def test_a_dependent_runs_or_is_cancelled_by_how_its_job_ended(core, on, ending):
    first = core.submit()
    before = core.submit(after=(After(first, on),))
    core.end(*core.slots(first), ending)
    core.close_slots()
    afterwards = core.submit(after=(After(first, on),))
    met = on == "any" or (on == "success") == (ending is SUCCESS)
    assert {core.job(before).state, core.job(afterwards).state} == {"running" if met else "cancelled"}


def test_a_long_chain_is_cancelled_in_one_step(core):
    jobs = [core.submit()]
    for _ in range(2_000):
        policy = core.job(jobs[0]).policy.__class__(after=(After(jobs[-1]),))
        jobs.append(lifecycle.submit(core.cluster, "link", "ada", policy, 1, {}, core.now).record.id)
    core.end(*core.slots(jobs[0]), FAILURE)
    core.close_slots()
    assert not core.cluster.jobs


def test_a_request_that_only_two_nodes_together_could_meet_is_refused(core):
    core.join("n2", cpus=1, memory_bytes=64)
    with pytest.raises(RefusedError, match="64B of memory with 2 CPUs: the largest, n1, has 8B"):
        core.submit(cpus=2, memory_bytes=64)


def fail_on(core, job, name, times):
    for _ in range(times):
        core.end(
            next(slot for slot in core.slots(job) if slot.record.node == name and slot.batches),
            FAILURE,
            wall_s=0.01,
        )


def test_a_node_that_fails_while_another_keeps_running_is_quarantined_for_longer_each_time(core):
    core.join("n2", cpus=1)
    job, node = core.submit(1_000), core.cluster.nodes["n2"]
    fail_on(core, job, "n2", 3)
    core.close_slots()
    for pause_s in (30, 60):
        assert not node.slots and not node.quarantine.certain
        core.pass_time(5)
        core.pass_time(pause_s - 1)
        assert node.quarantine.certain and not node.slots
        core.pass_time(1)
        fail_on(core, job, "n2", 1)
        core.close_slots()


def test_a_node_is_cleared_when_the_job_fails_on_its_witness_too(core):
    core.join("n2", cpus=1)
    job = core.submit(1_000)
    fail_on(core, job, "n2", 3)
    core.pass_time(5)
    fail_on(core, job, "n1", 1)
    assert not core.cluster.quarantined


def test_a_node_runs_only_what_its_grant_allows_and_a_jobs_own_goes_with_the_job(core):
    core.join("bobs", cpus=9, grant=Grant("bob"))
    ssh_hosts, other = core.submit(constraints=Constraints(ssh_hosts=True)), core.submit(9)
    assert core.reason(ssh_hosts) == reasons.NoNode(ssh_hosts=True)
    core.join("h1", cpus=9, grant=Grant("ada", job=ssh_hosts))
    assert [{slot.record.node for slot in core.slots(job)} for job in (ssh_hosts, other)] == [{"h1"}, {"n1"}]
    core.end(*core.slots(ssh_hosts))
    core.close_slots()
    core.restart()
    assert set(core.cluster.nodes) == {"n1", "bobs"}


def test_one_users_failures_quarantine_a_node_only_for_that_user_until_a_second_fails_there_too(core):
    core.join("n2", cpus=1)
    fail_on(core, core.submit(1_000, max_running=3), "n2", 3)
    core.close_slots()
    core.pass_time(5)
    other = core.submit(1_000, owner="bob")
    assert [slot.record.node for slot in core.slots(other)] == ["n2"]
    core.join("n3", cpus=4)
    fail_on(core, other, "n2", 3)
    core.close_slots()
    assert core.cluster.nodes["n2"].quarantine.owner is None and not core.cluster.nodes["n2"].slots


def test_what_everyone_is_told_of_a_quarantine_holds_nothing_that_the_job_wrote(core):
    core.join("n2", cpus=1)
    job, node = core.submit(1_000), core.cluster.nodes["n2"]
    for _ in range(3):
        core.end(
            *node.slots.values(), Ending(Cause.EXCEPTION, error_type="Hunter2", detail="hunter2"), wall_s=0.01
        )
    assert node.quarantine.why == f"3 tasks of job {job} in a row failed at once (exception)"


@pytest.mark.parametrize("tasks", [1, 2])
def test_nobody_is_charged_for_the_time_that_the_server_was_down(tmp_path, tasks):
    core = CoreModel(tmp_path)
    core.join(cpus=1)
    job = core.submit(tasks)
    began = core.now.wall
    core.now = Now(began + 36_000, 0)
    core.restart()
    core.join(cpus=1)
    [slot] = core.slots(job)
    core.apply(TasksEnded(slot.record.id, 1, 0, SUCCESS, [Usage(began, 5)], []))
    core.step()
    core.close_slots()
    assert slot.record.ended_at == began + 5
    assert core.running() == [job] * (tasks - 1)
