"""Running the autoscaler: whenever demand may have changed, and once a second while there is a pool."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rota.core import queries
from rota.core.inputs.autoscaler import PausePool, PutPool, RemovePool, RestoreMachines, Scale
from rota.core.state.clock import Now
from rota.errors import RefusedError, RotaError
from rota.model.cluster.clouds import Condor
from rota.model.cluster.pools import PoolSpec, Stage
from rota.server.service import Service
from rota.server.writer import Writer

if TYPE_CHECKING:
    from rota.server.autoscaler.condor_driver import CondorDriver
    from rota.server.autoscaler.pool_driver import PoolDriver
    from rota.server.autoscaler.ssh_pool_driver import SshPoolDriver

log = logging.getLogger(__name__)
_WHERE_MACHINES_ARE = (
    "cluster",
    "schedd",
    "kubeconfig",
    "context",
    "namespace",
    "address",
    "endpoint_url",
    "region",
    "profile",
    "list",
    "terminate",
)
_Drivers = dict[str, "PoolDriver | SshPoolDriver"]  # by pool
_RECONNECTING_S = 3  # after a restart, before silent nodes' work counts as demand


def apply_file(writer: Writer, specs: Mapping[str, PoolSpec], now: Now) -> None:
    """Make these the pools that come from rota.toml. If one is refused, nothing changes."""
    cluster = writer.cluster
    for spec in specs.values():
        check(writer, spec)
    for name, pool in cluster.pools.items():
        if pool.record.in_file and name not in specs:
            writer.apply(RemovePool(name))
    for spec in specs.values():
        put(writer, spec, in_file=True)


def put(writer: Writer, spec: PoolSpec, *, in_file: bool) -> None:
    writer.apply(PutPool(spec, in_file))
    if writer.store.damage.mend("pool", spec.name):
        own = [machine for machine in writer.store.machine_records.machines() if machine.pool == spec.name]
        writer.apply(RestoreMachines(spec.name, own))
        if in_file:  # so nobody has asked for this, and it may have been paused
            writer.apply(PausePool(spec.name))
            log.warning("pool %s is made anew from rota.toml, and is paused", spec.name)


def check(writer: Writer, spec: PoolSpec) -> None:
    """Refuse settings with which a pool could no longer find the machines that it has."""
    queries.check_pool(writer.cluster, spec)
    known = writer.cluster.pools.get(spec.name)
    if not known:
        return
    was = known.record.spec
    has_live_machines = any(machine.stage is not Stage.STOPPING for machine in known.machines.values())
    changed = []
    if was.kind != spec.kind and (known.machines or queries.nodes_of_pool(writer.cluster, known)):
        changed = ["kind"]
    elif has_live_machines and not known.trouble:  # with trouble, the old settings may be what is wrong
        changed = [key for key in _WHERE_MACHINES_ARE if was.options.get(key) != spec.options.get(key)]
        if bool(was.demand) != bool(spec.demand):
            changed.append("demand")
    if changed:
        raise RefusedError(
            f"pool {spec.name} still has machines, which it would lose track of with another {changed[0]}",
            "give the new pool another name, and remove this one",
        )


async def run(service: Service) -> None:
    writer = service.writer
    drivers: _Drivers = {}
    condor_drivers: dict[Condor, CondorDriver] = {}
    try:
        await _until_reconnected(service, drivers)
        while True:
            service.rescale.clear()
            started = time.monotonic()
            try:
                if writer.cluster.pools and not service.going_down:
                    await writer.commit(lambda now: writer.apply(Scale()))
                await _match_drivers(service, drivers)
                _match_condor_drivers(service, condor_drivers)
            except Exception as error:
                log.error("the autoscaler failed: %s", error, exc_info=not isinstance(error, RotaError))
            # However much waits, deciding takes at most a tenth of the server's time.
            await asyncio.sleep(max(0.02, min(9 * (time.monotonic() - started), 10)))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(service.rescale.wait(), 1 if writer.cluster.pools else None)
    finally:
        for driver in drivers.values():
            driver.close()
        for condor_driver in condor_drivers.values():
            condor_driver.close()


async def _until_reconnected(service: Service, drivers: _Drivers) -> None:
    if service.writer.cluster.pools:
        with contextlib.suppress(RotaError, OSError):  # the loop tries again, and reports it
            await _match_drivers(service, drivers)
        deadline = time.monotonic() + _RECONNECTING_S
        while service.writer.cluster.silent_until and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await service.until_agent_joined()


async def _match_drivers(service: Service, drivers: _Drivers) -> None:
    """One driver for each pool."""
    specs = {name: pool.record.spec for name, pool in service.writer.cluster.pools.items()}
    for name, driver in list(drivers.items()):
        if name not in specs or not driver.serves(specs[name]):
            drivers.pop(name).close()
    for name, spec in specs.items():
        if name not in drivers:
            from rota.server.autoscaler.pool_driver import PoolDriver
            from rota.server.autoscaler.ssh_pool_driver import SshPoolDriver

            drivers[name] = (SshPoolDriver if spec.is_standing else PoolDriver)(service, spec)
        drivers[name].nudge()
    if any(pool.machines for pool in service.writer.cluster.pools.values()):
        await service.open_port()  # after a restart, their agents are looking for it


def _match_condor_drivers(service: Service, condor_drivers: dict[Condor, "CondorDriver"]) -> None:
    """One for each HTCondor pool, however many clouds serve it."""
    wanted = {demand for pool in service.writer.cluster.pools.values() if (demand := pool.record.spec.demand)}
    for condor in condor_drivers.keys() - wanted:
        condor_drivers.pop(condor).close()
    for condor in wanted - condor_drivers.keys():
        from rota.server.autoscaler.condor_driver import CondorDriver

        condor_drivers[condor] = CondorDriver(service, condor)
