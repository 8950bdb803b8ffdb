"""Closing the open jobs whose client has been gone for its timeout."""

import time

from rota.core.inputs.jobs import CloseJob
from rota.core.state.clock import Now
from rota.server.links.executors import Executors
from rota.server.writer import Writer

_JOBS_A_SECOND = 5_000  # so that a long queue is looked through less often


class AbandonedJobs:
    def __init__(self, writer: Writer, executors: Executors) -> None:
        self._writer = writer
        self._executors = executors
        self._alone_since: dict[int, float] = {}
        self._next_check = 0.0

    async def close_due(self) -> None:
        writer = self._writer
        moment = time.monotonic()
        if moment < self._next_check:
            return
        self._next_check = moment + len(writer.cluster.jobs) / _JOBS_A_SECOND
        timeouts_s = {
            key: job.record.policy.client_timeout_s or writer.settings.client_timeout_s
            for key, job in writer.cluster.jobs.items()
            if job.record.open and not self._executors.has_client(key)
        }
        self._alone_since = {key: self._alone_since.get(key, moment) for key in timeouts_s}
        due = [key for key, since in self._alone_since.items() if moment - since >= timeouts_s[key]]

        def close(now: Now) -> None:
            for key in due:
                if key in writer.cluster.jobs:
                    writer.apply(CloseJob(key))

        if due:
            await writer.commit(close)
