"""A job with a begin time is *early* until then. It stands in no line meanwhile, so it reserves and boots nothing."""

import heapq

from rota.core.jobs import recalls
from rota.core.state.clock import LOOK_AGAIN_S, Expiry, Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob


def watch(cluster: Cluster, job: LiveJob, now: Now) -> None:
    """For a job that is new, has come back, or has a new begin time."""
    begin_at = job.record.policy.begin_at or 0
    cluster.set_early(job, begin_at > now.wall)
    if job.is_early:
        heapq.heappush(cluster.begins, Expiry(begin_at, job.record.id))
        _set_deadline(cluster, now)
        for slot in job.busy.values():
            recalls.recall(cluster, slot)


def begin_due(cluster: Cluster, now: Now) -> None:
    while cluster.begins and cluster.begins[0].wall <= now.wall:
        due = heapq.heappop(cluster.begins)
        job = cluster.jobs.get(due.job)
        if job and job.record.policy.begin_at == due.wall:
            cluster.set_early(job, False)
    _set_deadline(cluster, now)


def _set_deadline(cluster: Cluster, now: Now) -> None:
    cluster.next_begin_at = None
    if cluster.begins:
        cluster.next_begin_at = now.monotonic + min(cluster.begins[0].wall - now.wall, LOOK_AGAIN_S)
