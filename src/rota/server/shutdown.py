"""Taking the cluster down: its jobs if that is asked, then its machines, its agents and the server."""

import asyncio
import time

from rota.core.inputs.autoscaler import GiveBackMachines
from rota.core.inputs.jobs import CancelJob
from rota.core.state.clock import Now
from rota.core.state.pools import LivePool
from rota.model.cluster.pools import Stage
from rota.server.service import Service
from rota.server.writer import Writer
from rota.wire.api import Undestroyed, WentDown

_NOTIFYING_S = 15
_GIVING_BACK_S = 20  # for idle machines
_DESTROYING_S = 180  # for all machines


async def go_down(service: Service, *, cancel: bool, machines: bool = False) -> WentDown:
    """Unless cancelled, tasks run on and jobs wait for the next start. With `machines`, busy ones go too."""
    service.going_down = True
    cancelled_jobs = await _cancel_jobs(service) if cancel else 0
    await _send_notifications(service)
    machines_before = _count_machines(service)
    await _give_back_machines(service, every=machines)
    machines_left = _count_machines(service)
    service.went_down = True
    service.agents.ask_to_exit()
    service.stop()
    jobs = service.writer.cluster.jobs.values()
    busy = [slot for job in jobs for slot in job.busy.values()]
    return WentDown(
        unfinished_jobs=len(jobs),
        running_tasks=len(busy),
        cancelled_jobs=cancelled_jobs,
        tasks_on_ssh_hosts=sum(1 for slot in busy if slot.node.record.grant.is_temporary),
        machines_left=machines_left,
        undestroyed=_undestroyed(service) if machines else [],
        machines_ended=machines_before - machines_left,
    )


async def _cancel_jobs(service: Service) -> int:
    """Gives their number, once they have finished or have had the time to."""
    writer = service.writer

    def cancel_all(now: Now) -> list[int]:
        for key in writer.cluster.jobs:
            writer.apply(CancelJob(key, "cancelled when the cluster went down"))
        return list(writer.cluster.jobs)

    cancelled = await writer.commit(cancel_all)
    loop = asyncio.get_running_loop()
    graces_s = (
        writer.store.payloads.spec_or_blank(key).grace_s or 0 for key in cancelled if _is_busy(writer, key)
    )
    deadline = loop.time() + max([writer.settings.kill_grace_s, *graces_s]) + 5
    for key in cancelled:
        while key in writer.cluster.jobs and (left_s := deadline - loop.time()) > 0:
            await service.until_finished(key, left_s)
            if service.stopping.is_set():
                break
    return len(cancelled)


def _is_busy(writer: Writer, job: int) -> bool:
    return job in writer.cluster.jobs and bool(writer.cluster.jobs[job].busy)


async def _send_notifications(service: Service) -> None:
    """They would wait for the next start, and a private cluster has none."""
    deadline = time.monotonic() + _NOTIFYING_S
    while service.notifier.is_busy and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


async def _give_back_machines(service: Service, *, every: bool) -> None:
    if not any(pool.machines or every for pool in _scaled_pools(service)):
        return
    await service.writer.commit(lambda now: service.writer.apply(GiveBackMachines(busy_too=every)))
    started = time.monotonic()
    patience_s = _DESTROYING_S if every else _GIVING_BACK_S
    while (waited_s := time.monotonic() - started) < patience_s:
        # At first a failure does not end the wait, since it may be an old one that the next try will not meet.
        despite_failures = waited_s < _GIVING_BACK_S
        if not any(_is_emptying(pool, every, despite_failures) for pool in _scaled_pools(service)):
            return
        service.rescale.set()
        await asyncio.sleep(0.05)


def _is_emptying(pool: LivePool, every: bool, despite_failures: bool) -> bool:
    if pool.trouble and not despite_failures:
        return False
    if every and pool.strays != set():  # it has some, or is yet to be listed
        return True
    stopping = (machine for machine in pool.machines.values() if machine.stage is Stage.STOPPING)
    awaited = (machine for machine in stopping if every or not pool.is_given_back(machine))
    return any(despite_failures or not machine.cannot_stop for machine in awaited)


def _undestroyed(service: Service) -> list[Undestroyed]:
    found = []
    for pool in _scaled_pools(service):
        name = pool.record.spec.name
        prefix = service.prefix_of(name)
        for machine in pool.machines.values():
            why = machine.cannot_stop or pool.trouble or machine.message or "it has not been seen to end"
            found.append(Undestroyed(name, f"{prefix}{machine.listed_as}", machine.engine_id, why))
        for stray in sorted(pool.strays or ()):
            found.append(Undestroyed(name, stray, None, "it is still listed"))
        if pool.strays is None and not pool.machines:
            why = pool.trouble or "its engine did not answer"
            found.append(Undestroyed(name, f"{prefix}*", None, f"there may be some: {why}"))
    return found


def _count_machines(service: Service) -> int:
    return sum(
        not pool.is_given_back(each) for pool in _scaled_pools(service) for each in pool.machines.values()
    )


def _scaled_pools(service: Service) -> list[LivePool]:
    return [pool for pool in service.writer.cluster.pools.values() if not pool.record.spec.is_standing]
