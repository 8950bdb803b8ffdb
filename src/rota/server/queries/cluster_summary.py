"""The whole cluster in one answer. Counting takes a look at every unfinished job, so a count is used again."""

import heapq
import time
from collections import Counter
from itertools import islice
from operator import attrgetter

from rota.core.fit import node_filters
from rota.model.cluster.nodes import WHOLE
from rota.model.dashboard_views import Amounts, Overview, RunningTask
from rota.model.jobs.job import Counts, State
from rota.server.auth.guard import Auth
from rota.server.ops import usage_history
from rota.server.queries import cluster_queries, job_queries
from rota.server.writer import Writer

_SHOWN = 12
_SHARE = 0.02  # of the server's time, at most
_FREE_S = 0.005  # a count that takes less is always made anew


class ClusterSummary:
    def __init__(self, writer: Writer, auth: Auth) -> None:
        self._writer = writer
        self._auth = auth
        self._good_until = 0.0

    def overview(self) -> Overview:
        if time.monotonic() >= self._good_until:
            started = time.thread_time()
            self._last = self._count()
            took_s = time.thread_time() - started
            self._good_until = time.monotonic() + (took_s / _SHARE if took_s > _FREE_S else 0)
        return self._last

    def _count(self) -> Overview:
        writer = self._writer
        cluster = writer.cluster
        nodes = [node.record for node in cluster.nodes.values() if node.connected]
        jobs = [job.record for job in cluster.jobs.values()]
        running = (job for job in jobs if job.tasks.running)
        waiting = (job for job in jobs if not job.tasks.running)
        tasks = [job.tasks for job in jobs]
        return Overview(
            time.time(),
            Amounts(
                sum(node.cpus for node in nodes),
                sum(node.memory_bytes for node in nodes),
                sum(len(node.info.gpus) for node in nodes),
            ),
            usage_history.held(cluster),
            Counter(node_filters.state(cluster, node)[0] for node in cluster.nodes.values()),
            {state: 0 for state in State if not state.finished} | Counter(job.state for job in jobs),
            Counts(*(sum(map(attrgetter(name), tasks)) for name in Counts.__struct_fields__)),
            job_queries.job_views(writer, islice(running, _SHOWN)),
            job_queries.job_views(writer, islice(waiting, _SHOWN)),
            cluster_queries.user_views(writer, self._auth),
        )


def running_tasks(writer: Writer, node: str | None, after: int, limit: int) -> list[RunningTask]:
    cluster = writer.cluster
    among = cluster.slots if node is None else cluster.nodes[node].slots if node in cluster.nodes else {}
    keys = heapq.nsmallest(
        limit, (key for key, slot in among.items() if key > after and slot.record.running is not None)
    )
    numberings = {job: job_queries.numbering(writer, job.record) for job in {among[key].job for key in keys}}
    return [
        RunningTask(
            slot.id,
            slot.job,
            numberings[job].number(slot.running or 0),
            job.record.name,
            job.record.owner,
            slot.node,
            slot.running_since or slot.opened_at,
            slot.allocation.cpus,
            slot.allocation.gpu_parts / WHOLE,
        )
        for slot, job in ((among[key].record, among[key].job) for key in keys)
    ]
