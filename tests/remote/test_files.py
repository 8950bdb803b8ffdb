"""Snapshots end to end. `--snapshot` gives them on one machine, so these need no second."""

import os
import re
import shutil
import venv
import zipfile
from itertools import product
from pathlib import Path

import pytest

from rota.model.files.sites import Origin, site_of

from support.clusters import alive, gate, lines, pids, until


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
    assert sorted(os.listdir(project.cwd)) == ["data", "out", "tool"]
    assert (project.cwd / "out/3.txt").read_text() == "3\n"
    assert project.json("fetch", job)["unchanged"] == 4


def test_files_arrive_with_nobody_waiting(project):
    job = project.shell(
        "echo w > model.pt; echo changed > data/input.txt", snapshot=True, stdout="logs/{task}"
    )
    until(lambda: (view := project.client.show(job)).state.finished and not view.undelivered_files)
    assert (project.cwd / "model.pt").read_text() == "w\n"
    assert os.listdir(project.cwd / "data") == ["input.txt"] and (project.cwd / "logs/1").exists()
    assert (project.cwd / "data/input.txt").read_text() == "changed\n"
    assert "fetched 3 files" in project.rota("wait", job).stderr


def test_a_file_that_the_user_has_changed_since_the_submit_keeps_its_name(project):
    job = project.shell("echo changed > data/input.txt", snapshot=True, hold=True)
    (project.cwd / "data/input.txt").write_text("mine\n")
    project.client.release(job)
    assert f"data/input.{job}.1.txt" in project.rota("wait", job).stderr
    assert (project.cwd / "data/input.txt").read_text() == "mine\n"
    project.rota("fetch", "--overwrite", job)
    assert (project.cwd / "data/input.txt").read_text() == "changed\n"


def test_what_a_cleaner_of_old_files_deletes_from_the_copy_is_not_deleted_here(project):
    os.utime(project.cwd / "tool", (10**9, 10**9))
    project.rota(
        "run", "--snapshot", "--", "sh", "-c", 'find "$TMPDIR/.." -type f -mtime +10 -delete; ! ./tool'
    )
    assert (project.cwd / "tool").exists()


def test_files_that_cannot_land_are_kept_and_every_view_says_so(cluster):
    (work := cluster.cwd / "work").mkdir()
    job = cluster.client.submit(["touch", "made"], cwd=work, snapshot=True, hold=True).id
    work.rmdir()
    cluster.client.release(job)
    assert f"1 file not yet delivered to {work}" in cluster.rota("wait", job).stderr
    assert "1 file not yet delivered" in cluster.rota("ls", job).stdout
    until(lambda: "which is not here" in cluster.rota("show", job).stdout)
    cluster.rota("fetch", "--to", "elsewhere", job)
    assert os.listdir(cluster.cwd / "elsewhere") == ["made"]
    assert cluster.client.show(job).undelivered_files == 0
    cluster.client.rm(job)


def test_a_job_does_not_start_on_files_that_could_not_be_delivered(project):
    first = project.shell("mkdir out; echo new > out/x", snapshot=True, hold=True)
    second = project.shell("cat out/x", after=first)
    (project.cwd / "out").write_text("a file is in the way")
    project.client.release(first)
    until(lambda: project.client.show(second).state == "held")
    assert f"a file of job {first} could not be delivered" in project.client.show(second).message
    (project.cwd / "out").unlink()
    project.rota("fetch", first)
    project.client.release(second)
    assert project.client.output(project.client.wait(second)) == "new\n"


