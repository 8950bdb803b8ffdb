"""The process that renews a proxy after its client has gone, until the last job that uses it has ended."""

import contextlib
import os
import signal
import sys
import time

import msgspec

from rota.client.background.task_credentials import Orders, keeper_lock, key_of
from rota.client.transport.connection import Connection
from rota.errors import DeniedError, RefusedError, RotaError, UnreachableError
from rota.host import locks, systemd
from rota.host.credential_renewal import Renewer
from rota.host.home import Home
from rota.model.views import JobView
from rota.wire.api import Renewal

_LEAST_LOOK_S, _MOST_LOOK_S = 0.25, 5
_REPEAT_S = 60  # for a job that was submitted with the old proxy just as the new one was sent


def main() -> None:
    orders = msgspec.json.decode(sys.stdin.buffer.read(), type=Orders)
    connection = Connection(Home.locate(orders.home) if orders.home else orders.address)
    systemd.leave_login()
    if os.fork():  # so that it is no child of the client, which would have to reap it
        os._exit(0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    lock, renewer = keeper_lock(connection, orders.source), Renewer(orders.source)
    with contextlib.suppress(UnreachableError, DeniedError):
        while True:
            try:
                held = locks.acquire(lock, "another keeper", personal=True)
            except RefusedError:
                return
            try:
                _outlast_outages(connection, renewer)
            finally:
                lock.with_suffix(".log").unlink(missing_ok=True)
                lock.unlink(missing_ok=True)
                held.release("exit")
            # Whoever submitted a job just now saw the lock held, and started no keeper.
            if not _tell(connection, _renewal(renewer)):
                return


def _outlast_outages(connection: Connection, renewer: Renewer) -> None:
    """Each try waits ten minutes for the server. It goes on for as long as that server's proxy may be good."""
    while True:
        try:
            return _until_finished(connection, renewer)
        except DeniedError:
            raise
        except RotaError:  # also from a server whose disk is full
            holder = locks.last_holder(connection.home.server_lock) if connection.home else None
            stopped = connection.home and (not holder or holder.ended == "down")
            if stopped or not renewer.credential or renewer.credential.expires_at <= time.time():
                raise
        time.sleep(_MOST_LOOK_S)


def _until_finished(connection: Connection, renewer: Renewer) -> None:
    told, repeat_at, job = None, 0.0, 0
    while True:
        if told:  # not before the server has said that some job wants it
            renewer.look()
        if (renewal := _renewal(renewer)) != told or time.monotonic() >= repeat_at:
            told, repeat_at = renewal, time.monotonic() + _REPEAT_S
            if not (job := _tell(connection, renewal)):
                return
        left_s = abs(renewer.credential.expires_at - time.time()) if renewer.credential else 0
        query = {"wait": round(min(max(left_s / 20, _LEAST_LOOK_S), _MOST_LOOK_S), 2)}
        if connection.request("GET", f"/jobs/{job}", JobView, query, resuming=True).state.finished:
            repeat_at = 0


def _renewal(renewer: Renewer) -> Renewal:
    return Renewal(key_of(renewer.source), renewer.credential, renewer.trouble)


def _tell(connection: Connection, renewal: Renewal) -> int:
    """Gives a job that still uses the proxy, or else 0."""
    return connection.request("POST", "/proxies", int, body=renewal, resuming=True)
