import contextlib
import hashlib
import io
import os
import stat
import time
from types import SimpleNamespace

import pytest

from rota.errors import RefusedError
from rota.host.files.archives import LARGE_BYTES
from rota.host.files.landing import Target
from rota.model.files.deliveries import Fetched
from rota.model.files.snapshots import REMOVED, Entry

LINK = stat.S_IFLNK | 0o777


class Results:
    """What tasks wrote, served as streams that can only be read."""

    def __init__(self):
        self.files, self.blobs, self.opened, self.landed = [], {}, [], {}

    def add(self, label, files, was=None):
        data = b"".join(files.values())
        digest, offset = hashlib.sha256(data).hexdigest(), 0
        self.blobs[digest] = data
        for path, content in files.items():
            self.files.append(
                (label, Entry(path, stat.S_IFREG | 0o750, 10**9, len(content), digest, offset, was=was))
            )
            offset += len(content)
        return self

    def open(self, digest):
        self.opened.append(digest)
        return contextlib.nullcontext(SimpleNamespace(read=io.BytesIO(self.blobs[digest]).read))

    def place(self, directory, **options):
        total = Fetched()
        with contextlib.closing(Target(str(directory), self.open, **options)) as target:
            target.landed = self.landed
            for row, (label, entry) in enumerate(self.files):
                total.add(target.land([entry], label, row))
        return total


def contents(top):
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


def test_files_arrive_with_their_modes_from_one_reading_of_a_blob(tmp_path):
    results = Results().add("1.1", {"a": b"one", "unwanted": b"x", "deep/b": b"two", "empty": b""})
    del results.files[1]
    assert results.place(tmp_path) == Fetched(3, 0, 6, [], [])
    assert contents(tmp_path) == {"a": b"one", "deep/b": b"two", "empty": b""}
    assert ((tmp_path / "a").stat().st_mode & 0o777, (tmp_path / "a").stat().st_mtime) == (0o750, 1)
    assert len(results.opened) == 1


def stamp(path):
    return path.stat().st_size, path.stat().st_mtime_ns


def test_what_the_task_started_with_is_replaced_or_deleted_unless_the_user_has_changed_it(tmp_path):
    results, taken_at = Results(), time.time() + 60
    for name in ("kept", "edited", "gone", "needed"):
        (tmp_path / name).write_bytes(b"old")
    for name in ("kept", "edited"):
        results.add("3.1", {name: b"the task's"}, was=stamp(tmp_path / name))
    results.files += [
        ("3.1", Entry(name, REMOVED, was=stamp(tmp_path / name))) for name in ("gone", "needed")
    ]
    for name in ("edited", "needed"):
        (tmp_path / name).write_bytes(b"mine")
    fetched = results.place(tmp_path, taken_at=taken_at)
    expected = {"kept": b"the task's", "edited": b"mine", "edited.3.1": b"the task's", "needed": b"mine"}
    assert contents(tmp_path) == expected
    assert (fetched.removed, fetched.notes()[0].partition(": ")[2]) == (1, "edited as edited.3.1")


def test_an_ignored_file_and_another_tasks_are_kept_beside_and_landing_twice_adds_nothing(tmp_path):
    (tmp_path / "out.csv").write_bytes(b"last week")
    results = Results().add("12.6", {"out.csv": b"six"}).add("12.7", {"out.csv": b"seven"})
    expected = {"out.csv": b"seven", "out.12.6.csv": b"six", "out.before-12.csv": b"last week"}
    fetched = results.place(tmp_path, taken_at=time.time() + 60)
    assert contents(tmp_path) == expected
    assert "out.csv as out.before-12.csv, out.csv as out.12.6.csv" in fetched.notes()[0]
    assert results.place(tmp_path, taken_at=time.time() + 60) == Fetched(0, 2)
    results.landed.clear()  # as when the receipt was lost
    assert results.place(tmp_path, taken_at=0) == Fetched(0, 2)
    assert contents(tmp_path) == expected


def test_a_file_made_since_the_submit_keeps_its_name(tmp_path):
    (tmp_path / "out.csv").write_bytes(b"mine")
    (tmp_path / "out.12.7.csv").write_bytes(b"edited")
    fetched = Results().add("12.7", {"out.csv": b"seven"}).place(tmp_path, taken_at=time.time() - 60)
    assert fetched.renamed == [("out.csv", "out.12.7-2.csv")]
    assert contents(tmp_path) == {"out.csv": b"mine", "out.12.7.csv": b"edited", "out.12.7-2.csv": b"seven"}


def test_a_task_replaces_what_its_earlier_attempt_wrote(tmp_path):
    Results().add("1.1", {"saved": b"1"}).add("1.1", {"saved": b"22"}).place(tmp_path, taken_at=0)
    assert contents(tmp_path) == {"saved": b"22"}


def test_overwrite_replaces_an_old_file_but_never_another_tasks(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    results = Results().add("1.1", {"out": b"one"}).add("1.2", {"out": b"two"})
    for _ in range(2):
        results.place(tmp_path, overwrite=True)
        assert contents(tmp_path) == {"out": b"two", "out.1.1": b"one"}


def test_the_same_large_content_is_transferred_once_and_not_again(tmp_path):
    data = b"x" * LARGE_BYTES
    results = Results().add("1.1", {"a": data}).add("1.2", {"b": data})
    assert results.place(tmp_path).written == results.place(tmp_path).unchanged == 2
    assert contents(tmp_path) == {"a": data, "b": data}
    assert len(results.opened) == 1


def test_nothing_is_written_outside(tmp_path):
    (top := tmp_path / "top").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_bytes(b"kept")
    (top / "away").symlink_to(outside)
    (top / "file").symlink_to(outside / "kept")
    paths = ["../outside/a", f"{outside}/b", "away/c", ".git/config", "file"]
    results = Results().add("1.1", dict.fromkeys(paths, b"x"))
    links = {"here": ".", "here/up": "..", "through": "away/kept"}
    results.files += [("1.1", Entry(path, LINK, link=link)) for path, link in links.items()]
    fetched = results.place(top, overwrite=True)
    assert len(fetched.skipped) == 6
    assert contents(outside) == {"kept": b"kept"}
    assert sorted(os.listdir(top)) == ["away", "file", "here"]


def test_a_name_that_cannot_be_used_costs_only_that_file(tmp_path):
    (tmp_path / "out").write_bytes(b"mine")
    fetched = Results().add("1.1", {"out/a": b"a", "n" * 300: b"n", "b": b"b"}).place(tmp_path)
    assert len(fetched.skipped) == 2
    assert contents(tmp_path) == {"out": b"mine", "b": b"b"}


def test_a_transfer_cut_short_leaves_no_partial_file(tmp_path):
    results = Results().add("1.1", {"a": b"whole"})
    results.blobs = dict.fromkeys(results.blobs, b"wh")
    with pytest.raises(RefusedError, match="ended early"):
        results.place(tmp_path)
    assert os.listdir(tmp_path) == []
