"""Cases that need a real systemd, cgroups of version 2 or NFS. Only `make test-vm` runs them."""

import os

import pytest
from vm.machine import booted

collect_ignore_glob = [] if os.environ.get("VM_DIRECTORY") else ["test_*.py"]


@pytest.fixture(scope="session")
def vm():
    with booted(os.environ["VM_DIRECTORY"]) as machine:
        yield machine
