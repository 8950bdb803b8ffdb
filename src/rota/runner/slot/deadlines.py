"""When a slot's task is warned and stopped, and how long it then has.

A task that has asked for a warning gets it before its time limit, its node's end, a drain and a preemption. Before the
last three, the warning is the time that it has to save, so little grace follows unless it has asked for more.
"""

from msgspec import Struct
from msgspec.structs import replace

from rota.model.input_limits import MAX_GRACE_S
from rota.model.jobs.task_spec import Command
from rota.model.jobs.tasks import Stop, StopReason
from rota.model.units import format_duration
from rota.wire import slots

_SET_HANDLER_S = 10.0  # for a program to get ready for its warning signal
_AFTER_WARNING_S = 1.0
_AFTER_PEER_S = 5.0  # the others are mostly stuck in waiting for the one that has gone
_SAME_END_S = 2.0  # a repeated order differs by the time that it was on its way
_WARNED_OF = (StopReason.PREEMPTED, StopReason.DRAINED, StopReason.NODE_ENDS)


class Due(Struct, frozen=True):
    """A stop that lies ahead. Times are on the monotonic clock."""

    stop: Stop
    at: float
    warn_at: float | None = None
    # A task that ends after the warning may only have saved its state, and so runs again however it ends.
    is_sure: bool = True


class Deadlines:
    def __init__(self, opened: slots.Open) -> None:
        program = opened.spec.program
        batch_compat = program.batch_compat if isinstance(program, Command) else None
        self.stop_signal = batch_compat.stop_signal if batch_compat else "SIGTERM"
        self.warning = opened.spec.warning_signal
        self._opened = opened
        self._node_ends_at: float | None = None

    @property
    def time_limit_s(self) -> float | None:
        return self._opened.request.time_s

    def update(self, opened: slots.Open, now: float) -> None:
        self._opened = opened
        known = self._node_ends_at
        if opened.ends_in_s is None:
            self._node_ends_at = None
        elif known is None or abs(now + opened.ends_in_s - known) > _SAME_END_S:
            self._node_ends_at = now + opened.ends_in_s

    def stop_for(self, reason: StopReason, detail: str | None = None) -> Stop:
        own_s = self._opened.spec.grace_s
        stop = Stop(reason, self.stop_signal, self._opened.kill_grace_s if own_s is None else own_s, detail)
        if reason in (StopReason.FINISHED, StopReason.PEER_FAILED):
            return replace(stop, grace_s=min(stop.grace_s, _AFTER_PEER_S))
        if self.warning and reason in _WARNED_OF:
            notice_s = min(self.warning.before_s, MAX_GRACE_S)
            return replace(stop, notice_s=notice_s, grace_s=max((own_s or 0) - notice_s, _AFTER_WARNING_S))
        return stop

    def next_due(self, since: float) -> Due | None:
        """For a task that started then."""
        end = self._node_end(since)
        limit = self._time_limit(since, end)
        if limit and self._opened.ends_time_limit:
            return limit
        return end if end and not (limit and limit.at <= end.at) else limit

    def ends_at(self, since: float) -> float | None:
        """When such a task is stopped, or else lost with its node."""
        due = self.next_due(since)
        return min(filter(None, (due.at if due else None, self._node_ends_at)), default=None)

    def _time_limit(self, since: float, end: Due | None) -> Due | None:
        limit_s = self.time_limit_s
        if limit_s is None:
            return None
        detail = ran_too_long(limit_s)
        last = end.at if end else self._node_ends_at
        if self._opened.ends_time_limit and last and last - since < limit_s:
            limit_s = max(last - since, 1)
            detail = f"it ran for {format_duration(round(limit_s))}, and the site gives no machine more time"
        stop = self.stop_for(StopReason.TIME_LIMIT, detail)
        return Due(stop, since + limit_s, self._warn_at(since, since + limit_s), is_sure=self._opened.resumes)

    def _node_end(self, since: float) -> Due | None:
        """A task that is not made to go on from a checkpoint runs for as long as it can."""
        opened = self._opened
        if self._node_ends_at is None or not (self.warning or opened.spec.grace_s or opened.resumes):
            return None
        stop = self.stop_for(StopReason.NODE_ENDS, "its node was about to be taken back")
        at = max(self._node_ends_at - stop.grace_s, (since + self._node_ends_at) / 2)
        return Due(replace(stop, notice_s=0), at, self._warn_at(since, at))

    def _warn_at(self, since: float, at: float) -> float | None:
        if not self.warning:
            return None
        return max(at - self.warning.before_s, since + min((at - since) / 2, _SET_HANDLER_S))


def ran_too_long(limit_s: float) -> str:
    return f"it ran for more than {format_duration(limit_s)}"
