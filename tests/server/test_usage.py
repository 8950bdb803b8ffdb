"""The report of usage, and each job's own part of it."""

import asyncio
import csv
import io
import sys
import time
from statistics import fmean

import pytest
from pytest import approx

from rota.core.inputs.slots import JournalRead, SlotEnded, TasksEnded, TaskStarted
from rota.model.jobs.tasks import Usage
from rota.server.queries import accounting
from rota.wire.api import AskUsage

from support.clusters import until
from support.core_model import SUCCESS, CoreModel

HOUR = 3_600
GIB = 1 << 30
HOURS = ("cpu_hours", "memory_gib_hours", "used_cpu_hours")


@pytest.fixture
def core(tmp_path, monkeypatch):
    core = CoreModel(tmp_path)
    for name in ("n1", "n2"):
        core.join(name, cpus=2, memory_bytes=8 * GIB)
    monkeypatch.setattr(accounting, "clock", lambda: core.now)
    monkeypatch.setattr(accounting, "_SLOTS_AT_ONCE", 1)
    return core


def report(core, *by, starts=(0,), **filters):
    periods = [(str(index), start) for index, start in enumerate(starts)]
    return asyncio.run(accounting.usage(core, AskUsage(periods, by=frozenset(by), **filters)))


def own(core, job):
    return asyncio.run(accounting.of_job(core, core.job(job)))


def figures(row):
    return *(getattr(row, name) for name in HOURS), row.cpu_efficiency, row.memory_efficiency


def start(core, slot):
    batch, span = next(iter(slot.batches.items()))
    core.apply(TaskStarted(slot.record.id, batch, span.start, core.now.wall))


def end(core, slot, wall_h, cpu_h, peak_gib):
    batch, span = next(iter(slot.batches.items()))
    usage = Usage(core.now.wall - wall_h * HOUR, wall_h * HOUR, cpu_h * HOUR, peak_gib * GIB)
    core.apply(TasksEnded(slot.record.id, batch, span.start, SUCCESS, [usage], []))
    core.apply(JournalRead(slot.record.id, slot.record.received + 1, 1, usage.wall_s, 0))
    core.step()
    core.close_slots()


def test_a_job_is_shared_out_among_periods_and_jobs_without_a_project_have_a_row(core):
    began = core.now.wall
    charged = core.submit(cpus=2, memory_bytes=4 * GIB, project="bio")
    other = core.submit(cpus=2)
    core.pass_time(4 * HOUR)
    core.restart()
    end(core, *core.slots(charged), wall_h=4, cpu_h=6, peak_gib=1)
    end(core, *core.slots(other), wall_h=4, cpu_h=2, peak_gib=5)
    assert figures(own(core, charged)) == approx((8, 16, 6, 0.75, 0.25))
    assert figures(own(core, other)) == approx((8, 0, 2, 0.25, None))
    assert [(row.project, row.user) for row in report(core, "project")] == [(None, None), ("bio", None)]
    early, late = report(core, project="BIO", starts=(began - 1, began + HOUR))
    assert figures(early) == approx((2, 4, 1.5, 0.75, 0.25))
    assert figures(late) == approx((6, 12, 4.5, 0.75, 0.25))
    [together] = report(core, "user")
    assert figures(together) == approx((16, 16, 8, 0.5, 0.25)), "memory that nobody booked has no efficiency"


def test_an_attempt_that_runs_or_was_lost_is_held_but_lowers_no_efficiency(core):
    job = core.submit(total=2, cpus=2, memory_bytes=2 * GIB, max_running=1)
    [slot] = core.slots(job)
    core.pass_time(1)
    start(core, slot)
    core.pass_time(HOUR - 1)
    assert figures(own(core, job)) == approx((2, 2, 0, None, None))
    end(core, slot, wall_h=1, cpu_h=1.5, peak_gib=1)
    [slot] = core.slots(job)
    start(core, slot)
    core.pass_time(9 * HOUR)
    assert figures(own(core, job)) == figures(*report(core)) == approx((20, 20, 1.5, 0.75, 0.5))
    core.apply(SlotEnded(slot.record.id, lost_because="its node is gone"))
    core.step()
    assert figures(own(core, job)) == figures(*report(core)) == approx((20, 20, 1.5, 0.75, 0.5))


def begun_on_two_nodes(core):
    job = core.submit(cpus=2, memory_bytes=4 * GIB, nodes=2)
    parts = core.slots(job)[0].parts
    core.ready(*parts)
    core.pass_time(0.001)
    for part in parts:
        start(core, part)
    core.pass_time(HOUR - 0.001)
    return job, *parts


