"""The blobs on this node, apart for each owner, and when they go.

A file here is never changed: workers map it, and beside the server it is a link to the server's own. One that a slot
needs stays. Of the others, a link goes at once, since it would hold the disk after the server has deleted its blob.
The rest stay for an hour after their last use, unless the disk is short of space.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from rota.agent.hardware import detection
from rota.agent.slots.user_directories import UserDirectories
from rota.runner.slot_directory import SlotConfig

_KEEP_S = 3_600
_AMPLE_BYTES = 20 << 30
_UNASKED_BYTES = 4 << 30  # of results that no call has wanted yet. A quota does not show as a lack of space
_UNFINISHED = "tmp"


class Cache:
    def __init__(self, root: Path, user_directories: UserDirectories, *, is_beside_server: bool) -> None:
        self._root = root
        self._user_directories = user_directories
        self._is_beside_server = is_beside_server
        self._unasked: dict[Path, int] = {}  # the sizes of results that were made here, oldest first
        self._unasked_bytes = 0
        self._empty_after_boot()

    def is_short_of_space(self) -> bool:
        """Then it keeps nothing that is not in use."""
        with contextlib.suppress(OSError):
            caches = filter(None, (self._root, self._user_directories.path))
            disks = list(map(shutil.disk_usage, caches))
            return any(disk.free < min(disk.total // 2, _AMPLE_BYTES) for disk in disks)
        return False

    def add_result(self, source: Path, target: Path) -> None:
        """`source` is from `stage`. Older results that nobody has asked for make way."""
        try:
            os.link(source, target)  # which replaces nothing that a slot may be using
            os.utime(target)
            size_bytes = source.stat().st_size
        finally:
            source.unlink()
        self.note_wanted(target)  # it may have been here before, and been swept
        self._unasked[target] = size_bytes
        self._unasked_bytes += size_bytes
        while self._unasked_bytes > _UNASKED_BYTES and len(self._unasked) > 1:
            oldest = next(iter(self._unasked))
            self.note_wanted(oldest)
            oldest.unlink(missing_ok=True)

    def note_wanted(self, blob: Path) -> None:
        self._unasked_bytes -= self._unasked.pop(blob, 0)

    def sweep(self, in_use: Collection[Path], *, keep_unused: bool) -> None:
        """Beside the server a blob costs nothing to get again. Elsewhere the next job may well want it."""
        is_short = not keep_unused or self.is_short_of_space()
        _sweep(self._root, in_use, keeps_recent=not is_short and not self._is_beside_server)
        if self._user_directories.path:
            _sweep(self._user_directories.path, in_use, keeps_recent=not is_short)

    def _empty_after_boot(self) -> None:
        """Nothing here is synced, so after a power cut a file may have its name and not its content."""
        record = self._root / "cache.boot"
        boot = detection.boot_id()
        with contextlib.suppress(OSError):
            if record.exists() and record.read_text() != boot:
                self.sweep((), keep_unused=False)
            record.write_text(boot)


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


def links_among(blobs: Iterable[Path]) -> set[Path]:
    """Those that are the server's own files."""
    links = set()
    for blob in blobs:
        with contextlib.suppress(OSError):
            if blob.stat().st_nlink > 1:
                links.add(blob)
    return links


def drop_links(unused: Iterable[Path]) -> None:
    for link in links_among(unused):
        with contextlib.suppress(OSError):  # a sweep tries again
            link.unlink()


def _sweep(cache: Path, in_use: Collection[Path], *, keeps_recent: bool) -> None:
    for path in cache.glob("blobs/*/*"):
        if path in in_use:
            continue
        goes_by_age = keeps_recent or path.name.startswith(_UNFINISHED)
        with contextlib.suppress(FileNotFoundError):
            if not goes_by_age or abs(time.time() - path.lstat().st_mtime) > _KEEP_S:
                path.unlink()
