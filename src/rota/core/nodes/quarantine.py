"""Benching a node that fails tasks through its own fault.

A node is suspect when a job's tasks keep failing on it at once, while a witness (another node) runs that
job without failing. It gets no new tasks from then on. If a witness finishes a task or keeps running, the
node is benched for a time, which doubles each time. If the witnesses fail too, the fault is the job's.
One user's failures bench it for that user alone, so that nobody's script can take a node from the others.
"""

from dataclasses import replace

from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import Death, LiveJob, LiveNode, Quarantine

_AT_ONCE_S = 5.0
_FAILURES, _FAILURES_AFTER_SUCCESS = 3, 10  # a sweep may well hold a few bad tasks in a row
_FAULT_S = 6  # by when its agent has said whether the trouble lasts
_ALIKE_S, _ALIKE_PART = 2.0, 0.2  # of the times after which two attempts died
_MAX_QUARANTINE_S = 1_800


def succeeded(cluster: Cluster, job: LiveJob, node: LiveNode, now: Now) -> None:
    job.streaks[node.record.name] = 0
    job.proven.add(node.record.name)
    if not node.quarantine:
        node.benchings = 0
    for suspect in list(cluster.quarantined.values()):
        if suspect.quarantine and not suspect.quarantine.certain and suspect.quarantine.job == job.record.id:
            if suspect is node:
                restore(cluster, node)
            else:
                quarantine(cluster, suspect, suspect.quarantine.why, now, job.record.id)


def failed(cluster: Cluster, job: LiveJob, node: LiveNode, wall_s: float, how: str, now: Now) -> None:
    if len(cluster.nodes) < 2:
        return
    name = node.record.name
    streak = job.streaks[name] = job.streaks.get(name, 0) + 1
    enough = _FAILURES_AFTER_SUCCESS if name in job.proven else _FAILURES
    if not _has_witness(job):
        for suspect in list(cluster.quarantined.values()):
            if suspect.quarantine and suspect.quarantine.job == job.record.id:
                restore(cluster, suspect)
    elif not node.quarantine and wall_s < _AT_ONCE_S and streak >= enough:
        why = f"{streak} tasks of job {job.record.id} in a row failed at once ({how})"
        node.quarantine = Quarantine(now.monotonic + _AT_ONCE_S, why, job.record.id, False, job.record.owner)
        cluster.quarantined[name] = node
    elif (
        node.quarantine
        and node.quarantine.owner != job.record.owner
        and wall_s < _AT_ONCE_S
        and streak >= enough
    ):
        node.quarantine = replace(node.quarantine, owner=None)


def quarantine(
    cluster: Cluster, node: LiveNode, why: str, now: Now, job: int | None = None, owner: str | None = None
) -> None:
    if node.quarantine and node.quarantine.certain:
        return
    pause_s = min(cluster.tuning.quarantine_s * 2 ** min(node.benchings, 20), _MAX_QUARANTINE_S)
    owner = node.quarantine.owner if node.quarantine and job else owner
    node.quarantine, node.benchings = (
        Quarantine(now.monotonic + pause_s, why, job, True, owner),
        node.benchings + 1,
    )
    cluster.node_news += 1
    cluster.quarantined[node.record.name] = node


def faulted(cluster: Cluster, node: LiveNode, why: str, now: Now, owner: str | None = None) -> None:
    """It could not set a slot up. Trying again costs no task anything, so the pause stays short."""
    if node.quarantine and node.quarantine.certain and node.quarantine.owner in (None, owner):
        return
    pause_s = min(_FAULT_S * 2 ** min(node.benchings, 20), cluster.tuning.quarantine_s)
    owner = None if node.quarantine and node.quarantine.certain else owner  # a second user has met it
    node.quarantine, node.benchings = (
        Quarantine(now.monotonic + pause_s, why, None, True, owner),
        node.benchings + 1,
    )
    cluster.node_news += 1
    cluster.quarantined[node.record.name] = node


def killed(cluster: Cluster, job: LiveJob, task: int, death: Death, now: Now, *, is_last: bool) -> bool:
    """On a borrowed host, by a signal that rota did not send. Says whether the task is at fault itself.

    Otherwise the host is benched. `is_last` is for a task that has used its reruns up.
    """
    node, owner = cluster.nodes[death.node], job.record.owner
    if is_last or _dies_anywhere(job, task, death):
        job.deaths.pop(task, None)
        job.own_death = death
        for suspect in list(cluster.quarantined.values()):
            if suspect.quarantine and suspect.quarantine.job == job.record.id:
                suspect.benchings = 0
                restore(cluster, suspect)
        return True
    job.deaths[task] = death
    if node.quarantine and node.quarantine.owner != owner:
        node.quarantine = replace(node.quarantine, owner=None, job=None)
    quarantine(cluster, node, f"a task was killed from outside by {death.how}", now, job.record.id, owner)
    return False


def _dies_anywhere(job: LiveJob, task: int, death: Death) -> bool:
    """A room full of hosts may be switched off together, so other tasks' deaths count only in a job that never ran."""
    others = [job.deaths.get(task)]
    if not job.proven:
        others.append(job.own_death)
    if not job.proven and death.after_s < _AT_ONCE_S:
        others += (other for other in job.deaths.values() if other.node != death.node)
    return any(_is_alike(death, other) for other in others if other)


def _is_alike(one: Death, other: Death) -> bool:
    shorter_s, longer_s = sorted((one.after_s, other.after_s))
    return one.how == other.how and longer_s - shorter_s <= max(_ALIKE_S, longer_s * _ALIKE_PART)


def restore(cluster: Cluster, node: LiveNode) -> None:
    node.quarantine = None
    cluster.quarantined.pop(node.record.name, None)
    cluster.touch_node(node)


def end_quarantines(cluster: Cluster, now: Now) -> None:
    for node in list(cluster.quarantined.values()):
        if node.quarantine and node.quarantine.until <= now.monotonic:
            job = cluster.jobs.get(node.quarantine.job or 0)
            if not node.quarantine.certain and job and _has_witness(job):
                quarantine(cluster, node, node.quarantine.why, now, job.record.id)
            else:
                restore(cluster, node)


def _has_witness(job: LiveJob) -> bool:
    names = job.proven | {slot.record.node for slot in job.busy.values()}
    return any(not job.streaks.get(name) for name in names)
