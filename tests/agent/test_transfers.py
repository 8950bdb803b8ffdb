import asyncio
import contextlib
import hashlib
import io
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from rota.agent import cache
from rota.agent.hardware import detection
from rota.agent.slots.user_directories import UserDirectories
from rota.agent.transfers import Transfers
from rota.host.home import Home
from rota.model.jobs.tasks import Blob, Cause, Ending, Usage
from rota.net import http
from rota.runner.slot_directory import Account, Directory, SlotConfig
from rota.wire.slots import Ended

DIGEST = "a" * 64


def new_cache(root):
    return cache.Cache(root, UserDirectories(root / "commons"), is_beside_server=False)


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Fetches one of ada's blobs for an agent beside the server."""
    home, cached = Home(tmp_path), tmp_path / "cache"
    (home.blobs / "ada").mkdir(parents=True)
    (home.blobs / "ada" / DIGEST).write_text("value")
    monkeypatch.setattr(http, "exchange", lambda *_: contextlib.nullcontext(io.BytesIO(b"value")))

    def fetch(name, account=None):
        config = SlotConfig(1, 1, "ada", "n", [], [], str(cached), "", "", {}, account=account)
        return asyncio.run(
            Transfers(home.address, home, new_cache(tmp_path / "node")).fetch(config, Path(cached, name))
        )

    return fetch


@pytest.mark.parametrize(("account", "links"), [(None, 2), (Account(os.getuid(), os.getgid()), 1)])
def test_the_servers_own_file_is_never_linked_into_a_users_reach(fetch, tmp_path, account, links):
    assert fetch(DIGEST, account) is None
    blob = tmp_path / "cache" / DIGEST
    assert (blob.read_text(), blob.stat().st_nlink) == ("value", links)


@pytest.mark.parametrize("name", [f"../{DIGEST}", "passwd", ".."])
def test_a_name_that_is_no_digest_makes_no_file(fetch, tmp_path, name):
    assert "not named by a digest" in fetch(name)
    assert [path.name for path in tmp_path.iterdir()] == ["blobs"]


def deliver(cluster, tmp_path, content, *, named_for, account=None, is_adopted=False):
    """As an agent beside the server. Gives why it failed, the file that the runner left, and the server's."""
    home = Home(cluster.home)
    job = cluster.client.submit(["true"], hold=True)
    directory = Directory(home.node("pretended") / tmp_path.name)
    directory.path.mkdir(parents=True)
    spool = Directory(tmp_path) if account else directory
    spool.results.mkdir()
    digest = hashlib.sha256(named_for).hexdigest()
    (spool.results / digest).write_bytes(content)
    config = SlotConfig(1, job.id, job.owner, "n", [], [], "", "", str(spool.path), {}, account=account)
    runner = SimpleNamespace(directory=directory)
    slot = SimpleNamespace(config=config, runner=runner, is_adopted=is_adopted, since=0)
    ended = Ended(1, 0, Ending(Cause.SUCCESS), [Usage(0, 0, 0, 0)], [Blob(digest)])
    transfers = Transfers(home.address, home, new_cache(tmp_path))
    with (spool.results / digest).open("rb") as file:
        troubles = asyncio.run(transfers.deliver(slot, [ended], lambda: True))
        assert not [*spool.results.iterdir(), *directory.results.iterdir()]
        return troubles.get(digest), os.fstat(file.fileno()), home.blobs / job.owner / digest


OWN_ACCOUNT = Account(os.getuid(), os.getgid())


@pytest.mark.parametrize("account", [None, OWN_ACCOUNT])
def test_beside_the_server_a_result_is_stored_as_it_is_unless_a_user_could_change_it(
    cluster, tmp_path, account
):
    content = os.urandom(99)
    trouble, left, stored = deliver(cluster, tmp_path, content, named_for=content, account=account)
    assert (trouble, stored.read_bytes()) == (None, content)
    assert os.path.samestat(left, stored.stat()) == (account is None)


@pytest.mark.parametrize("doubt", [{"account": OWN_ACCOUNT}, {"is_adopted": True}])
def test_a_result_that_a_user_or_a_power_cut_has_changed_is_not_stored(cluster, tmp_path, doubt):
    trouble, _, stored = deliver(cluster, tmp_path, b"", named_for=os.urandom(99), **doubt)
    assert "changed" in trouble and not stored.exists()


def test_beside_the_server_an_input_is_let_go_of_once_its_call_has_ended(fresh):
    with fresh.executor() as executor:
        assert executor.submit(len, executor.submit(os.urandom, 2 << 20)).result() == 2 << 20
        assert executor.submit(len, os.urandom(3 << 20)).result() == 3 << 20
        assert not [blob for blob in fresh.home.glob("nodes/*/blobs/*/*") if blob.stat().st_size > 1 << 20]


def test_a_node_downloads_no_result_that_it_has_made(fresh):
    if new_cache(fresh.cwd).is_short_of_space():
        pytest.skip("a cache keeps nothing on a disk that is this full")
    fresh.join("far", fresh.listen())
    with fresh.executor() as executor:
        made = executor.submit(lambda: b"x" * (2 << 20))
        assert made.result() == b"x" * (2 << 20)
        [stored] = [blob for blob in fresh.home.glob("blobs/*/*") if blob.stat().st_size > 1 << 20]
        stored.write_bytes(b"what a download would get")
        assert executor.submit(len, made).result() == 2 << 20


def test_results_that_no_call_asks_for_make_way_for_newer_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_UNASKED_BYTES", 20)
    kept = new_cache(tmp_path)
    (tmp_path / "kept").mkdir()
    for name in "abcde":
        (tmp_path / "staged").write_bytes(bytes(10))
        kept.add_result(tmp_path / "staged", tmp_path / "kept" / name)
        kept.note_wanted(tmp_path / "kept" / "b")
    assert sorted(os.listdir(tmp_path / "kept")) == ["b", "d", "e"]


def test_the_cache_outlasts_an_agent_but_not_a_boot(tmp_path, monkeypatch):
    blob = tmp_path / "blobs" / "ada" / DIGEST
    blob.parent.mkdir(parents=True)
    new_cache(tmp_path)
    blob.touch()
    new_cache(tmp_path)
    assert blob.exists()
    monkeypatch.setattr(detection, "boot_id", lambda: "another")
    new_cache(tmp_path)
    assert not blob.exists()
