"""Benching a node that fails tasks through its own fault.

A node is suspect when a job's tasks keep failing on it at once, while a witness (another node) runs that
job without failing. It gets no new tasks from then on. If a witness finishes a task or keeps running, the
node is benched for a time, which doubles each time. If the witnesses fail too, the fault is the job's.
One user's failures bench it for that user alone, so that nobody's script can take a node from the others.
"""

from dataclasses import replace

from rota.core.state import Bench, Cluster, LiveJob, LiveNode, Now

_AT_ONCE_S = 5.0
_FAILURES, _FAILURES_AFTER_SUCCESS = 3, 10  # a sweep may well hold a few bad tasks in a row
_MAX_BENCH_S = 1_800


def succeeded(cluster: Cluster, job: LiveJob, node: LiveNode, now: Now) -> None:
    job.streaks[node.record.name] = 0
    job.proven.add(node.record.name)
    if not node.bench:
        node.benchings = 0
    for suspect in list(cluster.benched.values()):
        if suspect.bench and not suspect.bench.certain and suspect.bench.job == job.record.id:
            if suspect is node:
                restore(cluster, node)
            else:
                bench(cluster, suspect, suspect.bench.why, now, job.record.id)


def failed(cluster: Cluster, job: LiveJob, node: LiveNode, wall_s: float, how: str, now: Now) -> None:
    if len(cluster.nodes) < 2:
        return
    name = node.record.name
    streak = job.streaks[name] = job.streaks.get(name, 0) + 1
    enough = _FAILURES_AFTER_SUCCESS if name in job.proven else _FAILURES
    if not _has_witness(job):
        for suspect in list(cluster.benched.values()):
            if suspect.bench and suspect.bench.job == job.record.id:
                restore(cluster, suspect)
    elif not node.bench and wall_s < _AT_ONCE_S and streak >= enough:
        why = f"{streak} tasks of job {job.record.id} in a row failed at once ({how})"
        node.bench = Bench(now.monotonic + _AT_ONCE_S, why, job.record.id, False, job.record.owner)
        cluster.benched[name] = node
    elif node.bench and node.bench.owner != job.record.owner and wall_s < _AT_ONCE_S and streak >= enough:
        node.bench = replace(node.bench, owner=None)


def bench(cluster: Cluster, node: LiveNode, why: str, now: Now, job: int | None = None) -> None:
    if node.bench and node.bench.certain:
        return
    pause_s = min(cluster.tuning.bench_s * 2 ** min(node.benchings, 20), _MAX_BENCH_S)
    owner = node.bench.owner if node.bench and job else None
    node.bench, node.benchings = Bench(now.monotonic + pause_s, why, job, True, owner), node.benchings + 1
    cluster.node_news += 1
    cluster.benched[node.record.name] = node


def restore(cluster: Cluster, node: LiveNode) -> None:
    node.bench = None
    cluster.benched.pop(node.record.name, None)
    cluster.touch_node(node)


def end_benches(cluster: Cluster, now: Now) -> None:
    for node in list(cluster.benched.values()):
        if node.bench and node.bench.until <= now.monotonic:
            job = cluster.jobs.get(node.bench.job or 0)
            if not node.bench.certain and job and _has_witness(job):
                bench(cluster, node, node.bench.why, now, job.record.id)
            else:
                restore(cluster, node)


def _has_witness(job: LiveJob) -> bool:
    names = job.proven | {slot.record.node for slot in job.busy.values()}
    return any(not job.streaks.get(name) for name in names)
