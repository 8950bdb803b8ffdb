"""Starting and stopping an agent."""

import asyncio
import logging
import os
import re
import signal
import sys
import time

import uvloop

from rota.agent import hardware
from rota.agent.agent import Agent
from rota.agent.link import Link
from rota.agent.transfers import Transfers
from rota.agent.workspace import Workspace
from rota.errors import RotaError, UsageError
from rota.model.limits import MAX_CPUS, check_number
from rota.model.nodes import Node
from rota.wire import locks
from rota.wire.home import Home, host_name
from rota.wire.launch import start_logging

log = logging.getLogger(__name__)
_ORPHANED_S = 60  # how long a personal agent with nothing to run waits for a server


def run(
    home_path: str | None = None,
    *,
    name: str | None = None,
    cpus: int | None = None,
    memory_bytes: int | None = None,
    use_cgroups: bool = True,
    personal: bool = False,
) -> None:
    """Offer this host to the cluster, until a signal or `rota down`."""
    home, name = Home.locate(home_path), name or host_name()
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise UsageError(f"{name!r} cannot name a node", "use letters, digits, dots and dashes")
    cpus = len(hardware.cores()) if cpus is None else cpus
    check_number("cpus", cpus, 1, MAX_CPUS)
    start_logging()
    home.create()
    lock = locks.acquire(home.agent_lock(name), "another agent", personal=personal)
    space = Workspace(home, name, use_cgroups=use_cgroups)
    enforcement = "cgroup" if space.cgroup_parents else "watch"
    node = Node(name, cpus, memory_bytes or hardware.memory_bytes(), space.incarnation(), enforcement)
    try:
        uvloop.run(_serve(home, node, space, lock, personal))
    finally:
        lock.mark_ended("exit")


def main() -> None:
    """The agent of a personal cluster."""
    try:
        run(sys.argv[1], cpus=int(sys.argv[2]) or None, personal=True)
    except RotaError as error:
        log.error("%s", error)
        sys.exit(1)
    os._exit(0)  # a transfer's thread must not keep the lock


async def _serve(home: Home, node: Node, space: Workspace, lock: locks.Lock, personal: bool) -> None:
    agent = Agent(node, space, Transfers(home))
    link, signalled = Link(home, agent), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    keeping = asyncio.create_task(link.keep())
    others = [asyncio.create_task(signalled.wait()), asyncio.create_task(_watch(agent, link, lock, personal))]
    await asyncio.wait([keeping, *others], return_when=asyncio.FIRST_COMPLETED)
    told_to_exit = keeping.done()
    keeping.cancel()
    await agent.leave(close=told_to_exit and not keeping.exception(), kill=lock.removed)
    if told_to_exit:
        keeping.result()


async def _watch(agent: Agent, link: Link, lock: locks.Lock, personal: bool) -> None:
    """Returns when the agent has no reason left to run."""
    while not lock.removed:
        await asyncio.sleep(2)
        if (
            personal
            and link.lost_since
            and time.monotonic() - link.lost_since > _ORPHANED_S
            and not agent.busy
        ):
            return
