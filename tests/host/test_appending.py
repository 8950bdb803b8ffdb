"""Files that grow: how they are packed, and how they land."""

import contextlib
import os

import pytest
from msgspec.structs import replace

from rota.host.files import archives
from rota.host.files.file_versions import Versions, WriteMode
from rota.host.files.landing import Target
from rota.model.files.deliveries import Fetched
from rota.model.files.snapshots import Edit, with_appends_joined


class Copy:
    """One file of one task or worker."""

    def __init__(self, tmp_path, name="all.csv", start=None, write_mode=WriteMode.CHECKING_AND_APPENDING):
        self.blobs = tmp_path / "blobs"
        self.blobs.mkdir(exist_ok=True)
        self.name, self.write_mode, self.former = name, write_mode, None
        self.path = tmp_path / os.urandom(4).hex()
        self.versions = Versions(self.blobs, is_live=True)
        if start is not None:
            self.write_mode = WriteMode.UNKNOWN
            self.write(start)

    def write(self, data, mode="ab"):
        with open(self.path, mode) as file:
            file.write(data)
        packer = archives.Packer(self.blobs, large="copy")
        entry = archives.describe(self.name, str(self.path), self.path.stat(), "")
        self.versions.add(packer, entry, str(self.path), self.former, self.write_mode)
        [self.former] = self.versions.finish(packer)
        return self.former


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def land(home, entries, landed=None, label="7", is_repeat=False):
    """Gives the outcome, and the record that the server has if the receipt is lost."""
    total = Fetched()
    target = Target(home, lambda blob: (home.parent / "blobs" / blob).open("rb"), taken_at=1)
    with contextlib.closing(target):
        target.landed = dict(landed or {})
        marks = target.prepare(entries)
        for row, entry in enumerate(entries):
            total.add(target.land([entry], label, row, is_repeat=is_repeat))
    return total, (landed or {}) | marks


def test_a_growing_file_travels_in_few_parts_and_not_again_each_time(tmp_path, home):
    copy = Copy(tmp_path)
    entries = [copy.write(b"%099d\n" % number) for number in range(1_000)]
    assert max(len(entry.parts) for entry in entries) <= 10
    assert sum(blob.stat().st_size for blob in copy.blobs.iterdir()) < 10 * copy.path.stat().st_size
    land(home, entries[-1:])
    assert (home / "all.csv").read_bytes() == copy.path.read_bytes()


@pytest.mark.parametrize(
    ("old", "new"), [(b"1", b"10\n"), (b"a\n", b"b\na\n"), (b"a\nb\n", b"a\n"), (b"", b"{}\n")]
)
def test_a_rewrite_is_no_append(tmp_path, old, new):
    assert Copy(tmp_path, start=old).write(new, "wb").append is None


@pytest.mark.parametrize(
    ("name", "first", "write_mode", "times"),
    [
        ("a.csv", b"lr,loss\n", WriteMode.CHECKING_AND_APPENDING, 1),
        ("a.csv", b",loss\n", WriteMode.CHECKING_AND_APPENDING, 1),
        ("a.csv", b"seed,0.5\n", WriteMode.CHECKING_AND_APPENDING, 1),
        ("a.dat", b"go,on\n", WriteMode.CHECKING_AND_APPENDING, 1),
        ("a.log", b"start\n", WriteMode.CHECKING_AND_APPENDING, 2),
        ("a.csv", b"lr,loss\n", WriteMode.OPENING_TO_APPEND, 2),
    ],
)
def test_only_the_header_of_a_table_lands_once(tmp_path, home, name, first, write_mode, times):
    entries = [Copy(tmp_path, name, write_mode=write_mode).write(first + row) for row in (b"1,2\n", b"3,4\n")]
    outcome, _ = land(home, entries)
    assert any("for a header" in note for note in outcome.notes()) == (times == 1)
    assert (home / name).read_bytes() == first + b"1,2\n" + first * (times - 1) + b"3,4\n"
    *_, joined = with_appends_joined({}, entries)
    archives.unpack([joined], tmp_path / "blobs", tmp_path)
    assert (tmp_path / name).read_bytes() == (home / name).read_bytes()


