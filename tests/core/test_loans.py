"""Tasks that wait for jobs of their own."""

import random

import pytest

from rota.core.jobs import lifecycle
from rota.core.nodes import membership
from rota.model.cluster.queues import QueuePolicy
from rota.model.cluster.users import Limits
from rota.model.jobs.job import After, Constraints

from support.core_model import CoreModel, seeds


@pytest.fixture
def core(tmp_path):
    core = CoreModel(tmp_path)
    core.join(cpus=2, gpus=(8,))
    return core


def nest(core, slot, *arguments, **options):
    """What `rota run` does inside a task."""
    child = core.submit(*arguments, parent=slot, **options)
    core.wait(slot, child)
    return child


def test_only_a_waiting_task_lends_and_only_to_its_own(core):
    first, _ = core.slots(parents := core.submit(2))
    stranger, child = core.submit(), core.submit(parent=first)
    assert core.running() == [parents] * 2
    core.wait(first, child)
    assert core.running() == [parents, parents, child]
    assert str(core.reason(stranger)).startswith("needs 1 CPU; n1 has 0 CPUs free;")
    assert core.cluster.user("ada").held["default"].cpus == 2


@pytest.mark.parametrize("policy", QueuePolicy)
@pytest.mark.parametrize("limits", [Limits(), Limits(max_cpus=2), Limits(max_jobs=2)])
def test_loans_go_on_to_any_depth_past_jobs_that_are_ahead(core, policy, limits):
    core.set_queue(policy=policy, limits=limits)
    slots = core.slots(core.submit(2))
    ahead = [core.submit(cpus=2), core.submit(cpus=2, owner="bob")]
    for _ in range(5):
        slots = [core.slots(nest(core, slot))[0] for slot in slots]
    assert len(core.running()) == 12 and not set(ahead) & set(core.running())


def test_a_restart_keeps_loans_and_waits_are_said_again(core):
    first, second = core.slots(parents := core.submit(2))
    child = nest(core, first)
    core.restart()
    core.join(cpus=2, gpus=(8,))
    other = core.submit(parent=second)
    core.wait(first, child)
    assert core.running() == [parents, parents, child]
    core.wait(second, other)
    assert core.running() == [parents, parents, child, other]


def test_a_borrower_keeps_the_cpu_of_a_lender_that_has_gone(core):
    [top] = core.slots(parent := core.submit(cpus=2))
    [middle] = core.slots(child := nest(core, top))
    grandchild, stranger = nest(core, middle), core.submit(cpus=2)
    core.finish(child)
    core.finish(parent)
    assert core.running() == [grandchild] and core.cluster.nodes["n1"].taken.cpus == 1
    core.finish(grandchild)
    assert core.running() == [stranger]


def test_neither_side_starts_another_task_on_a_cpu_that_the_other_works_on(core):
    [top] = core.slots(parents := core.submit(2, cpus=2))
    child = nest(core, top, 9)
    core.wait(top)
    core.end(core.slots(child)[0])
    assert core.running() == [parents, child]
    core.end(top)
    core.close_slots()
    assert parents not in core.running()


def test_a_sweep_keeps_its_borrowed_slot_from_turn_to_turn(core):
    [top] = core.slots(core.submit(cpus=2))
    core.submit(owner="bob")
    [slot] = core.slots(child := nest(core, top, 9, cpus=2))
    core.pass_time(60)
    core.end(slot)
    assert core.slots(child) == [slot] and slot.batches


def test_an_idle_worker_gives_its_loan_to_the_next_job(core):
    [top] = core.slots(parent := core.submit(cpus=2))
    calls = nest(core, top, None, cpus=2)
    lifecycle.add_calls(core.cluster, core.live(calls), "c", 0, 1, 0)
    core.step()
    core.end(core.slots(calls)[0])
    command = core.submit(parent=top)
    core.close_slots()
    assert core.running() == [parent, command]


def test_what_the_awaited_job_runs_after_borrows_too_and_so_does_one_from_outside(core):
    [top] = core.slots(parent := core.submit(cpus=2))
    outside, first = core.submit(cpus=2), core.submit(parent=top)
    nest(core, top, after=(After(first),))
    assert core.running() == [parent, first]
    core.finish(first)
    core.finish(first + 1)
    core.wait(top, outside)
    assert core.running() == [parent, outside]


def test_another_users_job_gets_nothing_for_being_waited_for(core):
    [top] = core.slots(parent := core.submit(cpus=2))
    core.wait(top, core.submit(owner="bob"))
    assert core.running() == [parent]


@pytest.mark.parametrize("policy", QueuePolicy)
def test_a_wider_child_adds_free_cpus_that_are_kept_for_a_job_behind_its_lender(core, policy):
    core.set_queue(policy=policy)
    [top] = core.slots(parent := core.submit())
    core.submit(cpus=2, owner="bob")
    child = nest(core, top, cpus=2, memory_bytes=4)
    assert core.running() == [parent, child]


def test_a_loan_is_no_way_past_a_reservation_that_could_be_met(core):
    core.join("n2", cpus=2)
    core.set_queue(policy=QueuePolicy.FIFO)
    [top] = core.slots(core.submit(constraints=Constraints(nodes=("n1",))))
    core.submit(constraints=Constraints(nodes=("n2",)))
    wide = core.submit(cpus=2, owner="bob", constraints=Constraints(nodes=("n2",)))
    assert core.reason(nest(core, top, constraints=Constraints(nodes=("n2",)))).job == wide


