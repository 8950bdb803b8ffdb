"""Making one pool's engine agree with the records: list, commit what was seen, terminate, launch.

The steps are taken one after another, each call on a thread, so a slow engine delays only its own pool. Nothing is
remembered here that a restart would miss. A batch system is listed seldom, so its agents bring the prompt news, and
its machines are terminated by the ids that their launches gave.
"""

import asyncio
import contextlib
import logging
import math
import sys
import time
from dataclasses import replace
from functools import partial
from typing import cast

from rota.core import queries
from rota.core.inputs.autoscaler import (
    LaunchAnswered,
    LaunchFoundFull,
    LaunchMachine,
    LongestLifeLearnt,
    MachinesListed,
    PoolTroubleSeen,
    StopMachine,
    StraysListed,
    TerminationAnswered,
    TypesDescribed,
)
from rota.core.state.clock import Now
from rota.core.state.pools import LivePool
from rota.errors import RefusedError, RotaError
from rota.host import time_scale
from rota.model.cluster.clouds import Blame
from rota.model.cluster.pools import COMING, Machine, Phase, PoolSpec, Sighting, Stage
from rota.pools import kinds
from rota.pools.contract import (
    BatchSystemEngine,
    CloudEngine,
    Engine,
    LaunchRefusedError,
    Place,
    PoolFullError,
)
from rota.pools.threads import in_thread
from rota.server.autoscaler import launch_orders
from rota.server.service import Service

log = logging.getLogger(__name__)
_SOONEST_S = 0.5  # between listings
_LATEST_S = 30
_EMPTY_S = 300  # the same, for a pool that has no machine
_SETTLING_S = 2  # for news to show in a batch system's listing
_TERMINATE_AGAIN_S = 10
_LAUNCHING_S = 5  # before the next listing
_LIMITS_HOLD_S = 3_600  # a site's, once they are learnt
_AT_ONCE = 8  # calls to a cloud


async def try_out(service: Service, spec: PoolSpec) -> None:
    """Refuse a new pool whose machines its batch system would never take."""
    if spec.name in service.writer.cluster.pools or not spec.is_batch:
        return
    await in_thread(cast(BatchSystemEngine, kinds.engine(_place_of(service, spec))).try_out)


def _place_of(service: Service, spec: PoolSpec) -> Place:
    rota = (sys.executable, "-P", "-m", "rota")
    return Place(spec, service.prefix_of(spec.name), service.home.path / "pools" / spec.name, rota)


