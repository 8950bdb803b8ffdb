"""Where a cluster keeps its state, and the socket through which its processes find each other."""

import contextlib
import errno
import functools
import glob
import hashlib
import os
import re
import socket
import stat
from dataclasses import dataclass
from pathlib import Path

from rota.errors import NO_ROOM, RefusedError
from rota.model.files.sites import MountNamespace, machine_name
from rota.model.jobs.environment import SLOT_MARKER
from rota.wire.addresses import Address

GUEST_PLACES = ("/tmp", "/dev/shm")  # the second for accounts that have a private /tmp
_SOCKET_PATH_BYTES = 107
# Each scheduler, with the variable that shows one of its jobs and those that tell it from the others.
_ALLOCATIONS = (
    ("slurm", "SLURM_JOB_ID", ("SLURM_JOB_ID",)),
    ("pbs", "PBS_JOBID", ("PBS_JOBID",)),
    ("lsf", "LSB_JOBID", ("LSB_JOBID", "LSB_JOBINDEX")),
    ("sge", "SGE_TASK_ID", ("JOB_ID", "SGE_TASK_ID")),
    ("condor", "_CONDOR_SCRATCH_DIR", ("_CONDOR_SCRATCH_DIR",)),
)


def host_name() -> str:
    return socket.gethostname().split(".")[0] or "localhost"


def allocation() -> str | None:
    """The job of another scheduler that this process runs in, like slurm-1234."""
    if SLOT_MARKER in os.environ:  # a task's own variables may only imitate one
        return None
    for scheduler, sign, names in _ALLOCATIONS:
        if os.environ.get(sign):
            ids = (os.path.basename(os.environ.get(name, "")) for name in names)
            return re.sub(r"[^\w.]+", "-", " ".join([scheduler, *ids]), flags=re.ASCII)[:60]
    return None


def default_homes() -> Path:
    import platformdirs

    return platformdirs.user_state_path("rota")


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def locate(cls, path: str | os.PathLike[str] | None = None) -> "Home":
        path = path or os.environ.get("ROTA_HOME")
        return cls(Path(path).expanduser().resolve()) if path else cls.default()

    @classmethod
    def default(cls) -> "Home":
        # A home directory may be shared between hosts, and a host between allocations.
        return cls((default_homes() / "+".join(filter(None, (host_name(), allocation())))).resolve())

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise unusable(f"cannot keep the cluster's state in {self.path}", error) from None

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
        # `Path.glob` raises if a directory goes meanwhile, as the home of a private cluster does.
        found = glob.glob("nodes/*/agent.lock", root_dir=self.path, include_hidden=True)
        return [self.path / each for each in found]

    @property
    def socket(self) -> Path:
        """Not under TMPDIR or XDG_RUNTIME_DIR: those differ between a shell, cron and a task."""
        return local_directory() / self._socket_name

    @functools.cached_property
    def inner_socket(self) -> Path:
        """For those whose /tmp is not the server's. Not every file system can hold one."""
        return self.path / "server.sock"

    @property
    def tunnel_socket(self) -> Path:
        """Where SSH tunnels from SSH hosts come out. Unlike the others, it asks for a credential."""
        outer, inner = self.socket.with_suffix(".tunnel"), self.inner_socket.with_suffix(".tunnel")
        return outer if _listens(outer) or not inner.exists() else Path(short_name(inner))

    @property
    def address(self) -> Address:
        try:
            return Address((str(self.socket), short_name(self.inner_socket)))
        except RefusedError:  # /tmp is full, say
            return Address((short_name(self.inner_socket),))

    def guest_socket(self, uid: int, under: str = GUEST_PLACES[0]) -> Path:
        """Where other accounts reach a server that `uid` has started with `rota server`."""
        return Path(under, f"rota-{uid}-guests", self._socket_name)

    def as_guest(self) -> Address | None:
        """The way in to another account's cluster. None if the home is, or may become, this account's."""
        seen = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        owner, own = seen.stat().st_uid, os.getuid()
        if owner == own:
            return None
        # Only in a directory of whoever has the home, or of root: anyone can make one under /tmp.
        places = [(uid, self.guest_socket(uid, under)) for uid in (owner, 0) for under in GUEST_PLACES]
        for uid, address in sorted(places, key=lambda place: not os.path.exists(place[1])):
            # A server that is restarting has no socket just now.
            expected = os.path.exists(address) or (uid == owner and not os.access(seen, os.X_OK))
            if expected and uid != own and is_directory_of(address.parent, uid, 0o022):
                return Address((str(address),))
        return None

    @functools.cached_property
    def _socket_name(self) -> str:
        return f"{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:20]}.sock"


def local_directory() -> Path:
    """This user's own short path on a local disk."""
    path = Path(f"/tmp/rota-{os.getuid()}")
    return path if is_directory_of(path, os.getuid(), 0o077) else private_directory(path)


def short_name(path: Path) -> str:
    """A name for a socket whose path may be longer than a socket's can be. It lasts as long as this process."""
    if len(os.fsencode(path)) > _SOCKET_PATH_BYTES:
        with contextlib.suppress(OSError):
            return f"/proc/{os.getpid()}/fd/{_opened(path.parent, path.parent.stat().st_ino)}/{path.name}"
    return str(path)


@functools.cache
def _opened(directory: Path, inode: int) -> int:
    return os.open(directory, os.O_RDONLY)


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) in (0, errno.EAGAIN)


def unusable(what: str, error: OSError) -> RefusedError:
    """For a file of the home. Another home is no answer to a full disk, since the jobs are in this one."""
    is_closed = error.errno in (
        errno.EACCES,
        errno.EPERM,
        errno.EROFS,
        errno.ENOTDIR,
        errno.ENOENT,
        errno.EEXIST,
    )
    hint = "set ROTA_HOME to a directory that you can write to" if is_closed else _room_hint(error)
    return RefusedError(f"{what}: {error.strerror}", hint)


def _room_hint(error: OSError) -> str | None:
    return "free some space or quota on that disk" if error.errno in NO_ROOM else None


def own_site() -> tuple[str, str, MountNamespace | None]:
    """This machine's name, its mounts as Linux lists them, and whose those are."""
    machine = machine_name(socket.gethostname(), _text_of("/etc/machine-id"))
    try:
        namespace = MountNamespace(boot_id(), os.stat("/proc/self/ns/mnt").st_ino)
    except OSError:
        namespace = None
    return machine, _text_of("/proc/self/mountinfo"), namespace


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _text_of(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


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
        raise RefusedError(f"cannot create {path}: {error.strerror}", _room_hint(error)) from None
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
