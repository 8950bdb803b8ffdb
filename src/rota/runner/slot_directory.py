"""A runner's directory: all that an agent needs to adopt it, or to clean up after it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rota.model.version import PREVIOUS_PROTOCOL, PROTOCOL, UNSTATED_PROTOCOL

NAME_BYTES = 8  # a directory is named by so many random ones, in hexadecimal


class Account(msgspec.Struct, frozen=True):
    """The user that a root agent's runner becomes."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    path: str = ""  # the node's PATH for users
    environments: str = ""


class SlotConfig(msgspec.Struct, frozen=True, rename={"spool": "desk", "setup_scratch": "anchor"}):
    """What the node gives to one slot. The agent writes it down before the runner gets its first order."""

    slot: int
    job: int
    owner: str
    node: str
    cores: list[int]  # where its processes are confined if they take more CPUs than they asked for
    cgroups: list[str]  # empty where the runner watches the processes itself
    blobs: str
    scratch: str  # holds its temporary directory, and its copy of a snapshot
    spool: str  # where the runner keeps files: its directory, unless it becomes a user who cannot enter that
    env: dict[str, str]
    max_transfer_bytes: int | None = None
    gpus: tuple[str, ...] = ()
    account: Account | None = None
    setup_scratch: str | None = None  # the scratch directory of the slot that its worker is forked from
    may_blame_node: bool = True  # for a task that cannot start; the job may have done so wrongly before
    protocol: int = PREVIOUS_PROTOCOL  # the oldest of an agent that may adopt it
    newest_protocol: int = UNSTATED_PROTOCOL  # that of the agent which wrote this down


class Directory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "journal"  # exists once the runner has taken its slot
        self.closed = path / "closed"  # exists if the runner ended in good order
        self.results = path / "results"  # large ones, until the agent has sent them
        self.opens = path / "opens"  # where Python in a copy notes how it opens its files
        self.site = path / "site"  # from which a Python command loads what does that
        self.socket = path / "socket"
        self.console = path / "console"  # a socket too
        self.environment = path / "environment"  # a link to the job's packages, or a file that says why not
        self.memory = path / "memory"  # the runner's last reading
        self.log = path / "log"
        self.supervisor = path / "warden"  # locked for as long as the supervisor lives, and holds that pid
        self._config = path / "place.json"

    @contextlib.contextmanager
    def address(self, socket: Path) -> Iterator[str]:
        """A short name for one of its sockets, since the real path may be longer than a socket's can be."""
        descriptor = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{descriptor}/{socket.name}"
        finally:
            os.close(descriptor)

    def write_config(self, config: SlotConfig) -> None:
        self._config.write_bytes(
            msgspec.json.encode(msgspec.structs.replace(config, newest_protocol=PROTOCOL))
        )

    def read_config(self) -> SlotConfig:
        return msgspec.json.decode(self._config.read_bytes(), type=SlotConfig)
