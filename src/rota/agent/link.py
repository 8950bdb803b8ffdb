"""The agent's connection to the server, made again for as long as the agent runs."""

import asyncio
import logging
import time

from msgspec import msgpack
from websockets.asyncio.client import ClientConnection, unix_connect
from websockets.exceptions import WebSocketException

from rota.agent.agent import Agent
from rota.model.version import PROTOCOL
from rota.wire import slots
from rota.wire.api import PREFIX, Problem
from rota.wire.home import Home

log = logging.getLogger(__name__)
_TO_AGENT = msgpack.Decoder(list[slots.ToAgent])


class Link:
    def __init__(self, home: Home, agent: Agent) -> None:
        self.lost_since: float | None = time.monotonic()
        self._home, self._agent = home, agent

    async def keep(self) -> None:
        """Returns when the server says to exit."""
        while True:
            try:
                async with unix_connect(
                    str(self._home.socket),
                    f"ws://localhost{PREFIX}/agent?protocol={PROTOCOL}",
                    compression=None,
                    max_size=None,
                    open_timeout=60,
                    close_timeout=0.2,
                ) as connection:
                    await self._converse(connection)
                    return
            except (OSError, WebSocketException) as error:
                if self.lost_since is None:
                    log.warning("lost the server: %s", error)
                    self.lost_since = time.monotonic()
            # Eager while the server is probably just starting, and patient after that.
            await asyncio.sleep(min(0.01 + (time.monotonic() - self.lost_since) / 20, 1))

    async def _converse(self, connection: ClientConnection) -> None:
        agent, outbox = self._agent, asyncio.Queue[slots.FromAgent]()
        agent.send = outbox.put_nowait
        speaking = asyncio.create_task(_speak(connection, outbox))
        try:
            agent.perform(agent.state.connected())
            while True:
                for message in _TO_AGENT.decode(await connection.recv(decode=False)):
                    if isinstance(message, slots.Exit):
                        return
                    if isinstance(message, Problem):
                        raise message.error()
                    if isinstance(message, slots.Welcome):
                        log.info("joined the cluster in %s", self._home.path)
                        self.lost_since = None
                    agent.perform(agent.state.received(message))
        finally:
            agent.state.disconnected()
            speaking.cancel()


async def _speak(connection: ClientConnection, outbox: asyncio.Queue[slots.FromAgent]) -> None:
    try:
        while True:
            await connection.send(msgpack.encode([await outbox.get()]))
    except WebSocketException:
        return  # the listening half sees it too, and reconnects
