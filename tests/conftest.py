import contextlib
import gc
import os
import signal
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from rota.host import time_scale
from rota.model.jobs import environment

from engines import postgres
from support.clusters import Cluster, InProcessCluster
from support.processes import forking

pytest_plugins = ["engines.fixtures", "support.processes.failures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
sys.dont_write_bytecode = False  # or every worker would rewrite the assertions of every test, each time

# A test that uses one of these needs an outside program. Any other slow test says so with `pytest.mark.slow`.
SLOW_FIXTURES = {"need"}
COLD_FOLDERS = {"upgrades", "vm"}

# The daemons look and retry sooner than a user's. On a very slow machine, set it above 1.
TIME_SCALE = os.environ.get(time_scale.VARIABLE, "0.25")


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.path.parent.name in COLD_FOLDERS:
            item.add_marker(pytest.mark.cold_start)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk every module that any test imports


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test reaches the user's cluster, or takes on a job or thread counts from around it."""
    with pytest.MonkeyPatch.context() as patch:
        kept = environment.of_submitter(os.environ)
        for name in list(os.environ):
            if name not in kept or name.startswith("ROTA_") or name.endswith("_THREADS"):
                patch.delenv(name)
        # Many images set it. It hides a missing flush, and lets processes' lines mix, as users' do not.
        patch.delenv("PYTHONUNBUFFERED", raising=False)
        patch.setenv("UV_OFFLINE", "1")
        patch.setenv(time_scale.VARIABLE, TIME_SCALE)
        patch.setenv("ROTA_HOME", str(tmp_path_factory.mktemp("unused")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("no-settings")))
        # Children inherit what & and nohup ignore, and then could not be interrupted or hung up on.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        forking.install()
        # Not under pytest's directory, which may be too long a path for a socket.
        with tempfile.TemporaryDirectory(dir="/tmp") as directory, forking.fork_servers(directory):
            patch.setenv(forking.VARIABLE, directory)
            yield


@pytest.fixture(autouse=True)
def cold_start(request, monkeypatch):
    """A test with this marker gets the programs as a user does: no forked starts, and no shorter pauses."""
    if request.node.get_closest_marker("cold_start"):
        monkeypatch.delenv(forking.VARIABLE)
        monkeypatch.setenv(time_scale.VARIABLE, str(time_scale.deadline(1)))


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """Not for the session, since a server in this process would feel what other modules' tests patch."""
    directory = tmp_path_factory.mktemp("shared")
    with contextlib.ExitStack() as stack:
        if os.environ.get("ON_POSTGRES"):
            cluster = Cluster(directory / "home", directory)
            cluster.configure(kill_grace="500ms", database=stack.enter_context(postgres.Lab()).new_database())
        else:
            cluster = InProcessCluster(directory / "home", directory)
            cluster.configure(kill_grace="500ms")
        stack.callback(cluster.close)
        yield cluster.serve()


@pytest.fixture(scope="session")
def cluster_without_cgroups(tmp_path_factory):
    directory = tmp_path_factory.mktemp("watched")
    with contextlib.closing(Cluster(directory / "home", directory)) as cluster:
        cluster.configure(kill_grace="500ms")
        yield cluster.serve("--no-cgroups")


@pytest.fixture
def cluster(shared_cluster, tmp_path):
    """A running cluster with two CPUs and no unfinished job. Its server is a thread of this process."""
    with shared_cluster.lent(tmp_path):
        yield shared_cluster


@pytest.fixture
def fresh(request, tmp_path):
    """A cluster of this test's own, not yet started."""
    if "lab" in request.fixturenames:
        request.getfixturevalue("lab")  # set up first, so that its hosts are cleaned after the cluster ends
    cluster = Cluster(tmp_path / "home", tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture(params=["cgroup", "watch"])
def enforced(request, tmp_path):
    """A running cluster for each way of enforcing limits."""
    cluster = request.getfixturevalue(
        "shared_cluster" if request.param == "cgroup" else "cluster_without_cgroups"
    )
    if cluster.client.nodes()[0].enforcement != request.param:
        pytest.skip("the agent may not make cgroups")
    with cluster.lent(tmp_path):
        yield cluster
