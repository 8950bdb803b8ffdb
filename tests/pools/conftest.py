import pytest

from engines.login_node import LoginCluster
from support.clusters import until


@pytest.fixture
def login(lab):
    login = LoginCluster(lab)
    yield login
    login.close()
    until(lambda: not lab.queue(), 100)
