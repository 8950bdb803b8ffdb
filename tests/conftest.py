import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from rota.agent import hardware
from rota.model import environment

import lab as labs
from harness import Cluster

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test reaches the user's cluster, or takes on a job or thread counts from around it."""
    with pytest.MonkeyPatch.context() as patch:
        kept = environment.of_submitter(os.environ)
        for name in list(os.environ):
            if name not in kept or name.startswith("ROTA_") or name.endswith("_THREADS"):
                patch.delenv(name)
        patch.setenv("UV_OFFLINE", "1")
        patch.setenv("ROTA_HOME", str(tmp_path_factory.mktemp("unused")))
        signal.signal(
            signal.SIGINT, signal.default_int_handler
        )  # or, started with &, no child could be interrupted
        yield


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shared")
    cluster = Cluster(directory / "home", directory)
    cluster.configure(kill_grace="500ms")
    yield cluster.serve()
    cluster.close()


@pytest.fixture
def cluster(shared_cluster, tmp_path):
    """A running cluster with two CPUs and no unfinished job."""
    shared_cluster.cwd = tmp_path
    yield shared_cluster
    for job in shared_cluster.client.ls(unfinished=True):
        shared_cluster.client.cancel(job)
        shared_cluster.client.wait(job, timeout=30)


@pytest.fixture
def fresh(tmp_path):
    """A cluster of this test's own, not yet started."""
    cluster = Cluster(tmp_path / "home", tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture(params=["cgroup", "watch"])
def enforced(request, fresh):
    """A cluster for each way of enforcing limits."""
    if request.param == "cgroup" and not hardware.cgroup_parents():
        pytest.skip("this account may not make cgroups")
    fresh.configure(kill_grace="500ms")
    fresh.serve(*(["--no-cgroups"] if request.param == "watch" else []))
    if fresh.client.nodes()[0].enforcement != request.param:
        pytest.skip("the agent has no cgroup of its own")
    return fresh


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
