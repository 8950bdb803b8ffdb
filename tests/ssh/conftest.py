import tempfile
from pathlib import Path

import pytest

from rota.ssh.logins import Logins

import lab as labs


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    if reason := labs.unavailable():
        pytest.skip(reason)
    with labs.Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="session")
def local_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def lab(shared_lab, local_cache, monkeypatch):
    monkeypatch.setenv("ROTA_SSH", shared_lab.ssh)
    monkeypatch.setenv("XDG_CACHE_HOME", str(local_cache))
    monkeypatch.setenv("UV_CACHE_DIR", str(local_cache / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    yield shared_lab
    for host in shared_lab.hosts:
        shared_lab.on(host, "chmod u+w . && rm -rf .bashrc .cache")


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


@pytest.fixture
def logins(lab, sockets):
    logins = Logins(sockets, interactive=False)
    yield logins
    logins.close_all()
