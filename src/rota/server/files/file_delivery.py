"""Getting tasks' files to their submit directory without being asked, through a node that has it.

A job is due a few seconds after its tasks report files, and at once when it ends. A node that has the directory is
then asked to fetch the files and land them. If that fails, it is tried again every half minute.

A waiting client lands files too, so whoever writes to a directory takes its lease first.
"""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from rota.errors import DamagedError
from rota.model.jobs.job import Job
from rota.server.files import shared_directories
from rota.server.files.shared_directories import SharedDirectories
from rota.server.links.node_requests import NodeRequests
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.wire.api import AskLease, Lease, Taken
from rota.wire.node_requests import Deliver

T = TypeVar("T")
log = logging.getLogger(__name__)
_GATHERING_S = 5  # so that a sweep's files go many at a time
_AGAIN_S = 30
_LEASE_S = 15
_ASK_AGAIN_S = 0.01


class _Place(NamedTuple):
    owner: str
    directory: str


class _Failure(NamedTuple):
    at: float
    trouble: str


class _Lease(NamedTuple):
    holder: str
    lapses_at: float


class FileDelivery:
    def __init__(self, writer: Writer, node_requests: NodeRequests, directories: SharedDirectories) -> None:
        self._writer = writer
        self._node_requests = node_requests
        self._directories = directories
        self._due: dict[int, float] = {}  # jobs, and when to send their files
        self._wake = asyncio.Event()
        self._should_list = True  # the store may know of jobs that are not among those
        self._under_way: dict[_Place, asyncio.Task[str | None]] = {}
        self._failed: dict[_Place, _Failure] = {}
        self._leases: dict[_Place, _Lease] = {}
        self._place = lru_cache(10_000)(self._read_place)
        self._tasks: set[asyncio.Task[Any]] = set()

    def files_came(self, job: int) -> None:
        self._send_in(job, _GATHERING_S)

    def job_ended(self, job: int) -> None:
        self._send_in(job, 0)

    def node_joined(self) -> None:
        self._should_list = True
        self._failed.clear()
        self._wake.set()

    async def run(self) -> None:
        while True:
            if self._should_list:
                self._should_list = False
                for job in self._writer.store.files.jobs_to_send():
                    self._send_in(job, 0)
            self._wake.clear()
            now = time.monotonic()
            for job in [job for job, at in self._due.items() if at <= now]:
                del self._due[job]
                self._spawn(self._send(job))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(self._due.values()) - now if self._due else None):
                    await self._wake.wait()
            await asyncio.sleep(0.05)  # nodes join by the thousand

    async def deliver(self, job: Job) -> str | None:
        """Says why some of the job's files are still to be sent, if so."""
        files = self._writer.store.files
        troubles = self._writer.undelivered_because
        if files.has_some_to_send(job.id):
            place = self._place(job.id)
            while earlier := self._under_way.get(place):  # which may have listed its files before these came
                await asyncio.wait([earlier])
            if files.has_some_to_send(job.id):
                task = self._spawn(self._through_a_node(job, place))
                self._under_way[place] = task
                if trouble := await task:
                    troubles[job.id] = trouble
                    return trouble
        troubles.pop(job.id, None)
        return None

    def lease(self, job: Job, asked: AskLease, *, listening: bool) -> Lease:
        """Grant, renew or release it. A caller that gives no name is also told of the job's snapshot."""
        place = self._place(job.id)
        now = time.monotonic()
        holder, lapses_at = self._leases.get(place, _Lease("", 0))
        is_free = lapses_at < now
        jobs = []
        granted = (is_free or holder == asked.courier) and not asked.release
        if granted:
            self._leases[place] = _Lease(asked.courier, now + _LEASE_S)
            jobs = self._jobs_for(job) if is_free else []
        elif holder == asked.courier:
            self._leases.pop(place, None)
        constraints = job.policy.constraints
        if asked.courier:
            turns = self._turns(key for key, _ in jobs)
            return Lease(granted, place.directory, jobs, constraints.origin, None, turns=turns)
        spec = self._writer.store.payloads.spec(job.id)
        taken = None
        if snapshot := spec.snapshot:
            is_everywhere = shared_directories.is_everywhere(self._writer, job, listening=listening)
            taken = Taken(snapshot.manifest, snapshot.taken_at, constraints.frozen, spec.send, is_everywhere)
        return Lease(granted, place.directory, jobs, constraints.origin, spec.evidence, taken)

    @contextlib.asynccontextmanager
    async def leased(self, job: Job) -> AsyncIterator[None]:
        """Nothing lands in the job's directory meanwhile."""
        place = self._place(job.id)
        while (lease := self._leases.get(place)) and lease.lapses_at >= time.monotonic():
            await asyncio.sleep(_ASK_AGAIN_S)
        self._leases[place] = _Lease(os.urandom(8).hex(), math.inf)
        try:
            yield
        finally:
            del self._leases[place]

    def _turns(self, jobs: Iterable[int]) -> list[tuple[int, int]]:
        """What workers have written lands in the order in which it came. What comes later waits for the next lease."""
        of_calls = [job for job in jobs if job_queries.find(self._writer, job).calls]
        rows = sorted(
            (row, job) for job in of_calls for row in self._writer.store.files.of_workers_to_send(job)
        )
        turns = [max((job, row) for row, _ in turn) for job, turn in groupby(rows, itemgetter(1))]
        without_rows = set(of_calls).difference(job for job, _ in turns)
        return [*turns, *((job, 0) for job in without_rows)]

    def _jobs_for(self, job: Job) -> list[tuple[int, float]]:
        """This job and the others with files for its directory, each with the time of its snapshot."""
        store = self._writer.store
        place = self._place(job.id)
        origin = job.policy.constraints.origin
        found = []
        for key in sorted({job.id, *store.files.jobs_to_send()}):
            try:
                if self._place(key) != place:
                    continue
            except DamagedError:
                continue
            other = job_queries.find(self._writer, key).policy.constraints.origin
            if other.machine == origin.machine or (other.mount and other.mount == origin.mount):
                snapshot = store.payloads.spec(key).snapshot
                found.append((key, snapshot.taken_at if snapshot else 0))
        return found

    async def _send(self, job: int) -> None:
        try:
            if await self.deliver(job_queries.find(self._writer, job)):
                self._send_in(job, _AGAIN_S)
        except Exception:
            log.exception("job=%d has files that cannot be sent", job)

    async def _through_a_node(self, job: Job, place: _Place) -> str | None:
        try:
            failure = self._failed.get(place)
            if failure and time.monotonic() < failure.at + _AGAIN_S:
                return failure.trouble
            self._failed.pop(place, None)
            node = await self._directories.node_with(job)
            if not node:
                return f"no connected node has {place.directory}"
            done = await self._node_requests.start(node, job.owner, Deliver(job.id))
            if not done.trouble:
                return None
            trouble = f"{node.record.name} could not write them: {done.trouble[:1_000]}"
            log.warning("job=%d has files that wait: %s", job.id, trouble)
            if not done.cut_off:
                self._failed[place] = _Failure(time.monotonic(), trouble)
            return trouble
        finally:
            del self._under_way[place]

    def _send_in(self, job: int, seconds: float) -> None:
        at = time.monotonic() + seconds
        if at < self._due.get(job, float("inf")):
            self._due[job] = at
            self._wake.set()

    def _read_place(self, job: int) -> _Place:
        return _Place(job_queries.find(self._writer, job).owner, self._writer.store.payloads.spec(job).cwd)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._tasks.discard)
        return task
