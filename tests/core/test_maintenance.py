import random

import pytest

from rota.core import queries
from rota.core.fit import node_states
from rota.core.inputs.nodes import SetWindows
from rota.model import events
from rota.model.cluster.queues import QueuePolicy
from rota.model.cluster.windows import Window
from rota.model.jobs.job import Constraints
from rota.model.jobs.tasks import Cause, Ending

from support.core_model import CoreModel, seeds
from support.fake_site import Site

MINUTE = 60
HOUR = 3_600
DAY = 86_400


@pytest.fixture
def core(tmp_path):
    return CoreModel(tmp_path)


def plan(core, in_s, for_s=HOUR, node="n1", reason=None):
    window = Window(core.now.wall + in_s, core.now.wall + in_s + for_s, reason)
    core.apply(SetWindows(node, (*core.cluster.nodes[node].record.windows, window)))
    core.step()
    return window


def state(core, node="n1"):
    return node_states.state(core.cluster, core.cluster.nodes[node])[0]


def recalls(core):
    return [event for event in core.events if isinstance(event, events.BatchRecalled)]


def test_only_a_task_whose_limit_ends_before_a_window_starts_and_the_rest_follow_it(core):
    core.join(cpus=4)
    plan(core, 2 * HOUR, reason="new kernel")
    long = core.submit(time_s=2 * HOUR + 1)
    short = core.submit(time_s=2 * HOUR - 1)
    assert core.running() == [short] and state(core) == "up"
    said = "n1 is due for 1h of maintenance in 2h (new kernel), and a task may take 2h"
    assert str(core.reason(long)) == said
    core.finish(short, after_s=HOUR)
    core.pass_time(HOUR)
    shortest = core.submit(time_s=1)
    assert not core.running() and state(core) == "maintenance"
    assert str(core.reason(shortest)) == "n1 is in maintenance for another 1h (new kernel)"
    core.pass_time(HOUR)
    assert core.running() == [long, shortest] and state(core) == "up"
    assert core.store.records.nodes()[0].windows == () and queries.next_deadline(core.cluster) is None


@pytest.mark.parametrize("restart_after_s", [0, 70, 1_000])
def test_a_quiet_server_wakes_for_the_end_also_after_a_restart_and_a_reboot(core, restart_after_s):
    core.join()
    window = plan(core, 50, for_s=100)
    job = core.submit()
    core.pass_time(restart_after_s)
    core.restart()
    core.join(incarnation="rebooted")
    while not core.running():
        core.pass_time(queries.next_deadline(core.cluster) - core.now.monotonic)
    assert core.running() == [job] and core.now.wall == max(window.ends_at, 1e9 + restart_after_s)


def test_a_task_must_fit_between_windows_which_may_overlap(core):
    core.join()
    for in_s, for_s in ((5 * HOUR, HOUR), (0, 2 * HOUR), (HOUR, 10), (HOUR, 2 * HOUR)):
        plan(core, in_s, for_s)
    short = core.submit(time_s=HOUR)
    long = core.submit(time_s=3 * HOUR)
    for hour, running in enumerate([[], [], [short], [short], [short], [short, long]], 1):
        core.pass_time(HOUR)
        assert core.running() == running, hour


def test_a_window_stops_no_task_and_cancelling_it_frees_the_node(core):
    core.join()
    running = core.submit()
    plan(core, 10)
    waiting = core.submit()
    core.pass_time(10)
    assert core.running() == [running] and state(core) == "draining"
    assert recalls(core) and all(event.kill == (0, 0) for event in recalls(core)), "only what has not started"
    core.apply(SetWindows("n1", ()))
    core.step()
    assert core.running() == [running, waiting]


@pytest.mark.parametrize(
    ("last_job_s", "in_s", "starts"),
    [
        (None, 30 * DAY, True),
        (None, 13 * HOUR, True),
        (None, 11 * HOUR, False),
        (1, 11 * HOUR, False),
        (3 * DAY, 2 * DAY, False),
        (3 * DAY, 4 * DAY, True),
        (40 * DAY, 8 * DAY, True),
    ],
)
def test_a_new_job_without_a_limit_is_given_half_a_day_or_what_its_owners_took(
    core, last_job_s, in_s, starts
):
    core.join()
    if last_job_s:
        core.finish(core.submit(), after_s=last_job_s)
    plan(core, in_s)
    job = core.submit()
    assert core.running() == [job] * starts


def test_a_sweep_without_a_limit_streams_until_twice_its_longest_task_is_left(core):
    core.join(cpus=1)
    job = core.submit(total=100)
    window = plan(core, 2 * HOUR)
    core.finish(job, after_s=20 * MINUTE)
    while core.running():
        core.finish(job, after_s=5 * MINUTE)
    assert window.starts_at - core.now.wall == 40 * MINUTE and not core.cluster.slots
    assert "a task without --time may take 40m" in str(core.reason(job))


