"""Jobs that wait for single tasks of others, and for their begin time."""

import pytest

from rota.core import queries
from rota.core.inputs.cluster import Tick
from rota.core.inputs.jobs import AlterJob, AwaitCounterparts, CancelJob, CancelTasks, SubmitJob
from rota.model import events, reasons
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import After, Condition, JobPolicy, State
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.model.jobs.tasks import Phase

from support.core_model import FAILURE, CoreModel


@pytest.fixture
def model(tmp_path):
    return CoreModel(tmp_path)


def submit(model, array, *after):
    """As the server does, and without the model's checks, which look at every task."""
    total = Numbering(array).total
    key = model.apply(SubmitJob("job", "ada", JobPolicy(after=after), total, {}))
    record = model.cluster.jobs[key].record
    with model.store.database.transaction():
        model.store.records.save(
            [events.UserChanged(model.cluster.users["ada"].record), events.JobChanged(record)]
        )
        model.store.payloads.add_submission(
            key, "ada", str(key), TaskSpec(Command(("true",), array=array), "/")
        )
    if pairing := model.store.records.pairing(record):
        model.apply(AwaitCounterparts(key, pairing, [range(total)]))
    return key


def array(model, numbers, *after):
    key = submit(model, numbers, *after)
    model.step()
    return key


def each(job, on=Condition.SUCCESS):
    return After(job, on, each=True)


def in_phase(model, job, phase):
    live = model.cluster.jobs[job]
    spans = live.tasks.spans_in(range(live.tasks.total), phase)
    return [live.pairing.numbering.number(position) for span in spans for position in span]


def end(model, job, position, *ending):
    [slot] = [slot for slot in model.slots(job) if any(position in span for span in slot.batches.values())]
    model.end(slot, *ending)


def test_tasks_are_paired_by_number_and_wait_for_all_their_counterparts(model):
    first = array(model, "0-5")
    second = array(model, "5,1-3:2")
    last = array(model, "3,5,1", each(first), each(second))
    model.join(cpus=9, memory_bytes=1 << 30)
    end(model, first, 3)
    end(model, second, 0)
    assert in_phase(model, last, Phase.BLOCKED) == [3, 5, 1]
    assert model.reason(last) == reasons.AwaitsTask(
        f"{last}.3", f"{second}.3", Condition.SUCCESS, more_tasks=2
    )
    model.restart()
    model.join(cpus=9, memory_bytes=1 << 30)
    end(model, second, 2)
    end(model, first, 1, FAILURE)
    assert [in_phase(model, last, phase) for phase in (Phase.BLOCKED, Phase.SKIPPED)] == [[5], [1]]


def test_any_ending_frees_a_task_that_asks_for_no_more(model):
    first = array(model, "1-3")
    second = array(model, "1-3", each(first, Condition.ANY))
    model.apply(CancelTasks(first, range(1, 2), kill=True))
    model.step()
    assert in_phase(model, second, Phase.READY) == [2]


def test_a_task_is_skipped_although_its_counterparts_job_ends_in_the_same_step(model):
    gate = array(model, "1-1")
    first = array(model, "1-2", After(gate))
    other = array(model, "1-2")
    last = array(model, "1-2", each(other, Condition.ANY), each(first))
    for job in (gate, first, other):
        model.apply(CancelTasks(job, range(1 if job == first else 2), kill=True))
    model.step()
    assert model.job(last).state is State.CANCELLED


def test_ten_million_paired_tasks_are_one_run_and_one_record(model):
    first = submit(model, "1-10000000")
    second = submit(model, "1-10000000:2", each(first))
    third = submit(model, "1-10000000:4", each(second))
    assert len(model.cluster.jobs[third].tasks.runs()) == 1
    model.apply(CancelJob(first, "no longer needed"))
    happened = model.apply(Tick())
    ended = [event for event in happened if isinstance(event, events.AttemptsEnded)]
    assert [(each.job, each.stop) for each in ended] == [
        (first, 10**7),
        (second, 5 * 10**6),
        (third, 25 * 10**5),
    ]


def test_a_long_chain_of_single_tasks_is_cancelled_without_recursion(model):
    jobs = [model.submit(2)]
    for _ in range(1_500):
        policy = JobPolicy(after=(After(jobs[-1], task=2, position=1),))
        jobs.append(model.apply(SubmitJob("job", "ada", policy, 2, {})))
    model.apply(CancelTasks(jobs[0], range(1, 2), kill=True))
    model.step()
    assert list(model.cluster.jobs) == jobs[:1]
    assert (
        model.job(jobs[1]).cancelled_because
        == f"it was to run on the success of task {jobs[0]}.2, which was cancelled"
    )


def test_a_job_waits_for_one_task_through_a_restart(model):
    model.join(cpus=4)
    first = model.submit(2)
    second = model.submit(after=(After(first, task=2, position=1),))
    model.restart()
    model.join(cpus=4)
    end(model, first, 1)
    assert model.running() == [first, second]


def test_a_job_takes_nothing_and_has_not_waited_before_its_begin_time(model):
    model.join(cpus=2)
    blocker = model.submit()
    begin_at = model.now.wall + 7_200
    job = model.submit(cpus=2, begin_at=begin_at, alone=True)
    passer = model.submit()
    model.restart()
    model.join(cpus=2)
    model.pass_time(7_199)
    assert model.running() == [blocker, passer]
    assert model.reason(job) == reasons.BeginTime(begin_at)
    assert not model.cluster.jobs[job].reservation and not model.cluster.jobs[job].scheduling_class
    assert queries.next_deadline(model.cluster) == model.now.monotonic + 1
    model.pass_time(1)
    assert model.job(job).ready_at == begin_at
    model.finish(blocker)
    model.finish(passer)
    assert model.running() == [job]


def test_a_begin_time_can_be_moved_either_way(model):
    model.join(cpus=1)
    job = model.submit(2, begin_at=model.now.wall + 10)
    model.apply(AlterJob(job, JobPolicy(begin_at=model.now.wall + 100)))
    model.pass_time(50)
    assert model.running() == []
    model.apply(AlterJob(job, JobPolicy()))
    model.step()
    model.apply(AlterJob(job, JobPolicy(begin_at=model.now.wall + 100)))
    model.finish(job)
    assert model.running() == []
    model.pass_time(100)
    assert model.running() == [job]
