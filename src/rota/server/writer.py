"""The single writer: gather the changes that are waiting, run the core, commit, and only then act.

Whoever wants a change hands `commit` a function. It may read the core and the store, refuse by raising, write to
the store, and give the core inputs through `apply`. A round then does this:

1. In one transaction it runs every waiting function, has the core make one pass, and saves the core's events.
2. It hands the events to `on_commit`, which sends the agents their orders. They go first, since tasks wait for them.
3. It answers the callers, and wakes whoever watches a job or the nodes.

A round runs on the event loop without yielding. So no reader ever sees what is not committed, and
whatever arrives during one commit shares the next. If a commit fails, the core is ahead of the disk;
it is thrown away and read again.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from rota.core import queries
from rota.core.apply import apply
from rota.core.inputs import Input
from rota.core.inputs.cluster import Restore, SetTuning, Tick
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.tuning import Tuning
from rota.errors import RotaError
from rota.model.events import Event, JobChanged
from rota.server.ops import server_log
from rota.server.ops.counters import Counters
from rota.server.ops.disk_space import Disk
from rota.server.queries.event_feed import EventFeed
from rota.server.settings import Settings
from rota.store.db.database import NoSpaceError, StoreError
from rota.store.db.ids import IdFile, Ids
from rota.store.store import Store

T = TypeVar("T")
log = logging.getLogger(__name__)
_TICK = Tick()


def clock() -> Now:
    return Now(time.time(), time.monotonic())


@dataclass(slots=True)
class _Change:
    """A function that waits for the next round, and what has come of it."""

    run: Callable[[Now], Any]
    future: asyncio.Future[Any]
    answer: Any = None
    refusal: Exception | None = None


class Writer:
    def __init__(
        self, store: Store, disk: Disk, settings: Settings, account: str, id_file: IdFile | None = None
    ) -> None:
        self.store = store
        self.disk = disk
        self.settings = settings
        self._account = account
        self._id_file = id_file
        self.feed = EventFeed()
        self.counters = Counters()
        self.has_news = asyncio.Event()  # set when demand or the rules may have changed
        self.has_lookups = asyncio.Event()  # set when calls wait for the cache
        self.node_watchers: set[asyncio.Event] = set()  # set when a node's state may have changed
        self.undelivered_because: dict[int, str] = {}  # by job, after a node has tried or none could
        self.on_commit: Callable[[list[Event]], None] = lambda events: None
        self.on_reload: Callable[[], None] = lambda: None
        self.on_unsent: Callable[[], None] = lambda: None  # some of a commit's orders may not have left
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Change] = []
        self._watchers: dict[int, set[asyncio.Event]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._deadline: float | None = None
        self._now: Now | None = None  # of the round that is under way
        self.cluster = self._load()
        self._set_timer()

    def commit(self, change: Callable[[Now], T]) -> "asyncio.Future[T]":
        """Run `change` in the next round. If it raises a RotaError, it must have changed nothing."""
        if not self._waiting:
            self._loop.call_soon(self._round)
        future: asyncio.Future[T] = self._loop.create_future()
        self._waiting.append(_Change(change, future))
        return future

    def apply(self, input: Input[T]) -> T:
        """Change the core. Outside a round this is only for inputs of which nothing is stored."""
        return apply(self.cluster, input, self._now or clock())

    @contextlib.contextmanager
    def watch(self, job: int) -> Iterator[asyncio.Event]:
        """An event that is set after each commit that touches the job."""
        changed = asyncio.Event()
        self._watchers.setdefault(job, set()).add(changed)
        try:
            yield changed
        finally:
            self._watchers[job].remove(changed)
            if not self._watchers[job]:
                del self._watchers[job]

    def use_settings(self, settings: Settings) -> None:
        """Call this within a round."""
        self.settings = settings
        self.apply(SetTuning(_tuning(settings)))

    def wake_watchers(self) -> None:
        for watchers in self._watchers.values():
            for changed in watchers:
                changed.set()

    def _load(self) -> Cluster:
        records = self.store.records
        stored = records.last_ids()
        last = self._id_file.last(self.store.database, stored) if self._id_file else stored
        now = clock()
        cluster = Cluster(
            _tuning(self.settings),
            last_job=last.job,
            last_slot=last.slot,
            last_machine=last.machine,
            account=self._account,
        )
        restore = Restore(
            queues=records.queues(),
            users=records.users(),
            projects=records.projects(),
            nodes=records.nodes(),
            jobs=records.unfinished(),
            pools=self.store.machine_records.pools(),
            machines=self.store.machine_records.machines(),
            charges=self.store.machine_records.charges(queries.month_of(now.wall)),
            from_backup=last.slot > stored.slot,
        )
        apply(cluster, restore, now)
        return cluster

    def _round(self) -> None:
        changes = self._waiting
        self._waiting = []
        news = self.cluster.news
        node_news = self.cluster.node_news
        last_job = self.cluster.last_job
        try:
            events = self._run_and_save(changes)
        except Exception as error:
            self._reload_after(error)
            if isinstance(error, NoSpaceError) and self.disk.give_way(error):
                self._waiting[:0] = changes
                self._round()  # at once, before another program takes the space
                return
            events = []
            for change in changes:
                change.refusal = self.disk.refusal if isinstance(error, NoSpaceError) else error
        self._act_on(events, last_job)
        for change in changes:
            if change.future.cancelled():
                continue
            if change.refusal:
                change.future.set_exception(change.refusal)
            else:
                change.future.set_result(change.answer)
        self._set_timer()
        if self.cluster.news != news:
            self.has_news.set()
        if self.cluster.to_look_up:
            self.has_lookups.set()
        if self.cluster.node_news != node_news:
            for changed in self.node_watchers:
                changed.set()

    def _run_and_save(self, changes: list[_Change]) -> list[Event]:
        cluster = self.cluster
        now = self._now = clock()
        try:
            with self.store.database.transaction():
                for change in changes:
                    try:
                        change.refusal = None  # this may be its second try
                        change.answer = change.run(now)
                    except RotaError as refusal:
                        change.refusal = refusal
                events = apply(cluster, _TICK, now)
                self.store.records.save(events)
        finally:
            self._now = None
        if self._id_file:
            self._id_file.write(Ids(cluster.last_job, cluster.last_slot, cluster.last_machine))
        self.counters.committed(time.monotonic() - now.monotonic, events)
        self.disk.after_commit()
        return events

    def _reload_after(self, error: Exception) -> None:
        log.error("a commit failed: %s", error, exc_info=not isinstance(error, StoreError))
        self.counters.failed(error)
        self.cluster = self._load()
        self.on_reload()

    def _act_on(self, events: list[Event], last_job: int) -> None:
        """`last_job` is the newest before this commit."""
        try:
            self.on_commit(events)
            self.feed.note(self.cluster, events)
            server_log.note(self.cluster, last_job, events)
        except Exception:
            log.exception("acting on a commit failed")
            self.on_unsent()
        for event in events:
            if type(event) is JobChanged:
                for changed in self._watchers.get(event.job.id, ()):
                    changed.set()

    def _set_timer(self) -> None:
        deadline = queries.next_deadline(self.cluster)
        # A timer that fires too early costs one empty round; moving it would cost every round.
        if deadline is not None and (self._deadline is None or deadline < self._deadline):
            if self._timer:
                self._timer.cancel()
            self._deadline = deadline
            self._timer = self._loop.call_later(max(deadline - time.monotonic(), 0.001), self._deadline_came)

    def _deadline_came(self) -> None:
        self._deadline = None
        self._round()


def _tuning(settings: Settings) -> Tuning:
    settable = Tuning.__dataclass_fields__.keys() & Settings.__dataclass_fields__.keys()
    return Tuning(**{name: getattr(settings, name) for name in settable})
