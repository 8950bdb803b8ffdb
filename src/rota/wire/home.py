"""Where a cluster keeps its state, and the socket through which its processes find each other."""

import hashlib
import os
import socket
import stat
from dataclasses import dataclass
from pathlib import Path

from rota.errors import RefusedError


def host_name() -> str:
    return socket.gethostname().split(".")[0] or "localhost"


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def locate(cls, path: str | os.PathLike[str] | None = None) -> "Home":
        path = path or os.environ.get("ROTA_HOME")
        if not path:
            import platformdirs

            # One for each host, because a home directory may be shared between many.
            path = platformdirs.user_state_path("rota") / host_name()
        return cls(Path(path).expanduser().resolve())

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise RefusedError(
                f"cannot keep the cluster's state in {self.path}: {error.strerror}",
                "set ROTA_HOME to a directory that you can write to",
            ) from None

    @property
    def settings(self) -> Path:
        return self.path / "rota.toml"

    @property
    def server_lock(self) -> Path:
        return self.path / "server.lock"

    @property
    def server_log(self) -> Path:
        return self.path / "server.log"

    @property
    def blobs(self) -> Path:
        return self.path / "blobs"

    def node(self, name: str) -> Path:
        return self.path / "nodes" / name

    def agent_lock(self, name: str) -> Path:
        return self.node(name) / "agent.lock"

    def agent_locks(self) -> list[Path]:
        return list(self.path.glob("nodes/*/agent.lock"))

    @property
    def socket(self) -> Path:
        """Not in the home, which may be on NFS or too long a path for a socket.

        Not under TMPDIR or XDG_RUNTIME_DIR either: those differ between a shell, cron and a task.
        """
        name = hashlib.sha256(os.fsencode(self.path)).hexdigest()[:20]
        return private_directory(Path(f"/tmp/rota-{os.getuid()}")) / f"{name}.sock"


def private_directory(path: Path) -> Path:
    """Make a directory for this user alone, or make sure that it is one."""
    try:
        path.mkdir(mode=0o700, exist_ok=True)
        found = path.lstat()
    except OSError as error:
        raise RefusedError(f"cannot create {path}: {error.strerror}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise RefusedError(
            f"{path} is not a directory that only you can open", "remove it, or have it removed"
        )
    return path
