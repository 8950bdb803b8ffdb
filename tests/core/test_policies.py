"""Whose turn it is, and who gives way."""

from collections import Counter

import pytest
from msgspec.structs import replace

from rota import RefusedError
from rota.core.jobs import attempts, lifecycle
from rota.core.nodes import membership
from rota.model import reasons
from rota.model.cluster.queues import Placement, QueuePolicy
from rota.model.cluster.users import Limits
from rota.model.jobs.job import Constraints

from support.core_model import World

DAY = 86_400


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def stream(world, seconds, task_s=0.25):
    """Let every slot work through its tasks, and give the CPU seconds that each user got."""
    got = Counter()
    for _ in range(int(seconds / task_s)):
        world.pass_time(task_s)
        for slot in [slot for slot in world.cluster.slots.values() if slot.batches]:
            got[slot.job.record.owner] += task_s * slot.record.allocation.cpus
            world.end(slot, wall_s=task_s)
            world.close_slots()
    return got


def held(world):
    return {name: user.held["default"].cpus for name, user in world.cluster.holders.items()}


def start_order(world, jobs):
    order = []
    while world.running():
        [job] = world.running()
        order.append(job)
        world.finish(job, 10)
    return [job for job in order if job in jobs]


def use(world, owner, seconds, **request):
    world.finish(world.submit(owner=owner, **request), seconds)


@pytest.mark.parametrize("past_s", [0, 5 * DAY])
def test_a_second_person_has_half_the_cluster_within_a_second_whatever_their_past(world, past_s):
    for name in ("n1", "n2", "n3"):
        world.join(name)
    use(world, "bob", past_s)
    world.submit(1_000_000)
    stream(world, 2)
    world.submit(1_000_000, owner="bob")
    stream(world, 1)
    assert held(world) == {"ada": 3, "bob": 3}
    last_slot = world.cluster.last_slot
    assert stream(world, 30, 1) == {"ada": 90, "bob": 90}
    assert world.cluster.last_slot == last_slot, "no worker is restarted once the shares are even"


def test_a_sweep_gives_up_only_what_the_other_job_needs_and_takes_it_back(world):
    world.join(cpus=6)
    world.submit(1_000)
    small = world.submit(owner="bob")
    stream(world, 2)
    assert world.job(small).state == "succeeded"
    assert (held(world), world.cluster.last_slot) == ({"ada": 6}, 8)


def test_weights_divide_the_cluster(world):
    world.join(cpus=8)
    world.set_user("bob", weight=3)
    world.submit(1_000), world.submit(1_000, owner="bob")
    stream(world, 1)
    assert held(world) == {"ada": 2, "bob": 6}


def test_neither_sweep_starves_on_a_single_cpu(world):
    world.join(cpus=1)
    use(world, "ada", DAY)
    world.submit(10_000), world.submit(10_000, owner="bob")
    got = stream(world, 200, 1)
    assert got["bob"] > got["ada"] >= 20


def test_a_wide_job_takes_a_node_from_a_sweep(world):
    world.join(cpus=4), world.join("n2", cpus=4)
    world.submit(1_000, time_s=3_600)
    stream(world, 1)
    wide = world.submit(cpus=4, owner="bob")
    stream(world, 2)
    assert world.job(wide).state == "succeeded" and world.cluster.last_slot == 13


def test_the_lighter_user_goes_first_and_usage_decays_and_survives_a_restart(world):
    world.join(cpus=1)
    use(world, "bob", 3_000)
    world.pass_time(14 * DAY)
    use(world, "ada", 1_000)
    world.restart()
    world.join(cpus=1)
    world.submit(owner="eve")
    jobs = [world.submit(owner="ada"), world.submit(owner="bob")]
    assert start_order(world, jobs) == jobs[::-1]


@pytest.mark.parametrize("request_", [{"memory_bytes": 8}, {"gpus": 1}])
def test_usage_counts_the_largest_share_of_any_resource(world, request_):
    world.join(cpus=4, gpus=[1])
    use(world, "ada", 100, **request_)
    assert world.cluster.users["ada"].usage(world.now.wall, 7 * DAY) == pytest.approx(400, rel=1e-3)


def test_an_overdue_job_passes_a_lighter_user_but_a_backlog_does_not_take_everything(world):
    world.join(cpus=2)
    use(world, "ada", 30 * DAY)
    blocker = world.submit(cpus=2, owner="eve")
    backlog = [world.submit() for _ in range(3)]
    world.pass_time(DAY + 1)
    newcomer = [world.submit(owner="bob") for _ in range(2)]
    world.finish(blocker)
    assert world.running() == [backlog[0], newcomer[0]]


