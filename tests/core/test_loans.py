"""Tasks that wait for jobs of their own."""

import random

import pytest

from rota.core.jobs import lifecycle
from rota.core.nodes import membership
from rota.model.cluster.queues import QueuePolicy
from rota.model.cluster.users import Limits
from rota.model.jobs.job import After, Constraints

from support.core_model import World, seeds


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.join(cpus=2, gpus=(8,))
    return world


def nest(world, slot, *arguments, **options):
    """What `rota run` does inside a task."""
    child = world.submit(*arguments, parent=slot, **options)
    world.wait(slot, child)
    return child


def test_only_a_waiting_task_lends_and_only_to_its_own(world):
    first, _ = world.slots(parents := world.submit(2))
    stranger, child = world.submit(), world.submit(parent=first)
    assert world.running() == [parents] * 2
    world.wait(first, child)
    assert world.running() == [parents, parents, child]
    assert str(world.reason(stranger)) == "needs 1 CPU; n1 has 0 CPUs free"
    assert world.cluster.user("ada").held["default"].cpus == 2


@pytest.mark.parametrize("policy", QueuePolicy)
@pytest.mark.parametrize("limits", [Limits(), Limits(max_cpus=2), Limits(max_jobs=2)])
def test_loans_go_on_to_any_depth_past_jobs_that_are_ahead(world, policy, limits):
    world.set_queue(policy=policy, limits=limits)
    slots = world.slots(world.submit(2))
    ahead = [world.submit(cpus=2), world.submit(cpus=2, owner="bob")]
    for _ in range(5):
        slots = [world.slots(nest(world, slot))[0] for slot in slots]
    assert len(world.running()) == 12 and not set(ahead) & set(world.running())


def test_a_restart_keeps_loans_and_waits_are_said_again(world):
    first, second = world.slots(parents := world.submit(2))
    child = nest(world, first)
    world.restart()
    world.join(cpus=2, gpus=(8,))
    other = world.submit(parent=second)
    world.wait(first, child)
    assert world.running() == [parents, parents, child]
    world.wait(second, other)
    assert world.running() == [parents, parents, child, other]


def test_a_borrower_keeps_the_cpu_of_a_lender_that_has_gone(world):
    [top] = world.slots(parent := world.submit(cpus=2))
    [middle] = world.slots(child := nest(world, top))
    grandchild, stranger = nest(world, middle), world.submit(cpus=2)
    world.finish(child)
    world.finish(parent)
    assert world.running() == [grandchild] and world.cluster.nodes["n1"].taken.cpus == 1
    world.finish(grandchild)
    assert world.running() == [stranger]


def test_neither_side_starts_another_task_on_a_cpu_that_the_other_works_on(world):
    [top] = world.slots(parents := world.submit(2, cpus=2))
    child = nest(world, top, 9)
    world.wait(top)
    world.end(world.slots(child)[0])
    assert world.running() == [parents, child]
    world.end(top)
    world.close_slots()
    assert parents not in world.running()


def test_a_sweep_keeps_its_borrowed_slot_from_turn_to_turn(world):
    [top] = world.slots(world.submit(cpus=2))
    world.submit(owner="bob")
    [slot] = world.slots(child := nest(world, top, 9, cpus=2))
    world.pass_time(60)
    world.end(slot)
    assert world.slots(child) == [slot] and slot.batches


def test_an_idle_worker_gives_its_loan_to_the_next_job(world):
    [top] = world.slots(parent := world.submit(cpus=2))
    calls = nest(world, top, None, cpus=2)
    lifecycle.add_calls(world.cluster, world.live(calls), "c", 0, 1, 0)
    world.step()
    world.end(world.slots(calls)[0])
    command = world.submit(parent=top)
    world.close_slots()
    assert world.running() == [parent, command]


def test_what_the_awaited_job_runs_after_borrows_too_and_so_does_one_from_outside(world):
    [top] = world.slots(parent := world.submit(cpus=2))
    outside, first = world.submit(cpus=2), world.submit(parent=top)
    nest(world, top, after=(After(first),))
    assert world.running() == [parent, first]
    world.finish(first)
    world.finish(first + 1)
    world.wait(top, outside)
    assert world.running() == [parent, outside]


def test_another_users_job_gets_nothing_for_being_waited_for(world):
    [top] = world.slots(parent := world.submit(cpus=2))
    world.wait(top, world.submit(owner="bob"))
    assert world.running() == [parent]


@pytest.mark.parametrize("policy", QueuePolicy)
def test_a_wider_child_adds_free_cpus_that_are_kept_for_a_job_behind_its_lender(world, policy):
    world.set_queue(policy=policy)
    [top] = world.slots(parent := world.submit())
    world.submit(cpus=2, owner="bob")
    child = nest(world, top, cpus=2, memory_bytes=4)
    assert world.running() == [parent, child]


