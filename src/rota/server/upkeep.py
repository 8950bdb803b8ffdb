"""Housekeeping on a slow clock: jobs whose client is gone, results whose time is up, and stray blobs."""

import time

from rota.core import lifecycle
from rota.core.state import Now
from rota.server import retention
from rota.server.executors import Executors
from rota.server.writer import Writer

_JOBS_A_SECOND = 5_000  # so that a long queue is looked through less often
_STRAY_BLOB_S = 86_400  # a blob is sent before the job that names it
_SWEEP_EVERY_S = 3_600


class Upkeep:
    def __init__(self, writer: Writer, executors: Executors) -> None:
        self._writer, self._executors = writer, executors
        self._alone_since: dict[int, float] = {}
        self._next_client_check = 0.0
        self._next_sweep = 0.0

    async def run_once(self) -> None:
        await self._close_abandoned_jobs()
        await retention.expire(self._writer)
        self._sweep_blobs()

    async def _close_abandoned_jobs(self) -> None:
        writer, moment = self._writer, time.monotonic()
        if moment < self._next_client_check:
            return
        timeouts_s = {
            key: job.record.terms.client_timeout_s or writer.settings.client_timeout_s
            for key, job in writer.cluster.jobs.items()
            if job.record.open and not self._executors.has_client(key)
        }
        self._next_client_check = moment + len(writer.cluster.jobs) / _JOBS_A_SECOND
        self._alone_since = {key: self._alone_since.get(key, moment) for key in timeouts_s}

        def close(now: Now) -> None:
            for key in filter(writer.cluster.jobs.__contains__, due):
                lifecycle.close(writer.cluster, writer.cluster.jobs[key])

        if due := [key for key, since in self._alone_since.items() if moment - since >= timeouts_s[key]]:
            await writer.commit(close)

    def _sweep_blobs(self) -> None:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_EVERY_S
            for path in self._writer.store.blobs.older_than(time.time() - _STRAY_BLOB_S):
                if not self._writer.store.payloads.blob_in_use(path.name):
                    path.unlink()
