"""The errors that rota raises. Each has a stable code, a message that names the cause, and maybe a hint."""

import errno

NO_ROOM = errno.ENOSPC, errno.EDQUOT
PASSING = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN  # a machine is short of something for now


class RotaError(Exception):
    """The base of every error that is not a bug."""

    code = "error"

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} ({self.hint})" if self.hint else self.message


class UsageError(RotaError, ValueError):
    """The input is wrong whatever state the cluster is in."""

    code = "usage"


class NotFoundError(RotaError, LookupError):
    """The server answered, and knows no such job, task or file."""

    code = "not_found"


class RefusedError(RotaError):
    """The input is well formed, but the cluster cannot do it."""

    code = "refused"


class DeniedError(RefusedError):
    """The caller's credential is missing, unknown, or not good for this."""

    code = "denied"


class DiskFullError(RefusedError):
    """There is no room for it now."""

    code = "disk_full"


class SnapshotNeededError(RefusedError):
    """A node that may run the job lacks the submit directory. The client answers this by itself."""

    code = "snapshot_needed"


class DirectoryNeededError(RefusedError):
    """The job cannot do without its submit directory, and no node has that."""

    code = "directory_needed"


class DamagedError(RefusedError):
    """Something that the server keeps of one job cannot be read."""

    code = "damaged"


class TooLargeError(UsageError):
    """For a snapshot. The job may yet run where the directory is."""


class UnreachableError(RotaError):
    """No server answered."""

    code = "unreachable"


class CallError(RotaError):
    """A call failed without an exception of its own that could be raised here.

    `cause` says how it ended: "signal", "out_of_memory", "time_limit", "exception" and so on.
    """

    code = "call_failed"

    def __init__(self, message: str, hint: str | None = None, cause: str = "exception") -> None:
        super().__init__(message, hint)
        self.cause = cause


def from_code(code: str, message: str, hint: str | None) -> RotaError:
    """Rebuild an error that crossed the wire."""
    kinds = (
        UsageError,
        NotFoundError,
        RefusedError,
        DeniedError,
        DiskFullError,
        SnapshotNeededError,
        DirectoryNeededError,
        UnreachableError,
        DamagedError,
    )
    return next((kind for kind in kinds if kind.code == code), RotaError)(message, hint)
