"""Fixtures for tests that need an outside program. A test that uses one, however indirectly, is slow."""

import pytest

from engines import box
from support import ssh_servers


@pytest.fixture(scope="session")
def need():
    """`need(module)` skips the test if the module's `unavailable()` gives a reason."""
    return box.need


@pytest.fixture(scope="session")
def shared_lab(need, tmp_path_factory):
    need(ssh_servers)
    with ssh_servers.Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="session")
def local_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def lab(shared_lab, local_cache, monkeypatch):
    """Three SSH hosts, which may have the agent's files from an earlier test."""
    monkeypatch.setenv("ROTA_SSH", shared_lab.ssh)
    monkeypatch.setenv("XDG_CACHE_HOME", str(local_cache))
    monkeypatch.setenv("UV_CACHE_DIR", str(local_cache / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("ROTA_HOST_PYTHON", "1")  # the environment that the tests run in is large
    yield shared_lab
    shared_lab.clean()
