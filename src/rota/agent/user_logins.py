"""Logging this machine's users in to the node's cluster.

The kernel says who has connected to the socket, the server signs a login for that account, and the agent writes
it back. Nothing is read from the caller.
"""

import asyncio
import contextlib
import logging
import os
import pwd
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rota.errors import DeniedError, RefusedError, RotaError, UsageError
from rota.host import this_node
from rota.host.home import Home
from rota.host.socket_peers import peer_of
from rota.host.tmp_cleaning import keep_from_cleaning
from rota.net import http
from rota.wire.addresses import Address
from rota.wire.api import Problem
from rota.wire.joining import RENEW_S, AgentAnswer, Vouch, Vouched

log = logging.getLogger(__name__)
_ASKING_S = 5
_MOST_WAITING = 32


def mark_machine(home: Home) -> None:
    """From now on every account's commands go to this home's cluster."""
    try:
        this_node.RUN.mkdir(exist_ok=True)
        this_node.RUN.chmod(0o755)
        if this_node.linked_home() != home:
            this_node.MACHINE_SOCKET.unlink(missing_ok=True)
            this_node.HOME_LINK.unlink(missing_ok=True)
            this_node.HOME_LINK.symlink_to(home.path)
    except OSError as error:
        log.warning("other accounts' commands will not find this cluster: %s", error)


def unmark(home: Home) -> None:
    """The node has left its cluster."""
    with contextlib.suppress(OSError):
        this_node.own_mark(home).unlink(missing_ok=True)
        if this_node.linked_home() == home:
            this_node.MACHINE_SOCKET.unlink(missing_ok=True)
            this_node.HOME_LINK.unlink()


class UserLogins:
    def __init__(self, home: Home, address: Address) -> None:
        self._address = address
        self._home = home
        # By uid. One question at a time for each, so that no user can take the agent's threads or descriptors.
        self._answers: dict[int, tuple[float, bytes]] = {}  # with when it was asked for
        self._waiting: dict[int, list[socket.socket]] = {}

    async def serve(self) -> None:
        """For as long as the agent runs."""
        async with asyncio.TaskGroup() as tasks:
            try:
                for listener in self._listeners():
                    tasks.create_task(self._accept(listener, tasks))
            except (OSError, RefusedError) as error:
                log.warning("commands on this machine may not reach the cluster: %s", error)
            await asyncio.Event().wait()

    def _listeners(self) -> Iterator[socket.socket]:
        if os.geteuid() == 0 and this_node.linked_home() == self._home:
            yield _listen(this_node.MACHINE_SOCKET, 0o666)
        this_node.own_mark(self._home).touch()
        path = this_node.own_socket(self._home)
        keep_from_cleaning(path.parent)
        yield _listen(path, 0o600)

    async def _accept(self, listener: socket.socket, tasks: asyncio.TaskGroup) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # short of descriptors
                await asyncio.sleep(0.5)
                continue
            uid = peer_of(connection).uid
            asked_at, answer = self._answers.get(uid, (0, b""))
            if abs(time.time() - asked_at) < RENEW_S:
                _reply(connection, answer)
            elif uid not in self._waiting:
                self._waiting[uid] = [connection]
                tasks.create_task(self._ask_for(uid))
            elif len(self._waiting[uid]) < _MOST_WAITING:
                self._waiting[uid].append(connection)
            else:
                connection.close()  # its client tries again

    async def _ask_for(self, uid: int) -> None:
        asked_at = time.time()
        try:
            answer = msgspec.json.encode(AgentAnswer(await asyncio.to_thread(self._log_in, uid)))
            self._answers[uid] = asked_at, answer
        except RotaError as error:
            answer = msgspec.json.encode(AgentAnswer(problem=Problem.of(error)))
        except Exception as error:  # which must not end the agent
            log.exception("cannot log the account %d in", uid)
            answer = msgspec.json.encode(AgentAnswer(problem=Problem.of_bug(error)))
        for connection in self._waiting.pop(uid):
            _reply(connection, answer)

    def _log_in(self, uid: int) -> Address:
        try:
            asked = Vouch(pwd.getpwuid(uid).pw_name)
        except KeyError:
            raise DeniedError(f"this machine has no account with the uid {uid}") from None
        try:
            vouched = http.request(self._address, "POST", "/vouch", Vouched, body=asked, timeout_s=_ASKING_S)
        except UsageError as error:  # as from a server that has no such route
            raise RefusedError(
                f"the server at {self._address} does not log users in through this node: {error.message}",
                "have it upgraded, or run `rota login TOKEN`",
            ) from None
        return replace(self._address, secret=vouched.secret)


def _listen(path: Path, mode: int) -> socket.socket:
    """The last agent's socket is replaced in one step, so that the machine never seems to be no node."""
    listener = socket.socket(socket.AF_UNIX)
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    listener.bind(str(partial))
    partial.chmod(mode)
    listener.listen()
    listener.setblocking(False)
    partial.replace(path)
    return listener


def _reply(connection: socket.socket, answer: bytes) -> None:
    with connection, contextlib.suppress(OSError):
        connection.send(answer)  # it fits an empty buffer
