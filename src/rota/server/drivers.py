"""Making one pool's engine agree with the records: list, commit what was seen, terminate, launch.

The calls are made one after another, each on a thread, so a listing never races a launch and a slow engine delays
only its own pool. Nothing is remembered here that a restart would miss.
"""

import asyncio
import contextlib
import hashlib
import logging
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from rota.core import machines, pools
from rota.core.state import LivePool, Now
from rota.errors import RefusedError, RotaError
from rota.model.pools import Machine, PoolSpec, Sighting, Stage
from rota.pools import kinds
from rota.pools.contract import Engine, Order, Place
from rota.pools.threads import on_own_thread
from rota.server.service import Service
from rota.store.credentials import Credential
from rota.wire.addresses import encode_token

T = TypeVar("T")
log = logging.getLogger(__name__)
_SOONEST_S, _LATEST_S, _EMPTY_S = 0.5, 30, 300  # between listings
_TERMINATE_AGAIN_S = 10
_LAUNCHING_S = 5  # before the next listing


class Driver:
    def __init__(self, service: Service, spec: PoolSpec) -> None:
        self.spec, self._service, self._writer = spec, service, service.writer
        own = hashlib.sha256(f"{service.cluster_id} {spec.name}".encode()).hexdigest()[:10]
        self._prefix, directory = f"rota-{own}-", service.home.path / "pools" / spec.name
        directory.parent.mkdir(mode=0o700, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory, self._engine = directory, self._connect(directory)
        self._terminated_at: dict[str, float] = {}
        self._strays: set[str] = set()
        self._changed_at, self._known = time.monotonic(), dict[int, object]()
        self._woken = asyncio.Event()
        self._task = asyncio.create_task(self._keep())

    def serves(self, spec: PoolSpec) -> bool:
        """It takes up new settings by itself, between two calls, so that none is cut short."""
        if spec != self.spec:
            self._woken.set()
        return not spec.is_standing

    def nudge(self) -> None:
        """The records may have changed. A machine whose agent has fallen silent has probably ended."""
        nodes = self._writer.cluster.nodes
        known: dict[int, object] = {
            key: (machine.stage, machine.name in nodes and nodes[machine.name].connected)
            for key, machine in self._pool.machines.items()
        }
        if known != self._known:
            self._known, self._changed_at = known, time.monotonic()
            self._woken.set()

    def close(self) -> None:
        self._task.cancel()
        self._disconnect()

    def _connect(self, directory: Path) -> Engine:
        return kinds.engine(Place(self.spec, self._prefix, directory, (sys.executable, "-P", "-m", "rota")))

    def _disconnect(self) -> None:
        getattr(self._engine, "close", lambda: None)()

    @property
    def _pool(self) -> LivePool:
        return self._writer.cluster.pools[self.spec.name]

    async def _keep(self) -> None:
        while True:
            self._woken.clear()
            started = time.monotonic()
            try:
                if self.spec != (spec := self._pool.record.spec):
                    self._disconnect()
                    self.spec = spec
                    self._engine = self._connect(self._directory)
                await self._terminate(await self._observe())
                await self._launch()
            except Exception as error:
                said = (
                    f"cannot list its machines: {error}"
                    if isinstance(error, RotaError)
                    else f"failed: {error!r}"
                )
                if said != self._pool.trouble:
                    log.error("pool %s: %s", self.spec.name, said, exc_info=not isinstance(error, RotaError))
                self._pool.trouble = said[:1_000]
            self._service.rescale.set()
            # Engines are shared, so they are asked less often the longer that nothing has changed.
            latest_s = _LATEST_S if self._pool.machines or self._pool.trouble or self._strays else _EMPTY_S
            pause_s = min((time.monotonic() - self._changed_at) / 5, latest_s)
            if not self._has_planned():
                await asyncio.sleep(started + _SOONEST_S / 5 - time.monotonic())
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), max(pause_s, _SOONEST_S))

    def _has_planned(self) -> bool:
        return not self._pool.trouble and any(m.stage is Stage.PLANNED for m in self._pool.machines.values())

    async def _observe(self) -> list[Sighting]:
        """Gives the machines that should not be there."""
        listed_at, listing = time.time(), await _in_thread(self._engine.list)
        seen = {key: sighting for sighting in listing if (key := self._id_of(sighting.name)) is not None}
        last_words = {}
        for machine in machines.missing(self._writer.cluster, self._pool, seen, listed_at):
            last_words[machine.id] = await self._last_words(f"{self._prefix}{machine.id}") or self._hint(
                machine
            )
        await self._writer.commit(
            lambda now: machines.observe(self._writer.cluster, self._pool, seen, last_words, listed_at, now)
        )
        names, known = {sighting.name for sighting in listing}, self._pool.machines
        for name in self._strays - names:
            await self._last_words(name)
        self._strays = {sighting.name for key, sighting in seen.items() if key not in known}
        self._terminated_at = {name: at for name, at in self._terminated_at.items() if name in names}
        return [s for key, s in seen.items() if key not in known or known[key].stage is Stage.STOPPING]

    def _hint(self, machine: Machine) -> str:
        network = self._service.network
        ran = machine.reached is Stage.BOOTING and not machine.message
        return f"it was to reach the server at {network.address('')}" if network and ran else ""

    async def _last_words(self, name: str) -> str:
        try:
            return await _in_thread(lambda: self._engine.last_words(name))
        except (RotaError, OSError) as error:
            log.warning("pool %s cannot tidy up after %s: %s", self.spec.name, name, error)
            return ""

    async def _terminate(self, unwanted: list[Sighting]) -> None:
        for sighting in unwanted:
            if (
                time.monotonic() - self._terminated_at.get(sighting.name, -_TERMINATE_AGAIN_S)
                >= _TERMINATE_AGAIN_S
            ):
                self._terminated_at[sighting.name] = time.monotonic()
                try:
                    await _in_thread(partial(self._engine.terminate, sighting))
                except RotaError as error:
                    log.warning("pool %s cannot terminate %s: %s", self.spec.name, sighting.name, error)
                    await self._writer.commit(partial(self._cannot_stop, sighting.name, str(error)[:1_000]))

    def _cannot_stop(self, name: str, because: str, now: Now) -> None:
        if machine := self._pool.machines.get(self._id_of(name) or 0):
            machines.change(self._writer.cluster, machine, cannot_stop=because)

    async def _launch(self) -> None:
        deadline = time.monotonic() + _LAUNCHING_S
        while time.monotonic() < deadline and self._has_planned():
            await self._service.open_port()
            if not (asked := await self._writer.commit(self._ask)):
                return
            key, order = asked
            try:
                await _in_thread(partial(self._engine.launch, order))
            except RotaError as error:
                log.warning("pool %s could not launch %s: %s", self.spec.name, order.name, error)
                if refused := isinstance(error, RefusedError):
                    await self._last_words(order.name)
                await self._writer.commit(partial(self._answered, key, str(error), refused))
                return
            await self._writer.commit(partial(self._answered, key, "", False))

    def _ask(self, now: Now) -> tuple[int, Order] | None:
        cluster, network = self._writer.cluster, self._service.network
        assert network
        if self.spec != self._pool.record.spec:
            return None
        for machine in [m for m in self._pool.machines.values() if m.stage is Stage.PLANNED]:
            # Either the pool has failed since this was planned, or a node has taken the name.
            if self._pool.record.failed_at > machine.created_at or self._service.auth.is_taken(machine.name):
                machines.stop(cluster, machine, now)
                continue
            machines.ask(cluster, machine, now)
            credential = Credential("join", pools.grant(cluster, self.spec, machine.id), machine.name)
            token = encode_token("join", network.address(self._service.auth.issue(credential)))
            return machine.id, Order(f"{self._prefix}{machine.id}", token, self._arguments(machine))
        return None

    def _answered(self, key: int, message: str, refused: bool, now: Now) -> None:
        if machine := self._pool.machines.get(key):
            machines.answered(self._writer.cluster, machine, message, now, refused=refused)

    def _arguments(self, machine: Machine) -> tuple[str, ...]:
        spec = self.spec
        words = ["agent", "-", f"--name={machine.name}", f"--cpus={spec.cpus}", f"--gpus={spec.gpus}"]
        words.append(f"--lease={self._writer.settings.lost_after_s:f}s")
        sizes = {"mem": spec.memory_bytes, "gpu-mem": spec.gpus and spec.gpu_memory_bytes}
        words += (f"--{name}={size}B" for name, size in sizes.items() if size)
        words += (f"--label={key}={value}".removesuffix("=") for key, value in spec.labels.items())
        return tuple(words)

    def _id_of(self, name: str) -> int | None:
        number = name.removeprefix(self._prefix)
        return int(number) if number != name and number.isascii() and number.isdigit() else None


async def _in_thread(call: Callable[[], T]) -> T:
    return await asyncio.wrap_future(on_own_thread(call))
