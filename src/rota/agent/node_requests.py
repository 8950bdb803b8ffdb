"""Starting the process for a node request, under its owner's account."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from subprocess import PIPE

import msgspec

from rota.agent.hardware import inspection
from rota.agent.options import AgentConfig
from rota.agent.slots import accounts
from rota.agent.slots.held_slot import HeldSlot
from rota.errors import RefusedError
from rota.host.launch import bare_environment, python_command
from rota.model.jobs.tasks import DIGEST
from rota.model.version import PROTOCOL, describe
from rota.wire.node_requests import Look, NodeRequest, NodeRequestDone, NodeRequestOrders, Preview
from rota.wire.slots import DescribeCopy

_LOOK_S = 30  # enough for an automount; a dead mount never answers
_AT_ONCE = 4


class NodeRequests:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self.slots: Mapping[int, HeldSlot] = {}  # the agent's
        # Apart, so that a long delivery keeps no job waiting for a look.
        self._looks = asyncio.Semaphore(_AT_ONCE)
        self._transfers = asyncio.Semaphore(_AT_ONCE)
        self._inspecting = asyncio.Lock()  # so that a dead mount holds one thread, and no more
        self._previews = asyncio.Semaphore(4 * _AT_ONCE)

    async def run(self, node_request: NodeRequest) -> NodeRequestDone:
        is_look = isinstance(node_request.task, Look)
        try:
            if isinstance(node_request.task, Preview):
                async with self._previews:
                    return await self._preview(node_request, node_request.task)
            if isinstance(node_request.task, Look) and node_request.task.inspect:
                async with self._inspecting:
                    found = await asyncio.to_thread(
                        inspection.inspect, node_request.task.inspect, self._config
                    )
                return NodeRequestDone(node_request.id, inspection=found)
            async with (
                self._looks if is_look else self._transfers,
                asyncio.timeout(_LOOK_S if is_look else None),
            ):
                return await self._in_a_process(node_request)
        except RefusedError as error:
            return NodeRequestDone(node_request.id, f"the node {error.message}")
        except TimeoutError:
            return NodeRequestDone(node_request.id, "the directory does not answer")
        except (OSError, msgspec.DecodeError) as error:
            return NodeRequestDone(node_request.id, str(error))

    async def _preview(self, node_request: NodeRequest, task: Preview) -> NodeRequestDone:
        slot = self.slots.get(task.slot)
        if not slot or slot.runner.gone.is_set() or not DIGEST.fullmatch(task.transfer):
            return NodeRequestDone(node_request.id)
        if slot.protocol < PROTOCOL:
            trouble = f"the task was started by {describe(slot.protocol)}, which sends them only at its end"
            return NodeRequestDone(node_request.id, trouble)
        slot.runner.tell(DescribeCopy(task.slot, task.task, task.transfer))
        return await self._in_a_process(node_request, slot.config.spool)

    async def _in_a_process(self, node_request: NodeRequest, spool: str | None = None) -> NodeRequestDone:
        config = self._config
        user = accounts.choose(node_request, config.options) if config.isolates else None
        orders = NodeRequestOrders(
            node_request,
            msgspec.structs.replace(config.address, secret=node_request.secret),
            str(config.home.path) if config.home else None,
            (user.pw_uid, user.pw_gid, accounts.groups_of(user)) if user else None,
            user.pw_dir if user else os.path.expanduser("~"),
            spool,
        )
        process = await asyncio.create_subprocess_exec(
            *python_command("rota.runner.node_request"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd="/",
            env=bare_environment(),
            start_new_session=True,
        )
        try:
            answer, complaint = await process.communicate(msgspec.msgpack.encode(orders))
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        if process.returncode:
            said = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            return NodeRequestDone(
                node_request.id, said or f"its process ended with status {process.returncode}"
            )
        return msgspec.structs.replace(
            msgspec.msgpack.decode(answer, type=NodeRequestDone), id=node_request.id
        )
