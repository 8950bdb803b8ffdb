"""Reaching a cluster from one of its nodes, whose agent logs the caller in."""

import socket
import time

import msgspec

from rota.errors import UnreachableError
from rota.host.this_node import AgentSocket
from rota.wire.addresses import Address
from rota.wire.joining import LOGIN_S, RENEW_S, AgentAnswer

_ANSWER_S = 30


class NodeLogin:
    def __init__(self, agent_socket: AgentSocket) -> None:
        self.agent_socket = agent_socket
        self._address: Address | None = None
        self._got_at = 0.0

    @property
    def address(self) -> Address:
        """With a secret that is still good. One lasts an hour, and a program may run for a month."""
        age_s = abs(time.time() - self._got_at)
        if not self._address or age_s > RENEW_S:
            try:
                self._address = self._ask()
                self._got_at = time.time()
            except UnreachableError:
                if not self._address or age_s > LOGIN_S - 2 * RENEW_S:  # the agent may have kept it as long
                    raise
        return self._address

    @property
    def last_address(self) -> Address:
        """For messages, so it asks nobody."""
        return self._address or Address((self.agent_socket.path,))

    def _ask(self) -> Address:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_ANSWER_S)
                connection.connect(self.agent_socket.path)
                with connection.makefile("rb") as reply:
                    answer = msgspec.json.decode(reply.read(), type=AgentAnswer)
        except (OSError, msgspec.DecodeError):
            raise UnreachableError(
                "this machine is a node of a cluster, and its agent does not answer",
                "start `rota agent` again, or use `rota login TOKEN`; "
                f"if the machine has left the cluster, remove {self.agent_socket.mark}",
            ) from None
        if answer.problem:
            raise answer.problem.error()
        assert answer.address
        return answer.address