@pytest.mark.parametrize("queue", ["default", "other"])
def test_a_users_limit_is_lent_to_a_job_on_another_node(core, queue):
    core.set_queue("other")
    core.join("n2", cpus=4)
    membership.move(core.cluster, core.cluster.nodes["n2"], [queue])
    core.set_user("ada", limits=Limits(max_cpus=1))
    [top] = core.slots(parent := core.submit(constraints=Constraints(nodes=("n1",))))
    child = nest(core, top, 9, queue=queue, constraints=Constraints(nodes=("n2",)))
    assert core.running() == [parent, child]
    core.wait(top)
    core.pass_time(1)
    core.end(core.slots(child)[0])
    assert core.running() == [parent]


@pytest.mark.parametrize("inner", [{}, {"constraints": Constraints(exclusive=True)}, {"alone": True}])
@pytest.mark.parametrize("outer", [{}, {"constraints": Constraints(exclusive=True)}, {"alone": True}])
def test_having_a_node_or_a_queue_alone_does_not_keep_lender_and_borrower_apart(core, outer, inner):
    [top] = core.slots(parent := core.submit(**outer))
    [middle] = core.slots(child := nest(core, top, **inner))
    grandchild = nest(core, middle)
    assert core.running() == [parent, child, grandchild]


@pytest.mark.parametrize(
    ("outer", "inner", "said"),
    [
        (
            {"memory_bytes": 6},
            {"memory_bytes": 4},
            "needs 4B of memory; n1 has 2B of memory free while job 1",
        ),
        ({"gpus": 1}, {"gpus": 1}, "needs 1 GPU; n1 has 0 GPUs free while job 1"),
        (
            {"total": 2},
            {"constraints": Constraints(exclusive=True)},
            "needs a node alone; n1 runs 1 job while job 1",
        ),
    ],
)
def test_what_cannot_be_lent_is_named(core, outer, inner, said):
    children = [nest(core, slot, **inner) for slot in core.slots(core.submit(**outer))]
    assert str(core.reason(children[0])).startswith(said + " waits in rota: a waiting task lends only CPUs")
    assert len(core.why(children[0]).blockers) == 1
    assert "run job 1 with less" in core.why(children[0]).advice[0]


def test_waiting_tasks_of_one_user_pool_their_cpus_for_a_wider_job(core):
    parents = core.submit(2)
    second, first = (nest(core, slot, cpus=2) for slot in core.slots(parents))
    assert core.running() == [parents, parents, first]
    core.finish(first)
    core.end(core.slots(parents)[1])
    core.close_slots()
    assert core.running() == [parents, second]


def test_those_of_two_users_do_not_and_the_reason_names_the_other(core):
    [ours], [theirs] = (core.slots(core.submit(owner=owner)) for owner in ("ada", "bob"))
    child, _ = nest(core, ours, cpus=2), nest(core, theirs, cpus=2, owner="bob")
    assert "needs 2 CPUs; n1 has 1 CPU free while job 2 waits in rota" in str(core.reason(child))


def test_a_limit_on_gpus_that_the_waiting_task_fills_is_named(core):
    core.join("n2", gpus=(8,))
    core.set_user("ada", limits=Limits(max_gpus=1))
    [top] = core.slots(core.submit(gpus=1))
    assert "needs 1 more while job 1 waits in rota" in str(core.reason(nest(core, top, gpus=1)))


def test_memory_that_a_working_task_holds_is_an_ordinary_wait(core):
    core.submit(memory_bytes=6)
    [top] = core.slots(core.submit())
    assert (
        str(core.reason(nest(core, top, memory_bytes=4)))
        == "needs 4B of memory; n1 has 2B of memory free; job 1 holds the rest"
    )


@pytest.mark.parametrize("seed", seeds(1, 4))
def test_any_tree_of_waiting_tasks_finishes(seed, tmp_path):
    core, dice, nodes = CoreModel(tmp_path), random.Random(seed), {"n1": 2, "n2": 3}
    for name, cpus in nodes.items():
        core.join(name, cpus)
    limits = Limits(max_cpus=dice.choice([None, 2, 3]), max_jobs=dice.choice([None, 1, 2]))
    core.set_queue(policy=dice.choice(list(QueuePolicy)), limits=limits)
    depths = {core.submit(3, dice.choice([1, 2]), owner=owner): 3 for owner in ("ada", "bob", "ada")}
    children = {}  # by job and task
    for _ in range(3_000):
        if not core.cluster.jobs:
            return
        if dice.random() < 0.01:
            core.restart()
            for name, cpus in nodes.items():
                core.join(name, cpus)
        core.pass_time(dice.choice([0, 1, 20]))
        slot = dice.choice(list(core.cluster.slots.values()))
        job = slot.job.record
        task = job.id, next((span.start for span in slot.batches.values()), None)
        if not slot.batches:
            core.close_slots()
        elif depths[job.id] and task not in children:
            cpus = dice.randint(1, job.policy.request.cpus)
            children[task] = core.submit(dice.choice([1, 2]), cpus, owner=job.owner, parent=slot)
            depths[children[task]] = depths[job.id] - 1
        elif children.get(task) in core.cluster.jobs:
            core.wait(slot, children[task])
        else:
            core.end(slot)
    pytest.fail(f"stuck: {[(job, str(core.reason(job))) for job in core.cluster.jobs]}")
