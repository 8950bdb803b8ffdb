import pytest

import rota.dispy as dispy

from support.clusters import InProcessCluster


@pytest.fixture(scope="module")
def shared_two_nodes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_nodes")
    cluster = InProcessCluster(directory / "home", directory)
    cluster.configure(kill_grace="500ms")
    cluster.start_server()
    for name in ("east", "west"):
        cluster.start_agent("--allow-keep", name=name)
    yield cluster
    cluster.close()


@pytest.fixture
def two_nodes(shared_two_nodes, tmp_path):
    """A cluster of the nodes east and west, with two CPUs each."""
    with shared_two_nodes.lent(tmp_path):
        yield shared_two_nodes


@pytest.fixture
def make(two_nodes, tmp_path, monkeypatch):
    """Makes dispy clusters in this process, on `two_nodes` unless ROTA_HOME is changed, and closes them."""
    monkeypatch.setenv("ROTA_HOME", str(two_nodes.home))
    monkeypatch.chdir(tmp_path)
    made = []

    def make(*args, kind=dispy.JobCluster, **kwargs):
        made.append(kind(*args, **kwargs))
        return made[-1]

    yield make
    for cluster in made:
        cluster.close(timeout=0, terminate=True)


@pytest.fixture
def logged(caplog):
    dispy.logger.addHandler(caplog.handler)
    yield caplog
    dispy.logger.removeHandler(caplog.handler)
