"""Where and in what order the calls of a graph run."""

import pytest

from rota.core.inputs.jobs import AddCalls, AwaitInputs, CloseJob
from rota.core.inputs.slots import LargeResultsMade, TasksReturned
from rota.model import events, reasons
from rota.model.jobs.task_spec import Inputs
from rota.model.jobs.tasks import Cause, Ending, Phase, TaskId

from support.core_model import FAILURE, SUCCESS, CoreModel


@pytest.fixture
def model(tmp_path):
    return CoreModel(tmp_path)


def add(model, job, *inputs_of_each):
    """An input is a position in the same job, or a TaskId."""
    first = model.live(job).tasks.total
    depends_on = {
        position: tuple(each if isinstance(each, TaskId) else TaskId(job, each) for each in inputs)
        for position, inputs in enumerate(inputs_of_each, first)
        if inputs
    }
    piece = Inputs(first, [b""] * len(inputs_of_each), depends_on=depends_on)
    model.apply(AddCalls(job, "client", first, piece.stop, 0))
    model.apply(AwaitInputs(job, depends_on, frozenset()))
    with model.store.database.transaction():
        model.store.payloads.add_inputs(job, piece)
    model.step()


def end_large(model, slot, size_bytes=1 << 30, wall_s=1.0):
    span, *_ = slot.batches.values()
    model.apply(LargeResultsMade(slot.record.id, {span.start: size_bytes}))
    model.end(slot, wall_s=wall_s)


def assigned(model, job):
    batches = (event for event in model.events if isinstance(event, events.BatchAssigned))
    return [(each.slot.node, each.first, each.stop) for each in batches if each.slot.job == job]


def phases(model, job):
    return [model.cluster.jobs[job].tasks[task].phase for task in range(model.job(job).tasks.total)]


@pytest.mark.parametrize(("size_bytes", "batches"), [(300_000, 1), (16 << 20, 2)])
def test_a_slot_holds_its_next_call_while_a_large_result_is_synced(model, size_bytes, batches):
    model.join(cpus=1)
    job = model.submit(None)
    add(model, job, *[()] * 5, range(5))
    [slot] = model.slots(job)
    end_large(model, slot, size_bytes, wall_s=0.08)
    assert [len(span) for span in slot.batches.values()] == [1] * batches


def test_a_tree_is_worked_depth_first(model):
    model.join(cpus=1)
    job = model.submit(None)
    add(model, job, *[()] * 8, (0, 1), (2, 3), (4, 5), (6, 7), (8, 9), (10, 11), (12, 13))
    for _ in range(15):
        model.end(*model.slots(job))
    assert [first for _, first, _ in assigned(model, job)] == [
        0,
        1,
        8,
        2,
        3,
        9,
        12,
        4,
        5,
        10,
        6,
        7,
        11,
        13,
        14,
    ]


def test_what_a_large_result_waits_with_goes_before_the_next_large_one(model):
    model.join(cpus=1)
    job = model.submit(None)
    add(model, job, *[()] * 6, (0, 3), (1, 4), (2, 5))
    for _ in range(9):
        end_large(model, *model.slots(job))
    assert [first for _, first, _ in assigned(model, job)] == [0, 3, 6, 1, 4, 7, 2, 5, 8]


def test_few_large_results_wait_for_their_takers_however_quickly_they_are_made(model):
    model.join(cpus=1)
    job = model.submit(None)
    add(model, job, *[()] * 32, *[(position,) for position in range(32)])
    for _ in range(40):
        end_large(model, *model.slots(job), wall_s=1e-3)
        done = [phase is Phase.SUCCEEDED for phase in phases(model, job)]
        assert sum(done[:32]) - sum(done[32:]) <= 3


