"""Whose turn it is, and who gives way."""

import pytest
from msgspec.structs import replace

from rota import RefusedError
from rota.core.jobs import attempts, lifecycle
from rota.core.nodes import membership
from rota.model import reasons
from rota.model.cluster.queues import Placement, QueuePolicy
from rota.model.cluster.users import Limits
from rota.model.jobs.job import Constraints

from support.core_model import CoreModel
from support.turns import start_order, stream, use

DAY = 86_400


@pytest.fixture
def core(tmp_path):
    return CoreModel(tmp_path)


def held(core):
    return {name: user.held["default"].cpus for name, user in core.cluster.holders.items()}


@pytest.mark.parametrize("past_s", [0, 5 * DAY])
def test_a_second_person_has_half_the_cluster_within_a_second_whatever_their_past(core, past_s):
    for name in ("n1", "n2", "n3"):
        core.join(name)
    use(core, "bob", past_s)
    core.submit(1_000_000)
    stream(core, 2)
    core.submit(1_000_000, owner="bob")
    stream(core, 1)
    assert held(core) == {"ada": 3, "bob": 3}
    last_slot = core.cluster.last_slot
    assert stream(core, 30, 1) == {"ada": 90, "bob": 90}
    assert core.cluster.last_slot == last_slot, "no worker is restarted once the shares are even"


def test_a_sweep_gives_up_only_what_the_other_job_needs_and_takes_it_back(core):
    core.join(cpus=6)
    core.submit(1_000)
    small = core.submit(owner="bob")
    stream(core, 2)
    assert core.job(small).state == "succeeded"
    assert (held(core), core.cluster.last_slot) == ({"ada": 6}, 8)


def test_weights_divide_the_cluster(core):
    core.join(cpus=8)
    core.set_user("bob", weight=3)
    core.submit(1_000), core.submit(1_000, owner="bob")
    stream(core, 1)
    assert held(core) == {"ada": 2, "bob": 6}


def test_neither_sweep_starves_on_a_single_cpu(core):
    core.join(cpus=1)
    use(core, "ada", DAY)
    core.submit(10_000), core.submit(10_000, owner="bob")
    got = stream(core, 200, 1)
    assert got["bob"] > got["ada"] >= 20


def test_a_wide_job_takes_a_node_from_a_sweep(core):
    core.join(cpus=4), core.join("n2", cpus=4)
    core.submit(1_000, time_s=3_600)
    stream(core, 1)
    wide = core.submit(cpus=4, owner="bob")
    stream(core, 2)
    assert core.job(wide).state == "succeeded" and core.cluster.last_slot == 13


def test_the_lighter_user_goes_first_and_usage_decays_and_survives_a_restart(core):
    core.join(cpus=1)
    use(core, "bob", 3_000)
    core.pass_time(14 * DAY)
    use(core, "ada", 1_000)
    core.restart()
    core.join(cpus=1)
    core.submit(owner="eve")
    jobs = [core.submit(owner="ada"), core.submit(owner="bob")]
    assert start_order(core, jobs) == jobs[::-1]


@pytest.mark.parametrize("request_", [{"memory_bytes": 8}, {"gpus": 1}])
def test_usage_counts_the_largest_share_of_any_resource(core, request_):
    core.join(cpus=4, gpus=[1])
    use(core, "ada", 100, **request_)
    assert core.cluster.users["ada"].usage(core.now.wall, 7 * DAY) == pytest.approx(400, rel=1e-3)


def test_an_overdue_job_passes_a_lighter_user_but_a_backlog_does_not_take_everything(core):
    core.join(cpus=2)
    use(core, "ada", 30 * DAY)
    blocker = core.submit(cpus=2, owner="eve")
    backlog = [core.submit() for _ in range(3)]
    core.pass_time(DAY + 1)
    newcomer = [core.submit(owner="bob") for _ in range(2)]
    core.finish(blocker)
    assert core.running() == [backlog[0], newcomer[0]]


@pytest.mark.parametrize("policy", list(QueuePolicy))
def test_a_priority_orders_its_owners_jobs_and_only_urgency_passes_others(core, policy):
    core.join(cpus=1)
    core.set_queue(policy=policy)
    use(core, "ada", 1_000)
    core.submit(owner="eve")
    bobs, low, high = core.submit(owner="bob"), core.submit(), core.submit(priority=99)
    urgent = core.submit(urgent=True)
    assert start_order(core, [bobs, low, high, urgent]) == [urgent, bobs, high, low]