def test_a_task_that_still_runs_shows_how_long_the_next_may_take(core):
    core.join()
    job = core.submit(total=100)
    plan(core, 3 * HOUR)
    _, quick = core.slots(job)
    core.end(quick)
    core.pass_time(HOUR + 1)
    core.end(quick)
    assert core.running() == [job] and quick.record.closing


def test_quick_tasks_are_sent_no_further_batch_in_the_last_second(core):
    core.join(cpus=1)
    job = core.submit(total=100_000)
    [slot] = core.slots(job)
    core.end(slot, wall_s=0.001)
    plan(core, 60)
    core.pass_time(58)
    core.end(slot, count=1_000, wall_s=0.001)
    assert not slot.record.closing
    core.pass_time(1.5)
    sent = core.job(job).batches
    while slot.batches:
        core.end(slot, count=1_000, wall_s=0.001)
    assert core.job(job).batches == sent and slot.record.closing


def test_a_task_that_is_resumed_goes_on_after_the_window(core):
    core.join()
    plan(core, 90 * MINUTE)
    job = core.submit(time_s=HOUR, resume=3)
    core.pass_time(HOUR)
    core.end(core.slots(job)[0], Ending(Cause.TIME_LIMIT), wall_s=HOUR)
    core.close_slots()
    assert not core.running()
    core.pass_time(90 * MINUTE)
    assert core.running() == [job]


def test_a_task_on_several_nodes_takes_none_whose_window_is_in_the_way(core):
    for name in ("n1", "n2", "n3"):
        core.join(name, cpus=1)
    plan(core, HOUR, node="n2")
    job = core.submit(nodes=2, time_s=2 * HOUR)
    assert {part.record.node for part in core.slots(job)[0].parts} == {"n1", "n3"}


def test_a_job_that_a_running_task_waits_for_is_not_held_back_on_a_guess(core):
    core.join(cpus=1)
    plan(core, 2 * HOUR)
    parent = core.submit(time_s=HOUR)
    [slot] = core.slots(parent)
    child = core.submit(parent=slot)
    core.wait(slot, child)
    assert core.running() == [parent, child]


def test_a_short_job_is_found_among_very_many_that_are_too_long(core):
    core.join(cpus=1)
    plan(core, HOUR)
    for index in range(70):
        core.submit(time_s=HOUR + index)
    short = core.submit(time_s=HOUR - 1)
    assert core.running() == [short]


def test_the_estimate_is_the_windows_end_after_those_that_are_ahead_then(core):
    core.join(cpus=1)
    window = plan(core, HOUR)
    first = core.submit(time_s=2 * HOUR)
    second = core.submit(time_s=3 * HOUR)
    assert core.why(first).estimated_start == window.ends_at
    assert core.why(second).estimated_start == window.ends_at + 2 * HOUR
    assert [ahead.job for ahead in core.why(second).ahead] == [first]


@pytest.mark.parametrize(("time_s", "starts_in_s"), [(20 * MINUTE, 30 * MINUTE), (35 * MINUTE, 160 * MINUTE)])
def test_the_estimate_lets_a_job_pass_one_that_will_be_too_late_unless_it_is_too(core, time_s, starts_in_s):
    core.set_queue(policy=QueuePolicy.EASY)
    core.join(cpus=1)
    plan(core, HOUR)
    core.submit(time_s=30 * MINUTE)
    core.submit(time_s=40 * MINUTE)
    assert core.why(core.submit(time_s=time_s)).estimated_start == core.now.wall + starts_in_s


def test_the_estimate_of_a_job_that_begins_in_a_window_is_its_end(core):
    core.join()
    window = plan(core, HOUR)
    job = core.submit(time_s=MINUTE, begin_at=window.starts_at + MINUTE)
    assert core.why(job).estimated_start == window.ends_at


def test_a_job_with_a_begin_time_does_not_wait_behind_one_that_waits_for_a_window(core):
    core.join()
    plan(core, HOUR)
    core.join("n2")
    core.submit(cpus=2, time_s=48 * HOUR)
    core.submit(time_s=48 * HOUR)
    job = core.submit(time_s=MINUTE, begin_at=core.now.wall + 12)
    assert core.why(job).estimated_start == core.now.wall + 12


def test_why_gives_the_reason_and_the_return_of_a_node_that_is_switched_off(core):
    core.join()
    window = plan(core, 0, reason="new disks")
    core.silence()
    job = core.submit()
    assert core.why(job).estimated_start == window.ends_at
    assert str(core.reason(job)) == "n1 is not connected, and is in maintenance for another 1h (new disks)"


def test_a_pool_starts_a_machine_for_what_a_window_keeps_off_the_nodes(tmp_path):
    site = Site(tmp_path)
    site.join()
    site.pool()
    plan(site, HOUR)
    job = site.submit(time_s=2 * HOUR)
    site.tick(10)
    assert site.running() == [job] and site.launched == ["hpc"]


