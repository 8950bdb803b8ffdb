"""Tasks on machines whose site limits their life."""

import pytest

from rota import RefusedError
from rota.core.inputs.autoscaler import LongestLifeLearnt
from rota.core.jobs import attempts
from rota.model.jobs.tasks import Cause

from support.fake_site import Site


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    site.pool(cpus=1, max_machines=1, lifetime_s=999, idle_timeout_s=999)
    site.apply(LongestLifeLearnt("hpc", 120))
    site.step()
    return site


def start(site, job):
    [slot] = site.slots(job)
    [(batch, tasks)] = slot.batches.items()
    attempts.started(site.cluster, slot, batch, tasks.start, site.now.wall)
    site.step()


def runs_on(site, job):
    return [slot.record.node for slot in site.slots(job) if slot.batches]


def test_a_task_may_ask_for_all_that_the_site_allows_and_then_gets_a_fresh_machine(site):
    with pytest.raises(RefusedError, match="has 2m") as refusal:
        site.submit(time_s=121)
    assert "another partition" in refusal.value.hint
    job = site.submit(2, time_s=120)
    site.tick(45)
    assert runs_on(site, job) == ["hpc-1"]
    site.end(site.slots(job)[0], wall_s=40)
    site.tick(8)
    assert runs_on(site, job) == ["hpc-2"]


def test_a_task_that_uses_a_whole_machine_up_fails_once_as_a_time_limit(site):
    job = site.submit()
    site.tick(5)
    start(site, job)
    site.tick(125)
    ending = site.failure(job)
    assert (site.job(job).state, ending.cause, site.launched) == ("failed", Cause.TIME_LIMIT, ["hpc"])
    assert "choose another partition" in ending.detail


def test_a_task_that_started_late_runs_again_where_it_has_more_time(site):
    first = site.submit()
    site.tick(5)
    site.end(site.slots(first)[0])
    site.tick(70)
    job = site.submit()
    site.tick(1)
    assert runs_on(site, job) == ["hpc-1"]
    start(site, job)
    site.queueing.add("hpc")
    site.tick(50)
    assert site.job(job).state != "failed" and 85 < site.live(job).rerun_needs_s < 100
    site.queueing.clear()
    site.tick(5)
    assert runs_on(site, job) == ["hpc-2"]