def test_a_higher_priority_takes_slots_from_its_owners_sweep(core):
    core.join()
    core.submit(1_000)
    later = core.submit()
    stream(core, 1)
    assert core.job(later).state == "waiting"
    lifecycle.alter(
        core.cluster, core.live(later), replace(core.job(later).policy, priority=1), None, core.now
    )
    stream(core, 1)
    assert core.job(later).state == "succeeded"


def test_round_robin_serves_the_least_recently_served_job(core):
    core.join(cpus=1)
    core.set_queue(policy=QueuePolicy.ROUND_ROBIN)
    jobs = [core.submit(2), core.submit(3), core.submit(2, owner="bob")]
    assert start_order(core, jobs) == [1, 2, 3, 1, 2, 3, 2]


@pytest.mark.parametrize(
    ("policy", "passes"), [(QueuePolicy.FIFO, False), (QueuePolicy.EASY, True), (QueuePolicy.FAIR, True)]
)
def test_only_what_cannot_delay_the_first_job_passes_it(core, policy, passes):
    core.join(cpus=6)
    core.set_queue(policy=policy)
    first, wide = core.submit(cpus=3, time_s=100), core.submit(cpus=5, time_s=100)
    long, unlimited = core.submit(cpus=2, time_s=101), core.submit(cpus=2)
    short, beside = core.submit(cpus=2, time_s=100, owner="bob"), core.submit(time_s=999)
    assert core.running() == ([first, short, beside] if passes else [first])
    core.pass_time(1)
    if passes:
        core.finish(short)
    for job in (long, unlimited):
        assert (core.reason(job).job, core.reason(job).node) == (wide, "n1")
    core.finish(first, 50)
    assert wide in core.running()


@pytest.mark.parametrize("policy", list(QueuePolicy))
@pytest.mark.parametrize("time_s", [None, 3_600])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_wide_job_is_not_starved_by_jobs_that_outlive_their_forecasts(core, policy, time_s, nodes):
    for index in range(nodes):
        core.join(f"n{index}", cpus=4)
    core.set_queue(policy=policy)
    wide, ends = None, {}
    for second in range(400):
        if second == 20:
            wide = core.submit(cpus=4)
        if wide in core.running():
            return
        if len(core.cluster.jobs) < 6 * nodes:
            core.submit(time_s=time_s)
        for job in core.running():
            if ends.setdefault(job, second + (1, 1, 1, 11, 7)[job % 5]) <= second:
                core.finish(job)
        core.pass_time(1)
    pytest.fail("the wide job never started")


def test_history_lets_a_job_without_a_limit_backfill(core):
    core.join()
    use(core, "bob", 5)
    core.submit(time_s=100, owner="eve"), core.submit(cpus=2, owner="zoe")
    unknown, known = core.submit(), core.submit(owner="bob")
    assert (core.job(unknown).state, core.job(known).state) == ("waiting", "running")


def test_a_reservation_for_gpus_leaves_another_for_the_nodes_without(core):
    core.join("gpu", cpus=1, gpus=[1]), core.join("cpu")
    core.submit(gpus=1), core.submit(gpus=1), core.submit()
    wide, small = core.submit(cpus=2), core.submit()
    assert core.reason(small).job == wide


@pytest.mark.parametrize(("placement", "used"), [(Placement.SPREAD, [1, 2]), (Placement.PACK, [2, 1])])
def test_placement_spreads_or_packs(core, placement, used):
    core.join(), core.join("n2", cpus=4)
    core.set_queue(placement=placement)
    core.submit(3)
    assert [node.taken.cpus for node in core.cluster.nodes.values()] == used


def test_an_exclusive_job_waits_for_an_empty_node_and_keeps_it_alone(core):
    core.join(cpus=4)
    first, alone, later = (
        core.submit(),
        core.submit(constraints=Constraints(exclusive=True)),
        core.submit(),
    )
    assert core.reason(alone) == reasons.NotEmpty("n1", 1)
    core.finish(first)
    assert core.running() == [alone] and core.reason(later) == reasons.NoCapacity(
        "cpus", 1, 0, "n1", holders=(alone,)
    )


