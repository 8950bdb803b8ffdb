import asyncio
import contextlib
import io
import os
from pathlib import Path

import pytest

from rota.agent.transfers import Transfers
from rota.host.home import Home
from rota.net import http
from rota.runner.slot_directory import Account, SlotConfig

DIGEST = "a" * 64


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Fetches one of ada's blobs for an agent beside the server."""
    home, cache = Home(tmp_path), tmp_path / "cache"
    (home.blobs / "ada").mkdir(parents=True)
    (home.blobs / "ada" / DIGEST).write_text("value")
    monkeypatch.setattr(http, "exchange", lambda *_: contextlib.nullcontext(io.BytesIO(b"value")))

    def fetch(name, account=None):
        config = SlotConfig(1, 1, "ada", "n", [], [], str(cache), "", "", {}, account=account)
        return asyncio.run(Transfers(home.address, home).fetch(config, Path(cache, name)))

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
