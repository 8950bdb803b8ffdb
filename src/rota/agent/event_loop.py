"""An agent's life, from having its lock and its credential until it has a reason to leave."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from typing import TYPE_CHECKING

import uvloop
from msgspec.structs import replace

from rota.agent import user_logins
from rota.agent.agent import Agent
from rota.agent.hardware import detection
from rota.agent.hardware.gpus import NodeGpus
from rota.agent.link import Link
from rota.agent.node_requests import NodeRequests
from rota.agent.options import AgentConfig, Options
from rota.agent.slots.forks import ForkServer
from rota.agent.slots.workspace import Workspace
from rota.agent.threads import patiently
from rota.agent.transfers import Transfers
from rota.errors import DeniedError, RotaError, UsageError
from rota.host import container_runtimes, locks, personal_server, restrictions, time_scale
from rota.host.home import Home, own_site
from rota.model.cluster.nodes import NodeInfo, Tolerance
from rota.model.files.sites import site_of
from rota.model.input_limits import MAX_CPUS, check_number
from rota.model.jobs.environment import MACHINE_ENDS_AT
from rota.runner.removal import remove_tree
from rota.wire import slots

if TYPE_CHECKING:
    from rota.agent.hardware.host_load import HostLoad

log = logging.getLogger(__name__)
_ORPHANED_S = 60  # how long a personal agent with nothing to run waits for a server
_HEARTBEAT_S = 5
_WATCHFUL_HEARTBEAT_S = 1
_SWEEP_S = 600
_RESTART_S = 3
_LATEST_RESTART_S = 300


def offered_cpus(options: Options) -> int:
    cores = detection.cpus()
    cpus = options.cpus
    if cpus is not None and -cpus >= cores:
        raise UsageError(f"leaving {-cpus} CPUs free would offer none: this host has {cores}")
    if cpus is None:
        cpus = cores
    elif cpus < 0:
        cpus += cores
    check_number("cpus", cpus, 1, MAX_CPUS)
    return cpus


def _offered_bytes(options: Options, workspace: Workspace) -> int:
    if most_bytes := workspace.pod_task_bytes:
        return min(options.memory_bytes or most_bytes, most_bytes)
    return options.memory_bytes or detection.memory_bytes()


def serve(config: AgentConfig, lock: locks.Lock) -> None:
    ForkServer.descriptors = restrictions.limit_descriptors()
    options = config.options
    cpus = offered_cpus(options)
    gpus = NodeGpus(config.options)
    workspace = Workspace(config, gpus, cpus)
    ForkServer.cgroup = workspace.cgroups.for_runners
    ends_at = os.environ.pop(MACHINE_ENDS_AT, "")
    info = NodeInfo(
        cpus=cpus,
        memory_bytes=_offered_bytes(options, workspace),
        incarnation=workspace.incarnation(),
        enforcement="cgroup" if workspace.cgroups.parents else "watch",
        site=site_of(*own_site()),
        labels={"arch": os.uname().machine} | options.labels,
        tolerance=options.tolerance,
        max_transfer_bytes=options.max_transfer_bytes,
        keeps_files=options.keeps_files,
        gpus=gpus.offered,
        isolates=config.isolates,
        addresses=detection.addresses(),
        platform=detection.platform(),
        runs_node_requests=True,
        has_health_check=bool(options.health_check),
        container_runtimes=tuple(container_runtimes.find()),
        ends_at=int(ends_at) if ends_at.isdecimal() else None,
        disk_bytes=workspace.disk.offered_bytes,
        bookable_disk_bytes=workspace.disk.bookable_bytes,
    )
    try:
        # Not uvloop.run, which would wait for a transfer's thread to time out on a dead link.
        uvloop.new_event_loop().run_until_complete(_serve(config, info, workspace, gpus, lock))
    finally:
        lock.mark_ended("exit")


async def _serve(
    config: AgentConfig, info: NodeInfo, workspace: Workspace, gpus: NodeGpus, lock: locks.Lock
) -> None:
    transfers = Transfers(config.address, config.home, workspace.cache, config.lasting_cache)
    agent = Agent(
        config.name, info, workspace, transfers, gpus, NodeRequests(config), config.options.health_check
    )
    link = Link(config.address, agent, config.on_joining)
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    keeping = asyncio.create_task(link.keep())
    watching = asyncio.create_task(_watch(config, agent, link, workspace, lock))
    others = [
        asyncio.create_task(signalled.wait()),
        asyncio.create_task(_heartbeat(config, agent, link, workspace)),
    ]
    is_private = config.personal and config.options.cpus  # its client sees to its server
    if config.home and not is_private:
        others.append(asyncio.create_task(_keep_server(config.home, link)))
    if config.login_home:
        others.append(asyncio.create_task(user_logins.UserLogins(config.login_home, config.address).serve()))
    if config.options.spot_metadata_url:
        others.append(asyncio.create_task(_pass_on_spot_notice(config.options.spot_metadata_url, link)))
    done, pending = await asyncio.wait([keeping, watching, *others], return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    error = next(filter(None, (task.exception() for task in done)), None)
    told = keeping.result() if keeping in done and not error else None
    # Nobody would come back for the tasks of a node on a lease, whatever the reason for leaving.
    is_dismissed = isinstance(error, DeniedError) or (told is not None and told.for_good)
    for_good = bool(config.lease_s) or is_dismissed
    is_removed = not lock.keep(workspace.runners) and lock.has_lost(workspace.runners)
    await agent.leave(close=told is not None, kill=for_good or is_removed)
    if for_good or is_removed:
        workspace.user_directories.remove()
    if for_good and not config.home:
        log.info("this node has left the cluster")
        remove_tree(config.root)
    if for_good and config.login_home:
        user_logins.unmark(config.login_home)
    if error:
        raise error


async def _watch(
    config: AgentConfig, agent: Agent, link: Link, workspace: Workspace, lock: locks.Lock
) -> None:
    """Returns when the agent has no reason left to run."""
    swept_at = time.monotonic()
    while lock.keep(workspace.runners):
        await asyncio.sleep(time_scale.pause(0.5 if config.lease_s else 2))
        alone_s = time.monotonic() - link.lost_since if link.lost_since else 0
        if config.lease_s and alone_s > config.lease_s:
            return
        if config.personal and alone_s > _ORPHANED_S and not agent.busy:
            return
        if not link.has_joined and config.abandoned():
            return
        if time.monotonic() - swept_at > _SWEEP_S:
            swept_at = time.monotonic()
            with contextlib.suppress(OSError):  # the next sweep tries again
                agent.sweep_caches()


async def _pass_on_spot_notice(metadata_url: str, link: Link) -> None:
    from rota.agent import spot_notice

    link.report_reclaim(await spot_notice.wait(metadata_url))
    await asyncio.Event().wait()  # the agent stays for its tasks


async def _keep_server(home: Home, link: Link) -> None:
    """A personal server that was killed has nobody else to start it again. One that keeps dying waits longer."""
    pause_s = _RESTART_S
    started_at = time.monotonic()
    while True:
        await asyncio.sleep(_RESTART_S)
        if not link.lost_since:
            if time.monotonic() - started_at > _LATEST_RESTART_S:  # it has been steady
                pause_s = _RESTART_S
            continue
        silent_s = time.monotonic() - max(link.lost_since, started_at)
        if silent_s > pause_s and personal_server.has_crashed(home):
            log.warning("the server has died, and is started again")
            try:
                await asyncio.to_thread(personal_server.restart_if_crashed, home)
            except (RotaError, OSError) as error:
                log.error("%s", error)
            pause_s = min(2 * pause_s, _LATEST_RESTART_S)
            started_at = time.monotonic()


async def _heartbeat(config: AgentConfig, agent: Agent, link: Link, workspace: Workspace) -> None:
    await asyncio.sleep(1 if config.home else 0)  # a personal cluster's first task needs the CPU more
    host_load = await patiently(_new_host_load, workspace.scratch())
    await asyncio.sleep(0.5)
    pause_s = _HEARTBEAT_S if config.options.tolerance == Tolerance() else _WATCHFUL_HEARTBEAT_S
    while True:
        status = await patiently(host_load.read)
        status = replace(status, bookable_disk_bytes=await workspace.bookable_disk_bytes())
        status = replace(status, busy_gpus=await agent.busy_gpus(), trouble=await agent.check_health())
        link.heartbeat(slots.Heartbeat(status, time.time()))
        await _pause(agent, _WATCHFUL_HEARTBEAT_S if status.trouble else pause_s, status.busy_gpus)


def _new_host_load(scratch: str) -> "HostLoad":
    from rota.agent.hardware.host_load import HostLoad

    return HostLoad(scratch)


async def _pause(agent: Agent, pause_s: int, busy_gpus: tuple[str, ...]) -> None:
    """Ends early when a GPU is taken or comes free, of which NVML gives no notice."""
    step_s = _WATCHFUL_HEARTBEAT_S if agent.gpus.watched else pause_s
    for _ in range(pause_s // step_s):
        await asyncio.sleep(step_s)
        if await agent.busy_gpus() != busy_gpus:
            return
