"""The jobs and nodes that a dispy program holds. Their statuses share one range of numbers."""

import itertools
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

_keys = itertools.count()


class DispyJob:
    """One run of the computation. The copies that callbacks get are equal to the original."""

    Created = 5
    Running = 6
    ProvisionalResult = 7
    Cancelled = 8
    Terminated = 9
    Abandoned = 10
    Finished = 11

    __slots__ = (
        "_key",
        "end_time",
        "exception",
        "finish",
        "id",
        "ip_addr",
        "result",
        "start_time",
        "status",
        "stderr",
        "stdout",
        "submit_time",
    )

    def __init__(self, job_id: Any = None, submit_time: float | None = None) -> None:
        self._key = next(_keys)
        self.id = job_id
        self.status = DispyJob.Created
        self.result: Any = None
        self.stdout: str | bytes | None = None
        self.stderr: str | bytes | None = None
        self.exception: str | None = None
        self.submit_time = submit_time
        self.start_time: float | None = None
        self.end_time: float | None = None
        self.ip_addr: str | None = None
        self.finish = threading.Event()

    def __call__(self, clear: bool = False) -> Any:
        """Wait for the job's end, and give its result. That is None if it failed."""
        self.finish.wait()
        if clear:
            self.finish.clear()
        return self.result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DispyJob) and other._key == self._key

    def __lt__(self, other: Self) -> bool:
        return self._key < other._key

    def __hash__(self) -> int:
        return self._key

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        for name in DispyJob.__slots__:
            setattr(twin, name, getattr(self, name))
        return twin

    def __repr__(self) -> str:
        return f"<DispyJob {self.id!r}, status {self.status}>"


@dataclass
class DispyNodeAvailInfo:
    """What is free on a node: CPU and swap in percent, memory and disk in bytes."""

    cpu: float | None
    memory: int | None
    disk: int | None
    swap: float | None


class DispyNode:
    """A node as one cluster sees it. `cpus` are those that the cluster uses, out of `avail_cpus`."""

    Initialized = 4
    Closed = 16
    AvailInfo = 17

    def __init__(self, ip_addr: str, name: str, cpus: int) -> None:
        self.ip_addr = ip_addr
        self.name = name
        self.cpus = self.avail_cpus = cpus
        self.busy = self.jobs_done = self.tx = self.rx = 0
        self.cpu_time = self.update_time = 0.0
        self.avail_info: DispyNodeAvailInfo | None = None

    def __repr__(self) -> str:
        return f"<DispyNode {self.name} at {self.ip_addr}>"


class ClusterStatus(NamedTuple):
    nodes: list[DispyNode]
    jobs_pending: int
