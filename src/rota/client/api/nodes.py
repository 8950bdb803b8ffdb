"""What a client can do to nodes, and the tokens that let machines and people in."""

import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from rota.client.notices import tell
from rota.client.transport.connection import Connection
from rota.model.cluster.nodes import Drain, parse_reason
from rota.model.cluster.windows import WindowView
from rota.model.jobs import begin_times
from rota.model.options.kinds import names_in, node_patterns
from rota.model.units import format_roughly, parse_duration
from rota.model.views import NodeView
from rota.wire import api
from rota.wire.addresses import Kind, encode_token

Nodes = str | Iterable[str]  # names, or patterns like ws[01-40] and gpu*
_PAGE = 2_000

_SKEW_S = 60  # between this clock and the server's


def every_node(connection: Connection) -> list[NodeView]:
    return connection.listing(
        "/nodes", list[NodeView], lambda last: {"after": last.name if last else None}, page_size=_PAGE
    )


class NodeVerbs:
    """Each change of the nodes themselves gives the names of those that it was made to."""

    _connection: Connection

    def nodes(self) -> list[NodeView]:
        return every_node(self._connection)

    def drain(self, nodes: Nodes, *, now: bool = False, reason: str | None = None) -> list[str]:
        """Start no more tasks there. With `now`, stop those that run and queue them again.

        The reason is shown wherever the node is. Without one, that of an earlier drain stays.
        """
        how = Drain.NOW if now else Drain.GENTLY
        reason = reason and parse_reason(reason)
        return self._change(api.ChangeNodes(list(node_patterns(nodes)), how, reason=reason))

    def resume(self, nodes: Nodes) -> list[str]:
        """End a drain or a quarantine."""
        return self._change(api.ChangeNodes(list(node_patterns(nodes)), Drain.NO))

    def maintain(
        self, nodes: Nodes, *, start: begin_times.Begin, duration: str | timedelta, reason: str | None = None
    ) -> WindowView:
        """Start no task there that would run into this window. `start` is written like a job's `begin`.

        It stops no task, and gives those that may still run then.
        """
        asked = api.AddWindow(
            list(node_patterns(nodes)),
            starts_at=begin_times.parse(start),
            duration_s=parse_duration(duration),
            reason=reason and parse_reason(reason),
        )
        return self._connection.request("POST", "/windows", WindowView, body=asked)

    def windows(self) -> list[WindowView]:
        """The maintenance windows that are not over."""
        return self._connection.request("GET", "/windows", list[WindowView])

    def cancel_maintenance(
        self, nodes: Nodes, *, start: begin_times.Begin | None = None, all: bool = False
    ) -> list[WindowView]:
        """Where they have several windows, `start` is a time within the one to cancel. Gives the cancelled."""
        now = datetime.now()
        ahead_s = None if start is None else begin_times.delay_s(start, now)
        at = now.timestamp() + ahead_s if ahead_s else None
        asked = api.CancelWindows(list(node_patterns(nodes)), at, now=ahead_s == 0, all=all)
        return self._connection.request("POST", "/windows/cancel", list[WindowView], body=asked)

    def set_nodes(
        self,
        nodes: Nodes,
        *,
        cpus: int | None = None,
        labels: Mapping[str, str | None] | None = None,
        queue: str | Iterable[str] | None = None,
        shell_cpus: int | None = None,
    ) -> list[str]:
        """0 CPUs goes back to what the agent offers, and a label of None is removed. `queue` may name several."""
        queues = () if queue is None else names_in(queue) or ("",)  # the server refuses the empty name
        return self._change(
            api.ChangeNodes(
                list(node_patterns(nodes)),
                cpus=cpus,
                labels=dict(labels or {}),
                queue=queues[0] if queues else None,
                more_queues=queues[1:],
                shell_cpus=shell_cpus,
            )
        )

    def remove_nodes(self, nodes: Nodes) -> list[str]:
        """Forget the nodes, and revoke their credentials."""
        return self._change(api.ChangeNodes(list(node_patterns(nodes)), remove=True))

    def join_token(self, *, expires: str = "24h", everyone: bool = False) -> str:
        """A token for `rota agent`. Its nodes run only your jobs, unless it is for everyone's."""
        return self._token("join", api.NewToken("join", parse_duration(expires), everyone))

    def login_token(self, *, expires: str = "90d", user: str | None = None) -> str:
        """A token for `rota login` or ROTA_TOKEN, which acts as you or, if an admin says so, as `user`."""
        return self._token("login", api.NewToken("login", parse_duration(expires), user=user))

    def _change(self, change: api.ChangeNodes) -> list[str]:
        return self._connection.request("POST", "/nodes", list[str], body=change)

    def _token(self, kind: Kind, asked: api.NewToken) -> str:
        token = self._connection.request("POST", "/tokens", api.Token, body=asked)
        if token.expires_at and token.expires_at < time.time() + (asked.expires_s or 0) - _SKEW_S:
            left = format_roughly(max(token.expires_at - time.time(), 0))
            tell(f"this token expires in about {left}, together with the one that you are logged in with")
        return encode_token(kind, token.address)
