"""Logins through a node, whose agent says which Unix account is asking.

A node may speak only for users whose jobs it runs, and only if none of them can read its credential. Such a login can
do what a task can. It is signed and not stored, and ends after an hour, or with the node's credential.

A node must not gain an admin's rights either, as it would through a job of an admin's on the server's machine,
or through one of root's. Where it could, the login may only look.
"""

from functools import cache
from typing import NamedTuple

from rota.core.state.cluster import Cluster
from rota.core.state.live import LiveNode
from rota.errors import DeniedError
from rota.host.home import own_site
from rota.store.credentials import Credential

PREFIX = "node."
_LOG_IN = "ask an admin for a token, and run `rota login TOKEN`"


class NodeLogin(NamedTuple):
    credential: str  # the hash of the node's
    expires_at: int
    user: str

    @property
    def text(self) -> str:
        return f"{PREFIX}{self.credential}.{self.expires_at}.{self.user}"

    @classmethod
    def parse(cls, text: str) -> "NodeLogin":
        """Only for one whose signature holds."""
        credential, expires_at, user = text.removeprefix(PREFIX).split(".", 2)
        return cls(credential, int(expires_at), user)


def check_may_speak(credential: Credential, node: LiveNode | None, user: str) -> None:
    name = credential.node
    grant = credential.grant
    isolates = bool(node and node.record.info.isolates)
    if grant.is_temporary:
        raise DeniedError(f"{name} is only lent to the cluster, so nobody is logged in through it", _LOG_IN)
    if grant.owner == user:
        return
    if grant.owner and not (credential.kind == "site_node" and isolates):
        raise DeniedError(
            f"this machine is the node {name}, which is for {grant.owner}'s jobs only, and cannot speak for {user}",
            f"{_LOG_IN}; or have it join again with a token from `rota nodes token --everyone`",
        )
    if credential.kind == "exposed_node" or not isolates:
        raise DeniedError(
            f"this machine is the node {name}, whose tasks could read its credential, so it cannot speak for {user}",
            f"{_LOG_IN}; or have it removed, and joined again by root",
        )


def why_only_looking(cluster: Cluster, credential: Credential, user: str, *, is_built_in: bool) -> str | None:
    """For an admin's login. The built-in admins are root and the server's account."""
    if is_built_in and credential.grant.owner != user:
        return f"through a node, {user} may only look"
    for name, node in cluster.nodes.items():
        is_beside_server = name != credential.node and node.record.info.site.machine == _own_machine()
        if is_beside_server and node.record.grant.owner in (None, user):
            return f"through a node, {user} may only look: an admin's jobs on {name} could control the server"
    return None


@cache
def _own_machine() -> str:
    return own_site()[0]
