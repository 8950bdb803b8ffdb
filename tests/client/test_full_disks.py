"""A full disk on the client's side is named, and costs nothing but another try."""

import shlex
import sys

import pytest

from support import unix_accounts
from support.clusters import ROTA

pytestmark = pytest.mark.skipif(bool(unix_accounts.unavailable()), reason=str(unix_accounts.unavailable()))
_PRELUDE = f"""
rota() {{ {shlex.join(ROTA)} "$@"; }}
fill() {{ cat /dev/zero > "$disk/filler" 2> /dev/null; }}
free() {{ rm "$disk/filler"; }}
disk=$PWD/disk; mount -t tmpfs -o size=4M tmpfs "$disk" || exit
"""


@pytest.fixture
def beside_disk(cluster):
    """Runs shell code that alone sees a small disk, which the result calls DISK."""
    (disk := cluster.cwd / "disk").mkdir()

    def run(code):
        done = cluster.rota("--mount", "sh", "-c", _PRELUDE + code, program=["unshare"])
        assert "Traceback" not in done.stderr and "Errno" not in done.stderr
        return done.stdout, done.stderr.replace(str(disk), "DISK")

    return run


@pytest.mark.slow
def test_a_fetch_names_the_disk_leaves_no_part_and_can_be_repeated(cluster, beside_disk):
    job = cluster.shell("head -c 1M /dev/urandom > large; echo a > small", snapshot=True)
    cluster.client.wait(job)
    printed, said = beside_disk(f"""
        fill; rota fetch {job} --to disk; echo $?; ls -A disk
        free; rota fetch {job} --to disk && cmp large disk/large && cmp small disk/small
    """)
    assert printed == "1\nfiller\n"
    assert "the disk at DISK is full" in said and "the server still has the files" in said


def test_files_that_cannot_land_after_a_run_are_kept(beside_disk):
    printed, said = beside_disk("""
        cd disk; echo old > log; rota run --name late --snapshot -- sh -c 'seq 900000 >> log'; echo $?; cat log
        mount -o remount,size=20M "$disk"; rota fetch late; wc -l < log
    """)
    assert printed == "1\nold\n900001\n"
    assert "its files cannot be brought back: cannot write log: the disk at DISK is full" in said


def test_a_file_that_a_call_changed_in_place_is_not_left_half_written(cluster, beside_disk):
    code = """
        import rota

        def grow():
            with open("table", "r+b") as file:
                file.write(b"n" * 3_000_000)

        with rota.Executor(snapshot=True, name="grower") as executor:
            print(executor.submit(grow).exception().cause)
    """
    printed, said = beside_disk(f"""
        cd disk; echo old > table; {sys.executable} ../{cluster.script(code)}; cat table
        mount -o remount,size=20M "$disk"; rota fetch grower; ls; wc -c < table
    """)
    assert printed == "files_lost\nold\ntable\n3000000\n"
    assert "the disk at DISK is full" in said


@pytest.mark.parametrize("command", ["logs {}", "logs -f {}", "logs --json {}", "ls --all", "--help"])
def test_output_that_cannot_be_written_names_the_file_and_the_disk(cluster, beside_disk, command):
    cluster.client.wait(job := cluster.shell("seq 50000"))
    printed, said = beside_disk(f"fill; rota {command.format(job)} > disk/out; echo $?")
    assert printed == "1\n"
    assert said.startswith("rota: cannot write the output to DISK/out: the disk at DISK is full\n")


@pytest.mark.parametrize("option", ["--snapshot", "--stdin part0"])
def test_a_full_temporary_directory_is_named_and_no_job_is_made(cluster, beside_disk, option):
    for number in range(2):
        (cluster.cwd / f"part{number}").write_bytes(bytes(200_000))
    before = cluster.client.ls(limit=1)
    printed, said = beside_disk(f"""
        head -c 4000K /dev/zero > disk/filler; echo disk > .rotaignore
        TMPDIR=$disk rota submit {option} -- true; echo $?; ls -A disk
    """)
    assert printed == "1\nfiller\n" and cluster.client.ls(limit=1) == before
    assert "the disk at DISK is full" in said and "TMPDIR" in said


def test_piped_input_that_cannot_be_kept_ends_its_job(beside_disk):
    printed, said = beside_disk("head -c 20M /dev/zero | TMPDIR=$disk rota run -- wc -c || echo failed")
    assert printed.endswith("failed\n") and "the input cannot be passed on" in said and "DISK is full" in said


def test_ssh_hosts_are_not_used_while_tmp_is_full_here(cluster, beside_disk):
    code = """
        import pathlib, rota
        from rota.client.background import job_hosts

        job_hosts.local_directory = lambda: pathlib.Path("disk").absolute()
        try:
            rota.Client().submit(["true"], hosts="localhost")
        except rota.RefusedError as error:
            print(error.message.rpartition(": ")[2])
    """
    printed, _ = beside_disk(f"fill; ROTA_SSH=false {sys.executable} {cluster.script(code)}")
    assert printed == f"the disk at {cluster.cwd}/disk is full\n"


def test_input_that_a_full_disk_leaves_in_a_buffer_is_dropped_without_a_traceback(cluster, beside_disk):
    code = """
        import gc, rota
        from rota.client.terminal import attachment
        attachment.WINDOW_BYTES = 1_000
        attachment.Attachment._keep = lambda self: None
        piped = attachment.Attachment(rota.Client()._connection, 1, piping=True)
        try:
            for _ in range(50_000):
                piped._taken = piped._end
                piped.write(b"x" * 100)
        except OSError:
            print("refused")
        del piped
        gc.collect()
    """
    printed, _ = beside_disk(f"TMPDIR=$disk {sys.executable} {cluster.script(code)}")
    assert printed == "refused\n"