@pytest.mark.parametrize("modes", list(product([True, None], repeat=2)), ids=str)
def test_a_job_reads_what_the_jobs_before_it_wrote_however_each_ran(project, modes):
    (project.cwd / ".gitignore").write_text("runs/\n")
    for name in ("code.py", "conf.yaml"):
        (project.cwd / name).write_text("submitted\n")
    code = "echo new > data/input.txt; mkdir runs; echo model > runs/model"
    first = project.shell(code, snapshot=modes[0], hold=True)
    between = project.shell("true", snapshot=modes[0], after=first)
    last = project.shell("cat data/input.txt runs/model code.py conf.yaml", snapshot=modes[1], after=between)
    for name in ("code.py", "conf.yaml"):
        (project.cwd / name).write_text("edited\n")
    project.client.release(first)
    assert project.client.output(project.client.wait(last)).split() == [
        *("new", "model", *["submitted" if modes[1] else "edited"] * 2)
    ]


def test_an_edit_between_two_jobs_wins_over_what_the_first_wrote(project):
    first = project.client.wait(project.shell("echo new > data/input.txt; touch junk", snapshot=True))
    (project.cwd / "data/input.txt").write_text("by hand\n")
    (project.cwd / "junk").unlink()
    second = project.shell("cat data/input.txt; ls", snapshot=True, after=first)
    assert project.client.output(project.client.wait(second)) == "by hand\ndata\ntool\n"


def test_output_files_come_back_whatever_is_collected(project):
    done = project.rota(
        "run", "--snapshot", "--stdout", "[{task}].out", "--collect", "*.csv", "--", "echo", "precious"
    )
    assert (project.cwd / "[1].out").read_text() == "precious\n"
    assert "nothing that matches --collect" in done.stderr


def test_a_retry_goes_on_from_the_directory_as_it_is_now(project):
    (project.cwd / ".gitignore").write_text("seen*\n")
    job = project.shell(
        "cp data/input.txt seen$ROTA_ATTEMPT; ls seen*; grep new data/input.txt", snapshot=True
    )
    project.rota("wait", job, status=1)
    project.rota("retry", "--no-refresh", job)
    project.rota("wait", job, status=1)
    assert project.client.output(job) == "seen1\nseen2\n"
    (project.cwd / "data/input.txt").write_text("new\n")
    (project.cwd / "seen1").unlink()
    project.rota("retry", job)
    project.rota("wait", job)
    assert project.client.output(job) == "seen2\nseen3\nnew\n"


def test_a_retry_finds_its_checkpoint_though_only_results_are_collected(project):
    code = "echo x >> saved; [ $(wc -l < saved) = 2 ] && cp saved result"
    assert (
        project.client.wait(project.shell(code, snapshot=True, retries=1, collect="result")).state
        == "succeeded"
    )
    assert sorted(os.listdir(project.cwd)) == ["data", "result", "tool"]


def test_what_a_snapshot_leaves_out_is_linked_in_where_the_directory_is(project):
    (project.cwd / ".rotaignore").write_text("data/\n")
    (project.cwd / ".env").write_text("KEY=1\n")
    with (project.cwd / "huge.bin").open("wb") as file:
        file.truncate(300 << 20)
    done = project.rota("run", "--snapshot", "--", "sh", "-c", "./tool; cat .env; wc -c < huge.bin; pwd")
    *read, directory = done.stdout.split()
    assert read == ["old", "KEY=1", str(300 << 20)] and directory != str(project.cwd)
    assert re.search(r"(?s)have the directory: data/.*secrets.*\.env.*used in place: huge.bin", done.stderr)
    # Not nearer to nothing, since it may hold the editable installs of an activated environment.
    assert project.client.show(project.client.ls(limit=1)[0]).snapshot_bytes < 100 << 20


def test_a_task_is_told_that_it_has_copied_a_link_and_not_the_data(project):
    (project.cwd / ".rotaignore").write_text("data/\n")
    done = project.rota("run", "--snapshot", "--", "cp", "-r", "data", "work")
    assert "work (only a link to the real data" in done.stderr


