"""Seeing to it that a call starts with what its inputs wrote in the working directory, wherever each of them ran.

No record says which call wrote which file. So a call gets all that its own job and those upstream had written by the
step in which it became ready, as it would have found in a shared directory at that moment.

    written in a copy, read in a copy    the batch brings the changes, from a `CallDirectory`
    written in a copy, read in place     the batch waits until a node has delivered them
    written in place, read in a copy     the batch waits until a node has gathered them

None of this is stored apart from the rows of files. After a restart, all that is in the store counts as written before
any call became ready, and any job that has had the directory as having written there.
"""

import asyncio
import os
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rota.core.state.clock import Now
from rota.core.state.live import LiveJob, LiveSlot
from rota.errors import RefusedError, RotaError
from rota.host.files import archives
from rota.model.files.snapshots import Entry
from rota.model.jobs.job import Job
from rota.model.text import shown
from rota.server.files import layers, task_files
from rota.server.files.call_directory import Arrival, CallDirectory, Cursor
from rota.server.files.file_delivery import FileDelivery
from rota.server.files.shared_directories import SharedDirectories
from rota.server.links.node_requests import NodeRequests
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.wire import slots
from rota.wire.node_requests import Gather

_MOST_ARRIVALS = 100_000
_AGAIN_S = 0.5
_LEAST_TRIES = 3
_NO_STEP = -1


@dataclass
class _Taker:
    """A job whose calls have inputs, and of which some, or some upstream, may run in copies."""

    directory: CallDirectory
    # The steps in which calls have ended whose files are yet to be gathered.
    in_place: deque[int] = field(default_factory=deque)
    through_links: deque[int] = field(default_factory=deque)  # in copies that link to it, as its own do
    gathering: asyncio.Lock = field(default_factory=asyncio.Lock)
    cursors: dict[int, Cursor] = field(default_factory=dict)  # by slot

    def note_ending(self, job: int, step: int, *, in_place: bool) -> None:
        """Of a call on a node that has the directory."""
        steps = self.in_place if in_place or not self.directory.has_links_of(job) else self.through_links
        if not steps or steps[-1] != step:
            steps.append(step)

    def forget_before(self, step: int) -> None:
        for steps in (self.in_place, self.through_links):
            while steps and steps[0] < step:
                steps.popleft()


class Need(NamedTuple):
    """What a batch must start with."""

    slot: LiveSlot
    inputs_step: int  # all that was written by this one
    step: int  # and if it can be had, by this one: a retry goes on from its own files


