"""--disk, with real tasks."""

import os
import tempfile
from pathlib import Path

import pytest

from support.clusters import gate, lines, until


def test_a_booking_is_shown_keeps_others_waiting_and_can_be_altered(cluster):
    [node] = cluster.client.nodes()
    most = f"{node.disk_bytes * 3 // 5}B"
    holder = cluster.shell(gate(), disk=most)
    cluster.until_started(holder)
    waiting = cluster.shell("true", disk=most)
    said = cluster.rota("why", str(waiting)).stdout
    assert "of scratch disk free" in said and f"job {holder} holds the rest" in said
    assert cluster.client.nodes()[0].disk_used_bytes == node.disk_bytes * 3 // 5
    assert " DISK " in cluster.rota("nodes").stdout
    cluster.rota("alter", str(waiting), "--disk", "1 mb")
    assert cluster.client.wait(waiting).state == "succeeded"
    assert "1 CPU, 1M of disk" in cluster.rota("show", str(waiting)).stdout
    (cluster.cwd / "gate").touch()


@pytest.mark.parametrize(
    ("size", "status", "said"),
    [("900T", 1, "no node has 900T of scratch disk: the largest"), ("10", 2, "write 10M or 10G")],
)
def test_a_size_that_cannot_be_had_is_refused(cluster, size, status, said):
    assert said in cluster.rota("submit", "--disk", size, "--", "true", status=status).stderr


def test_each_task_starts_with_an_empty_directory_that_is_removed_afterwards(cluster):
    leaves = 'mkdir -p "$TMPDIR/a/b"; touch "$TMPDIR/a/b/c"; chmod 500 "$TMPDIR/a/b"'
    code = f'ls -A "$TMPDIR" >> found; echo "$TMPDIR" >> places; {leaves}'
    cluster.client.wait(cluster.shell(code, disk="1M", array="1-3", max_running=1))
    places = lines(cluster.cwd / "places")
    assert len(places) == 3 and not lines(cluster.cwd / "found")
    until(lambda: not any(map(os.path.exists, places)))


def test_a_slurm_script_finds_its_booking_and_not_the_submitters_directory(cluster, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(cluster.cwd))
    (cluster.cwd / "job.sh").write_text('#!/bin/sh\n#SBATCH -c 1\necho "$TMPDIR" >> places\n')
    for options in ((), ("--disk", "1M")):
        cluster.rota("run", *options, "job.sh")
    submitters, own = lines(cluster.cwd / "places")
    assert submitters == str(cluster.cwd) != own


def test_calls_book_it_too(cluster):
    with cluster.executor(disk="2M") as executor:
        place = Path(executor.submit(tempfile.gettempdir).result())
        assert place.is_dir() and cluster.client.nodes()[0].disk_used_bytes == 2 << 20
    until(lambda: not place.exists())
