"""How long tasks will take. A forecast uses only time limits and what has already finished."""

from itertools import islice

from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveJob, LiveSlot, Reservation
from rota.model.cluster.queues import QueuePolicy

_SAMPLED_SLOTS = 64
_REMEMBERED_JOBS = 2  # as in EASY++
_SLACK_S = 1.0  # for starting and reporting, which a task's own time leaves out


def learn(cluster: Cluster, job: LiveJob, took_s: float) -> None:
    """A job's first task to end also goes into its owner's history."""
    if job.typical_s is None:
        cluster.change_user(job.user, recent_s=(*job.user.record.recent_s, took_s)[-_REMEMBERED_JOBS:])
    job.typical_s = took_s if job.typical_s is None else (job.typical_s + took_s) / 2


def guess_s(job: LiveJob) -> float | None:
    """From the job's own tasks, or else from its owner's last jobs."""
    recent_s = job.user.record.recent_s
    return sum(recent_s) / len(recent_s) if job.typical_s is None and recent_s else job.typical_s


def task_s(cluster: Cluster, job: LiveJob) -> float | None:
    """The guess, but never above the limit. `easy` goes by the limit wherever there is one."""
    policy, guessed_s = job.record.policy, guess_s(job)
    if (limit_s := policy.request.time_s) is None:
        return guessed_s
    if guessed_s is None or cluster.queues[policy.queue].record.policy is QueuePolicy.EASY:
        return limit_s
    return min(guessed_s, limit_s)


def end_of(slot: LiveSlot, wall: float, reservation: Reservation | None = None) -> tuple[float, bool]:
    """When the slot could be given up, and whether that is more than a guess."""
    if not slot.batches or not slot.late:
        return wall, True
    if slot.expected_s is not None and wall < slot.fed_at + slot.expected_s + _SLACK_S:
        return max(slot.fed_at + slot.expected_s, wall), True
    if reservation in slot.lent_by:
        return wall, False  # it has broken its promise, and must not win time for others to do the same
    if limit_s := slot.job.record.policy.request.time_s:
        return max(slot.fed_at + limit_s, wall), True
    return wall + max(wall - slot.fed_at, 0), False  # as long again


def remaining_s(job: LiveJob) -> float | None:
    """On the slots that it has now."""
    if job.typical_s is None or not job.busy:
        return None
    some = [slot.record for slot in islice(job.busy.values(), _SAMPLED_SLOTS)]
    ended = sum(slot.tasks for slot in some)
    each_s = sum(slot.busy_s for slot in some) / ended if ended else job.typical_s  # the mean is steadier
    return each_s * max(job.tasks.unfinished / len(job.busy) - 0.5, 0.5)  # running ones are half done
