"""Case 15: the disk fills, or the last write is torn."""

import os
import subprocess

import pytest

import rota

import accounts
from harness import ROTA, gate, until


@pytest.mark.skipif(bool(accounts.unavailable()), reason=str(accounts.unavailable()))
def test_a_full_disk_refuses_submissions_with_the_reason_and_loses_nothing(fresh):
    """The server alone sees a small disk at its home, which this process reaches through /proc."""
    fresh.home.mkdir()
    mount = f"mount -t tmpfs -o size=4M tmpfs {fresh.home}; echo; exec cat"
    holder = fresh.spawn(
        "--mount", "sh", "-ec", mount, program=["unshare"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    holder.stdout.readline()
    inside, filler = (
        ["nsenter", f"--target={holder.pid}", "--mount"],
        f"/proc/{holder.pid}/root{fresh.home}/filler",
    )
    fresh.join("n", fresh.listen(prefix=inside))
    fresh.client._connection._should_start = lambda home, resuming: False
    running = fresh.shell(f"touch started; {gate()}; echo done")
    until((fresh.cwd / "started").exists)
    acknowledged = [running]
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4K"], capture_output=True)
    with pytest.raises(rota.RefusedError, match="disk is full"):
        for _ in range(2_000):
            acknowledged.append(fresh.shell("true", hold=True))
    (fresh.cwd / "gate").touch()
    fresh.server.kill()
    fresh.server.wait()
    os.unlink(filler)
    fresh.listen(prefix=inside)
    assert sorted(job.id for job in fresh.client.ls()) == acknowledged
    assert (
        fresh.client.wait(running, timeout=60).state == "succeeded"
        and fresh.client.output(running) == "done\n"
    )
    fresh.rota("down", "--cancel", program=[*inside, *ROTA])


@pytest.mark.parametrize("tear", ["cut short", "garbled"])
def test_a_torn_last_write_loses_only_what_was_never_acknowledged(fresh, tear):
    fresh.start_server()
    acknowledged, log = [fresh.shell("true", hold=True) for _ in range(5)], fresh.home / "rota.db-wal"
    whole = log.stat().st_size
    fresh.shell("true", hold=True)  # as if the power had failed before its reply
    fresh.kill("server")
    written = log.read_bytes()
    middle = (whole + len(written)) // 2
    log.write_bytes(written[:middle] + (b"" if tear == "cut short" else os.urandom(len(written) - middle)))
    fresh.start_server()
    assert sorted(job.id for job in fresh.client.ls()) == acknowledged
    assert fresh.client.show(fresh.shell("true")).state == "waiting"
