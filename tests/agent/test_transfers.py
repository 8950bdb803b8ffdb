import asyncio
import contextlib
import hashlib
import io
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from rota.agent import cache
from rota.agent.slots.held_slot import HeldSlot
from rota.agent.slots.user_directories import UserDirectories
from rota.agent.transfers import Transfers
from rota.host.home import Home
from rota.model.jobs.tasks import Blob, Cause, Ending, Usage
from rota.net import http
from rota.runner.slot_directory import Account, Directory, SlotConfig
from rota.wire.slots import Ended, Run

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
        assert not [blob for blob in fresh.home.glob("nodes/*/blobs/*/*") if blob.stat().st_size > 2 << 20]


def test_a_node_gets_inputs_that_are_too_many_for_an_order(fresh):
    fresh.join("far", fresh.listen())
    with fresh.executor() as executor:
        parts = [executor.submit(bytes, 250_000) for _ in range(20)]
        assert executor.submit(lambda parts: sum(map(len, parts)), parts).result() == 5_000_000


def test_a_node_downloads_no_result_that_it_has_made(fresh):
    if new_cache(fresh.cwd).is_short_of_space():
        pytest.skip("a cache keeps nothing on a disk that is this full")
    fresh.join("far", fresh.listen())
    with fresh.executor() as executor:
        made = executor.submit(lambda: b"x" * (2 << 20))
        assert made.exception() is None
        [stored] = [blob for blob in fresh.home.glob("blobs/*/*") if blob.stat().st_size > 2 << 20]
        stored.write_bytes(b"what a download would get")
        assert executor.submit(len, made).result() == 2 << 20


def test_a_put_value_is_sent_to_a_node_once(fresh):
    if new_cache(fresh.cwd).is_short_of_space():
        pytest.skip("a cache keeps nothing on a disk that is this full")
    fresh.join("far", fresh.listen())
    with fresh.executor() as executor:
        value = executor.put(b"x" * (2 << 20))
        assert executor.submit(len, value).result() == 2 << 20
        [stored] = [blob for blob in fresh.home.glob("blobs/*/*") if blob.stat().st_size > 2 << 20]
        stored.write_bytes(b"what a download would get")
        assert executor.submit(abs, -1).result() == 1
        with fresh.executor() as other:
            assert other.submit(len, value).result() == 2 << 20


def test_a_link_goes_with_its_batch_also_if_the_server_has_deleted_its_own_name(tmp_path):
    kept = new_cache(tmp_path)
    config = SlotConfig(1, 1, "ada", "n", [], [], str(tmp_path), "", "", {})
    slot = HeldSlot(None, config, 0)
    slot.note_order(Run(1, 1, 0, 2, 1, True, [], result_blobs=(DIGEST,)))
    (tmp_path / "stored").touch()
    kept.add_link(tmp_path / "stored", tmp_path / DIGEST)
    (tmp_path / "stored").unlink()
    for task, stays in enumerate([True, False]):
        ended = Ended(1, task, Ending(Cause.SUCCESS), [Usage(0, 0, 0, 0)], [b""])
        kept.release(slot.note_reports([ended], kept.links), slot.blobs)
        assert (tmp_path / DIGEST).exists() == stays


def test_idle_results_make_way_for_newer_ones_whether_made_here_or_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_IDLE_RESULTS_BYTES", 10)
    monkeypatch.setattr(http, "exchange", lambda *_: contextlib.nullcontext(io.BytesIO(bytes(10))))
    kept = new_cache(tmp_path)
    directory = tmp_path / "blobs" / "ada"
    config = SlotConfig(1, 1, "ada", "n", [], [], str(directory), "", "", {})
    argument, in_use, downloaded, used_again, old, new = (directory / (digit * 64) for digit in "123456")
    for blob in (argument, in_use, downloaded, used_again):
        asyncio.run(Transfers(None, None, kept).fetch(config, blob, is_result=blob != argument))
    for blob in (old, new):
        (tmp_path / "staged").write_bytes(bytes(10))
        kept.add_result(tmp_path / "staged", blob)
    kept.release([argument, used_again], {in_use})
    assert set(directory.iterdir()) == {argument, in_use, used_again, new}


def test_a_result_that_is_larger_than_the_limit_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_IDLE_RESULTS_BYTES", 10)
    kept = new_cache(tmp_path)
    for name, size_bytes in [("large", 99), ("small", 5)]:
        (tmp_path / "staged").write_bytes(bytes(size_bytes))
        kept.add_result(tmp_path / "staged", tmp_path / name)
        kept.release([], ())
    assert (tmp_path / "large").exists() and (tmp_path / "small").exists()


def test_the_cache_outlasts_an_agent_but_not_a_boot(tmp_path, monkeypatch):
    blob = tmp_path / "blobs" / "ada" / DIGEST
    blob.parent.mkdir(parents=True)
    new_cache(tmp_path)
    blob.touch()
    new_cache(tmp_path)
    assert blob.exists()
    monkeypatch.setattr("rota.agent.cache.boot_id", lambda: "another")
    new_cache(tmp_path)
    assert not blob.exists()
