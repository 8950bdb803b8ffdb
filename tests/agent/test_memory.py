"""Which slots a node that is short of memory stops, and the files of cgroups version 2."""

from rota.agent.hardware.memory_watch import MemoryWatch
from rota.runner.limits import memory
from rota.runner.limits.memory import Reading

from support.clusters import until

M = 1 << 20


def reading(used, booked=0, limited=False, idle=False, serial=0):
    return Reading(serial, used * M, booked * M, limited, idle)


def test_only_as_many_are_stopped_as_it_takes_and_none_while_those_are_going():
    watch = MemoryWatch(1_000 * M)
    readings = {1: reading(600, 600, limited=True), 2: reading(300), 3: reading(250), 4: reading(200)}
    assert watch.choose(readings, []) == [2, 3]
    assert watch.choose(readings | {2: reading(100)}, []) == []
    assert watch.choose(readings | {2: reading(0, serial=1), 3: reading(500, serial=1)}, []) == [3]


def test_an_idle_worker_goes_before_a_larger_task():
    assert MemoryWatch(500 * M).choose({1: reading(450), 2: reading(100, idle=True)}, []) == [2]


def test_a_booking_without_a_limit_protects_a_task_only_within_it():
    readings = {1: reading(400, 400), 2: reading(150, 100), 3: reading(20)}
    assert MemoryWatch(300 * M).choose(readings, []) == [2]


def test_a_node_that_offers_more_than_its_cgroup_has_is_short_before_the_kernel_says_so(tmp_path):
    watch, slot_cgroups = MemoryWatch(10_000 * M), [str(tmp_path / "slot")]
    readings = {1: reading(300), 2: reading(190)}
    (tmp_path / "memory.max").write_text(f"{500 * M}\n")
    (tmp_path / "memory.stat").write_text(f"anon {495 * M}\nshmem 0\n")
    assert watch.choose(readings, slot_cgroups) == [], "the readings may be older than the shortage"
    assert until(lambda: watch.choose(readings, slot_cgroups)) == [1]
    assert watch.choose(readings, slot_cgroups) == []


def test_version_2_is_read_without_the_page_cache(tmp_path):
    events = "low 0\nhigh 0\nmax 7\noom 2\noom_kill %d\noom_group_kill 0\n"
    (tmp_path / "memory.stat").write_text("anon 100\nfile 9000\nkernel 5\nshmem 20\nanon_thp 64\n")
    (tmp_path / "memory.swap.current").write_text("3\n")
    (tmp_path / "memory.events").write_text(events % 1)
    assert memory.cgroups_around([str(tmp_path)]) == [tmp_path] and memory.of_cgroup(tmp_path) == 123
    kills = memory.Kills(tmp_path)
    assert not kills.have_risen()
    (tmp_path / "memory.events").write_text(events % 2)
    assert kills.have_risen() and not kills.have_risen()