@pytest.mark.parametrize("policy", list(QueuePolicy))
def test_a_priority_orders_its_owners_jobs_and_only_urgency_passes_others(world, policy):
    world.join(cpus=1)
    world.set_queue(policy=policy)
    use(world, "ada", 1_000)
    world.submit(owner="eve")
    bobs, low, high = world.submit(owner="bob"), world.submit(), world.submit(priority=99)
    urgent = world.submit(urgent=True)
    assert start_order(world, [bobs, low, high, urgent]) == [urgent, bobs, high, low]


def test_a_higher_priority_takes_slots_from_its_owners_sweep(world):
    world.join()
    world.submit(1_000)
    later = world.submit()
    stream(world, 1)
    assert world.job(later).state == "waiting"
    lifecycle.alter(world.cluster, world.live(later), replace(world.job(later).policy, priority=1))
    stream(world, 1)
    assert world.job(later).state == "succeeded"


def test_round_robin_serves_the_least_recently_served_job(world):
    world.join(cpus=1)
    world.set_queue(policy=QueuePolicy.ROUND_ROBIN)
    jobs = [world.submit(2), world.submit(3), world.submit(2, owner="bob")]
    assert start_order(world, jobs) == [1, 2, 3, 1, 2, 3, 2]


@pytest.mark.parametrize(
    ("policy", "passes"), [(QueuePolicy.FIFO, False), (QueuePolicy.EASY, True), (QueuePolicy.FAIR, True)]
)
def test_only_what_cannot_delay_the_first_job_passes_it(world, policy, passes):
    world.join(cpus=6)
    world.set_queue(policy=policy)
    first, wide = world.submit(cpus=3, time_s=100), world.submit(cpus=5, time_s=100)
    long, unlimited = world.submit(cpus=2, time_s=101), world.submit(cpus=2)
    short, beside = world.submit(cpus=2, time_s=100, owner="bob"), world.submit(time_s=999)
    assert world.running() == ([first, short, beside] if passes else [first])
    world.pass_time(1)
    if passes:
        world.finish(short)
    for job in (long, unlimited):
        assert (world.reason(job).job, world.reason(job).node) == (wide, "n1")
    world.finish(first, 50)
    assert wide in world.running()


@pytest.mark.parametrize("policy", list(QueuePolicy))
@pytest.mark.parametrize("time_s", [None, 3_600])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_wide_job_is_not_starved_by_jobs_that_outlive_their_forecasts(world, policy, time_s, nodes):
    for index in range(nodes):
        world.join(f"n{index}", cpus=4)
    world.set_queue(policy=policy)
    wide, ends = None, {}
    for second in range(400):
        if second == 20:
            wide = world.submit(cpus=4)
        if wide in world.running():
            return
        if len(world.cluster.jobs) < 6 * nodes:
            world.submit(time_s=time_s)
        for job in world.running():
            if ends.setdefault(job, second + (1, 1, 1, 11, 7)[job % 5]) <= second:
                world.finish(job)
        world.pass_time(1)
    pytest.fail("the wide job never started")


def test_history_lets_a_job_without_a_limit_backfill(world):
    world.join()
    use(world, "bob", 5)
    world.submit(time_s=100, owner="eve"), world.submit(cpus=2, owner="zoe")
    unknown, known = world.submit(), world.submit(owner="bob")
    assert (world.job(unknown).state, world.job(known).state) == ("waiting", "running")


def test_a_reservation_for_gpus_leaves_another_for_the_nodes_without(world):
    world.join("gpu", cpus=1, gpus=[1]), world.join("cpu")
    world.submit(gpus=1), world.submit(gpus=1), world.submit()
    wide, small = world.submit(cpus=2), world.submit()
    assert world.reason(small).job == wide


@pytest.mark.parametrize(("placement", "used"), [(Placement.SPREAD, [1, 2]), (Placement.PACK, [2, 1])])
def test_placement_spreads_or_packs(world, placement, used):
    world.join(), world.join("n2", cpus=4)
    world.set_queue(placement=placement)
    world.submit(3)
    assert [node.taken.cpus for node in world.cluster.nodes.values()] == used


def test_an_exclusive_job_waits_for_an_empty_node_and_keeps_it_alone(world):
    world.join(cpus=4)
    first, alone, later = (
        world.submit(),
        world.submit(constraints=Constraints(exclusive=True)),
        world.submit(),
    )
    assert world.reason(alone) == reasons.NotEmpty("n1", 1)
    world.finish(first)
    assert world.running() == [alone] and world.reason(later) == reasons.NoCapacity("cpus", 1, 0, "n1")