def test_a_task_on_several_nodes_counts_on_each_what_it_used_there(core):
    job, leader, member = begun_on_two_nodes(core)
    end(core, leader, wall_h=1, cpu_h=2, peak_gib=4)
    end(core, member, wall_h=1, cpu_h=1, peak_gib=2)
    by_node = {row.node: figures(row) for row in report(core, "node")}
    assert by_node[leader.record.node] == approx((2, 4, 2, 1, 1))
    assert by_node[member.record.node] == approx((2, 4, 1, 0.5, 0.5))
    assert figures(own(core, job)) == approx((4, 8, 3, 0.75, 0.75))
    [attempt] = core.store.history.attempts(job, 0, 1)
    assert attempt.usage.cpu_s == approx(3 * HOUR)


def test_the_other_nodes_of_a_task_whose_first_was_lost_do_not_count_as_idle(core):
    job, leader, _ = begun_on_two_nodes(core)
    core.apply(SlotEnded(leader.record.id, lost_because="its node is gone"))
    core.close_slots()
    assert figures(own(core, job)) == approx((4, 8, 0, None, None))


def test_the_report_by_project_adds_up_to_the_jobs_own_figures_and_their_attempts(fresh):
    fresh.serve("--cpus", "4")
    client = fresh.client
    burn = [sys.executable, "-c", "import time\nwhile time.process_time() < 0.1: pass"]
    jobs = [
        client.submit(burn, project="Bio", array="1-2", mem="128M").id,
        fresh.shell("sleep 0.2; false", project="=chem", cpus=2, mem="64M", retries=0),
        fresh.shell("true"),
    ]
    with fresh.executor(project="bio", mem="256M") as executor:
        assert list(executor.map(sum, [range(200_000)] * 10))
        executor.submit(time.sleep, 0.1).result()
    jobs.append(executor.job)
    for job in jobs:
        client.wait(job)
    until(lambda: not client.nodes()[0].cpus_used)

    shown = [fresh.json("show", job) for job in jobs]
    for job in shown:
        usage, request = job["usage"], job["request"]
        held_s = usage["cpu_hours"] * HOUR / request["cpus"]
        assert usage["used_cpu_hours"] * HOUR == approx(sum(each["cpu_s"] for each in job["attempts"]))
        assert sum(each["wall_s"] for each in job["attempts"]) <= held_s
        assert usage["memory_gib_hours"] * HOUR == approx(held_s * (request["memory_bytes"] or 0) / GIB)
        assert usage["cpu_efficiency"] == approx(usage["used_cpu_hours"] / usage["cpu_hours"])
    calls = shown[-1]["attempts"]  # a command this short may have no peak
    peak_bytes = fmean([each["peak_memory_bytes"] for each in calls], [each["wall_s"] for each in calls])
    assert shown[-1]["usage"]["memory_efficiency"] == approx(peak_bytes / (256 << 20))
    rows = fresh.json("usage", "--by", "project")
    assert [(row["project"], row["jobs"]) for row in rows] == [(None, 1), ("=chem", 1), ("bio", 2)]
    for row in rows:
        parts = [job["usage"] for job in shown if job["project"] == row["project"]]
        assert [row[name] for name in HOURS] == approx([sum(part[name] for part in parts) for name in HOURS])

    facts = fresh.rota("show", executor.job).stdout
    assert all(said in facts for said in ("Project  ", "GiB hours", "% of the CPU time, ", "% of the memory"))
    header, *table = fresh.rota("usage", "--by", "project").stdout.splitlines()
    assert "MEMORY EFFICIENCY" in header and [line.split()[0] for line in table] == [
        "-",
        "=chem",
        "bio",
        "total",
    ]
    none, chem, bio = csv.DictReader(io.StringIO(fresh.rota("usage", "--by", "project", "--csv").stdout))
    assert (none["project"], none["memory_efficiency"], chem["project"]) == ("", "", "'=chem")
    assert float(bio["cpu_efficiency"]) == approx(rows[2]["cpu_efficiency"], abs=1e-6)
    [filtered] = client.usage(project="BIO")
    assert filtered.cpu_hours == approx(rows[2]["cpu_hours"])

    fresh.rota("rm", *jobs)
    fresh.kill("server")
    fresh.start_server()
    assert fresh.json("usage", "--by", "project") == rows
    assert fresh.json("show", jobs[0])["usage"] == shown[0]["usage"]
