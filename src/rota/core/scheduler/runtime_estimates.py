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
        recent_s = (*job.user.record.recent_s, took_s)
        cluster.change_user(job.user, recent_s=recent_s[-_REMEMBERED_JOBS:])
        job.typical_s = took_s
    else:
        job.typical_s = (job.typical_s + took_s) / 2


def task_s(cluster: Cluster, job: LiveJob) -> float | None:
    """The guess, but never above the limit. `easy` goes by the limit wherever there is one."""
    return task_s_within(cluster, job, job.groups.next.request.time_s)


def task_s_within(cluster: Cluster, job: LiveJob, limit_s: float | None) -> float | None:
    """The same, if this were its limit."""
    group = job.groups.next
    guessed_s = job.guessed_task_s
    if limit_s is None:
        return guessed_s
    if guessed_s is None or cluster.queues[group.queue].record.policy is QueuePolicy.EASY:
        return limit_s
    return min(guessed_s, limit_s)


def unproven_limit_s(job: LiveJob) -> float | None:
    """Its limit, until one of its own tasks has ended."""
    return job.groups.next.request.time_s if job.typical_s is None else None


def cautious_task_s(cluster: Cluster, job: LiveJob) -> float | None:
    """Its limit, where `task_s` would rest only on its owner's other jobs."""
    return unproven_limit_s(job) or task_s(cluster, job)


def end_of(slot: LiveSlot, wall: float, reservation: Reservation | None = None) -> float:
    """When the slot could be given up."""
    if not slot.batches or not slot.late:
        return wall
    if slot.expected_s is not None and wall < slot.fed_at + slot.expected_s + _SLACK_S:
        return max(slot.fed_at + slot.expected_s, wall)
    if reservation in slot.lent_by:
        return wall  # it has broken its promise, and must not win time for others to do the same
    if limit_s := _limit_s(slot):
        return max(slot.fed_at + limit_s, wall)
    return wall + max(wall - slot.fed_at, 0)  # as long again


def cautious_end(slot: LiveSlot, wall: float, reservation: Reservation | None) -> float:
    """The same, but at its limit where `end_of` would rest only on its owner's other jobs."""
    if slot.batches and slot.job.typical_s is None and (limit_s := _limit_s(slot)):
        return max(slot.fed_at + limit_s, wall)
    return end_of(slot, wall, reservation)


def known_end(slot: LiveSlot, wall: float) -> float | None:
    """Its `cautious_end`, unless that is a mere guess: for a task that has outrun its forecast, and has no limit."""
    has_outrun = slot.expected_s is None or wall >= slot.fed_at + slot.expected_s + _SLACK_S
    is_guess = slot.batches and slot.late and has_outrun and not _limit_s(slot)
    return None if is_guess else cautious_end(slot, wall, None)


def remaining_s(job: LiveJob) -> float | None:
    """On the slots that it has now."""
    if job.typical_s is None or not job.busy:
        return None
    some = [slot.record for slot in islice(job.busy.values(), _SAMPLED_SLOTS)]
    ended = sum(slot.tasks for slot in some)
    each_s = sum(slot.busy_s for slot in some) / ended if ended else job.typical_s  # the mean is steadier
    rounds = job.tasks.unfinished / len(job.busy)
    return each_s * max(rounds - 0.5, 0.5)  # the running ones are half done


def _limit_s(slot: LiveSlot) -> float | None:
    return slot.job.groups.on(slot.record.node).request.time_s