class GraphFiles:
    def __init__(
        self,
        writer: Writer,
        node_requests: NodeRequests,
        directories: SharedDirectories,
        delivery: FileDelivery,
    ) -> None:
        self._writer = writer
        self._node_requests = node_requests
        self._directories = directories
        self._delivery = delivery
        self._arrivals = OrderedDict[int, Arrival]()  # by row
        self._takers: dict[int, _Taker] = {}
        self._upstream: dict[int, tuple[int, ...]] = {}  # by job, as it was when that was last looked at

    def files_came(self, slot: LiveSlot) -> None:
        """The job's last row is from this worker."""
        row = self._writer.store.files.last_row(slot.record.job)
        self._arrivals[row] = Arrival(self._writer.cluster.steps, slot.record.id)
        if len(self._arrivals) > _MOST_ARRIVALS:
            self._arrivals.popitem(last=False)

    def calls_ended(self, slot: LiveSlot) -> None:
        if not self._takers or not _has_directory(slot):
            return
        step = self._writer.cluster.steps
        for key, taker in self._takers.items():
            if slot.record.job == key or slot.record.job in self._upstream[key]:
                taker.note_ending(slot.record.job, step, in_place=_is_in_place(slot))

    def slot_opened(self, opened: slots.Open) -> None:
        """An order that is repeated follows a broken link, on which changes may have been lost."""
        if taker := self._takers.get(opened.job):
            taker.cursors.pop(opened.slot, None)
            held = self._writer.cluster.slots
            taker.cursors = {slot: cursor for slot, cursor in taker.cursors.items() if slot in held}
            if taker.directory.snapshot_at != opened.spec.snapshot_at:  # a retry has brought a new one
                self.forget(opened.job)

    def forget(self, job: int) -> None:
        self._takers.pop(job, None)
        self._upstream.pop(job, None)

    def forget_all(self) -> None:
        """After a commit that failed."""
        self._takers.clear()
        self._upstream.clear()
        self._arrivals.clear()

    def need_of(self, run: slots.Run) -> Need | None:
        """None if files have no part in it."""
        cluster = self._writer.cluster
        slot = cluster.slots[run.slot]
        if not slot.job.record.upstream or not self._taker(slot.job):
            return None
        latest = cluster.steps - 1
        known = slot.job.graph.calls if slot.job.graph else {}
        calls = filter(None, map(known.get, range(run.first, run.stop)))
        inputs_step = max((latest if call.unmet else call.ready_step for call in calls), default=_NO_STEP)
        return Need(slot, inputs_step, latest if run.attempt > 1 else inputs_step)

    def is_at_hand(self, need: Need) -> bool:
        taker = self._caught_up(need)
        return not self._must_gather(taker, need.slot, need.step) and not self._to_deliver(taker, need)

    async def obtain(self, need: Need, is_wanted: Callable[[], bool]) -> str | None:
        """Says why it could not, if so. A node that is only silent is waited for."""
        tries = 0
        while is_wanted() and self._is_open(need.slot):
            try:
                await self._obtain(need)
                return None
            except RotaError as error:
                tries += 1
                if tries >= _LEAST_TRIES and not self._may_come_back(need.slot.job.record):
                    return error.message
            await asyncio.sleep(_AGAIN_S)
        return "its slot has ended"

    def complete(self, run: slots.Run, need: Need) -> slots.Run:
        """With its changes, or with why it must not start."""
        slot = need.slot
        if not self._is_open(slot):
            return run
        taker = self._caught_up(need)
        directory = taker.directory
        if need.inputs_step != _NO_STEP and (why := directory.blockage()):
            run = replace(run, trouble=why)
        elif path := directory.conflict(need.inputs_step):
            why = (
                f"a call has changed {shown(path)} without seeing another version of it, so neither is "
                "what its inputs would have left in one directory; give each call its own file"
            )
            run = replace(run, trouble=why)
        if _is_in_place(slot):
            return run
        key = slot.record.id
        changes, taker.cursors[key] = directory.changes(
            taker.cursors.get(key), need.step, key, slot.record.received
        )
        return replace(run, changes=changes) if changes else run

    def _is_open(self, slot: LiveSlot) -> bool:
        return self._writer.cluster.slots.get(slot.record.id) is slot

    def _taker(self, job: LiveJob) -> _Taker | None:
        record = job.record
        if self._upstream.get(record.id) is not record.upstream:
            self.forget(record.id)
            if taker := self._new_taker(record):
                self._takers[record.id] = taker
            self._upstream[record.id] = record.upstream
        return self._takers.get(record.id)

    def _new_taker(self, job: Job) -> _Taker | None:
        jobs = self._with_upstream(job)
        sources = [each.id for each in jobs if each.policy.constraints.snapshot_bytes is not None]
        if not sources or job.policy.constraints.forked:
            return None
        spec = self._writer.store.payloads.spec(job.id)
        taker = _Taker(CallDirectory(self._writer, job.id, job.owner, spec, sources, self._arrival_of))
        for each in jobs:
            if each.had_directory:
                taker.note_ending(each.id, 0, in_place=not each.policy.constraints.frozen)
        return taker

    def _with_upstream(self, job: Job) -> list[Job]:
        return [job_queries.find(self._writer, key) for key in sorted({job.id, *job.upstream})]

    def _arrival_of(self, row: int) -> Arrival:
        return self._arrivals.get(row, Arrival())

    def _caught_up(self, need: Need) -> _Taker:
        taker = self._taker(need.slot.job)
        assert taker
        taker.directory.catch_up()
        return taker

    def _must_gather(self, taker: _Taker, slot: LiveSlot, step: int) -> bool:
        if _is_in_place(slot):
            return False
        unseen = [taker.in_place] if _has_directory(slot) else [taker.in_place, taker.through_links]
        return any(steps and steps[0] <= step for steps in unseen)

    def _to_deliver(self, taker: _Taker, need: Need) -> list[int]:
        slot = need.slot
        reads_there = _is_in_place(slot) or (_has_directory(slot) and taker.directory.touches_left_out)
        return taker.directory.undelivered(need.step) if reads_there else []

    def _may_come_back(self, job: Job) -> bool:
        cluster = self._writer.cluster
        silent = (cluster.nodes[name].record.info.site for name in cluster.silent_until)
        return any(map(job.policy.constraints.origin.seen_from, silent))

    async def _obtain(self, need: Need) -> None:
        taker = self._caught_up(need)
        await self._deliver(self._to_deliver(taker, need))
        async with taker.gathering:
            if not self._must_gather(taker, need.slot, need.step):
                return
            job = need.slot.job.record
            if await self._directories.node_with(job):
                begun = self._writer.cluster.steps
                await self._deliver(taker.directory.undelivered(begun))  # or it would bring former versions
                async with self._delivery.leased(job):
                    await self._gather(job, taker.directory)
                taker.forget_before(begun)
            elif self._must_gather(taker, need.slot, need.inputs_step):
                if self._may_come_back(job) or self._has_run_there_since_snapshot(job):
                    raise RefusedError(
                        "its inputs may have written in the submit directory itself, and no connected node "
                        "has that; `rota retry` there takes a new snapshot"
                    )
                taker.forget_before(self._writer.cluster.steps)

    def _has_run_there_since_snapshot(self, job: Job) -> bool:
        """A node that has been removed may have had the directory."""
        nodes = self._writer.cluster.nodes
        snapshot_at = self._writer.store.payloads.spec(job.id).snapshot_at
        for each in self._with_upstream(job):
            origin = each.policy.constraints.origin
            for stretch in self._writer.store.history.latest(each.id) if each.had_directory else ():
                if (stretch.ended_at or 0) < snapshot_at:
                    break
                if stretch.node not in nodes or origin.seen_from(nodes[stretch.node].record.info.site):
                    return True
        return False

    async def _deliver(self, jobs: list[int]) -> None:
        for key in jobs:
            if trouble := await self._delivery.deliver(job_queries.find(self._writer, key)):
                raise RefusedError(f"what calls of job {key} wrote is not in the submit directory: {trouble}")

    async def _gather(self, job: Job, directory: CallDirectory) -> None:
        writer = self._writer
        node = await self._directories.node_with(job)
        if not node:
            raise RefusedError("the node that has the submit directory has gone")
        spec = writer.store.payloads.spec(job.id)
        sources = (os.path.normpath(os.path.join(spec.cwd, path)) for path in spec.send)
        directory.catch_up()
        assert directory.snapshot
        task = Gather(
            job.id,
            spec.cwd,
            directory.snapshot.manifest,
            sent=[os.path.basename(path) for path in sources if not archives.is_under(path, spec.cwd)],
            since=min(each.started_at or each.submitted_at for each in self._with_upstream(job)),
            until=float("inf"),
            only_left_out=False,
            is_frozen=job.policy.constraints.frozen,
            as_links=False,
            changes=directory.versions(),
        )
        done = await self._node_requests.start(node, job.owner, task)
        if not done.gathered:
            why = (done.trouble or "")[:1_000]
            raise RefusedError(f"{node.record.name} could not read what its inputs wrote: {why}")
        if entries := layers.entries_in(writer, job.owner, done.gathered.manifest):
            await writer.commit(partial(self._store_gathered, job, entries))

    def _store_gathered(self, job: Job, entries: list[Entry], now: Now) -> None:
        task_files.add_changes(self._writer, job, entries, now.wall, is_gathered=True)


def _has_directory(slot: LiveSlot) -> bool:
    return slot.job.record.policy.constraints.origin.seen_from(slot.node.record.info.site)


def _is_in_place(slot: LiveSlot) -> bool:
    constraints = slot.job.record.policy.constraints
    return constraints.snapshot_bytes is None or constraints.in_place(slot.node.record.info.site)
