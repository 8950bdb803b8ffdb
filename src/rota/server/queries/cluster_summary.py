"""The whole cluster in one answer. Counting takes a look at every unfinished job, so a count is used again."""

import heapq
import time
from collections import Counter, defaultdict
from itertools import islice
from operator import attrgetter

from msgspec.structs import replace

from rota.core.fit import node_states, windows
from rota.core.state.cluster import Cluster
from rota.model.cluster.nodes import WHOLE, Slot
from rota.model.dashboard_views import Amounts, NodeNote, Overview, RunningTask
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import Counts, Job, State
from rota.server.auth.guard import Auth, Caller
from rota.server.ops import usage_history
from rota.server.queries import cluster_queries, job_details, job_queries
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
            at=time.time(),
            capacity=Amounts(
                cpus=sum(node.cpus for node in nodes),
                memory_bytes=sum(node.memory_bytes for node in nodes),
                gpus=sum(len(node.info.gpus) for node in nodes),
            ),
            held=usage_history.held(cluster),
            nodes=Counter(node_states.state(cluster, node)[0] for node in cluster.nodes.values()),
            jobs={state: 0 for state in State if not state.finished} | Counter(job.state for job in jobs),
            tasks=Counts(*(sum(map(attrgetter(name), tasks)) for name in Counts.__struct_fields__)),
            running=job_queries.job_views(writer, islice(running, _SHOWN)),
            waiting=job_queries.job_views(writer, islice(waiting, _SHOWN)),
            users=cluster_queries.user_views(writer, self._auth),
            node_notes=_node_notes(cluster),
        )


def _node_notes(cluster: Cluster) -> list[NodeNote]:
    named = defaultdict[str, list[str]](list)
    for name, node in cluster.nodes.items():
        if why := node_states.state(cluster, node)[1]:
            named[why.removeprefix("is ")].append(name)
        elif window := windows.upcoming(node.record, cluster.wall):
            named[window.describe(cluster.wall)].append(name)
    commonest = heapq.nlargest(_SHOWN, named.items(), key=lambda note: len(note[1]))
    return [NodeNote(message, heapq.nsmallest(_SHOWN, names), len(names)) for message, names in commonest]


def running_tasks(
    writer: Writer, caller: Caller, node: str | None, after: int, limit: int
) -> list[RunningTask]:
    cluster = writer.cluster
    if node is not None and node not in cluster.nodes:
        return []
    among = cluster.slots if node is None else cluster.nodes[node].slots
    running = (key for key, slot in among.items() if key > after and slot.record.running is not None)
    slots = [among[key] for key in heapq.nsmallest(limit, running)]
    numberings = {job: job_queries.numbering(writer, job.record) for job in {slot.job for slot in slots}}
    readable = (job for job in numberings if caller.acts_for(job.record.owner))
    values_of = {job: job_details.parameters_by_number(writer, job.record) for job in readable}
    tasks = [_running_task(slot.record, slot.job.record, numberings[slot.job]) for slot in slots]
    return [
        replace(task, parameters=values_of[slot.job](task.task)) if slot.job in values_of else task
        for slot, task in zip(slots, tasks, strict=True)
    ]


def _running_task(slot: Slot, job: Job, numbering: Numbering) -> RunningTask:
    return RunningTask(
        slot=slot.id,
        job=job.id,
        task=numbering.number(slot.running or 0),
        name=job.name,
        owner=job.owner,
        node=slot.node,
        started_at=slot.running_since or slot.opened_at,
        cpus=slot.allocation.cpus,
        gpus=slot.allocation.gpu_parts / WHOLE,
    )
