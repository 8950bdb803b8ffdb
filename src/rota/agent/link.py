"""The agent's connection to the server, made again for as long as the agent runs."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from rota.agent.agent import Agent
from rota.errors import RotaError, UnreachableError
from rota.model.version import PREVIOUS_PROTOCOL, PROTOCOL
from rota.net import connecting, http
from rota.wire import addresses, slots
from rota.wire.api import PREFIX, Problem
from rota.wire.consoles import BLOCK_BYTES
from rota.wire.node_requests import NodeRequest

log = logging.getLogger(__name__)
_TOGETHER_BYTES = 1 << 20
_MESSAGE_BYTES = 100  # roughly, apart from the reports in it
# It names both protocols, so that it may be upgraded before its server.
_TARGET = f"/agent?protocol={PREVIOUS_PROTOCOL}&newest={PROTOCOL}"


class Link:
    def __init__(
        self, address: addresses.Address, agent: Agent, on_joining: Callable[[], None] = lambda: None
    ) -> None:
        self.lost_since: float | None = time.monotonic()
        self.has_joined = False
        self._address = address
        self._agent = agent
        self._on_joining = on_joining
        self._relays: set[asyncio.Task[None]] = set()
        self._heartbeat: slots.Heartbeat | None = None
        self._reclaimed_at: float | None = None  # on the monotonic clock

    def heartbeat(self, heartbeat: slots.Heartbeat) -> None:
        self._heartbeat = heartbeat
        if self.lost_since is None:
            self._send_heartbeat(heartbeat)

    def report_reclaim(self, in_s: float) -> None:
        """At once, and with every heartbeat from now on."""
        self._reclaimed_at = time.monotonic() + in_s
        if self._heartbeat:
            self.heartbeat(self._heartbeat)

    def _send_heartbeat(self, heartbeat: slots.Heartbeat) -> None:
        if self._reclaimed_at is not None:
            status = replace(heartbeat.status, reclaimed_in_s=self._reclaimed_at - time.monotonic())
            heartbeat = replace(heartbeat, status=status)
        self._agent.send(heartbeat)

    async def keep(self) -> slots.Exit:
        """Returns when the server says to exit, and raises if it refuses this node."""
        trouble = None
        while True:
            try:
                async with await self._connect(_TARGET) as connection:
                    return await self._converse(connection)
            except (OSError, WebSocketException, UnreachableError) as error:
                self.lost_since = self.lost_since or time.monotonic()
                if str(error) != trouble and time.monotonic() - self.lost_since > 2:
                    trouble = str(error)
                    log.warning("cannot reach the server: %s", trouble)
            # Eager while the server is probably just starting, and patient after that.
            await asyncio.sleep(min(0.01 + (time.monotonic() - self.lost_since) / 20, 2))

    async def _connect(self, target: str) -> ClientConnection:
        address = self._address
        endpoint = self._address.endpoints[0]
        if address.announced or len(address.endpoints) > 1:
            probe, endpoint = await asyncio.to_thread(connecting.connect, address, 10)
            probe.close()

        class Pinned(ClientConnection):
            async def handshake(self, *args: Any, **kwargs: Any) -> None:
                if address.pin:  # before the handshake, which carries the credential
                    certificate = self.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
                    connecting.check_pin(certificate, address.pin, endpoint)
                await super().handshake(*args, **kwargs)

        route: dict[str, Any] = {"unix": True, "path": endpoint} if endpoint.startswith("/") else {}
        if address.pin or not route:
            route |= {"ssl": connecting.pinning_context(), "server_hostname": "rota"}
        scheme = "wss" if "ssl" in route else "ws"
        host = "localhost" if "path" in route else endpoint
        try:
            return await connect(
                f"{scheme}://{host}{PREFIX}{target}",
                additional_headers=address.headers,
                create_connection=Pinned,
                proxy=None,
                compression=None,
                max_size=None,
                open_timeout=10,
                ping_interval=3,  # with the timeout, soon enough to find a standby
                ping_timeout=6 if address.pin and len(address.endpoints) > 1 else 12,
                close_timeout=0.2,
                **route,
            )
        except InvalidStatus:
            await asyncio.to_thread(self._ask_why)
            raise

    def _ask_why(self) -> None:
        """A refused WebSocket does not say why. A plain request does, and raises if the node was removed."""
        with http.exchange(self._address, "GET", "/caller") as reply:
            reply.read()

    async def _converse(self, connection: ClientConnection) -> slots.Exit:
        agent = self._agent
        outbox = asyncio.Queue[slots.FromAgent]()
        busy_gpus = await agent.busy_gpus()
        agent.send = outbox.put_nowait
        speaking = asyncio.create_task(_speak(connection, outbox))
        node_requests: set[asyncio.Task[None]] = set()
        try:
            agent.perform(agent.state.connected(busy_gpus, agent.held_runners()))
            while True:
                for message in slots.for_agent(await connection.recv(decode=False)):
                    match message:
                        case slots.Exit():
                            return message
                        case Problem():
                            raise message.error()
                        case slots.Connect():
                            _start_in(self._relays, self._relay(message))
                        case NodeRequest():
                            _start_in(node_requests, self._run_node_request(message, outbox))
                        case slots.Welcome():
                            self._joined(busy_gpus)
                            agent.perform(agent.state.received(message))
                        case _:
                            agent.perform(agent.state.received(message))
        finally:
            agent.state.disconnected()
            for task in (speaking, *node_requests):  # the server gives its requests up with the link
                task.cancel()

    def _joined(self, busy_gpus: tuple[str, ...]) -> None:
        log.info("node=%s joined the cluster at %s", self._agent.state.name, self._address)
        self.lost_since = None
        if not self.has_joined:
            self._on_joining()
        self.has_joined = True
        if self._heartbeat:  # a server that has restarted knows nothing of this host's load
            status = replace(self._heartbeat.status, busy_gpus=busy_gpus)
            self._send_heartbeat(replace(self._heartbeat, status=status))

    async def _run_node_request(
        self, node_request: NodeRequest, outbox: asyncio.Queue[slots.FromAgent]
    ) -> None:
        outbox.put_nowait(await self._agent.node_requests.run(node_request))

    async def _relay(self, asked: slots.Connect) -> None:
        """If this fails, the client tries again."""
        with contextlib.suppress(OSError, WebSocketException, RotaError):
            async with await self._connect(f"/agent/console?ticket={asked.ticket}") as connection:
                if directory := self._agent.directory(asked.slot):
                    with directory.address(directory.console) as address:
                        reader, writer = await asyncio.open_unix_connection(address)
                    with contextlib.closing(writer):
                        await _pass_on(connection, reader, writer)


def _start_in(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)


async def _pass_on(
    connection: ClientConnection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Each way waits for its reader, so nothing piles up here."""

    async def upwards() -> None:
        with contextlib.suppress(OSError, WebSocketException):
            while data := await reader.read(BLOCK_BYTES):
                await connection.send(data)
        await connection.close()

    sending = asyncio.create_task(upwards())
    try:
        while True:
            writer.write(await connection.recv(decode=False))
            await writer.drain()
    finally:
        sending.cancel()


async def _speak(connection: ClientConnection, outbox: asyncio.Queue[slots.FromAgent]) -> None:
    try:
        while True:
            messages = list[slots.FromAgent]()
            size_bytes = 0
            while not messages or (not outbox.empty() and size_bytes < _TOGETHER_BYTES):
                message = await outbox.get()
                if isinstance(message, slots.Reports | slots.Heartbeat):
                    message = replace(message, clock=time.time())
                size_bytes += _MESSAGE_BYTES
                if isinstance(message, slots.Reports):
                    size_bytes += message.end - message.offset
                messages.append(message)
            await connection.send(msgpack.encode(messages))
    except WebSocketException:
        return  # the listening half sees it too, and reconnects
