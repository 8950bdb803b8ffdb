"""The blobs on this node, apart for each owner, and when they go.

A file here is never changed: workers map it, and beside the server it is a link to the server's own. One that a slot
needs stays. Of the others, a link goes at once, since it would hold the disk after the server has deleted its blob.
The rest stay for an hour after their last use, unless the disk is short of space.

A graph can make results far faster than that, and most are taken only once. So the results that no slot needs also
have a limit together, beyond which the least recently used go.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from rota.agent.slots.user_directories import UserDirectories
from rota.host.home import boot_id
from rota.runner.slot_directory import SlotConfig

_KEEP_S = 3_600
_AMPLE_BYTES = 20 << 30
_IDLE_RESULTS_BYTES = 4 << 30  # on top of the largest one's size, so that a result of any size can stay
_UNFINISHED = "tmp"


class Cache:
    def __init__(self, root: Path, user_directories: UserDirectories, *, is_beside_server: bool) -> None:
        self._root = root
        self._user_directories = user_directories
        self._is_beside_server = is_beside_server
        self.links = set[Path]()  # to the server's files. Their count of links falls when it deletes them
        self._results: dict[Path, int] = {}  # their sizes, the least recently used first
        self._results_bytes = 0
        self._largest_bytes = 0  # since the last sweep
        self._empty_after_boot()

    def is_short_of_space(self) -> bool:
        """Then it keeps nothing that is not in use."""
        with contextlib.suppress(OSError):
            return any(map(leaves_too_little, filter(None, (self._root, self._user_directories.path))))
        return False

    def add_link(self, source: Path, target: Path) -> None:
        """`source` is the server's file."""
        try:
            os.link(source, target)
        except FileExistsError:
            if not target.samefile(source):
                raise
        self.links.add(target)

    def add_result(self, source: Path, target: Path) -> None:
        """`source` is from `stage`."""
        try:
            os.link(source, target)  # which replaces nothing that a slot may be using
            os.utime(target)
        finally:
            source.unlink()
        self.note_result(target)

    def note_result(self, blob: Path) -> None:
        """Count it towards the limit, as just used."""
        self._results_bytes -= self._results.pop(blob, 0)
        with contextlib.suppress(OSError):
            size_bytes = self._results[blob] = blob.stat().st_size
            self._results_bytes += size_bytes
            self._largest_bytes = max(self._largest_bytes, size_bytes)

    @property
    def may_be_overfull(self) -> bool:
        return self._results_bytes > _IDLE_RESULTS_BYTES + self._largest_bytes

    def release(self, blobs: Iterable[Path], in_use: Collection[Path]) -> None:
        """A slot has let go of these."""
        for blob in blobs:
            if blob in self._results:
                self.note_result(blob)
            elif blob in self.links and blob not in in_use:
                self._remove(blob)
        if self.may_be_overfull:
            self._trim_results(in_use)

    def sweep(self, in_use: Collection[Path], *, keep_unused: bool) -> None:
        """Beside the server a blob costs nothing to get again. Elsewhere the next job may well want it."""
        is_short = not keep_unused or self.is_short_of_space()
        self._sweep(self._root, in_use, keeps_recent=not is_short and not self._is_beside_server)
        if self._user_directories.path:
            self._sweep(self._user_directories.path, in_use, keeps_recent=not is_short)
        self._largest_bytes = max(self._results.values(), default=0)
        self._trim_results(in_use)

    def _sweep(self, directory: Path, in_use: Collection[Path], *, keeps_recent: bool) -> None:
        for path in directory.glob("blobs/*/*"):
            if path in in_use:
                continue
            goes_by_age = keeps_recent or path.name.startswith(_UNFINISHED)
            with contextlib.suppress(FileNotFoundError):
                if not goes_by_age or abs(time.time() - path.lstat().st_mtime) > _KEEP_S:
                    self._remove(path)

    def _trim_results(self, in_use: Collection[Path]) -> None:
        idle_bytes = self._results_bytes - sum(self._results.get(blob, 0) for blob in in_use)
        oldest = []
        for blob, size_bytes in self._results.items():
            if idle_bytes <= _IDLE_RESULTS_BYTES + self._largest_bytes:
                break
            if blob not in in_use:
                oldest.append(blob)
                idle_bytes -= size_bytes
        for blob in oldest:
            self._remove(blob)

    def _remove(self, blob: Path) -> None:
        with contextlib.suppress(OSError):  # a sweep tries again
            blob.unlink(missing_ok=True)
            self.links.discard(blob)
            self._results_bytes -= self._results.pop(blob, 0)

    def _empty_after_boot(self) -> None:
        """Nothing here is synced, so after a power cut a file may have its name and not its content."""
        record = self._root / "cache.boot"
        boot = boot_id()
        with contextlib.suppress(OSError):
            if record.exists() and record.read_text() != boot:
                self.sweep((), keep_unused=False)
            record.write_text(boot)


def leaves_too_little(directory: Path, more_bytes: int = 0) -> bool:
    """Whether its disk, with so much more on it, has no space to spare for a cache."""
    disk = shutil.disk_usage(directory)
    return disk.free - more_bytes < min(disk.total // 2, _AMPLE_BYTES)


def unfinished_file(directory: Path) -> tuple[int, Path]:
    """Under a name that a sweep leaves alone."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(prefix=_UNFINISHED, dir=directory)
    return descriptor, Path(name)


def stage(config: SlotConfig, result: Path) -> Path:
    """Move a result to the cache's disk, which may take a copy, and make it its user's."""
    descriptor, staged = unfinished_file(Path(config.blobs))
    os.close(descriptor)
    try:
        result.chmod(0o600)
        shutil.move(result, staged)
        if config.account:
            os.chown(staged, config.account.uid, config.account.gid)
    except OSError:
        staged.unlink()
        raise
    return staged
