"""Short work on a user's files that a server asks of a node. It takes no slot, and runs as that user.

A request lasts no longer than the link that brought it. Each is safe to repeat.
"""

from msgspec import Struct

from rota.model.files.previews import Previews, Version
from rota.model.files.sites import Evidence
from rota.model.files.snapshots import Entry, Snapshot
from rota.wire.addresses import Address


class Inspect(Struct, frozen=True):
    """For `rota doctor`."""

    accounts: list[str]
    paths: list[str]


class AccountFacts(Struct, frozen=True):
    uid: int | None = None  # None if there is no such account
    is_refused: bool = False  # as a system account


class Inspection(Struct, frozen=True):
    version: str
    accounts: dict[str, AccountFacts]  # only from a node that runs tasks as their owners
    missing_paths: list[str]
    closed_path: str | None = None  # that keeps other accounts from the node's rota


class Look(Struct, frozen=True, tag=True):
    """Does the node have these directories?"""

    directories: list[tuple[str, Evidence]]
    # In their place. An older agent passes over a new field, but could not read a new kind of request.
    inspect: Inspect | None = None


class Deliver(Struct, frozen=True, tag=True):
    """Land the files that wait for this job's directory."""

    job: int


class Gather(Struct, frozen=True, tag=True):
    """Send the server what has changed in this job's directory, and differs from its snapshot."""

    job: int
    directory: str
    manifest: str
    sent: list[str]  # the names at its top that came from outside the directory
    since: float  # when the jobs that it runs after were at work there
    until: float
    only_left_out: bool  # the writers ran in copies, and reached the rest of the directory through no link
    is_frozen: bool  # so code stays as it was submitted
    as_links: bool  # every node that it may use has the directory
    changes: list[Entry] | None = None  # for workers' copies, what they get on top of the snapshot
    appended: list[str] = []  # wanted though they changed later, when what copies added to them was delivered


class Preview(Struct, frozen=True, tag=True):
    """Send the server what a running task has written in its copy, and a directory lacks."""

    job: int
    slot: int
    task: int  # its position
    transfer: str  # the name under which the server takes the bytes
    has: dict[str, Version]
    unwanted: list[str]


class NodeRequest(Struct, frozen=True, tag="Errand"):
    id: int
    owner: str
    secret: str | None  # good while the request lasts
    task: Look | Deliver | Gather | Preview
    own_node: bool = False  # as in `Open`


class NodeRequestOrders(Struct, frozen=True, rename={"node_request": "errand"}):
    """What an agent tells the process that carries a request out."""

    node_request: NodeRequest
    address: Address
    home: str | None  # the server's, if it is on this machine
    account: tuple[int, int, tuple[int, ...]] | None  # the uid, gid and groups to take on
    user_home: str
    spool: str | None = None  # of the slot that a preview is of


class NodeRequestDone(Struct, frozen=True, tag="ErrandDone"):
    id: int
    trouble: str | None = None
    cut_off: bool = False  # the link broke, so the node has said nothing
    reaches: list[int] = []  # of a look
    gathered: Snapshot | None = None
    previews: Previews | None = None  # None if the task is not running in a copy
    inspection: Inspection | None = None
