"""The agent's connection to the server, made again for as long as the agent runs."""

import asyncio
import logging
import time
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from rota.agent.agent import Agent
from rota.errors import UnreachableError
from rota.model.version import PROTOCOL
from rota.wire import addresses, http, slots
from rota.wire.api import PREFIX, Problem

log = logging.getLogger(__name__)
_TO_AGENT = msgpack.Decoder(list[slots.ToAgent])


class Link:
    def __init__(self, address: addresses.Address, agent: Agent) -> None:
        self.lost_since: float | None = time.monotonic()
        self._address, self._agent = address, agent

    def pulse(self, pulse: slots.Pulse) -> None:
        if self.lost_since is None:
            self._agent.send(pulse)

    async def keep(self) -> slots.Exit:
        """Returns when the server says to exit, and raises if it refuses this node."""
        trouble = None
        while True:
            try:
                async with await self._connect() as connection:
                    return await self._converse(connection)
            except (OSError, WebSocketException, UnreachableError) as error:
                self.lost_since = self.lost_since or time.monotonic()
                if str(error) != trouble and time.monotonic() - self.lost_since > 2:
                    log.warning("cannot reach the server: %s", trouble := str(error))
            # Eager while the server is probably just starting, and patient after that.
            await asyncio.sleep(min(0.01 + (time.monotonic() - self.lost_since) / 20, 2))

    async def _connect(self) -> ClientConnection:
        address, endpoint = self._address, self._address.endpoints[0]
        if address.announced or len(address.endpoints) > 1:
            probe, endpoint = await asyncio.to_thread(addresses.connect, address, 10)
            probe.close()

        class Pinned(ClientConnection):
            async def handshake(self, *args: Any, **kwargs: Any) -> None:
                if address.pin:  # before the handshake, which carries the credential
                    certificate = self.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
                    addresses.check_pin(certificate, address.pin, endpoint)
                await super().handshake(*args, **kwargs)

        route: dict[str, Any] = {"unix": True, "path": endpoint} if endpoint.startswith("/") else {}
        if address.pin or not route:
            route |= {"ssl": addresses.pinning_context(), "server_hostname": "rota"}
        host = "localhost" if "path" in route else endpoint
        try:
            return await connect(
                f"{'wss' if 'ssl' in route else 'ws'}://{host}{PREFIX}/agent?protocol={PROTOCOL}",
                additional_headers=address.headers,
                create_connection=Pinned,
                proxy=None,
                compression=None,
                max_size=None,
                open_timeout=10,
                ping_interval=5,
                ping_timeout=10,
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
        agent, outbox = self._agent, asyncio.Queue[slots.FromAgent]()
        busy_gpus = await agent.busy_gpus()
        agent.send = outbox.put_nowait
        speaking = asyncio.create_task(_speak(connection, outbox))
        try:
            agent.perform(agent.state.connected(busy_gpus))
            while True:
                for message in _TO_AGENT.decode(await connection.recv(decode=False)):
                    if isinstance(message, slots.Exit):
                        return message
                    if isinstance(message, Problem):
                        raise message.error()
                    if isinstance(message, slots.Welcome):
                        log.info("joined the cluster at %s", self._address)
                        self.lost_since = None
                    agent.perform(agent.state.received(message))
        finally:
            agent.state.disconnected()
            speaking.cancel()


async def _speak(connection: ClientConnection, outbox: asyncio.Queue[slots.FromAgent]) -> None:
    try:
        while True:
            message = await outbox.get()
            if isinstance(message, slots.Reports | slots.Pulse):
                message = replace(message, clock=time.time())
            await connection.send(msgpack.encode([message]))
    except WebSocketException:
        return  # the listening half sees it too, and reconnects