def test_why_offers_a_time_limit_that_fits(core):
    core.join()
    plan(core, 5 * HOUR)
    job = core.submit()
    assert core.why(job).advice == [f"`rota alter {job} --time 4h` fits what is free on n1"]


@pytest.mark.parametrize("policy", list(QueuePolicy))
def test_no_node_is_kept_for_a_job_that_would_fit_too_late_and_it_goes_first_afterwards(core, policy):
    core.set_queue(policy=policy)
    core.join()
    core.finish(core.submit(cpus=2, owner="bob"), after_s=DAY)  # so others go before him
    plan(core, 10 * HOUR)
    running = core.submit(time_s=6 * HOUR)
    large = core.submit(cpus=2, time_s=5 * HOUR, owner="bob")
    passing = core.submit(time_s=9 * HOUR)
    assert core.running() == [running, passing]
    core.finish(running, after_s=6 * HOUR)
    core.finish(passing, after_s=3 * HOUR)
    core.submit(total=9, time_s=5 * HOUR, owner="eve")
    core.pass_time(2 * HOUR)
    assert core.running() == [large]


@pytest.mark.parametrize("node_count", [1, 2])
def test_a_job_reserves_later_nodes_where_a_window_is_in_the_way_of_the_first(core, node_count):
    core.set_queue(policy=QueuePolicy.EASY)
    for index, name in enumerate(("n1", "n2", "n3")):
        core.join(name)
        core.submit(time_s=(2 + index) * HOUR, constraints=Constraints(nodes=(name,)))
    plan(core, 6 * HOUR)
    large = core.submit(cpus=2, time_s=5 * HOUR, nodes=node_count if node_count > 1 else None)
    assert [node.record.name for node in core.live(large).reservation.nodes] == ["n2", "n3"][:node_count]


def test_a_kept_node_is_let_go_when_it_gets_too_late_although_nothing_happens(core):
    core.set_queue(policy=QueuePolicy.FIFO)
    core.join()
    running = core.submit()
    plan(core, 2 * MINUTE)
    core.submit(cpus=2, time_s=MINUTE)
    small = core.submit(time_s=10)
    while core.running() == [running]:
        core.pass_time(queries.next_deadline(core.cluster) - core.now.monotonic)
    assert core.running() == [running, small] and core.now.monotonic == MINUTE


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_on_a_busy_cluster_no_task_runs_into_a_window_and_every_job_finishes(core, seed):
    dice = random.Random(seed)
    core.set_queue(policy=list(QueuePolicy)[seed % len(QueuePolicy)])
    names = "n1", "n2", "n3"
    planned = {}
    for name in names:
        core.join(name)
        planned[name] = [plan(core, dice.randint(1, 60), dice.randint(1, 9), name) for _ in range(2)]
    for second in range(400):
        if second > 40 and not core.cluster.jobs:
            break
        if second < 40 and dice.random() < 0.5:
            shape = {"cpus": dice.randint(1, 2), "nodes": dice.choice([None, None, 2])}
            core.submit(dice.randint(1, 2), time_s=dice.randint(1, 12), owner=dice.choice("ab"), **shape)
        core.pass_time(1)
        for slot in [slot for slot in core.cluster.slots.values() if slot.batches and not slot.leader]:
            for part in slot.parts:
                assert not any(window.covers(core.now.wall) for window in planned[part.record.node])
            if core.now.wall >= slot.fed_at + slot.job.record.policy.request.time_s:
                core.end_everywhere(slot, wall_s=core.now.wall - slot.fed_at)
        core.close_slots()
        for job in list(core.cluster.jobs)[-1:]:
            assert not core.reason(job) or core.why(job).estimated_start >= core.now.wall
    assert not core.cluster.jobs


def test_a_sweep_spreads_out_once_it_is_known_to_end_in_time(core):
    core.join()
    other = core.submit(owner="bob")
    sweep = core.submit(100)
    plan(core, 6 * HOUR)
    core.finish(other, after_s=5)
    assert core.running() == [sweep]
    core.pass_time(MINUTE)
    core.end(core.slots(sweep)[0], wall_s=MINUTE)
    assert core.running() == [sweep, sweep]


def test_a_sweep_of_short_tasks_goes_on_before_a_window_after_a_restart(core):
    core.join(cpus=1)
    sweep = core.submit(100)
    urgent = core.submit(owner="bob", urgent=True)
    core.finish(sweep, after_s=MINUTE)
    plan(core, 6 * HOUR)
    core.restart()
    core.join(cpus=1)
    core.finish(urgent, after_s=MINUTE)
    assert core.running() == [sweep]


def test_a_job_that_is_to_be_alone_keeps_nobody_out_before_a_window_that_it_must_wait_for(core):
    core.join()
    plan(core, 2 * DAY)
    core.submit(time_s=3 * DAY, alone=True)
    brief = core.submit(time_s=MINUTE, owner="bob")
    assert core.running() == [brief]
