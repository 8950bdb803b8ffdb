"""Keeping new tasks off a node that fails them through its own fault.

A node is *suspect* when a job's tasks keep failing on it at once, while a *witness* (another node) runs that job
without failing. It gets no new tasks from then on. If a witness finishes a task or keeps running, the node is
quarantined for a time, which doubles each time. If the witnesses fail too, the fault is the job's.

One user's failures quarantine it for that user alone, so that nobody's script can take a node from the others.
"""

from dataclasses import replace

from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.live import Death, LiveJob, LiveNode, Quarantine

_AT_ONCE_S = 5.0
_FAILURES = 3
_FAILURES_AFTER_SUCCESS = 10  # a sweep may well hold a few bad tasks in a row
_FAULT_S = 6  # by when its agent has said whether the trouble lasts
_MAX_QUARANTINE_S = 1_800
# Two attempts died alike if the times after which they did differ by no more than either of these.
_ALIKE_S = 2.0
_ALIKE_PART = 0.2


def succeeded(cluster: Cluster, job: LiveJob, node: LiveNode, now: Now) -> None:
    job.streaks[node.record.name] = 0
    cluster.note_proven(job, node)
    if not node.quarantine:
        node.quarantines = 0
    for suspect, suspicion in _blamed_by(cluster, job):
        if suspicion.certain:
            continue
        if suspect is node:
            lift(cluster, node)
        else:
            quarantine(cluster, suspect, suspicion.why, now, job.record.id)


def failed(cluster: Cluster, job: LiveJob, node: LiveNode, wall_s: float, how: str, now: Now) -> None:
    if len(cluster.nodes) < 2:
        return
    name = node.record.name
    streak = job.streaks[name] = job.streaks.get(name, 0) + 1
    if not _has_witness(job):
        for suspect, _ in _blamed_by(cluster, job):
            lift(cluster, suspect)
        return
    enough = _FAILURES_AFTER_SUCCESS if name in job.proven else _FAILURES
    if wall_s >= _AT_ONCE_S or streak < enough:
        return
    if not node.quarantine:
        why = f"{streak} tasks of job {job.record.id} in a row failed at once ({how})"
        until = now.monotonic + _AT_ONCE_S
        node.quarantine = Quarantine(until, why, job.record.id, certain=False, owner=job.record.owner)
        cluster.quarantined[name] = node
    elif node.quarantine.owner != job.record.owner:
        node.quarantine = replace(node.quarantine, owner=None)


def quarantine(
    cluster: Cluster, node: LiveNode, why: str, now: Now, job: int | None = None, owner: str | None = None
) -> None:
    if node.quarantine and node.quarantine.certain:
        return
    if node.quarantine and job:
        owner = node.quarantine.owner
    until = now.monotonic + min(_doubled_s(cluster.tuning.quarantine_s, node), _MAX_QUARANTINE_S)
    _impose(cluster, node, Quarantine(until, why, job, certain=True, owner=owner))


def faulted(cluster: Cluster, node: LiveNode, why: str, now: Now, owner: str | None = None) -> None:
    """It could not set a slot up. Trying again costs no task anything, so the pause stays short."""
    if node.quarantine and node.quarantine.certain:
        if node.quarantine.owner in (None, owner):
            return
        owner = None  # a second user has met it
    until = now.monotonic + min(_doubled_s(_FAULT_S, node), cluster.tuning.quarantine_s)
    _impose(cluster, node, Quarantine(until, why, job=None, certain=True, owner=owner))


def killed(cluster: Cluster, job: LiveJob, task: int, death: Death, now: Now, *, is_last: bool) -> bool:
    """On an SSH host or a pool's machine, by a signal that rota did not send. Says whether the task is at fault.

    Otherwise the node is quarantined. `is_last` is for a task that has used its reruns up.
    """
    if is_last or _dies_anywhere(job, task, death):
        job.deaths.pop(task, None)
        job.own_death = death
        for suspect, _ in _blamed_by(cluster, job):
            suspect.quarantines = 0
            lift(cluster, suspect)
        return True
    job.deaths[task] = death
    node = cluster.nodes[death.node]
    owner = job.record.owner
    if node.quarantine and node.quarantine.owner != owner:
        node.quarantine = replace(node.quarantine, owner=None, job=None)
    quarantine(cluster, node, f"a task was killed from outside by {death.how}", now, job.record.id, owner)
    return False


def lift(cluster: Cluster, node: LiveNode) -> None:
    node.quarantine = None
    cluster.quarantined.pop(node.record.name, None)
    cluster.touch_node(node)


def end_quarantines(cluster: Cluster, now: Now) -> None:
    for node in list(cluster.quarantined.values()):
        ended = node.quarantine
        if not ended or now.monotonic < ended.until:
            continue
        job = cluster.jobs.get(ended.job or 0)
        if not ended.certain and job and _has_witness(job):
            quarantine(cluster, node, ended.why, now, job.record.id)
        else:
            lift(cluster, node)


def _impose(cluster: Cluster, node: LiveNode, quarantine: Quarantine) -> None:
    node.quarantine = quarantine
    node.quarantines += 1
    cluster.quarantined[node.record.name] = node
    cluster.node_news += 1


def _doubled_s(first_s: float, node: LiveNode) -> float:
    return first_s * (1 << min(node.quarantines, 20))


def _blamed_by(cluster: Cluster, job: LiveJob) -> list[tuple[LiveNode, Quarantine]]:
    return [
        (node, node.quarantine)
        for node in cluster.quarantined.values()
        if node.quarantine and node.quarantine.job == job.record.id
    ]


def _has_witness(job: LiveJob) -> bool:
    names = job.proven | {slot.record.node for slot in job.busy.values()}
    return any(not job.streaks.get(name) for name in names)


def _dies_anywhere(job: LiveJob, task: int, death: Death) -> bool:
    """A lab's hosts may be switched off together, so other tasks' deaths count only in a job that never ran."""
    others = [job.deaths.get(task)]
    if not job.proven:
        others.append(job.own_death)
    if not job.proven and death.after_s < _AT_ONCE_S:
        others += (other for other in job.deaths.values() if other.node != death.node)
    return any(_is_alike(death, other) for other in others if other)


def _is_alike(one: Death, other: Death) -> bool:
    shorter_s, longer_s = sorted((one.after_s, other.after_s))
    return one.how == other.how and longer_s - shorter_s <= max(_ALIKE_S, longer_s * _ALIKE_PART)
