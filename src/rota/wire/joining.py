"""What a server tells a node that joins it, and a user who is logged in through a node."""

from msgspec import Struct

from rota.wire.addresses import Address
from rota.wire.api import Named, Problem

LOGIN_S = 3_600  # for how long a login through a node opens connections
RENEW_S = 600  # when an agent asks for the next


class Enrolled(Named, frozen=True):
    owner: str | None = None  # it runs only this user's jobs
    shared_by_root: bool = False  # but everyone's, for as long as its agent is root


class Vouch(Struct, frozen=True):
    """A node's word that this Unix account is asking."""

    user: str


class Vouched(Struct, frozen=True):
    secret: str


class AgentAnswer(Struct, frozen=True):
    """To whoever connects to an agent's socket."""

    address: Address | None = None  # with the secret of that user's login
    problem: Problem | None = None
