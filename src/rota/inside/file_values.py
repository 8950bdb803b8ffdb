"""`rota.File`, and the copies that a process makes of the files that reach it.

Each copy has a directory of its own, so that it keeps its name. In a worker it lasts until its call has ended
and nothing refers to its `File`. In any other program it lasts to the end, since that may hold only its path.
"""

import _thread
import atexit
import contextlib
import errno
import gc
import itertools
import os
import stat
import weakref
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from rota import inside

if TYPE_CHECKING:
    from pathlib import Path

_WORTH_COLLECTING_BYTES = 64 << 20


class File(os.PathLike[str]):
    """A path whose file goes wherever the value goes: to a call, from a call, or from one call to another.

    Whoever receives it gets a copy of its own, with the same name and mode.
    """

    _copy: "_Copy | None" = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        given = os.fsdecode(path)
        self._path = given if os.path.isabs(given) else os.path.join(os.getcwd(), given)
        if isinstance(path, File):
            self._copy = path._copy
        elif _copies.is_a_workers:
            self._copy = _link_if_temporary(self._path)

    def __fspath__(self) -> str:
        return self._path

    def __str__(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"rota.File({self._path!r})"

    def __eq__(self, other: object) -> bool:
        return self._path == other._path if isinstance(other, File) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._path)

    def __reduce__(self) -> Any:
        """Only rota's own picklers take the file along."""
        return File, (self._path,)

    def __copy__(self) -> "File":
        return self

    def __deepcopy__(self, memo: object) -> "File":
        return self

    @property
    def path(self) -> "Path":
        from pathlib import Path

        return Path(self._path)

    @property
    def name(self) -> str:
        return os.path.basename(self._path)

    @property
    def suffix(self) -> str:
        return self.path.suffix

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        return open(self._path, mode, **options)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def read_text(self, encoding: str | None = None) -> str:
        return self.path.read_text(encoding)

    def save(self, target: str | os.PathLike[str]) -> "Path":
        """Copy it to this path, or into this directory, for good. Gives the path of that copy."""
        from pathlib import Path

        is_directory = os.path.isdir(target) or os.fspath(target).endswith(os.sep)
        path = Path(target, self.name) if is_directory else Path(target)
        with open(self._path, "rb") as file:
            inside.place(file, path, os.fstat(file.fileno()).st_mode & 0o777)
        return path


class Source(NamedTuple):
    """Where to read a `File` that is to be sent."""

    path: str
    name: str
    status: os.stat_result

    @property
    def mode(self) -> int:
        return self.status.st_mode & 0o777

    @property
    def size_bytes(self) -> int:
        return self.status.st_size


def source_of(file: File) -> Source:
    path = file._path
    if file._copy and not os.path.lexists(path):
        path = file._copy.path
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, "it is a directory; send its files, or an archive of it")
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        raise OSError(error.errno, f"a rota.File cannot be sent: {error.strerror}", file._path) from None
    return Source(path, file.name, status)


def new_copy(name: str, mode: int, blocks: Iterable[bytes]) -> File:
    copy = _Copy(name)
    try:
        with open(copy.path, "xb") as file:
            file.writelines(blocks)
            copy.size_bytes = file.tell()
        os.chmod(copy.path, mode)
    except BaseException:
        _remove(os.path.dirname(copy.path), os.getpid())
        raise
    made = File.__new__(File)
    made._path = copy.path
    made._copy = copy
    return made


def _link_if_temporary(path: str) -> "_Copy | None":
    """A call may return a file from within `with TemporaryDirectory()`, which deletes it before it is sent."""
    import tempfile

    if path.startswith(tempfile.gettempdir() + os.sep):
        with contextlib.suppress(OSError):
            copy = _Copy(os.path.basename(path))
            os.link(os.path.realpath(path), copy.path)
            return copy
    return None


class _Copy:
    size_bytes = 0

    def __init__(self, name: str) -> None:
        directory = _copies.new_directory()
        self.path = os.path.join(directory, os.path.basename(name))
        if _copies.is_a_workers:
            weakref.finalize(self, _remove, directory, os.getpid()).atexit = False
            of_call.append(self)


class _Copies:
    """Where they all are."""

    def __init__(self) -> None:
        self.is_a_workers = False
        self.parent: str | None = None
        self._own: tuple[str, int] | None = None  # a directory, and the process that made it
        self._numbers = itertools.count()
        self._lock = _thread.allocate_lock()

    def new_directory(self) -> str:
        import tempfile

        with self._lock:
            if not self._own or self._own[1] != os.getpid():
                self._own = tempfile.mkdtemp(prefix="rota-copies-", dir=self.parent), os.getpid()
                if not self.is_a_workers:  # whose scratch directory the agent removes
                    _remove_after_this_process(self._own[0])
            os.makedirs(self._own[0], 0o700, exist_ok=True)  # a cleaner of old files may have been here
        directory = os.path.join(self._own[0], str(next(self._numbers)))
        os.mkdir(directory)
        return directory

    def remove(self) -> None:
        if self._own:
            _remove(*self._own)


_copies = _Copies()
atexit.register(_copies.remove)  # early, so that it runs after the program's own
of_call: list[_Copy] = []  # the copies that a worker has made since its last call ended


def serve_worker(scratch: str | None) -> None:
    """What the slot's last worker has left goes now."""
    _copies.is_a_workers = True
    if scratch:
        _copies.parent = os.path.join(scratch, "copies")
        if os.path.exists(_copies.parent):
            _remove(_copies.parent, os.getpid())
        os.makedirs(_copies.parent, exist_ok=True)


def end_call() -> None:
    large = [weakref.ref(copy) for copy in of_call if copy.size_bytes >= _WORTH_COLLECTING_BYTES]
    of_call.clear()
    if any(copy() for copy in large):  # a traceback may hold it in a cycle
        gc.collect()


def _remove(directory: str, pid: int) -> None:
    if pid == os.getpid():  # and not a fork
        import shutil

        shutil.rmtree(directory, ignore_errors=True)


def _remove_after_this_process(directory: str) -> None:
    """Also if it is killed: a shell waits for the end of a pipe that this process never closes."""
    import subprocess

    reader, _ = os.pipe()
    with contextlib.suppress(OSError), open(reader, "rb") as pipe:
        subprocess.run(
            ["/bin/sh", "-c", 'exec 3<&0; (read -r line <&3; rm -rf -- "$0") &', directory],
            stdin=pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
