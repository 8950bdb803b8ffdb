"""Which machines pools and clouds start for tasks that book scratch disk."""

import pytest

from rota import RefusedError
from rota.core.autoscaler import pools

from support.fake_clouds import TYPES, FakeClouds
from support.fake_site import Site

G = 1 << 30


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def clouds(tmp_path):
    return FakeClouds(tmp_path)


def disks(clouds):
    return [each.shape.disk_bytes // G for each in clouds.instances.values()]


def test_a_pool_starts_as_many_machines_as_the_bookings_need(site):
    site.disk_bytes = 10 * G
    site.pool(cpus=8, disk_bytes=10 * G)
    with pytest.raises(RefusedError, match="the largest, pool hpc, has 10G"):
        site.submit(disk_bytes=11 * G)
    site.submit(6, disk_bytes=4 * G)
    site.tick(10)
    assert len(site.launched) == 3 and len(site.running()) == 6


@pytest.mark.parametrize("has_bytes", [None, 5 * G], ids=["old agents", "small disks"])
@pytest.mark.parametrize("setting", [None, 50 * G])
def test_a_pool_whose_machines_turn_out_to_lack_the_disk_stops_starting_them(site, has_bytes, setting):
    site.disk_bytes = has_bytes
    pool = site.pool(disk_bytes=setting, idle_timeout_s=5)
    job = site.submit(disk_bytes=20 * G)
    site.tick(40)
    assert len(site.launched) == pools.DISK_SAMPLES and not site.stages()
    assert "too small: the job needs 20G of scratch disk" in str(site.reason(job))
    site.disk_bytes = 50 * G
    pools.resume(site.cluster, pool)
    site.tick(5)
    assert site.running() == [job]


def test_one_host_with_a_full_disk_does_not_put_a_pool_off(site):
    site.disk_bytes = 0
    site.pool()
    plain = site.submit()
    site.tick(5)
    site.disk_bytes = 50 * G
    job = site.submit(disk_bytes=20 * G)
    site.tick(5)
    assert site.running() == [plain, job]


def test_a_cloud_is_used_only_once_the_clusters_own_disks_are_booked_out(clouds):
    clouds.cloud()
    clouds.join(memory_bytes=8 * G, disk_bytes=30 * G)
    own, lent = (clouds.job_of("ada", disk_bytes=20 * G, task_s=999) for _ in range(2))
    clouds.run(60)
    assert [clouds.slots(job)[0].record.node for job in (own, lent)] == ["n1", "east-1"]
    assert disks(clouds) == [20]


@pytest.mark.parametrize(
    ("jobs", "tasks", "settings", "sizes"),
    [
        (1, 1, {}, [20]),
        (1, 6, {}, [80, 40]),
        (6, 1, {}, [80, 40]),
        (1, 1, {"disk": "50G"}, [50]),
        (1, 3, {"max_disk": "50G"}, [40]),
    ],
)
def test_a_cloud_machine_gets_the_disk_for_the_tasks_that_it_will_run(clouds, jobs, tasks, settings, sizes):
    clouds.cloud(instance_types={"large": TYPES["large"]}, **settings)
    for _ in range(jobs):
        clouds.job_of("ada", tasks, disk_bytes=20 * G)
    clouds.run_until(clouds.is_done)
    assert disks(clouds) == sizes


def test_a_disk_above_a_clouds_cap_is_refused(clouds):
    clouds.cloud(max_disk="10G")
    with pytest.raises(RefusedError, match="would pass its max_disk"):
        clouds.job_of("ada", disk_bytes=11 * G)


def test_a_job_that_was_stored_with_a_disk_for_its_whole_machine_still_gets_that(clouds):
    clouds.cloud(instance_types={"large": TYPES["large"]})
    clouds.join(memory_bytes=8 * G, disk_bytes=30 * G)
    clouds.job_of("ada", 4, cloud_options={"disk_bytes": 20 * G})
    clouds.kill_server()
    clouds.run_until(clouds.is_done)
    assert disks(clouds) == [20]