class PoolDriver:
    def __init__(self, service: Service, spec: PoolSpec) -> None:
        self.spec = spec
        self._service = service
        self._writer = service.writer
        self._prefix = service.prefix_of(spec.name)
        directory = _place_of(service, spec).directory
        directory.parent.mkdir(mode=0o700, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        self._engine = self._connect()
        self._terminated_at: dict[str, float] = {}  # by name
        self._known: dict[int, object] = {}  # each machine's stage, and whether its agent is connected
        self._changed_at = time.monotonic()  # when that last changed
        self._unlisted_news_at: float | None = None  # when it first did since the last listing
        self._woken = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def serves(self, spec: PoolSpec) -> bool:
        """It takes up new settings by itself, between two calls, so that none is cut short."""
        if spec != self.spec or self._pool.record.awaits_time_limit:
            self._woken.set()
        return not spec.is_standing

    def nudge(self) -> None:
        """The records may have changed. A machine whose agent has fallen silent has probably ended."""
        nodes = self._writer.cluster.nodes
        known: dict[int, object] = {
            key: (machine.stage, machine.name in nodes and nodes[machine.name].connected)
            for key, machine in self._pool.machines.items()
        }
        if known != self._known or (self._pool.strays is None and not self._pool.trouble):
            self._known = known
            self._changed_at = time.monotonic()
            self._unlisted_news_at = self._unlisted_news_at or self._changed_at
            self._woken.set()

    def close(self) -> None:
        self._task.cancel()
        self._disconnect()

    def _connect(self) -> Engine:
        self._limit_learnt_at = 0.0
        return kinds.engine(_place_of(self._service, self.spec))

    def _disconnect(self) -> None:
        getattr(self._engine, "close", lambda: None)()

    @property
    def _pool(self) -> LivePool:
        return self._writer.cluster.pools[self.spec.name]

    @property
    def _batch_system(self) -> BatchSystemEngine | None:
        return cast(BatchSystemEngine, self._engine) if self.spec.is_batch else None

    async def _run(self) -> None:
        while True:
            self._woken.clear()
            started = time.monotonic()
            await self._reconcile()
            self._service.rescale.set()
            pause_s = self._pause_s()
            if not self._has_planned():
                await asyncio.sleep(started + _SOONEST_S / 5 - time.monotonic())
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), pause_s)

    async def _reconcile(self) -> None:
        doing = "list its machines"
        try:
            if self.spec != self._pool.record.spec:
                self._disconnect()
                self.spec = self._pool.record.spec
                self._engine = self._connect()
            await self._learn_time_limit()
            unwanted = [] if self._is_too_soon_to_list() else await self._observe()
            await self._terminate([*self._stopping_jobs(), *unwanted])
            doing = "learn the sizes of its instance types"
            await self._describe()
            doing = "start machines"
            await self._launch()
        except Exception as error:
            said = f"cannot {doing}: {error}" if isinstance(error, RotaError) else f"failed: {error!r}"
            if said != self._pool.trouble:
                log.error("pool %s: %s", self.spec.name, said, exc_info=not isinstance(error, RotaError))
            self._writer.apply(PoolTroubleSeen(self.spec.name, said[:1_000]))

    def _pause_s(self) -> float:
        """Engines are shared, so they are asked less often the longer that nothing has changed."""
        pool = self._pool
        latest_s = _LATEST_S if pool.machines or pool.trouble or pool.strays else _EMPTY_S
        unchanged_s = time.monotonic() - self._changed_at
        return max(min(unchanged_s / 5, latest_s), _SOONEST_S)

    def _has_planned(self) -> bool:
        return not self._pool.trouble and any(m.stage is Stage.PLANNED for m in self._pool.machines.values())

    def _is_too_soon_to_list(self) -> bool:
        """A batch system's listing would be spent on the moment before the news."""
        if not self._batch_system or self._pool.strays is None or self._pool.trouble:
            return False
        news_at = self._unlisted_news_at
        return news_at is not None and time.monotonic() < news_at + time_scale.pause(_SETTLING_S)

    def _stopping_jobs(self) -> list[Sighting]:
        """Those of a batch system, listed yet or not. An outdated one's id may be that of another cluster."""
        if not self._batch_system:
            return []
        return [
            Sighting(f"{self._prefix}{machine.listed_as}", machine.engine_id, Phase.RUNNING)
            for machine in self._pool.machines.values()
            if machine.stage is Stage.STOPPING and machine.engine_id and not machine.outdated
        ]

    async def _observe(self) -> list[Sighting]:
        """Gives the machines that should not be there."""
        listed_at = time.time()
        self._unlisted_news_at = None
        listing = await in_thread(self._engine.list)
        if self._batch_system:
            listed_at = self._batch_system.listed_at
        seen = {key: sighting for sighting in listing if (key := self._id_of(sighting.name)) is not None}
        last_words: dict[int, str] = {}
        for machine in queries.missing_machines(self._writer.cluster, self._pool, seen, listed_at):
            if machine.listed_as not in last_words:  # they can be read only once
                last_words[machine.listed_as] = await self._why_missing(machine)
            last_words[machine.id] = last_words[machine.listed_as]
        listed = MachinesListed(self.spec.name, seen, last_words, listed_at)
        await self._writer.commit(lambda now: self._writer.apply(listed))

        present = {key: sighting for key, sighting in seen.items() if not sighting.gone}
        names = {sighting.name for sighting in present.values()}
        known = self._pool.machines
        if not self.spec.cloud:
            for name in (self._pool.strays or set()) - names:  # to tidy up after those that have gone
                await self._last_words(name)
        strays = {sighting.name for key, sighting in present.items() if key not in known}
        self._writer.apply(StraysListed(self.spec.name, strays))
        return [
            sighting
            for key, sighting in present.items()
            if key not in known or known[key].stage is Stage.STOPPING
        ]

    async def _why_missing(self, machine: Machine) -> str:
        # A cloud leaves nothing to tidy up, and may end a thousand at once.
        if machine.shape and not machine.failure and machine.stage not in COMING:
            return ""
        if words := await self._last_words(f"{self._prefix}{machine.listed_as}"):
            return words
        tls_port = self._service.tls_port
        if tls_port and machine.reached is Stage.BOOTING and not machine.message:
            return f"it was to reach the server at {tls_port.address('')}"
        return ""

    async def _learn_time_limit(self) -> None:
        """Again after a failure, which a lowered limit may have caused."""
        record = self._pool.record
        is_stale = self._limit_learnt_at < max(record.failed_at, time.time() - _LIMITS_HOLD_S)
        is_in_use = bool(self._pool.machines) or not record.spec.on_request  # jobs leave many pools behind
        is_due = record.awaits_time_limit or (is_stale and is_in_use)
        if not (self._batch_system and is_due):
            return
        self._limit_learnt_at = time.time()
        try:
            longest_s = await in_thread(self._batch_system.learn_longest_life_s)
        except RotaError as error:  # a launch then shows whether the site takes what is asked
            log.warning("pool %s cannot learn the site's time limit: %s", self.spec.name, error)
            longest_s = record.longest_s or math.inf
        learnt = LongestLifeLearnt(self.spec.name, longest_s if math.isfinite(longest_s) else 0)

        def learn(now: Now) -> None:
            if self.spec == self._pool.record.spec:
                self._writer.apply(learnt)

        if learnt.longest_s != record.longest_s:
            await self._writer.commit(learn)

    async def _describe(self) -> None:
        if names := queries.undescribed_types(self._pool.record):
            found = await in_thread(partial(cast(CloudEngine, self._engine).describe, names))

            def learn(now: Now) -> None:
                if self.spec == self._pool.record.spec:
                    self._writer.apply(TypesDescribed(self.spec.name, found))

            await self._writer.commit(learn)

    async def _last_words(self, name: str) -> str:
        try:
            return await in_thread(lambda: self._engine.last_words(name))
        except (RotaError, OSError) as error:
            log.warning("pool %s cannot tidy up after %s: %s", self.spec.name, name, error)
            return ""

    async def _terminate(self, unwanted: list[Sighting]) -> None:
        long_ago = time.monotonic() - time_scale.pause(_TERMINATE_AGAIN_S)
        width = _AT_ONCE if self.spec.cloud else 1
        self._terminated_at = {name: at for name, at in self._terminated_at.items() if at > long_ago}
        due = list({each.name: each for each in unwanted if each.name not in self._terminated_at}.values())
        for first in range(0, len(due), width):
            await asyncio.gather(*map(self._terminate_one, due[first : first + width]))

    async def _terminate_one(self, sighting: Sighting) -> None:
        self._terminated_at[sighting.name] = time.monotonic()
        because = None
        try:
            await in_thread(partial(self._engine.terminate, sighting))
        except RotaError as error:
            log.warning("pool %s cannot terminate %s: %s", self.spec.name, sighting.name, error)
            because = str(error)[:1_000]
        machine = self._pool.machines.get(self._id_of(sighting.name) or 0)
        if machine and (self._batch_system or machine.cannot_stop != because):
            await self._writer.commit(partial(self._cannot_stop, machine.id, because))

    def _cannot_stop(self, key: int, because: str | None, now: Now) -> None:
        if key in self._pool.machines:
            self._writer.apply(TerminationAnswered(self.spec.name, key, because))

    async def _launch(self) -> None:
        for machine in queries.machines_in_doubt(self._pool):
            await self._service.open_port()
            if not await self._launch_one(machine, again=True):
                return
        deadline = time.monotonic() + _LAUNCHING_S
        width = 1  # until the engine has taken one
        while time.monotonic() < deadline and self._has_planned():
            await self._learn_time_limit()
            await self._service.open_port()
            asked = await self._writer.commit(partial(self._ask, width))
            if not asked or not all(await asyncio.gather(*map(self._launch_one, asked))):
                return
            width = _AT_ONCE if self.spec.cloud else 1

    async def _launch_one(self, machine: Machine, *, again: bool = False) -> bool:
        """Says whether the engine has taken it."""
        together = self._pool.together_with(machine) if machine.allocation else []
        others = (launch_orders.order(self._service, self.spec, each) for each in together[1:])
        order = replace(launch_orders.order(self._service, self.spec, machine), others=tuple(others))
        answer: LaunchAnswered | LaunchFoundFull
        try:
            engine_id = await in_thread(partial(self._engine.launch, order))
            answer = LaunchAnswered(machine.pool, machine.id, "", None, again, engine_id)
        except RotaError as error:
            answer = self._answer_for(error, machine, again)
            if isinstance(error, RefusedError) and not machine.shape:
                await self._last_words(order.name)

        def answered(now: Now) -> None:
            if machine.id in self._pool.machines:
                self._writer.apply(answer)

        await self._writer.commit(answered)
        return not answer.message

    def _answer_for(
        self, error: RotaError, machine: Machine, again: bool
    ) -> LaunchAnswered | LaunchFoundFull:
        if isinstance(error, PoolFullError):
            if not self._pool.full:
                log.info("pool %s is full: %s", self.spec.name, error)
            return LaunchFoundFull(machine.pool, machine.id, str(error), again)
        log.warning("pool %s could not launch %s%s: %s", self.spec.name, self._prefix, machine.id, error)
        refused = None
        if isinstance(error, RefusedError):
            refused = error.blame if isinstance(error, LaunchRefusedError) else Blame.POOL
        return LaunchAnswered(machine.pool, machine.id, str(error), refused, again)

    def _ask(self, most: int, now: Now) -> list[Machine]:
        """Put on record that so many planned machines or allocations are asked for, and make their tokens good."""
        if self.spec != self._pool.record.spec:
            return []
        asked: list[Machine] = []
        for job in self._pool.engine_jobs():
            machine = job[0]
            if len(asked) == most:
                break
            if machine.stage is not Stage.PLANNED:
                continue
            is_taken = any(self._service.auth.is_taken(each.name) for each in job)
            if is_taken or queries.is_overtaken(self._pool, machine):
                self._writer.apply(StopMachine(machine.pool, machine.id))
            else:
                asked.append(self._writer.apply(LaunchMachine(machine.pool, machine.id)))
                for each in job:
                    launch_orders.issue(self._service, self.spec, each)
        return asked

    def _id_of(self, name: str) -> int | None:
        number = name.removeprefix(self._prefix)
        return int(number) if number != name and number.isascii() and number.isdigit() else None
