"""Keeping each configured pool as full as it may be. A slow pool delays nothing else: each has a thread."""

import asyncio
import contextlib
import hashlib
import logging
import os
import threading

from rota.errors import RotaError
from rota.model.nodes import Grant, Loan
from rota.pools.ssh import SshPool
from rota.pools.standing import Pool, PoolSettings
from rota.server.service import Service
from rota.store.credentials import Credential
from rota.wire.home import Home, host_name, private_directory

log = logging.getLogger(__name__)
_LOOK_AGAIN_S = 60


class Standing:
    def __init__(self, service: Service, home: Home, name: str, settings: PoolSettings) -> None:
        self._service, self._name, self._settings = service, name, settings
        self._loop, self._stopped = asyncio.get_running_loop(), threading.Event()
        self._id = hashlib.sha256(os.fsencode(f"{host_name()} {home.path} {name}")).hexdigest()[:12]
        directory = private_directory(home.socket.with_name(f"pool-{self._id}"))
        self._pool: Pool = SshPool(settings, directory, str(home.tunnel_socket))
        threading.Thread(target=self._keep, name=f"pool-{name}", daemon=True).start()

    def close(self) -> None:
        """The agents' tasks run on for a lease, so a restart of the server loses none."""
        self._stopped.set()
        for machine in self._pool.list():
            with contextlib.suppress(RotaError):
                self._pool.terminate(machine)

    def _keep(self) -> None:
        most = self._settings.max_machines
        while not self._stopped.is_set():
            try:
                count = len(self._pool.list())
                if most is None or count < most:
                    self._pool.launch(most and most - count, self._lend)
            except Exception as error:
                log.error("pool %s: %s", self._name, error, exc_info=not isinstance(error, RotaError))
            self._stopped.wait(_LOOK_AGAIN_S)

    def _lend(self, machine: str) -> Loan:
        service, settings = self._service, self._settings

        async def issue() -> str:
            known = service.writer.cluster.nodes.get(machine)
            name = f"{machine}.{self._name}" if known and known.record.grant.pool != self._name else machine
            credential = Credential("join", Grant(service.account, pool=self._name), name)
            return await service.writer.commit(lambda now: service.auth.issue(credential))

        secret = asyncio.run_coroutine_threadsafe(issue(), self._loop).result()
        lease_s = service.writer.settings.lost_after_s
        return Loan(self._id, machine, secret, None, lease_s, settings.tolerance, settings.cpus)
