"""Tasks that are still running when their machine's life ends.

One that had a fresh machine would fare no better on the next, so it has reached a time limit. One that started later
runs again: first where there is twice the time that it had, and after that only on a fresh machine.
"""

from rota.core.state.clock import Now
from rota.core.state.live import LiveSlot
from rota.model.jobs.tasks import Cause, Ending, Phase, Usage
from rota.model.units import format_roughly

_TO_RUN = (Phase.READY, Phase.SENT)
_AROUND_END_S = 5  # a loss that is noticed long after, as by a server that was down, may have any cause


def judged(slot: LiveSlot, task: int, ending: Ending, usage: Usage, now: Now) -> Ending:
    """A task that was warned and stopped in time has saved its state, and is not judged here."""
    lease = slot.node.record.lease
    is_cut_off = ending.cause is Cause.NODE_LOST and not ending.node_ends and not slot.node.blameless
    if not (is_cut_off and lease and lease.ends_at and abs(now.wall - lease.ends_at) <= _AROUND_END_S):
        return ending
    job = slot.job
    if now.wall - usage.wall_s > lease.fresh_until:
        has_outlived = task in job.outlived
        job.outlived = {
            key: need_s for key, need_s in job.outlived.items() if job.tasks[key].phase in _TO_RUN
        }
        job.outlived[task] = lease.life_s if has_outlived else min(2 * usage.wall_s, lease.life_s)
        return ending
    if lease.is_longest:
        hint = (
            "No machine there lives longer: choose another partition, or save checkpoints and give --resume"
        )
    else:
        hint = "Submit it with a longer --time, or give its pool a longer lifetime"
    ran = f"it ran for {format_roughly(usage.wall_s)}, which was the whole life of {slot.record.node}"
    return Ending(Cause.TIME_LIMIT, detail=f"{ran}. {hint}")
