"""Deleting the large results that only other calls needed.

A client says which futures it has dropped, once the server has every call that takes them. Such a result goes when
all its *takers* have succeeded. If one of them ends otherwise, it is spared for good: a retry needs it, and so may
its owner.

The takers are found by searching the calls that have not succeeded, so no count has to outlast a restart or a retry.
The search runs only while dropped results exist, and for a small share of the time.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from rota.core.state.clock import Now
from rota.model.jobs.tasks import UNSUCCESSFUL, Phase, TaskId
from rota.server.commands import call_graphs
from rota.server.queries import job_queries
from rota.server.writer import Writer
from rota.store.payloads import DroppedResult

_REST_FACTOR = 20
_ROWS_AT_ONCE = 500


class Intermediates:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._payloads = writer.store.payloads
        self._graph_news: int | None = None  # the cluster's count at the last search
        self._next_search = 0.0

    async def drop(self, job: int, spans: list[tuple[int, int]]) -> None:
        def note(now: Now) -> None:
            job_queries.find_kept(self._writer, job)
            self._payloads.add_dropped(job, spans)

        await self._writer.commit(note)
        self._graph_news = None

    async def unneeded(self) -> AsyncIterator[Path]:
        """The blobs to delete. Their jobs no longer hold them."""
        writer = self._writer
        if self._graph_news == writer.cluster.graph_news or time.monotonic() < self._next_search:
            return
        self._graph_news = writer.cluster.graph_news
        started = time.monotonic()
        by_owner = defaultdict[str, dict[TaskId, DroppedResult]](dict)
        for result in self._payloads.dropped_results():
            by_owner[result.owner][result.task] = result
        settled = []
        for owner, results in by_owner.items():
            settled += await self._settle(owner, results)
        self._next_search = time.monotonic() + _REST_FACTOR * (time.monotonic() - started)
        for first in range(0, len(settled), _ROWS_AT_ONCE):
            page = settled[first : first + _ROWS_AT_ONCE]
            await writer.commit(partial(self._save, page))
            for result, is_spared in page:
                if not is_spared:
                    yield writer.store.blobs.path(result.owner, result.blob)

    async def _settle(
        self, owner: str, results: dict[TaskId, DroppedResult]
    ) -> list[tuple[DroppedResult, bool]]:
        """Those that no longer wait for a taker, each with whether it is spared."""
        awaited = set[TaskId]()
        spared = set[TaskId]()
        for job in self._payloads.takers(owner):
            tasks = call_graphs.tasks_of(self._writer, job_queries.find(self._writer, job))
            unsucceeded = (first for first, _, state in tasks.runs() if state.phase is not Phase.SUCCEEDED)
            for page in self._payloads.pages_of_depends_on(job, next(unsucceeded, tasks.total)):
                for position, inputs in page.items():
                    if taken := results.keys() & inputs:
                        phase = tasks[position].phase
                        if phase is not Phase.SUCCEEDED:
                            (spared if phase in UNSUCCESSFUL else awaited).update(taken)
                await asyncio.sleep(0)
        return [(results[task], task in spared) for task in results.keys() - (awaited - spared)]

    def _save(self, settled: list[tuple[DroppedResult, bool]], now: Now) -> None:
        for result, is_spared in settled:
            if is_spared:
                self._payloads.spare_result(result)
            else:
                self._payloads.delete_result(result)
