"""The messages that are owed for jobs. A row is added in the commit that starts or ends its job, and then stays."""

from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import bindparam

from rota.model.jobs.job import Job, State
from rota.model.jobs.notifying import NotifyOn
from rota.store.db.database import Database, Statement, upsert
from rota.store.schema import notifications

_ROWS = sa.select(*notifications.c["job", "event", "at", "tries", "due_at", "trouble"])
_ADD = upsert(notifications, "job event at due_at tries")
_DUE = Statement(
    _ROWS.where(notifications.c.due_at <= bindparam("now"))
    .order_by(notifications.c.due_at)
    .limit(bindparam("limit"))
)
_LAST = Statement(
    _ROWS.where(notifications.c.job == bindparam("of")).order_by(notifications.c.at.desc()).limit(1)
)
_TRIED = Statement(
    notifications.update().where(
        notifications.c.job == bindparam("of"),
        notifications.c.event == bindparam("about"),
        notifications.c.at == bindparam("happened_at"),
    ),
    ["tries", "due_at", "trouble"],
)


class Notification(NamedTuple):
    job: int
    event: str  # begin or end
    at: float  # when that was. A job that is retried ends again
    tries: int
    due_at: float | None  # None once it has been sent, or given up
    trouble: str | None


class Notifications:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add_owed(self, job: Job) -> None:
        wanted = job.policy.notify_on
        wants_end = NotifyOn.END in wanted or (
            NotifyOn.FAILURE in wanted and job.state is not State.SUCCEEDED
        )
        for event, at, is_wanted in (
            (NotifyOn.BEGIN, job.started_at, NotifyOn.BEGIN in wanted),
            (NotifyOn.END, job.ended_at, wants_end and job.state.finished),
        ):
            if at and is_wanted:
                self._db.run(_ADD, job=job.id, event=event.value, at=at, due_at=at, tries=0)

    def due(self, now: float, most: int) -> list[Notification]:
        return list(map(Notification._make, self._db.run(_DUE, now=now, limit=most)))

    def last(self, job: int) -> Notification | None:
        row = self._db.first(_LAST, of=job)
        return None if row is None else Notification._make(row)

    def tried(self, sent: Notification, trouble: str | None, again_at: float | None) -> None:
        which = {"of": sent.job, "about": sent.event, "happened_at": sent.at}
        self._db.run(_TRIED, **which, tries=sent.tries + 1, due_at=again_at, trouble=trouble)
