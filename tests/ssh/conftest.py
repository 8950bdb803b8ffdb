import tempfile
from pathlib import Path

import pytest

from rota.ssh.logins import Logins


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


@pytest.fixture
def logins(lab, sockets):
    """To hosts that have nothing of rota's."""
    lab.clean(keep_agent=False)
    logins = Logins(sockets, interactive=False)
    yield logins
    logins.close_all()
    lab.clean(keep_agent=False)
