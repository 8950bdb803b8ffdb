"""What an agent offers of a real, small disk, and what tasks find there."""

import pytest

from rota.agent.hardware import scratch_disk
from rota.agent.hardware.scratch_disk import ScratchDisk

from support import small_disks
from support.clusters import gate, until

M = 1 << 20


@pytest.fixture
def disk(need, tmp_path):
    need(small_disks)
    with small_disks.SmallDisk(tmp_path / "disk", "128M") as small:
        yield small


@pytest.fixture
def start(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch_disk, "_RESTS", 0)

    def start(told_bytes=None, has_tasks=False):
        return ScratchDisk(lambda: str(disk.path), told_bytes, tmp_path / "memo", has_tasks=has_tasks)

    return start


def write(path, megabytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(megabytes * M))


def test_a_tasks_files_count_only_beyond_its_booking(start, disk):
    scratch, slot = start(), disk.path / "slot"
    write(slot / "tmp/a", 30)
    (slot / "again").hardlink_to(slot / "tmp/a")
    write(disk.path / "others/b", 20)
    (slot / "link").symlink_to(disk.path / "others")
    assert scratch.measure({str(slot): 50 * M}) == 108 * M
    assert scratch.measure({str(slot): 10 * M}) == 88 * M
    assert scratch.offered_bytes == 128 * M


def test_the_offer_grows_with_what_is_free_unless_it_was_given(start, disk):
    disk.fill(leaving_mb=10)
    measured, told = start(), start(50 * M)
    assert (measured.offered_bytes, told.offered_bytes, told.bookable_bytes) == (10 * M, 50 * M, 10 * M)
    disk.clear()
    assert (measured.measure({}), told.measure({})) == (128 * M, 50 * M)


def test_the_offer_is_measured_afresh_only_by_an_agent_that_adopts_no_tasks(start, disk):
    start()
    disk.fill(leaving_mb=10)
    assert start(has_tasks=True).offered_bytes == 128 * M
    assert start().offered_bytes == 10 * M


def test_a_task_that_fills_its_booking_keeps_out_no_other_even_after_the_agent_restarts(fresh, disk):
    fresh.serve("--scratch", str(disk.path))
    filling = fresh.shell(f'head -c 60M /dev/zero > "$TMPDIR/big"; {gate()}', disk="64M")
    until(lambda: disk.free_mb <= 68)
    fresh.kill("agent")
    fresh.start_agent("--scratch", str(disk.path))
    [node] = fresh.client.nodes()
    assert (node.disk_used_bytes, node.disk_bytes) == (64 * M, 128 * M)
    beside = fresh.shell('head -c 60M /dev/zero > "$TMPDIR/big"', disk="60M")
    assert fresh.client.wait(beside).state == "succeeded"
    (fresh.cwd / "gate").touch()
    fresh.client.wait(filling)
    until(lambda: disk.free_mb >= 127)


def test_a_task_waits_while_another_program_has_filled_the_disk(fresh, disk):
    disk.fill(leaving_mb=20)
    fresh.start_server()
    job = fresh.shell('head -c 50M /dev/zero > "$TMPDIR/big"', disk="64M")
    fresh.start_agent("--scratch", str(disk.path), "--disk", "100M")
    assert "has 20M of scratch disk free, as other files take 80M" in fresh.rota("why", str(job)).stdout
    disk.clear()
    assert fresh.client.wait(job).state == "succeeded"
