import hashlib
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.errors import RefusedError
from rota.host.files import archives
from rota.model.files.snapshots import Entry

FILE, DIRECTORY, LINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFLNK | 0o777


def pack(source, blobs, **options):
    blobs.mkdir()
    packer = archives.Packer(blobs, **options)
    for path in sorted(source.rglob("*")):
        name = str(path.relative_to(source))
        packer.add(archives.describe(name, str(path), path.lstat(), str(source)), str(path))
    return packer.finish(), packer.blobs


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    (source / "bin").mkdir(parents=True)
    (source / "bin/run").write_text("#!/bin/sh\n")
    (source / "bin/run").chmod(0o4755)
    (source / "note").write_text("hello")
    os.utime(source / "note", ns=(1, 1_234_567_890_123))
    (source / "empty").touch()
    (source / "large").write_bytes(b"x" * archives.LARGE_BYTES)
    (source / "bin/link").symlink_to(source / "note")
    return source


def test_files_come_out_as_they_went_in_but_for_setuid(source, tmp_path):
    entries, _ = pack(source, tmp_path / "blobs", large="move")
    (copy := tmp_path / "copy").mkdir()
    archives.unpack(archives.decode_manifest(archives.encode_manifest(entries)), tmp_path / "blobs", copy)
    assert stat.S_IMODE((copy / "bin/run").stat().st_mode) == 0o755
    assert (copy / "note").stat().st_mtime_ns == 1_234_567_890_123
    assert os.readlink(copy / "bin/link") == "../note"
    assert (copy / "bin/link").read_text() == "hello"
    assert (copy / "empty").read_bytes() == b""
    assert (copy / "large").read_bytes() == b"x" * archives.LARGE_BYTES


def test_small_files_share_a_blob_and_the_same_files_give_the_same_digests(source, tmp_path):
    entries, blobs = pack(source, tmp_path / "first")
    assert pack(source, tmp_path / "second")[0] == entries
    assert len(blobs) == 2
    assert source / "large" in blobs.values()
    assert all(hashlib.sha256(path.read_bytes()).hexdigest() == digest for digest, path in blobs.items())


def test_a_file_that_grew_since_it_was_listed_is_packed_whole(source, tmp_path):
    packer = archives.Packer(tmp_path)
    packer.add(Entry("large", FILE, size_bytes=3), str(source / "large"))
    assert packer.finish()[0].size_bytes == archives.LARGE_BYTES


@pytest.mark.parametrize(
    "entries",
    [
        [Entry("/a", FILE)],
        [Entry("../a", FILE)],
        [Entry("", DIRECTORY)],
        [Entry("a\0", FILE)],
        [Entry("a", LINK, link="/a")],
        [Entry("a", LINK, link="..")],
        [Entry("a", LINK, link="."), Entry("b", LINK, link="a/..")],
        [Entry("a", LINK, link="."), Entry("a/b", LINK, link="..")],
        [Entry("a", DIRECTORY), Entry("a", LINK, link=".")],
        [Entry("a", FILE, size_bytes=1, blob="../a")],
        [Entry("a", stat.S_IFIFO | 0o644)],
        [Entry("a", -1)],
    ],
)
def test_a_manifest_that_could_escape_is_refused(entries):
    with pytest.raises(RefusedError, match="cannot unpack"):
        archives.decode_manifest(archives.encode_manifest(entries))


def test_a_damaged_manifest_is_refused():
    with pytest.raises(RefusedError, match="damaged"):
        archives.decode_manifest(b"\x91")


@given(
    st.dictionaries(
        st.sampled_from(["a", "b", "d/a", "d/b"]),
        st.lists(st.sampled_from(["..", ".", "a", "b", "d"]), min_size=1, max_size=4).map("/".join),
    )
)
def test_no_chain_of_accepted_links_leads_outside(tmp_path_factory, links):
    top = tmp_path_factory.mktemp("links")
    (top / "d").mkdir()
    for path, link in links.items():
        if archives.link_stays_inside(path, link):
            (top / path).symlink_to(link)
    assert all(archives.is_under(os.path.realpath(top / path), str(top)) for path in links)


def test_a_short_blob_is_an_error(tmp_path):
    (tmp_path / ("0" * 64)).write_text("abc")
    with pytest.raises(OSError, match="2 bytes early"):
        archives.unpack([Entry("a", FILE, size_bytes=5, blob="0" * 64)], tmp_path, tmp_path)
