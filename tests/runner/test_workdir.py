import contextlib
import hashlib
import os
import shutil
import subprocess

import pytest

from rota.client.files import snapshots
from rota.model.files.snapshots import REMOVED
from rota.runner.files import selection, workdir
from rota.runner.files.workdir import Workdir


def shell(directory, script):
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True)


def state(top):
    return {
        str(path.relative_to(top)): (
            path.lstat().st_mode,
            path.lstat().st_mtime_ns,
            path.is_file() and path.read_bytes(),
        )
        for path in top.rglob("*")
    }


def collect(work, patterns, limit_bytes=None, removals=False):
    results = work.path.with_name("results")
    return work.collect(selection.matcher(patterns), results, limit_bytes, removals=removals)[:2]


@pytest.fixture
def work(tmp_path):
    (tmp_path / "project").mkdir()
    shell(
        tmp_path / "project",
        "mkdir sub empty fixed; echo one > a; echo two > sub/b; echo three > fixed/c; ln -s sub/b link;"
        "touch -d 2020-01-01 a; chmod 555 fixed",
    )
    (tmp_path / "blobs").mkdir()
    with contextlib.closing(snapshots.take(str(tmp_path / "project"))) as taken:
        for digest, path in taken.blobs.items():
            (tmp_path / "blobs" / digest).write_bytes(path.read_bytes())
    work = Workdir(tmp_path / "work", taken.snapshot, tmp_path / "blobs")
    work.reset()
    return work


@pytest.mark.parametrize(
    "script",
    [
        "true",
        "echo eno > a; touch new; chmod 600 sub/b",
        "rm -r sub link; rmdir empty",
        "rm a; mkdir -p a/b/c; touch a/b/c/d; chmod 0 a/b sub; chmod 500 .",
        "rm -r sub; ln -s ../project/sub sub; ln -s ../project away",
        "cd ..; chmod -R u+w work; rm -r work; ln -s project work",
    ],
)
def test_reset_undoes_whatever_a_task_did(work, tmp_path, script):
    original = state(tmp_path / "project")
    shell(work.path, script)
    work.reset()
    assert state(work.path) == state(tmp_path / "project") == original
    assert collect(work, [], None) == ([], [])


def test_reset_leaves_untouched_files_alone(work):
    with (work.path / "sub/b").open() as before:
        shell(work.path, "echo changed > a")
        work.reset()
        assert os.path.samestat(os.fstat(before.fileno()), (work.path / "sub/b").stat())


def test_a_spare_blob_becomes_its_file_unless_two_share_it_and_an_append_is_still_seen(tmp_path):
    project, blobs = tmp_path / "project", tmp_path / "blobs"
    project.mkdir()
    blobs.mkdir()
    shell(
        project, "seq 99999 > grows; seq 2 99999 > edited; seq 3 99999 > twin; cp twin other; chmod 640 grows"
    )
    with contextlib.closing(snapshots.take(str(project))) as taken:
        for digest, path in taken.blobs.items():
            (blobs / digest).write_bytes(path.read_bytes())
    work = Workdir(tmp_path / "work", taken.snapshot, blobs)
    work.reset(spare=taken.snapshot.blobs)
    assert state(work.path) == state(project)
    assert set(os.listdir(blobs)) == {taken.snapshot.manifest, work.version("twin").blob}
    shell(work.path, "echo more >> grows; echo more >> twin; printf x 1<> edited; echo more >> edited")
    appended_at = {entry.path: entry.append and entry.append.at for entry in collect(work, [])[0]}
    sizes = {name: (project / name).stat().st_size for name in ("grows", "twin")}
    assert appended_at == {"edited": None, **sizes}


def test_what_is_new_or_changed_is_collected(work, tmp_path):
    shell(
        work.path,
        "echo eno > a; mkdir made __pycache__; touch __pycache__/x; head -c 300000 /dev/zero > made/large;"
        'ln -s "$PWD/a" made/near; ln -s .. away; mkfifo pipe',
    )
    entries, notes = collect(work, [], None)
    by_path = {entry.path: entry for entry in entries}
    assert set(by_path) == {"a", "made", "made/large", "made/near"}
    assert by_path["made/near"].link == "../a"
    assert (tmp_path / "results" / by_path["a"].blob).read_text() == "eno\n"
    digests = {hashlib.sha256(path.read_bytes()).hexdigest() for path in (tmp_path / "results").iterdir()}
    assert digests == set(os.listdir(tmp_path / "results")) == {by_path["a"].blob, by_path["made/large"].blob}
    assert "away (link leads outside)" in notes[0]
    assert "pipe (not a regular file)" in notes[0]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.csv", "x.csv out/y.csv out/in/z.csv"),
        ("./*.csv", "x.csv"),
        ("out/*.csv", "out/y.csv"),
        ("out/**/*.csv", "out/y.csv out/in/z.csv"),
        ("out/**.csv", "out/y.csv out/in/z.csv"),
        ("in/", "out/in out/in/z.csv out/in/w.txt"),
        ("none", ""),
    ],
)
def test_globs_narrow_what_is_collected(work, tmp_path, pattern, expected):
    shell(work.path, "mkdir -p out/in; touch x.csv out/y.csv out/in/z.csv out/in/w.txt")
    entries, _ = collect(work, [pattern], None)
    assert {entry.path for entry in entries} == set(expected.split())


def test_past_the_size_limit_the_small_files_still_come(work, tmp_path):
    shell(work.path, "head -c 2048 /dev/zero > big; echo x > small")
    entries, notes = collect(work, [], 1024)
    assert [entry.path for entry in entries] == ["small"]
    assert notes == ["not collected, being over the limit of 1K: big (2K)"]


def test_past_the_file_limit_the_rest_is_reported(work, tmp_path, monkeypatch):
    monkeypatch.setattr(workdir, "MAX_FILES", 3)
    shell(work.path, "touch 1 2 3 4 5")
    entries, notes = collect(work, [], None)
    assert len(entries) == 3
    assert "only the first 3 files" in notes[0]


def test_what_a_task_deletes_is_reported_unless_something_stays_behind(work):
    shell(work.path, "mv a moved; rm -r sub")
    entries, _ = collect(work, [], removals=True)
    assert [entry.path for entry in entries] == ["moved", "sub/b", "sub", "a"]
    assert [entry.mode for entry in entries[1:]] == [REMOVED] * 3
    work.reset()
    shell(work.path, "mv a moved")
    assert collect(work, [], 1, removals=True)[0] == []


def test_a_task_starts_with_its_own_earlier_files_and_the_next_task_does_not(work, tmp_path):
    original = state(work.path)
    shell(work.path, "echo new > a; mkdir -p deep/er; echo x > deep/er/x; rm -r sub link")
    written, _ = collect(work, [], removals=True)
    shutil.copytree(tmp_path / "results", tmp_path / "blobs", dirs_exist_ok=True)
    work.reset(written)
    assert sorted(state(work.path)) == ["a", "deep", "deep/er", "deep/er/x", "empty", "fixed", "fixed/c"]
    assert (work.path / "a").read_text() == "new\n"
    assert collect(work, [], removals=True) == ([], [])
    work.reset()
    assert state(work.path) == original


def test_remove_copes_with_read_only_directories(work):
    work.remove()
    assert not work.path.exists()