def test_a_loan_is_no_way_past_a_reservation_that_could_be_met(world):
    world.join("n2", cpus=2)
    world.set_queue(policy=QueuePolicy.FIFO)
    [top] = world.slots(world.submit(constraints=Constraints(nodes=("n1",))))
    world.submit(constraints=Constraints(nodes=("n2",)))
    wide = world.submit(cpus=2, owner="bob", constraints=Constraints(nodes=("n2",)))
    assert world.reason(nest(world, top, constraints=Constraints(nodes=("n2",)))).job == wide


@pytest.mark.parametrize("queue", ["default", "other"])
def test_a_users_limit_is_lent_to_a_job_on_another_node(world, queue):
    world.set_queue("other")
    world.join("n2", cpus=4)
    membership.move(world.cluster, world.cluster.nodes["n2"], queue)
    world.set_user("ada", limits=Limits(max_cpus=1))
    [top] = world.slots(parent := world.submit(constraints=Constraints(nodes=("n1",))))
    child = nest(world, top, 9, queue=queue, constraints=Constraints(nodes=("n2",)))
    assert world.running() == [parent, child]
    world.wait(top)
    world.pass_time(1)
    world.end(world.slots(child)[0])
    assert world.running() == [parent]


@pytest.mark.parametrize("inner", [{}, {"constraints": Constraints(exclusive=True)}, {"alone": True}])
@pytest.mark.parametrize("outer", [{}, {"constraints": Constraints(exclusive=True)}, {"alone": True}])
def test_having_a_node_or_a_queue_alone_does_not_keep_lender_and_borrower_apart(world, outer, inner):
    [top] = world.slots(parent := world.submit(**outer))
    [middle] = world.slots(child := nest(world, top, **inner))
    grandchild = nest(world, middle)
    assert world.running() == [parent, child, grandchild]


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
def test_what_cannot_be_lent_is_named(world, outer, inner, said):
    children = [nest(world, slot, **inner) for slot in world.slots(world.submit(**outer))]
    assert str(world.reason(children[0])).startswith(said + " waits in rota: a waiting task lends only CPUs")
    assert len(world.why(children[0]).blockers) == 1
    assert "run job 1 with less" in world.why(children[0]).advice[0]


def test_waiting_tasks_of_one_user_pool_their_cpus_for_a_wider_job(world):
    parents = world.submit(2)
    second, first = (nest(world, slot, cpus=2) for slot in world.slots(parents))
    assert world.running() == [parents, parents, first]
    world.finish(first)
    world.end(world.slots(parents)[1])
    world.close_slots()
    assert world.running() == [parents, second]


def test_those_of_two_users_do_not_and_the_reason_names_the_other(world):
    [ours], [theirs] = (world.slots(world.submit(owner=owner)) for owner in ("ada", "bob"))
    child, _ = nest(world, ours, cpus=2), nest(world, theirs, cpus=2, owner="bob")
    assert "needs 2 CPUs; n1 has 1 CPU free while job 2 waits in rota" in str(world.reason(child))


def test_a_limit_on_gpus_that_the_waiting_task_fills_is_named(world):
    world.join("n2", gpus=(8,))
    world.set_user("ada", limits=Limits(max_gpus=1))
    [top] = world.slots(world.submit(gpus=1))
    assert "needs 1 more while job 1 waits in rota" in str(world.reason(nest(world, top, gpus=1)))


def test_memory_that_a_working_task_holds_is_an_ordinary_wait(world):
    world.submit(memory_bytes=6)
    [top] = world.slots(world.submit())
    assert (
        str(world.reason(nest(world, top, memory_bytes=4))) == "needs 4B of memory; n1 has 2B of memory free"
    )


@pytest.mark.parametrize("seed", seeds(1, 4))
def test_any_tree_of_waiting_tasks_finishes(seed, tmp_path):
    world, dice, nodes = World(tmp_path), random.Random(seed), {"n1": 2, "n2": 3}
    for name, cpus in nodes.items():
        world.join(name, cpus)
    limits = Limits(max_cpus=dice.choice([None, 2, 3]), max_jobs=dice.choice([None, 1, 2]))
    world.set_queue(policy=dice.choice(list(QueuePolicy)), limits=limits)
    depths = {world.submit(3, dice.choice([1, 2]), owner=owner): 3 for owner in ("ada", "bob", "ada")}
    children = {}  # by job and task
    for _ in range(3_000):
        if not world.cluster.jobs:
            return
        if dice.random() < 0.01:
            world.restart()
            for name, cpus in nodes.items():
                world.join(name, cpus)
        world.pass_time(dice.choice([0, 1, 20]))
        slot = dice.choice(list(world.cluster.slots.values()))
        job = slot.job.record
        task = job.id, next((span.start for span in slot.batches.values()), None)
        if not slot.batches:
            world.close_slots()
        elif depths[job.id] and task not in children:
            cpus = dice.randint(1, job.policy.request.cpus)
            children[task] = world.submit(dice.choice([1, 2]), cpus, owner=job.owner, parent=slot)
            depths[children[task]] = depths[job.id] - 1
        elif children.get(task) in world.cluster.jobs:
            world.wait(slot, children[task])
        else:
            world.end(slot)
    pytest.fail(f"stuck: {[(job, str(world.reason(job))) for job in world.cluster.jobs]}")
