"""Where a cluster keeps its state, and the socket through which its processes find each other."""

import hashlib
import os
import socket
import stat
from dataclasses import dataclass
from pathlib import Path

from rota.errors import RefusedError
from rota.model.sites import machine_name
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
    def database(self) -> Path:
        return self.path / "rota.db"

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
        return local_directory() / self._socket_name

    @property
    def tunnel_socket(self) -> Path:
        """Where SSH tunnels from borrowed hosts come out. Unlike the other, it asks for a credential."""
        return self.socket.with_suffix(".tunnel")

    @property
    def address(self) -> Address:
        return Address((str(self.socket),))

    def guest_socket(self, uid: int) -> Path:
        """Where other accounts reach a server that `uid` has started with `rota server`."""
        return Path(f"/tmp/rota-{uid}-guests", self._socket_name)

    def as_guest(self) -> Address | None:
        """The way in to another account's cluster. None if the home is, or may become, this account's."""
        seen = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        owner, own = seen.stat().st_uid, os.getuid()
        if owner == own:
            return None
        # Only in a directory of whoever has the home, or of root: anyone can make one under /tmp.
        for uid in (owner, 0):
            address = self.guest_socket(uid)
            # A server that is restarting has no socket just now.
            expected = os.path.exists(address) or (uid == owner and not os.access(seen, os.X_OK))
            if expected and uid != own and is_directory_of(address.parent, uid, 0o022):
                return Address((str(address),))
        return None

    @property
    def _socket_name(self) -> str:
        return f"{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:20]}.sock"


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


def is_directory_of(path: Path, uid: int, withheld: int) -> bool:
    """Whether it is that account's, is no link, and grants none of these permissions."""
    try:
        found = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == uid and not found.st_mode & withheld


def private_directory(path: Path, *, enterable: bool = False) -> Path:
    """Make a directory for this user alone, or make sure that it is one. Others may be let through it."""
    try:
        path.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise RefusedError(f"cannot create {path}: {error.strerror}") from None
    if not is_directory_of(path, os.getuid(), 0o066 if enterable else 0o077):
        raise RefusedError(
            f"{path} is not a directory that only you can open", "remove it, or have it removed"
        )
    if enterable:
        path.chmod(0o711)
    return path


def write_secret(path: Path, data: bytes) -> None:
    """Whole or not at all, and for this account alone."""
    path = path.resolve()  # it may be a link to a shared storage
    partial = path.with_suffix(".partial")
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
