"""Letting a `CoreModel` work through its jobs, to see whose turn it was."""

from collections import Counter


def stream(core, seconds, task_s=0.25):
    """Let every slot work through its tasks, and give the CPU seconds that each user got."""
    got = Counter()
    for _ in range(int(seconds / task_s)):
        core.pass_time(task_s)
        for slot in [slot for slot in core.cluster.slots.values() if slot.batches]:
            got[slot.job.record.owner] += task_s * slot.record.allocation.cpus
            core.end(slot, wall_s=task_s)
            core.close_slots()
    return got


def start_order(core, jobs):
    order = []
    while core.running():
        [job] = core.running()
        order.append(job)
        core.finish(job, 10)
    return [job for job in order if job in jobs]


def use(core, owner, seconds, **request):
    core.finish(core.submit(owner=owner, **request), seconds)