def test_a_private_cluster_saves_the_files_that_it_could_not_deliver(cluster):
    (cluster.cwd / "work").mkdir()
    code = """
        import os, pathlib, rota
        with rota.Executor(local=1, snapshot=True, cwd="work") as executor:
            executor.submit(int).result()
            os.rmdir("work")
            print(executor.submit(pathlib.Path("made.txt").write_text, "by a call").exception())
    """
    done = cluster.python(code)
    assert "files that calls wrote did not land as in place" in done.stdout
    saved = Path(re.search(r"saved in (\S+)", done.stderr)[1])
    assert (saved / "made.txt").read_text() == "by a call"
    shutil.rmtree(saved)


def test_a_frozen_task_reaches_what_is_beside_the_directory_and_collects_by_its_own_value(project):
    (code := project.cwd / "code").mkdir()
    command = "cp ../data/input.txt ../data/copy{}; touch out1 out2 other{}"
    project.rota(
        "run", "--snapshot", "--array", "1", "--collect", "out{}", "--", "sh", "-c", command, cwd=code
    )
    assert (os.listdir(code), (project.cwd / "data/copy1").read_text()) == (["out1"], "old\n")


@pytest.mark.parametrize("place", ["project/src", "library"])
@pytest.mark.parametrize("by_finder", [False, True])
def test_a_package_that_is_installed_as_editable_runs_as_it_was_submitted(cluster, place, by_finder):
    venv.create(environment := cluster.cwd / "environment", symlinks=True)
    [site] = environment.glob("lib/*/site-packages")
    (package := cluster.cwd / place / "mine").mkdir(parents=True)
    (project := cluster.cwd / "project").mkdir(exist_ok=True)
    (package / "__init__.py").write_text("WORD = 'submitted'")
    if by_finder:  # as setuptools does for a flat layout
        finder = f"MAPPING: dict[str, str] = {{'mine': '{package}'}}\nimport sys; sys.path.append('{package.parent}')"
        (site / "__editable___mine_1_finder.py").write_text(finder)
    (site / "mine.pth").write_text("import __editable___mine_1_finder" if by_finder else str(package.parent))
    command = [environment / "bin/python", "-c", "import mine; print(mine.WORD)"]
    job = cluster.client.submit(command, cwd=project, snapshot=True, hold=True)
    (package / "__init__.py").write_text("WORD = 'edited'")
    cluster.client.release(job)
    assert cluster.client.output(cluster.client.wait(job)) == "submitted\n"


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
    fresh.serve("--scratch", "scratch", "--max-transfer", "8M")

    def run(*args, **options):
        return fresh.rota("run", "--snapshot", *args, cwd=work, **options)

    done = run("--", "sh", "-c", "pwd; touch small; head -c 9000000 /dev/zero > large", status=1)
    assert done.stdout.startswith(str(scratch)) and re.search("files lost: .*large", done.stderr)
    assert os.listdir(work) == ["small"] and os.listdir(scratch) == []
    with fresh.executor(snapshot=True, cwd=work) as executor:
        assert executor.submit(Path("large").write_bytes, bytes(9_000_000)).exception().cause == "files_lost"
        assert executor.submit(os.path.getsize, "large").result() == 9_000_000
    assert "files that calls wrote" in fresh.rota("fetch", executor.job, status=1).stderr
    assert "does not let jobs keep files" in run("--keep-files", "--", "true", status=1).stderr
    (work / "large").write_bytes(bytes(9_000_000))
    assert "takes at most 8M of files" in run("--", "true", status=1).stderr
    fresh.kill("agent")
    fresh.start_agent("--scratch", "scratch", "--allow-keep")
    kept = re.search(r"kept in \S+?:(\S+)\]", run("--keep-files", "--", "touch", "stays").stderr)[1]
    assert "stays" in os.listdir(kept) and "stays" not in os.listdir(work)


def test_a_network_mount_from_the_same_source_needs_no_look():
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
    script = f'mount -t tmpfs tmpfs {shared}; mount -t tmpfs tmpfs {private}; exec "$@"'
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


@pytest.mark.slow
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