def test_a_job_at_a_limit_reserves_nothing_and_a_lowered_limit_shrinks_a_sweep(core):
    core.join(cpus=4)
    sweep = core.submit(1_000)
    core.set_queue(limits=Limits(max_cpus=1))
    stream(core, 1)
    assert core.reason(sweep) == reasons.OverLimit("cpus", 1, 1, 1, "ada", "default")
    core.set_user("bob", in_queues={"default": Limits(max_cpus=9, max_jobs=2)})
    jobs = [core.submit(owner="bob") for _ in range(3)]
    assert core.running() == [sweep, *jobs[:2]] and core.reason(jobs[2]).what == "jobs"


def test_a_users_own_limit_counts_every_queue(core):
    core.join(gpus=[1]), core.join("n2", gpus=[1])
    core.set_queue("other")
    membership.move(core.cluster, core.cluster.nodes["n2"], ["other"])
    core.set_user("ada", limits=Limits(max_gpus=1))
    first, second = core.submit(gpus=0.6), core.submit(gpus=0.6, queue="other")
    assert core.reason(second) == reasons.OverLimit("gpus", 1, 0.6, 0.6, "ada", None)
    core.finish(first)
    assert core.running() == [second]


def test_a_warm_slot_is_safe_from_other_users_only_for_a_moment(core):
    core.join(cpus=1)
    warm = core.submit(None)
    lifecycle.add_calls(core.cluster, core.live(warm), "c", 0, 1, 0)
    core.step()
    other = core.submit(owner="bob")
    core.end(*core.slots(warm))
    assert not core.slots(warm)[0].record.closing
    core.pass_time(0.5)
    core.close_slots()
    assert core.running() == [other]


def test_a_job_that_a_node_refuses_tries_the_others_and_is_then_cancelled(core):
    core.join(), core.join("n2")
    job = core.submit(rerun=False)
    for name in ("n1", "n2"):
        [slot] = core.slots(job)
        assert slot.record.node == name
        attempts.slot_refused(core.cluster, slot, "has no Unix account ada", core.now)
        core.step()
    assert core.job(job).cancelled_because == "n2 has no Unix account ada"


@pytest.mark.parametrize("scarce", [{"gpus": 2}, {"memory_bytes": 8}])
def test_a_backlog_for_another_resource_leaves_the_cpus_to_fair_share(core, scarce):
    core.join(cpus=13, gpus=[1, 1])
    first, second = (core.submit(owner="eve", time_s=3_600, **scarce) for _ in range(2))
    core.submit(9_999), core.submit(9_999, cpus=3, owner="bob")
    for _ in range(20):
        core.pass_time(0.5)
        for slot in [
            slot for slot in core.cluster.slots.values() if slot.batches and slot.record.job != first
        ]:
            core.end(slot, wall_s=0.5)
            core.close_slots()
    assert held(core) == {"eve": 1, "ada": 6, "bob": 6}
    core.finish(first)
    assert second in core.running()


def test_sweeps_on_the_same_few_nodes_get_half_each_whoever_else_is_there(core):
    core.join(cpus=8), core.join("n2", cpus=32)
    use(core, "bob", DAY)
    core.set_user("eve", limits=Limits(max_jobs=1))
    core.submit(9_999, owner="eve", max_running=1), core.submit(owner="eve")
    for owner in ("ada", "bob"):
        core.submit(9_999, owner=owner, constraints=Constraints(nodes=("n1",)))
    stream(core, 2)
    assert held(core) == {"eve": 1, "ada": 4, "bob": 4}


@pytest.mark.parametrize("policy", list(QueuePolicy))
def test_a_wide_job_gathers_capacity_under_its_owners_limit(core, policy):
    core.join(cpus=8)
    core.set_queue(policy=policy, limits=Limits(max_cpus=3))
    sweep, wide = core.submit(9_999), core.submit(cpus=3, priority=1)
    stream(core, 2)
    assert core.job(wide).state == "succeeded" and len(core.slots(sweep)) == 3


def test_ones_own_sweep_on_cpus_does_not_keep_a_gpu_idle(core):
    core.join(gpus=[1])
    core.submit(9_999)
    job = core.submit(gpus=1)
    stream(core, 1)
    assert core.job(job).state == "succeeded"


