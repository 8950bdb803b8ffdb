"""What a client can do to queues and users, and what it can learn of their use."""

import time
from collections.abc import Iterable
from typing import Unpack

from msgspec import convert

from rota.client.api import change_options, periods
from rota.client.api.change_options import QueueOptions, UserOptions
from rota.client.api.periods import Moment
from rota.client.transport.connection import Connection
from rota.errors import UsageError
from rota.model.cluster.queues import Queue, check_queue
from rota.model.cluster.users import check_user_name
from rota.model.views import PastJob, QueueView, TokenView, UsageRow, UserView
from rota.wire import api

GROUPS = ("user", "project", "queue", "node")
_USUAL_SPAN_S = 30 * 86_400


class SharingVerbs:
    """Changing a queue or a user is for admins."""

    _connection: Connection

    def queues(self) -> list[QueueView]:
        return self._connection.request("GET", "/queues", list[QueueView])

    def add_queue(self, name: str, **options: Unpack[QueueOptions]) -> QueueView:
        """The limits `max_...` hold for each user in the queue, and `total_...` for all together."""
        asked = change_options.of_queue_or_user(api.ChangeQueue, options, QueueOptions, create=True)
        return self._connection.request("POST", _queue_path(name), QueueView, body=asked)

    def set_queue(self, name: str, **options: Unpack[QueueOptions]) -> QueueView:
        """None clears a default or a limit."""
        asked = change_options.of_queue_or_user(api.ChangeQueue, options, QueueOptions)
        return self._connection.request("POST", _queue_path(name), QueueView, body=asked)

    def remove_queue(self, name: str) -> None:
        """It must have no unfinished job, and no node that is in no other queue."""
        self._connection.request("DELETE", _queue_path(name), type(None))

    def whoami(self) -> str:
        return self._connection.whoami()

    def users(self) -> list[UserView]:
        return self._connection.request("GET", "/users", list[UserView])

    def add_user(self, name: str, **options: Unpack[UserOptions]) -> UserView:
        """`login_token(user=name)` then lets them in."""
        asked = change_options.of_queue_or_user(api.ChangeUser, options, UserOptions, create=True)
        return self._connection.request("POST", _user_path(name), UserView, body=asked)

    def set_user(self, name: str, **options: Unpack[UserOptions]) -> UserView:
        """The limits hold in `queue`, or else in all queues together. None clears one."""
        asked = change_options.of_queue_or_user(api.ChangeUser, options, UserOptions)
        return self._connection.request("POST", _user_path(name), UserView, body=asked)

    def tokens(self, user: str | None = None) -> list[TokenView]:
        return self._connection.request("GET", f"{_user_path(user or self.whoami())}/tokens", list[TokenView])

    def revoke(self, user: str, tokens: str | Iterable[str] = ()) -> int:
        """Revoke the user's tokens with these ids, or all, close their connections, and give their number."""
        asked = api.Revoke((tokens,) if isinstance(tokens, str) else tuple(tokens))
        return self._connection.request("POST", f"{_user_path(user)}/revoke", int, body=asked)

    def usage(
        self,
        by: str | Iterable[str] = "user",
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        user: str | None = None,
        project: str | None = None,
        queue: str | None = None,
        node: str | None = None,
    ) -> list[UsageRow]:
        """Hours held and efficiency, by any of user, project, queue and node, and one of day, week, month and year."""
        words = grouped_by(by)
        for word in sorted(words - {*GROUPS, *periods.UNITS}):
            raise UsageError(
                f"usage cannot be grouped by {word[:40]!r}", f"use {', '.join(GROUPS + periods.UNITS)}"
            )
        if len(units := words.intersection(periods.UNITS)) > 1:
            raise UsageError(f"give one period, not {' and '.join(sorted(units))}")
        start, end = periods.span(since, until)
        if start is None:
            start = max((time.time() if end is None else end) - _USUAL_SPAN_S, 0)
        named = periods.split(start, end, *units) if units else [(None, start)]
        fields = {
            "periods": named,
            "until": end,
            "by": words - units,
            "user": user,
            "project": project,
            "queue": queue,
            "node": node,
        }
        return self._connection.request("POST", "/usage", list[UsageRow], body=convert(fields, api.AskUsage))

    def _history(self, since: Moment | None) -> tuple[api.Setting, list[PastJob], int]:
        """With the number of finished jobs that never ran on the cluster's nodes."""
        jobs = []
        left_out = 0
        query = {"since": periods.span(since, None)[0]}
        while (page := self._connection.request("GET", "/history/jobs", api.PastPage, query)).before:
            jobs += page.jobs
            left_out += page.left_out
            query["before"] = page.before
        return self._connection.request("GET", "/history/setting", api.Setting), jobs, left_out


def grouped_by(by: str | Iterable[str]) -> set[str]:
    return {
        word.strip().lower() for text in ([by] if isinstance(by, str) else by) for word in text.split(",")
    }


def _queue_path(name: str) -> str:
    check_queue(Queue(name))
    return f"/queues/{name}"


def _user_path(name: str) -> str:
    check_user_name(name)
    return f"/users/{name}"
