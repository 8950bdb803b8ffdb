"""Between an agent and its fork server. After pip has replaced the files, the agent may be of the release before."""

from msgspec import Struct

MAX_MESSAGE_BYTES = 1_024


class Request(Struct, frozen=True):
    """It comes with the runner's log, its listening socket and, for a user's, the supervisor's lock."""

    name: str  # of the runner's directory
    features: list[str] = []  # those of the job that need modules of their own: script, calls, snapshot


class Notice(Struct, frozen=True, omit_defaults=True):
    """With neither a status nor an error it says that the runner has started, and can be found by its marker."""

    name: str
    status: int | None = None  # its exit code, or minus its signal
    errno: int | None = None  # why it could not be forked
