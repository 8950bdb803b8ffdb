"""What the agents' and the clients' WebSockets share."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

import msgspec
from litestar import WebSocket
from litestar.exceptions import WebSocketDisconnect

from rota.errors import RotaError, UsageError
from rota.wire.api import Problem

Socket = WebSocket[Any, Any, Any]
log = logging.getLogger(__name__)


async def send(socket: Socket, messages: list[Any]) -> None:
    await socket.send_bytes(msgspec.msgpack.encode(messages))


async def refuse(socket: Socket, refusal: RotaError) -> None:
    """After accepting, since a refused WebSocket cannot say why."""

    async def tell() -> None:
        raise refusal

    await socket.accept()
    await converse(socket, tell())


async def converse(socket: Socket, *halves: Coroutine[Any, Any, None]) -> None:
    """Run the halves of a conversation until one ends. The peer is told of a refusal."""
    tasks = [asyncio.create_task(half) for half in halves]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        try:
            await asyncio.gather(*done)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            await send(socket, [Problem.of(UsageError(f"the server cannot read a message: {error}"))])
        except RotaError as error:
            await send(socket, [Problem.of(error)])
        except (WebSocketDisconnect, OSError):
            raise
        except Exception as error:  # told, because a peer that is only cut off would come straight back
            log.exception("a conversation failed")
            await send(socket, [Problem.of_bug(error)])
        await socket.close()
    except (WebSocketDisconnect, OSError) as error:
        log.debug("a peer went away: %s", error)
    finally:
        for task in tasks:
            task.cancel()
