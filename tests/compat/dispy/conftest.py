import pytest

import rota.dispy as dispy

from support.clusters import InProcessCluster


@pytest.fixture(scope="session")
def shared_pair(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pair")
    cluster = InProcessCluster(directory / "home", directory)
    cluster.configure(kill_grace="500ms")
    cluster.start_server()
    for name in ("east", "west"):
        cluster.start_agent("--allow-keep", name=name)
    yield cluster
    cluster.close()


@pytest.fixture
def pair(shared_pair, tmp_path):
    """A cluster of the nodes east and west, with two CPUs each."""
    with shared_pair.lent(tmp_path):
        yield shared_pair


@pytest.fixture
def make(pair, tmp_path, monkeypatch):
    """Makes dispy clusters in this process, on `pair` unless ROTA_HOME is changed, and closes them."""
    monkeypatch.setenv("ROTA_HOME", str(pair.home))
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
