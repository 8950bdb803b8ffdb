"""Whether a task would run into one of a node's maintenance windows.

Its time limit decides. Without one it is given the longest that its job's tasks have run, and as long again, but at
most a day more. Until one of them has succeeded that says little, so it is also given what its owner's last jobs
took, within half a day and a week. Thus a window that is far off keeps nothing from starting.
"""

import math
from itertools import islice

from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.model.cluster.nodes import Node
from rota.model.cluster.windows import Window
from rota.model.units import format_roughly

_LEAST_S = 1.0  # which covers the batches that a slot of quick tasks holds
_MOST_MARGIN_S = 86_400
_UNKNOWN_LEAST_S = 12 * 3_600  # so that a window in the morning leaves the working day before it alone
_UNKNOWN_MOST_S = 7 * 86_400
_OLDEST_SLOTS = 8


def upcoming(node: Node, wall: float) -> Window | None:
    """The one that is under way, or else the next."""
    for window in node.windows:
        if wall < window.ends_at:
            return window
    return None


def is_under_way(node: Node, wall: float) -> bool:
    return any(window.covers(wall) for window in node.windows)


def in_the_way(node: LiveNode, job: LiveJob, wall: float) -> Window | None:
    """Of a task that starts at this time."""
    window = upcoming(node.record, wall)
    return window if window and window.starts_at <= wall + _needed_s(node, job, wall) else None


def why_not(node: LiveNode, job: LiveJob, wall: float) -> str | None:
    """In words that follow the node's name."""
    window = in_the_way(node, job, wall)
    if not window:
        return None
    said = f"is {window.describe(wall)}"
    if window.covers(wall):
        return said
    task = "a task" if _limit_s(node, job) else "a task without --time"
    return f"{said}, and {task} may take {format_roughly(_needed_s(node, job, wall))}"


def last_start(node: LiveNode, job: LiveJob, wall: float) -> float:
    """From then on, the next window is in the way."""
    window = upcoming(node.record, wall)
    return window.starts_at - _needed_s(node, job, wall) if window else math.inf


def next_start(node: LiveNode, job: LiveJob, wall: float) -> float:
    """The first time at which none is in the way."""
    while window := in_the_way(node, job, wall):
        wall = window.ends_at
    return wall


def stops_at(slot: LiveSlot) -> float | None:
    """When its running task reaches its time limit."""
    limit_s = _limit_s(slot.node, slot.job)
    return _started_at(slot) + limit_s if limit_s else None


def may_run_into(slot: LiveSlot, window: Window, wall: float) -> bool:
    """Of its running task."""
    end = stops_at(slot) or _started_at(slot) + _guessed_s(slot.job, wall)
    return window.starts_at <= max(end, wall)


def _started_at(slot: LiveSlot) -> float:
    leader = slot.leader or slot
    return leader.record.running_since or leader.fed_at


def _limit_s(node: LiveNode, job: LiveJob) -> float | None:
    return job.groups.on(node.record.name).request.time_s


def _needed_s(node: LiveNode, job: LiveJob, wall: float) -> float:
    if limit_s := _limit_s(node, job):
        return limit_s
    # A task there waits for this job, so holding it back on a guess would only drag that task into the window.
    if any(slot.awaits and slot.lends_to(job) for slot in node.slots.values()):
        return 0
    return _guessed_s(job, wall)


def _guessed_s(job: LiveJob, wall: float) -> float:
    # Those that have been busy longest come first.
    running_s = (wall - slot.fed_at for slot in islice(job.busy.values(), _OLDEST_SLOTS))
    longest_s = max(job.longest_s, max(running_s, default=0))
    least_s = _LEAST_S
    if job.record.tasks.succeeded and not job.proven:  # the server has restarted, and knows only this
        least_s = max(2 * max(job.user.record.recent_s, default=_UNKNOWN_LEAST_S), least_s)
    elif not job.proven:
        least_s = min(max(job.guessed_task_s or 0, _UNKNOWN_LEAST_S), _UNKNOWN_MOST_S)
    return max(longest_s + min(longest_s, _MOST_MARGIN_S), least_s)