def test_a_job_at_a_limit_reserves_nothing_and_a_lowered_limit_shrinks_a_sweep(world):
    world.join(cpus=4)
    sweep = world.submit(1_000)
    world.set_queue(limits=Limits(max_cpus=1))
    stream(world, 1)
    assert world.reason(sweep) == reasons.OverLimit("cpus", 1, 1, 1, "ada", "default")
    world.set_user("bob", in_queues={"default": Limits(max_cpus=9, max_jobs=2)})
    jobs = [world.submit(owner="bob") for _ in range(3)]
    assert world.running() == [sweep, *jobs[:2]] and world.reason(jobs[2]).what == "jobs"


def test_a_users_own_limit_counts_every_queue(world):
    world.join(gpus=[1]), world.join("n2", gpus=[1])
    world.set_queue("other")
    membership.move(world.cluster, world.cluster.nodes["n2"], "other")
    world.set_user("ada", limits=Limits(max_gpus=1))
    first, second = world.submit(gpus=0.6), world.submit(gpus=0.6, queue="other")
    assert world.reason(second) == reasons.OverLimit("gpus", 1, 0.6, 0.6, "ada", None)
    world.finish(first)
    assert world.running() == [second]


def test_a_warm_slot_is_safe_from_other_users_only_for_a_moment(world):
    world.join(cpus=1)
    warm = world.submit(None)
    lifecycle.add_calls(world.cluster, world.live(warm), "c", 0, 1, 0)
    world.step()
    other = world.submit(owner="bob")
    world.end(*world.slots(warm))
    assert not world.slots(warm)[0].record.closing
    world.pass_time(0.5)
    world.close_slots()
    assert world.running() == [other]


def test_a_job_that_a_node_refuses_tries_the_others_and_is_then_cancelled(world):
    world.join(), world.join("n2")
    job = world.submit(rerun=False)
    for name in ("n1", "n2"):
        [slot] = world.slots(job)
        assert slot.record.node == name
        attempts.slot_refused(world.cluster, slot, "has no Unix account ada", world.now)
        world.step()
    assert world.job(job).cancelled_because == "n2 has no Unix account ada"


@pytest.mark.parametrize("scarce", [{"gpus": 2}, {"memory_bytes": 8}])
def test_a_backlog_for_another_resource_leaves_the_cpus_to_fair_share(world, scarce):
    world.join(cpus=13, gpus=[1, 1])
    first, second = (world.submit(owner="eve", time_s=3_600, **scarce) for _ in range(2))
    world.submit(9_999), world.submit(9_999, cpus=3, owner="bob")
    for _ in range(20):
        world.pass_time(0.5)
        for slot in [
            slot for slot in world.cluster.slots.values() if slot.batches and slot.record.job != first
        ]:
            world.end(slot, wall_s=0.5)
            world.close_slots()
    assert held(world) == {"eve": 1, "ada": 6, "bob": 6}
    world.finish(first)
    assert second in world.running()


def test_sweeps_on_the_same_few_nodes_get_half_each_whoever_else_is_there(world):
    world.join(cpus=8), world.join("n2", cpus=32)
    use(world, "bob", DAY)
    world.set_user("eve", limits=Limits(max_jobs=1))
    world.submit(9_999, owner="eve", max_running=1), world.submit(owner="eve")
    for owner in ("ada", "bob"):
        world.submit(9_999, owner=owner, constraints=Constraints(nodes=("n1",)))
    stream(world, 2)
    assert held(world) == {"eve": 1, "ada": 4, "bob": 4}


@pytest.mark.parametrize("policy", list(QueuePolicy))
def test_a_wide_job_gathers_capacity_under_its_owners_limit(world, policy):
    world.join(cpus=8)
    world.set_queue(policy=policy, limits=Limits(max_cpus=3))
    sweep, wide = world.submit(9_999), world.submit(cpus=3, priority=1)
    stream(world, 2)
    assert world.job(wide).state == "succeeded" and len(world.slots(sweep)) == 3


def test_ones_own_sweep_on_cpus_does_not_keep_a_gpu_idle(world):
    world.join(gpus=[1])
    world.submit(9_999)
    job = world.submit(gpus=1)
    stream(world, 1)
    assert world.job(job).state == "succeeded"


def test_an_exclusive_job_pays_for_the_gpus_too_and_one_that_a_limit_rules_out_is_refused(world):
    world.join("gpu", gpus=[1]), world.join("big", cpus=30)
    [slot] = world.slots(world.submit(constraints=Constraints(nodes=("gpu",), exclusive=True)))
    assert slot.record.allocation.cost == 32_000
    world.set_user("bob", limits=Limits(max_cpus=1))
    with pytest.raises(RefusedError, match="smallest node"):
        world.submit(owner="bob", constraints=Constraints(exclusive=True))
