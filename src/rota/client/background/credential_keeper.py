"""The keeper that renews a credential, until the last job that uses it has ended."""

import contextlib
import time
from pathlib import Path

import msgspec

from rota.client.background import keeper
from rota.client.transport.connection import Connection
from rota.errors import DeniedError, RefusedError, RotaError, UnreachableError
from rota.host import locks, time_scale
from rota.host.credential_renewal import Renewer
from rota.model.jobs.task_credentials import Source
from rota.wire.api import Renewal

_LEAST_LOOK_S = 0.25
_MOST_LOOK_S = 5
_REPEAT_S = 60  # for a job that was submitted with the old credential just as the new one was sent


class Orders(msgspec.Struct, frozen=True):
    source: Source
    key: str  # under which the server knows the source


def keeper_lock(connection: Connection, key: str) -> Path:
    """One keeper serves all of a user's jobs with the same source, however many were submitted."""
    address = connection.address
    if connection.home:  # whose other endpoint may have a different name in each process
        address = msgspec.structs.replace(address, endpoints=address.endpoints[:1])
    if connection.node_login:  # whose secret keeps changing
        address = msgspec.structs.replace(address, secret=None)
    return keeper.lock_path("renewer", msgspec.json.encode(address), key)


def start(connection: Connection, orders: Orders) -> None:
    log_path = keeper_lock(connection, orders.key).with_suffix(".log")
    if not keeper.start(__name__, connection, orders, cwd="/", log_path=log_path):
        raise RefusedError(f"its keeper did not start, and {log_path} says why")


def main() -> None:
    connection, orders = keeper.read_orders(Orders)
    keeper.detach()  # before the lock, which must name this process for `rota renew` to stop it
    lock = keeper_lock(connection, orders.key)
    renewing = _Renewing(connection, orders)
    with contextlib.suppress(UnreachableError, DeniedError, RefusedError):
        while True:
            with keeper.holding(lock):
                keeper.outlast_outages(renewing.until_jobs_end, renewing.should_go_on)
            # Whoever submitted a job just now saw the lock held, and started no keeper.
            if not renewing.send(renewing.renewal()):
                return


class _Renewing:
    def __init__(self, connection: Connection, orders: Orders) -> None:
        self._connection = connection
        self._key = orders.key
        self._renewer = Renewer(orders.source)

    def renewal(self) -> Renewal:
        return Renewal(self._key, self._renewer.credential, self._renewer.trouble)

    def send(self, renewal: Renewal) -> int:
        """Gives a job that still uses the credential, or else 0."""
        return self._connection.request("POST", "/proxies", int, body=renewal, resuming=True)

    def until_jobs_end(self) -> None:
        sent = None
        repeat_at = 0.0
        job = 0
        while True:
            if sent:  # not before the server has said that some job wants it
                self._renewer.look()
            renewal = self.renewal()
            if renewal != sent or time.monotonic() >= repeat_at:
                sent = renewal
                repeat_at = time.monotonic() + _REPEAT_S
                job = self.send(renewal)
                if not job:
                    return
            wait_s = min(max(abs(self._left_s()) / 20, _LEAST_LOOK_S), time_scale.pause(_MOST_LOOK_S))
            if keeper.wait_for_job(self._connection, job, round(wait_s, 2)).state.finished:
                repeat_at = 0

    def should_go_on(self, error: RotaError) -> bool:
        """For as long as the server's copy may be good. The error may also be that its disk is full."""
        if isinstance(error, DeniedError) or self._is_cluster_down() or self._left_s() <= 0:
            return False
        time.sleep(time_scale.pause(_MOST_LOOK_S))
        return True

    def _left_s(self) -> float:
        credential = self._renewer.credential
        return credential.expires_at - time.time() if credential else 0

    def _is_cluster_down(self) -> bool:
        if not self._connection.home:
            return False
        holder = locks.last_holder(self._connection.home.server_lock)
        return not holder or holder.ended == "down"