@pytest.mark.parametrize(
    "text",
    [b"7,5\n%d,2\n", b"cat,dog\nfox,owl%d\n", b"a,NA\nb,%d\n", b"a b\n---\n%d 2\n", b"# %d\na,b\n1,2\n"],
)
def test_versions_that_begin_with_what_may_be_a_header_or_a_row_are_both_kept(tmp_path, home, text):
    outcome, _ = land(home, [Copy(tmp_path).write(text % number) for number in (1, 2)])
    assert outcome.conflicts
    assert sorted(path.read_bytes() for path in home.iterdir()) == [text % 1, text % 2]


def test_a_table_that_is_written_if_missing_is_not_doubled(tmp_path, home):
    (home / "all.csv").write_bytes(text := b"a,b\n1,2\n")
    outcome, _ = land(home, [Copy(tmp_path).write(text)], label="7.1")
    assert outcome.identical == ["all.csv"]
    assert [path.read_bytes() for path in home.iterdir()] == [text]


@pytest.mark.parametrize("cut_after", range(4))
def test_a_courier_that_is_cut_off_makes_nothing_land_twice(tmp_path, home, cut_after):
    (home / "all.csv").write_bytes(b"same\n")
    entries = [Copy(tmp_path, start=b"same\n").write(b"same\n") for _ in range(3)]
    _, record = land(home, entries[:cut_after])
    land(home, entries, record)
    assert (home / "all.csv").read_bytes() == b"same\n" * 4


def test_what_others_append_in_place_stays_and_their_open_file_is_still_the_one(tmp_path, home):
    with open(home / "all.csv", "ab", buffering=0) as file:
        file.write(b"start\nin place\n")
        land(home, [Copy(tmp_path, start=b"start\n").write(b"in a copy\n")])
        file.write(b"later\n")
    assert (home / "all.csv").read_bytes() == b"start\nin place\nin a copy\nlater\n"


def test_a_file_that_the_user_has_rewritten_keeps_its_name(tmp_path, home):
    (home / "all.csv").write_bytes(b"mine\n")
    outcome, _ = land(home, [Copy(tmp_path, start=b"start\n").write(b"added\n")], label="7.1")
    assert outcome.renamed == [("all.csv", "all.7.1.csv")]
    assert [path.read_bytes() for path in sorted(home.iterdir())] == [b"start\nadded\n", b"mine\n"]


def test_fetching_again_adds_nothing_and_rebuilds_a_file_that_is_gone(tmp_path, home):
    entries = [Copy(tmp_path, start=b"start\n").write(row) for row in (b"1\n", b"1\n", b"2\n")]
    for _ in range(2):
        land(home, entries, is_repeat=True)
        assert [path.read_bytes() for path in home.iterdir()] == [b"start\n1\n1\n2\n"]


def test_a_snapshot_that_has_some_of_the_appends_gets_only_the_rest(tmp_path):
    entries = [Copy(tmp_path, start=b"start\n").write(row) for row in (b"1\n", b"2\n", b"3\n")]
    entries = [replace(entry, mtime_ns=number) for number, entry in enumerate(entries)]
    taken = replace(Copy(tmp_path, start=b"start\n1\n2\n").former, mtime_ns=1)
    archives.unpack(with_appends_joined({"all.csv": taken}, entries), tmp_path / "blobs", tmp_path)
    assert (tmp_path / "all.csv").read_bytes() == b"start\n1\n2\n3\n"


def test_workers_that_keep_writing_one_name_leave_one_copy_each(tmp_path, home):
    workers, entries = [Copy(tmp_path, "status", write_mode=WriteMode.UNKNOWN) for _ in range(3)], []
    for turn in range(30):
        was = (worker := workers[turn % 3]).former and worker.former.stamp
        entries.append(replace(worker.write(b"%d" % turn + b"." * turn, "wb"), was=was))
    outcome, _ = land(home, entries)
    assert sorted(path.read_bytes()[:2] for path in home.iterdir()) == [b"27", b"28", b"29"]
    assert len(outcome.kept) == 2


def test_a_file_that_is_emptied_in_place_can_get_its_former_content_again(tmp_path, home):
    copy, entries = Copy(tmp_path, "status", write_mode=WriteMode.REWRITING), []
    for text in (b"running", b"", b"running"):
        was = copy.former and copy.former.stamp
        entries.append(replace(copy.write(text, "wb"), was=was, edit=Edit.IN_PLACE))
    land(home, entries)
    assert [path.read_bytes() for path in home.iterdir()] == [b"running"]
