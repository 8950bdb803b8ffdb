"""Snapshots end to end. `--snapshot` gives them on one machine, so these need no second."""

import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from rota.model.files import Origin, site_of

from harness import alive, gate, lines, pids, until


@pytest.fixture
def project(cluster):
    (cluster.cwd / "data").mkdir()
    (cluster.cwd / "data/input.txt").write_text("old\n")
    (cluster.cwd / "tool").write_text("#!/bin/sh\ncat data/input.txt\n")
    (cluster.cwd / "tool").chmod(0o750)
    return cluster


def test_one_machine_takes_no_snapshot_unasked(project):
    assert project.json("run", "--send", "tool", "--", "./tool")["snapshot_bytes"] is None


def test_each_attempt_gets_its_own_copy_as_it_was_at_submit(project):
    code = "./tool; test ! -e made; echo {} | tee made > data/input.txt; mkdir out; echo {} > out/{}.txt"
    job = project.shell(code, array="1-4", snapshot=True, hold=True, collect="out")
    (project.cwd / "data/input.txt").write_text("new\n")
    project.client.release(job)
    project.rota("wait", job)
    assert project.client.output(job) == "old\n" * 4
    assert project.json("fetch", job)["written"] == 4
    assert sorted(os.listdir(project.cwd)) == ["data", "out", "tool"]
    assert (project.cwd / "out/3.txt").read_text() == "3\n"
    assert project.json("fetch", job)["written"] == 0


def test_run_brings_files_back_and_overwrites_none(project):
    done = project.rota(
        "run", "--snapshot", "--stdout", "logs/{task}", "--", "sh", "-c", "echo changed | tee data/input.txt"
    )
    job = project.client.ls(limit=1)[0].id
    assert f"data/input.{job}.1.txt" in done.stderr
    assert (project.cwd / "data/input.txt").read_text() == "old\n"
    assert (project.cwd / "logs/1").read_text() == "changed\n"
    project.rota("fetch", "--overwrite", job)
    assert (project.cwd / "data/input.txt").read_text() == "changed\n"


def test_output_files_come_back_whatever_is_collected(project):
    done = project.rota(
        "run", "--snapshot", "--stdout", "[{task}].out", "--collect", "*.csv", "--", "echo", "precious"
    )
    assert (project.cwd / "[1].out").read_text() == "precious\n"
    assert "nothing that matches --collect" in done.stderr


def test_only_the_last_attempts_files_come_back_and_refresh_takes_a_new_snapshot(project):
    job = project.shell("cp data/input.txt seen$ROTA_ATTEMPT; grep new data/input.txt", snapshot=True)
    project.rota("wait", job, status=1)
    (project.cwd / "data/input.txt").write_text("new\n")
    project.rota("retry", "--refresh", job)
    project.rota("wait", job)
    project.rota("fetch", "--to", "results", job)
    assert os.listdir(project.cwd / "results") == ["seen2"]


def test_the_submitter_is_told_what_is_left_out_and_what_is_too_large(project):
    (project.cwd / ".rotaignore").write_text("data/\n")
    assert re.search(
        "not in the snapshot: data/", project.rota("run", "--snapshot", "--", "./tool", status=1).stderr
    )
    assert project.rota("run", "--snapshot", "--send", "data", "--", "./tool").stdout == "old\n"
    with (project.cwd / "huge.bin").open("wb") as file:
        file.truncate(1 << 30)
    assert "huge.bin" in project.rota("submit", "--snapshot", "--", "true", status=2).stderr


def test_calls_run_the_modules_that_were_submitted_and_their_files_come_back(cluster):
    for path in ("work/sibling.py", "library/outside.py"):
        (cluster.cwd / path).parent.mkdir()
        (cluster.cwd / path).write_text("def version(): return 'submitted'")
    code = """
        import os, pathlib, sys, rota
        sys.path[:0] = [os.path.abspath("library"), os.path.abspath("work")]
        import outside, sibling
        with rota.Executor(snapshot=True, hold=True, cwd="work") as executor:
            futures = [executor.submit(module.version) for module in (sibling, outside)]
            executor.submit(pathlib.Path("made.txt").write_text, "by a call")
            for module in (sibling, outside):
                pathlib.Path(module.__file__).write_text("def version(): return 'edited later'")
            rota.Client().release(executor.job)
        print(*(future.result() for future in futures))
    """
    assert cluster.python(code).stdout == "submitted submitted\n"
    assert (cluster.cwd / "work/made.txt").read_text() == "by a call"


def test_an_operator_sets_the_scratch_directory_the_cap_and_whether_files_may_stay(fresh):
    (scratch := fresh.cwd / "scratch").mkdir()
    (work := fresh.cwd / "work").mkdir()
    fresh.serve("--scratch", "scratch", "--max-transfer", "1M")

    def run(*args, **options):
        return fresh.rota("run", "--snapshot", *args, cwd=work, **options)

    done = run("--", "sh", "-c", "pwd; touch small; head -c 2000000 /dev/zero > large", status=1)
    assert done.stdout.startswith(str(scratch)) and re.search("files lost: .*large", done.stderr)
    assert os.listdir(work) == ["small"] and os.listdir(scratch) == []
    with fresh.executor(snapshot=True, cwd=work) as executor:
        executor.submit(Path("large").write_bytes, bytes(2_000_000))
    assert "files that calls wrote" in fresh.rota("fetch", executor.job, status=1).stderr
    assert "does not let jobs keep files" in run("--keep-files", "--", "true", status=1).stderr
    (work / "large").write_bytes(bytes(2_000_000))
    assert "takes at most 1M of files" in run("--", "true", status=1).stderr
    fresh.kill("agent")
    fresh.start_agent("--scratch", "scratch", "--allow-keep")
    kept = re.search(r"kept in \S+?:(\S+)\]", run("--keep-files", "--", "touch", "stays").stderr)[1]
    assert "stays" in os.listdir(kept) and "stays" not in os.listdir(work)