@pytest.mark.parametrize("larger", [0, 1])
def test_a_call_goes_to_the_node_with_most_of_its_inputs_even_if_an_idle_worker_is_there(model, larger):
    model.join("n1", cpus=1)
    model.join("n2", cpus=1)
    makers = model.submit(None)
    add(model, makers, (), ())
    taker = model.submit(None)
    add(model, taker, (TaskId(makers, 0), TaskId(makers, 1)))
    slots = model.slots(makers)
    for slot in slots:
        end_large(model, slot, 2 << 30 if slot is slots[larger] else 1 << 30)
    model.close_slots()
    assert assigned(model, taker) == [(slots[larger].record.node, 0, 1)]


def test_a_warm_worker_leaves_a_call_to_its_home_unless_that_is_busy(model):
    model.join("n1", cpus=1)
    model.join("n2", cpus=1)
    job = model.submit(None)
    add(model, job, (), (), (1,), (1,))
    away, home = model.slots(job)
    model.end(away)
    end_large(model, home)
    assert sorted(assigned(model, job)[2:], key=lambda batch: batch[1]) == [
        (home.record.node, 2, 3),
        (away.record.node, 3, 4),
    ]
    model.end(away)
    model.end(home)
    add(model, job, (1,))
    assert assigned(model, job)[-1] == (home.record.node, 4, 5)
    assert not away.record.closing


def quick_chain(model, length):
    model.join(cpus=2)
    job = model.submit(None)
    add(model, job, (), *[(position,) for position in range(length - 1)])
    [slot] = model.slots(job)
    model.end(slot, wall_s=1e-4)
    return job, slot


def test_a_chain_of_quick_calls_is_sent_ahead_and_what_comes_back_is_blocked_again(model):
    job, slot = quick_chain(model, 5)
    [(batch, span)] = slot.batches.items()
    assert span == range(1, 5)
    model.restart()
    model.join()
    model.apply(TasksReturned(slot.record.id, batch, 3))
    model.step()
    assert phases(model, job) == [Phase.SUCCEEDED, Phase.SENT, Phase.SENT, Phase.BLOCKED, Phase.BLOCKED]
    assert model.reason(job) == reasons.AwaitsInput(f"{job}.4", f"{job}.3", more_calls=1)


@pytest.mark.parametrize("reported", [Ending(Cause.DEPENDENCY), SUCCESS])
def test_calls_that_were_sent_ahead_of_a_failure_are_skipped_whatever_the_worker_says(model, reported):
    job, slot = quick_chain(model, 4)
    model.end(slot, FAILURE)
    model.end(slot, reported, count=2)
    assert phases(model, job) == [Phase.SUCCEEDED, Phase.FAILED, Phase.SKIPPED, Phase.SKIPPED]
    assert (model.events[-1].first, model.events[-1].ending.origin) == (2, TaskId(job, 1))


def test_nothing_is_sent_ahead_once_a_worker_could_not_pass_a_result_on(model):
    job, slot = quick_chain(model, 5)
    model.end(slot, wall_s=1e-4)
    model.end(slot, Ending(Cause.DEPENDENCY), count=3)
    assert assigned(model, job)[-1] == ("n1", 2, 3)


def test_a_closed_graph_keeps_its_workers_only_while_some_of_it_runs(model):
    model.join(cpus=2)
    other = model.submit(None, cpus=2)
    job = model.submit(None)
    add(model, job, (), (), (0, 1))
    add(model, other, (TaskId(job, 2),))
    add(model, job, (TaskId(other, 0),))
    model.apply(CloseJob(job))
    first, second = model.slots(job)
    model.end(first)
    assert not first.record.closing
    model.end(second)
    model.end(*model.cluster.jobs[job].busy.values())
    assert first.record.closing and second.record.closing


def test_a_graph_is_restored_although_an_input_is_of_a_younger_job(model):
    model.join(cpus=1)
    taker = model.submit(None)
    maker = model.submit(None)
    add(model, maker, ())
    add(model, taker, (TaskId(maker, 0),))
    model.restart()
    model.join(cpus=1)
    assert phases(model, taker) == [Phase.BLOCKED]
    model.end(*model.slots(maker))
    assert phases(model, taker) == [Phase.READY]