def test_an_exclusive_job_pays_for_the_gpus_too_and_one_that_a_limit_rules_out_is_refused(core):
    core.join("gpu", gpus=[1]), core.join("big", cpus=30)
    [slot] = core.slots(core.submit(constraints=Constraints(nodes=("gpu",), exclusive=True)))
    assert slot.record.allocation.cost == 32_000
    core.set_user("bob", limits=Limits(max_cpus=1))
    with pytest.raises(RefusedError, match="smallest node"):
        core.submit(owner="bob", constraints=Constraints(exclusive=True))


@pytest.mark.parametrize(("time_s", "passes"), [(1_400, True), (1_600, False)])
def test_a_history_of_short_jobs_excuses_only_a_limit_that_is_nearly_in_time(core, time_s, passes):
    core.join()
    use(core, "bob", 5)
    core.submit(time_s=1_000, owner="eve"), core.submit(cpus=2, owner="zoe")
    job = core.submit(time_s=time_s, owner="bob")
    assert (job in core.running()) == passes


@pytest.mark.parametrize(
    ("policy", "past_s", "passes"),
    [(QueuePolicy.FAIR, 1_400, True), (QueuePolicy.FAIR, 1_600, False), (QueuePolicy.EASY, 1_400, False)],
)
def test_without_a_limit_a_guess_that_is_nearly_in_time_is_enough(core, policy, past_s, passes):
    core.join()
    core.set_queue(policy=policy)
    use(core, "bob", past_s)
    core.submit(time_s=1_000, owner="eve"), core.submit(cpus=2, owner="zoe")
    job = core.submit(owner="bob")
    assert (job in core.running()) == passes


def test_a_sweep_passes_by_its_own_tasks_whatever_its_limit(core):
    core.join(cpus=3)
    sweep = core.submit(9_999, time_s=DAY, max_running=1, owner="bob")
    core.submit(time_s=1_000, owner="eve"), core.submit(cpus=3, owner="zoe")
    for _ in range(30):
        core.pass_time(1)
        core.end(*core.slots(sweep), wall_s=1)
        core.close_slots()
    assert sweep in core.running()


def test_a_running_jobs_short_history_does_not_close_the_gap_before_its_limit(core):
    core.join()
    use(core, "eve", 5)
    core.submit(time_s=1_000, owner="eve"), core.submit(cpus=2, owner="zoe")
    job = core.submit(time_s=500, owner="bob")
    assert job in core.running()


def test_a_reservation_does_not_turn_firm_just_because_an_older_task_runs_on(core):
    core.join(cpus=3)
    use(core, "bob", 5)
    core.submit(owner="eve")
    core.pass_time(100)
    wide, last = core.submit(cpus=3, owner="zoe"), core.submit(owner="bob")
    for _ in range(30):
        job = core.submit(owner="bob")
        assert {last, job} <= set(core.running())
        core.finish(last, 2)
        last = job
    assert not core.live(wide).reservation.firm, "nothing that passed it has delayed it"


@pytest.mark.parametrize("nodes", [1, 2])
def test_where_all_limits_are_alike_a_wide_job_does_not_wait_for_the_one_long_task(core, nodes):
    for index in range(nodes + 1):
        core.join(f"n{index}", cpus=4)
    use(core, "ada", 5)
    long = core.submit(time_s=7 * DAY, owner="eve")
    wide, ends = None, {long: DAY}
    for second in range(400):
        if second == 20:
            wide = core.submit(cpus=4, nodes=nodes if nodes > 1 else None, time_s=7 * DAY, owner="zoe")
        if wide and core.slots(wide):
            return
        while len(core.cluster.jobs) < 8 * (nodes + 1):
            core.submit(time_s=7 * DAY)
        for job in core.running():
            if ends.setdefault(job, second + (3, 13, 5, 11, 7)[job % 5]) <= second:
                core.finish(job)
        core.pass_time(1)
    pytest.fail("the wide job never started")


def test_its_owners_small_jobs_do_not_keep_a_wide_job_from_being_overdue(core):
    core.join(cpus=4)
    use(core, "ada", 30 * DAY)
    small = core.submit(cpus=2)
    blocker = core.submit(cpus=2, owner="eve")
    wide = core.submit(cpus=4)
    core.pass_time(DAY + 1)
    core.submit(owner="bob")
    core.finish(blocker)
    assert core.running() == [small]
    core.finish(small)
    assert core.running() == [wide]
