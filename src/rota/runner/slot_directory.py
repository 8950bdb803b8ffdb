"""A runner's directory: all that an agent needs to adopt it, or to clean up after it."""

import contextlib
import os
from collections.abc import Iterator
from functools import cached_property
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
    container_program: str = ""  # the runtime, if its job has a container
    images: str = ""  # where its owner's container images are kept
    pod_task_bytes: int | None = None  # in a Pod with a memory limit: what all its tasks together may use
    disk_bytes: int = 0  # that it has booked for its scratch directory
    protocol: int = PREVIOUS_PROTOCOL  # the oldest of an agent that may adopt it
    newest_protocol: int = UNSTATED_PROTOCOL  # that of the agent which wrote this down


_CONFIG = msgspec.json.Decoder(SlotConfig)  # made once, before runners are forked


def _entry(name: str) -> "cached_property[Path]":
    """Made when it is first asked for. Most slots need few, and each costs a new runner pages that it must copy."""

    def path(directory: "Directory") -> Path:
        return directory.path / name

    return cached_property(path)


class Directory:
    journal = _entry("journal")  # exists once the runner has taken its slot
    closed = _entry("closed")  # exists if the runner ended in good order
    results = _entry("results")  # large ones, until the agent has sent them
    opens = _entry("opens")  # where Python in a copy notes how it opens its files
    site = _entry("site")  # from which a Python command loads what does that
    socket = _entry("socket")
    console = _entry("console")  # a socket too
    environment = _entry("environment")  # a link to the job's packages, or a file that says why not
    memory = _entry("memory")  # the runner's last reading
    log = _entry("log")
    supervisor = _entry("warden")  # locked for as long as the supervisor lives, and holds that pid
    _config = _entry("place.json")

    def __init__(self, path: Path) -> None:
        self.path = path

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
        return _CONFIG.decode(self._config.read_bytes())
