"""Whether this node can set slots up.

A runner that cannot start a task on a full disk blames the node. But the job's own files may be what fills it. So
the agent looks again once the slot is gone, and after a few false alarms that job's runners no longer may.
"""

import asyncio
from collections import Counter
from collections.abc import Callable

_ENOUGH_FALSE_ALARMS = 2


class Health:
    def __init__(self, find_fault: Callable[[], str | None]) -> None:
        self.is_suspect = False  # a slot could not be set up, and no check has passed since
        self._find_fault = find_fault
        self._false_alarms = Counter[int]()  # by job, since one of its tasks last succeeded here

    async def check(self) -> str | None:
        """Why it can set no slot up, if so. Only a node that has failed to is put to the test."""
        if not self.is_suspect:
            return None
        self.is_suspect = False
        trouble = await asyncio.to_thread(self._find_fault)
        if trouble is not None:
            self.is_suspect = True
        return trouble

    async def review_false_alarm(self, job: int) -> None:
        if not await asyncio.to_thread(self._find_fault):
            self._false_alarms[job] += 1

    def task_succeeded(self, job: int) -> None:
        self._false_alarms.pop(job, None)

    def may_be_blamed_by(self, job: int) -> bool:
        return self._false_alarms[job] < _ENOUGH_FALSE_ALARMS
