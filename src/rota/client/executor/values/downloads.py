"""Values that stay on the server until the program asks for them: large results, and what `put` has stored.

A private cluster takes its blobs with it when it ends. Those that the program can still ask for are mapped just
before. A map keeps a deleted file without a name or a descriptor, so its space is free as soon as the future
is dropped or the process ends, however it ends.
"""

import contextlib
import io
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, TypeVar

from rota.client.executor.futures import LargeResult
from rota.client.pickling import serialize
from rota.client.transport.connection import Connection
from rota.errors import CallError, NotFoundError, RotaError, UnreachableError
from rota.inside import arrays, stored
from rota.wire import api

T = TypeVar("T")
_BLOCK_BYTES = 1 << 20
_DELETED_HINT = (
    "a large result that other calls have taken goes when its program drops the future; "
    "any goes with `rota rm`, or a keep_results in rota.toml"
)


class Hold:
    """While there is one, its blob outlives a private cluster."""

    memory: mmap.mmap | None = None


class Downloads:
    def __init__(self, connection: Connection, job: int) -> None:
        self.job = job
        self.keeps_all = False  # the program is leaving the job, and may come back for any of its results
        self._connection = connection
        self._is_ended = False
        self._holds: weakref.WeakValueDictionary[str, Hold] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def hold(self, digest: str) -> Hold:
        with self._lock:
            return self._holds.setdefault(digest, Hold())

    def result(self, digest: str, task: str | None) -> LargeResult:
        what = f"the result of call {task}"

        def load(on_retry: Callable[[], None]) -> Any:
            try:
                contents = self.fetch(digest, on_retry)
            except NotFoundError:
                raise NotFoundError(f"{what} has been deleted", _DELETED_HINT) from None
            except (RotaError, TimeoutError):
                raise
            except Exception as error:
                raise self.not_loaded(what, error) from error
            return serialize.load_contents(contents, self.open)

        return LargeResult(digest, load, self.hold(digest))

    def drop(self, spans: list[tuple[int, int]]) -> None:
        """The program no longer has the futures of these calls."""
        path = f"/jobs/{self.job}/dropped"
        send = partial(self._connection.request_once, "POST", path, bool, body=api.Dropped(spans))
        if self._is_ended:  # it is not worth starting a server for
            send()
        else:
            self._persist(send)

    def end(self) -> None:
        """The session has ended, and a private cluster is about to."""
        self._is_ended = True
        if not self._connection.private:
            return
        with self._lock:
            holds = list(self._holds.items())
        for digest, hold in holds:
            with contextlib.suppress(OSError, NotFoundError), self._open_in_home(digest) as file:
                if size_bytes := os.fstat(file.fileno()).st_size:
                    hold.memory = arrays.map_privately(file, size_bytes)

    def fetch(self, digest: str, on_retry: Callable[[], None] = lambda: None) -> stored.Contents:
        """Until the session ends, this waits for a server as long as the session does."""
        has_tried = False

        def attempt() -> stored.Contents:
            nonlocal has_tried
            if has_tried:
                on_retry()
            has_tried = True
            with self._open_once(digest) as stream:
                return stored.read(stream)

        return self._persist(attempt)

    @contextlib.contextmanager
    def open(self, digest: str) -> Iterator[IO[bytes]]:
        with contextlib.ExitStack() as stack:
            yield self._persist(lambda: stack.enter_context(self._open_once(digest)))

    def not_loaded(self, what: str, error: BaseException) -> CallError:
        is_kept = not self._connection.private
        failure = CallError(
            f"{what} cannot be loaded: {serialize.why_not_loaded(error)}",
            f"the server keeps it for `rota.Executor.attach({self.job})`" if is_kept else None,
        )
        failure.__cause__ = error.with_traceback(None)  # whose frames may hold most of the memory
        return failure

    def _persist(self, action: Callable[[], T]) -> T:
        if self._connection.private:  # which a request might start again
            return action()
        return self._connection.persist(action, resuming=not self._is_ended)

    @contextlib.contextmanager
    def _open_once(self, digest: str) -> Iterator[IO[bytes]]:
        if self._connection.private:
            with self._open_private(digest) as file:
                yield file
            return
        try:
            with self._connection.open_blob(self.job, digest) as response:
                yield response
        except stored.CutShortError:
            raise UnreachableError("the server broke off a download") from None

    def _open_private(self, digest: str) -> IO[bytes]:
        try:
            return self._open_in_home(digest)
        except NotFoundError:
            hold = self._holds.get(digest)
            if hold is None or hold.memory is None:
                raise
            return io.BufferedReader(_MapReader(hold.memory))

    def _open_in_home(self, digest: str) -> IO[bytes]:
        assert self._connection.home
        blobs = self._connection.home.blobs
        with contextlib.suppress(FileNotFoundError):
            for owner in os.listdir(blobs):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    return open(os.path.join(blobs, owner, digest), "rb")
        raise NotFoundError(f"the server has no file {digest}")


class _MapReader(io.RawIOBase):
    """It gives back the pages that it has read, so a large file is never in memory."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        start = self._offset
        block = self._memory[start : start + min(len(buffer), _BLOCK_BYTES)]
        buffer[: len(block)] = block
        self._offset += len(block)
        if block and arrays.is_of_file(self._memory):
            first = start - start % mmap.PAGESIZE
            self._memory.madvise(mmap.MADV_DONTNEED, first, self._offset - first)
        return len(block)
