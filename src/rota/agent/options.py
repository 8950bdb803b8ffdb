"""What an operator chooses for a node, and how its agent reaches the server."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rota.agent.slots.machine_setup import MachineSetup
from rota.host.home import Home
from rota.model.cluster.nodes import Tolerance
from rota.wire.addresses import Address


@dataclass(frozen=True)
class Options:
    name: str | None = None
    cpus: int | None = None  # a negative number leaves that many free
    memory_bytes: int | None = None
    gpus: int | None = None  # the most to offer, or how many there are where NVML cannot say
    gpu_memory_bytes: int | None = None
    labels: dict[str, str] = field(default_factory=dict)
    tolerance: Tolerance = Tolerance()
    scratch: str | None = None
    disk_bytes: int | None = None  # of the scratch directory's disk, to offer
    health_check: str | None = None  # a command that fails while the node should get no tasks
    max_transfer_bytes: int | None = None
    keeps_files: bool = False
    use_cgroups: bool = True
    allowed_accounts: tuple[str, ...] = ()  # root and system accounts whose jobs a root agent runs
    makes_accounts: bool = False  # one for each user, on a shared machine that a pool has booted
    spot_metadata_url: str | None = None  # only on a spot machine that a pool has booted


@dataclass(frozen=True)
class AgentConfig:
    name: str
    root: Path  # of the agent's own files
    address: Address
    options: Options
    home: Home | None = None  # the server's, where the agent shares it
    personal: bool = False
    login_home: Home | None = None  # the agent's own, where it logs users in to a server elsewhere
    lease_s: float | None = None
    setup: MachineSetup | None = None  # on a pool's machine or an SSH host
    abandoned: Callable[[], bool] = lambda: False  # asked only until it has joined
    on_joining: Callable[[], None] = lambda: None  # called the first time
    lasting_cache: Path | None = None  # where blobs stay after the agent has left

    @property
    def isolates(self) -> bool:
        """A node on a lease, such as an SSH host, is used through one login, and its tasks stay in that account."""
        return os.geteuid() == 0 and (not self.lease_s or self.options.makes_accounts)
