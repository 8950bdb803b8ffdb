"""What the server has done since it started."""

from bisect import bisect_left
from collections import Counter

from rota.model.events import AttemptsEnded, Event
from rota.model.jobs.tasks import Cause

COMMIT_BOUNDS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5)


class Counters:
    def __init__(self) -> None:
        self.attempts = Counter[Cause]()
        self.commits = [0] * (len(COMMIT_BOUNDS_S) + 1)  # by how long they took
        self.commit_s = 0.0
        self.failed_commits = 0
        self.trouble = ""  # why the last commit failed, if it did

    def committed(self, took_s: float, events: list[Event]) -> None:
        self.commits[bisect_left(COMMIT_BOUNDS_S, took_s)] += 1
        self.commit_s += took_s
        if events:  # an empty commit does not show that the trouble is over
            self.trouble = ""
        for event in events:
            if type(event) is AttemptsEnded and event.attempt:
                self.attempts[event.ending.cause] += event.stop - event.first

    def failed(self, error: Exception) -> None:
        self.failed_commits += 1
        self.trouble = str(error) or repr(error)
