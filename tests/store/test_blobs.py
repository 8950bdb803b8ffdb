import os

import pytest

from rota.store.blobs import Blobs

FIRST, SECOND = "a" * 64, "b" * 64


@pytest.fixture
def blobs(tmp_path):
    return Blobs(tmp_path / "blobs")


def test_linked_files_are_synced_before_they_are_named_and_known_only_once_their_names_are(
    blobs, tmp_path, monkeypatch
):
    sources = [tmp_path / FIRST, tmp_path / SECOND]
    for source in sources:
        source.write_text("value")
    directory = blobs.directory / "ada"
    blobs.link("ada", [])  # which makes the directory
    synced = []

    def fsync(descriptor):
        is_named = blobs.path("ada", FIRST).exists()
        synced.append((os.fstat(descriptor).st_ino, is_named, blobs.renew("ada", FIRST)))

    monkeypatch.setattr(os, "fsync", fsync)
    assert blobs.link("ada", sources) == [FIRST, SECOND]
    files = [(source.stat().st_ino, False, False) for source in sources]
    assert synced == [*files, (directory.stat().st_ino, True, False)]
    assert blobs.renew("ada", FIRST) and sorted(os.listdir(directory)) == [FIRST, SECOND]


def test_a_name_that_the_last_server_gave_is_synced_before_it_is_relied_on(blobs, monkeypatch):
    directory = blobs.directory / "ada"
    directory.mkdir()
    (directory / FIRST).touch()
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    assert blobs.renew("ada", FIRST) and blobs.renew("ada", FIRST)
    assert synced == [path.stat().st_ino for path in (directory, blobs.directory, blobs.directory.parent)]


def give_away(source, other):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(other.rename(source), 1, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda source, other: None,
        lambda source, other: source.symlink_to(other),
        lambda source, other: source.hardlink_to(other),
        lambda source, other: os.mkfifo(source),
        give_away,
    ],
    ids=["absent", "symbolic link", "second name", "fifo", "another account's"],
)
def test_only_a_plain_file_that_nobody_else_can_change_is_linked(blobs, tmp_path, make):
    (tmp_path / "other").write_text("value")
    make(tmp_path / FIRST, tmp_path / "other")
    assert blobs.link("ada", [tmp_path / FIRST]) == []
    assert not list(blobs.every())
