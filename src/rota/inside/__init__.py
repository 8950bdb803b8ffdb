"""What runs inside a worker: here what a call, a setup or a cleanup can do, and below what pickled calls name.

It runs in the submitter's Python, so it imports only the standard library and cloudpickle, and speaks to the worker
through the object that the worker leaves in `sys.modules`. Every worker loads it, so slow imports wait until they
are needed. Stored pickles name these functions, which therefore keep their names and parameters.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pathlib import Path

T = TypeVar("T")


def report(value: object) -> None:
    """Give the client a provisional result of the running call, which goes on. Outside a call it does nothing."""
    if worker := sys.modules.get("rota_worker"):
        worker.report(value)


def send_file(path: str | os.PathLike[str], name: str | None = None) -> None:
    """Copy a file to the client's working directory, where it arrives before the call's result.

    Without a `name`, one below the working directory keeps its relative path, and any other its last part.
    """
    from pathlib import Path

    name = relative_name(path) if name is None else name
    if os.path.isabs(name) or ".." in Path(name).parts or not Path(name).name:
        raise ValueError(f"{name!r} is not a path below the client's working directory")
    _worker().send_file(os.fspath(path), name)


def files() -> "Path":
    """The directory with the files that the client has sent to this node, or attached to this call."""
    from pathlib import Path

    return Path(_worker().files)


def result_of(job: int, position: int) -> Any:
    """What a future among a call's arguments is pickled as."""
    return _worker().result_of(job, position)


def relative_name(path: str | os.PathLike[str]) -> str:
    from pathlib import Path

    whole, here = Path(os.path.abspath(path)), Path.cwd()
    return whole.relative_to(here).as_posix() if whole.is_relative_to(here) else whole.name


def place(source: IO[bytes], target: "Path", mode: int) -> None:
    """A copy of its own, which a reader never sees in part."""
    import shutil
    import tempfile

    target.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=target.parent, prefix=".rota-")
    try:
        with open(descriptor, "wb") as file:
            shutil.copyfileobj(source, file, 1 << 20)
        os.chmod(partial, mode)
        os.replace(partial, target)
    except BaseException:
        os.unlink(partial)
        raise


def with_files(
    attached: Sequence[tuple[str, str, int]], function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    with contextlib.ExitStack() as stack:
        for name, blob, mode in attached:
            stack.enter_context(_attach(name, os.path.join(_worker().blobs, blob), mode))
        return function(*args, **kwargs)


@contextlib.contextmanager
def _attach(name: str, source: str, mode: int) -> Iterator[None]:
    """Forked calls share the directory, so the last that uses a file removes it. One of the node's own stays."""
    import fcntl
    import hashlib

    target, locks = files() / name, files().with_name(f"{files().name}.locks")
    locks.mkdir(exist_ok=True)
    with open(locks / hashlib.sha256(name.encode()).hexdigest(), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        if not target.exists():
            print("attached", file=lock, flush=True)
        with open(source, "rb") as file:
            place(file, target, mode)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock.fileno()).st_size:
                    lock.truncate(0)
                    target.unlink()


def _worker() -> Any:
    if not (worker := sys.modules.get("rota_worker")):
        raise RuntimeError("this works only inside a call that rota runs")
    return worker
