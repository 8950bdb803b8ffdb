"""Following an HTCondor pool whose jobs are some clouds' demand: look, commit what was seen, drain, hold."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from rota.core import queries
from rota.core.inputs.autoscaler import (
    CondorDenied,
    CondorQueueFailed,
    CondorQueueRead,
    ForgetCondor,
    TakeCondorHolds,
)
from rota.core.state.clock import Now
from rota.core.state.pools import LivePool
from rota.errors import RotaError
from rota.model.cluster.clouds import Condor, PerCloud
from rota.model.cluster.demand import Load, Need, QueueDemand
from rota.model.cluster.pools import Stage
from rota.pools.condor_demand.condor_queue import CondorQueue
from rota.pools.condor_demand.condor_startd import aliases
from rota.pools.threads import in_thread
from rota.server.service import Service

log = logging.getLogger(__name__)
_LEAST_PAUSE_S = 3
_MOST_PAUSE_S = 60
_DRAIN_AGAIN_S = 60


class CondorDriver:
    def __init__(self, service: Service, condor: Condor) -> None:
        self._service = service
        self._writer = service.writer
        self._condor = condor
        self._queue = CondorQueue(condor)
        self._drained_at: dict[str, float] = {}
        self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        self._task.cancel()
        self._writer.apply(ForgetCondor(self._condor))

    @property
    def _pools(self) -> list[LivePool]:
        return queries.pools_of_condor(self._writer.cluster, self._condor)

    async def _run(self) -> None:
        while True:
            started = time.monotonic()
            try:
                self._writer.apply(CondorDenied(self._condor, None))
                await self._drain()
                for need, because in self._writer.apply(TakeCondorHolds(self._condor)):
                    await self._try(partial(self._queue.hold, need.jobs, f"rota: {because}"), "hold jobs")
                queue_demand = await in_thread(self._queue.queue_demand)
                await self._writer.commit(partial(self._observe, queue_demand))
            except Exception as error:
                if not any(pool.blind for pool in self._pools):
                    log.error(
                        "cannot read HTCondor's queue: %s", error, exc_info=not isinstance(error, RotaError)
                    )
                self._writer.apply(CondorQueueFailed(self._condor, str(error)[:1_000]))
            self._service.rescale.set()
            # A large queue is dear for its schedd to list.
            await asyncio.sleep(min(max(_LEAST_PAUSE_S, 4 * (time.monotonic() - started)), _MOST_PAUSE_S))

    def _observe(self, queue_demand: QueueDemand, now: Now) -> None:
        loads: dict[int, Load] = {}  # by machine
        names: dict[str, list[str]] = {}  # of pools, by each name that a job may use for them
        for pool in self._pools:
            spec = pool.record.spec
            for alias in set(aliases(spec)):
                names.setdefault(alias, []).append(spec.name)
            prefix = self._service.prefix_of(spec.name)
            for key in pool.machines:
                if load := queue_demand.loads.get(f"{prefix}{key}"):
                    loads[key] = load
        needs = [_with_pools_names(need, names) for need in queue_demand.needs]
        self._writer.apply(CondorQueueRead(self._condor, needs, loads))

    async def _drain(self) -> None:
        draining = [
            f"{self._service.prefix_of(machine.pool)}{machine.id}"
            for pool in self._pools
            for machine in pool.machines.values()
            if machine.stage is Stage.DRAINING
        ]
        long_ago = time.monotonic() - _DRAIN_AGAIN_S
        self._drained_at = {name: at for name, at in self._drained_at.items() if at > long_ago}
        for name in draining:
            if name not in self._drained_at and await self._try(
                partial(self._queue.drain, name), f"drain {name}"
            ):
                self._drained_at[name] = time.monotonic()

    async def _try(self, call: Callable[[], None], what: str) -> bool:
        """A missing permission must not keep the queue from being read."""
        try:
            await in_thread(call)
        except RotaError as error:
            said = f"cannot {what} in HTCondor: {error}"[:1_000]
            log.warning("%s", said)
            self._writer.apply(CondorDenied(self._condor, said))
            return False
        return True


def _with_pools_names(need: Need, names: dict[str, list[str]]) -> Need:
    """A job names a cloud in any letter case, or by its endpoint's host."""

    def renamed(values: PerCloud) -> PerCloud:
        return tuple((name, value) for key, value in values for name in names.get(key.lower(), [key]))

    constraints = need.policy.constraints
    cloud_options = need.policy.constraints.cloud_options
    clouds = tuple(name for key in cloud_options.clouds for name in names.get(key.lower(), [key]))
    cloud_options = replace(
        cloud_options,
        images=renamed(cloud_options.images),
        instance_types=renamed(cloud_options.instance_types),
        clouds=clouds,
    )
    constraints = replace(constraints, cloud_options=cloud_options)
    return replace(need, policy=replace(need.policy, constraints=constraints))