def test_a_network_mount_is_recognised_by_name_and_never_by_seeing_a_file():
    line = "36 25 0:40 / /home rw,relatime shared:1 - {} {} rw,vers=4.2"
    [mount] = site_of("a", line.format("nfs4", "files:/export/home")).mounts
    origin = Origin("a", mount)
    assert origin.seen_from(site_of("b", line.format("nfs", "files:/export/home/")))
    assert not origin.seen_from(site_of("b", line.format("nfs4", "other:/export/home")))
    assert not Origin("a").seen_from(site_of("b", line.format("ext4", "/dev/sda1")))


def test_shared_paths_run_in_place_elsewhere_and_a_file_that_is_not_there_yet_changes_no_state(fresh, lab):
    (shared := fresh.cwd / "shared").mkdir()
    (private := fresh.cwd / "private").mkdir()
    fresh.home.mkdir()
    (fresh.home / "rota.toml").write_text(f'shared_paths = ["{shared}"]')
    token = fresh.listen(at=f"{lab.address}:7683", prefix=lab.prefix)
    # The node writes to a layer of its own, which the submitter does not see: NFS at its slowest.
    script = f'mount -t tmpfs tmpfs {shared}; exec "$@"'
    fresh.join("far", token, prefix=[*lab.beside("h1"), "unshare", "-m", "sh", "-ec", script, "sh"])
    job = fresh.json("run", "--stdout", "out.txt", "--", "pwd", cwd=shared)
    assert (job["state"], job["snapshot_bytes"], os.listdir(shared)) == ("succeeded", None, [])
    assert fresh.rota("run", "--", "pwd", cwd=private).stdout.strip() != str(private)
    assert (
        "does not have the submit directory"
        in fresh.rota("run", "--no-snapshot", "--", "pwd", cwd=private, status=1).stderr
    )


@pytest.fixture
def wheels(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("wheels")
    with zipfile.ZipFile(folder / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "WORD = 'hello'")
        wheel.writestr(
            "greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n"
        )
        wheel.writestr(
            "greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
    for name, value in {"UV_FIND_LINKS": folder, "UV_NO_INDEX": 1, "UV_CACHE_DIR": folder / "cache"}.items():
        monkeypatch.setenv(name, str(value))


def test_packages_are_built_once_for_commands_scripts_and_calls(cluster, wheels):
    code = "import greeting, sys; print(greeting.WORD, sys.prefix, file=open('said', 'a'))"
    cluster.rota("run", "--with", "greeting", "--array", "1-2", "--", "python", "-c", code)
    cluster.rota("run", cluster.script(f'# /// script\n# dependencies = ["greeting"]\n# ///\n{code}'))
    with cluster.executor(packages=["greeting"]) as executor:
        executor.submit(exec, code, {}).result()
    said = lines(cluster.cwd / "said")
    assert len(said) == 4 and len(set(said)) == 1 and said[0].startswith(f"hello {cluster.home}")
    assert (
        "no-such-package" in cluster.rota("run", "--with", "no-such-package", "--", "true", status=1).stderr
    )


def test_a_bare_host_builds_packages_with_the_uv_that_rota_brings(fresh, lab, wheels, monkeypatch):
    shutil.copytree(os.environ["UV_FIND_LINKS"], lab.home("h1") / "wheels", dirs_exist_ok=True)
    lab.as_root("h1", "chown -R tester /home/tester/wheels")
    monkeypatch.setenv("UV_FIND_LINKS", "/home/tester/wheels")
    monkeypatch.delenv("UV_CACHE_DIR")
    (work := fresh.cwd / "work").mkdir()
    command = ["--with", "greeting", "--", "python", "-c", "import greeting; print(greeting.__file__)"]
    assert fresh.rota("run", "--hosts", "h1", *command, cwd=work).stdout.startswith(
        "/home/tester/.cache/rota/"
    )
    until(lambda: not any("rota" in line for line in lab.processes("h1")))


def test_a_job_can_be_held_or_cancelled_while_its_packages_are_being_built(fresh, monkeypatch):
    (slow := fresh.cwd / "uv").write_text(
        f"#!/bin/sh\n[ $2 = python ] && exit 1; cd {fresh.cwd}; echo $$ >> pids; {gate()}; exit 1\n"
    )
    slow.chmod(0o700)
    monkeypatch.setenv("ROTA_UV", str(slow))
    job = fresh.shell("true", packages=["anything"])
    [build] = pids(fresh.cwd / "pids")
    try:
        fresh.client.hold(job)
        until(lambda: fresh.client.show(job).state == "held")
        fresh.client.release(job)
        fresh.client.cancel(job)
        assert (fresh.client.wait(job, timeout=60).state, fresh.causes(job)) == ("cancelled", [])
        until(lambda: not alive(build))
    finally:
        (fresh.cwd / "gate").touch()
