"""Where a cluster keeps its state, and the socket through which its processes find each other."""

import hashlib
import os
import socket
import stat
from dataclasses import dataclass
from pathlib import Path

from rota.errors import RefusedError
from rota.model.files import machine_name
from rota.wire.addresses import Address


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
        return local_directory() / f"{name}.sock"

    @property
    def tunnel_socket(self) -> Path:
        """Where SSH tunnels from borrowed hosts come out. Unlike the other, it asks for a credential."""
        return self.socket.with_suffix(".tunnel")

    @property
    def address(self) -> Address:
        return Address((str(self.socket),))


def local_directory() -> Path:
    """This user's own short path on a local disk."""
    return private_directory(Path(f"/tmp/rota-{os.getuid()}"))


def own_site() -> tuple[str, str]:
    """This machine's name, and its mounts as Linux lists them."""
    texts = []
    for path in ("/etc/machine-id", "/proc/self/mountinfo"):
        try:
            texts.append(Path(path).read_text(errors="replace"))
        except OSError:
            texts.append("")
    return machine_name(socket.gethostname(), texts[0]), texts[1]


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


def write_secret(path: Path, data: bytes) -> None:
    """Whole or not at all, and for this account alone."""
    partial = path.with_suffix(".partial")
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
