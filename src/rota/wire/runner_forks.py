"""What a fork server tells its agent. After pip has replaced the files, the agent may be of the release before."""

from msgspec import Struct

MAX_MESSAGE_BYTES = 1_024


class Notice(Struct, frozen=True, omit_defaults=True):
    """With neither a status nor an error it says that the runner has started, and can be found by its marker."""

    name: str  # of the runner's directory
    status: int | None = None  # its exit code, or minus its signal
    errno: int | None = None  # why it could not be forked
