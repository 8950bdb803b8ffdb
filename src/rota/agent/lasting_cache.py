"""Copies of a job's large blobs that stay on an SSH host after its agent has left, for the user's next job.

They lie on the host's own disk: in a home they would eat a quota, and in /tmp often memory. Agents share them without
locks. A copy gets its name only when whole, any may go at any time, and each is checked against its digest as it is
read. Tasks never see these files. Keeping is a favour, so whatever goes wrong with it only means a download.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from rota.agent.cache import leaves_too_little
from rota.errors import NO_ROOM, RotaError
from rota.host.files.archives import LARGE_BYTES, Staged, copy_range, decode_manifest
from rota.host.files.exclusions import has_secret_name
from rota.host.home import is_directory_of, private_directory
from rota.model.files.snapshots import Entry
from rota.model.jobs.task_spec import TaskSpec

log = logging.getLogger(__name__)
_MOST_BYTES = 10 << 30  # and no more than a tenth of the disk
_KEEP_MINUTES = 24 * 60
_SWEEP_S = 900
_BLOCK_BYTES = 64 << 10
# It ends with the last file. Its lock keeps a second one from starting.
_SWEEPER = """(
while [ -n "$(ls -A)" ]; do sleep "$1"; find . -type f -mmin "+$2" -exec rm -f {} +; done
) &"""


class LastingCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def copy_to(self, blob: str, target: BinaryIO) -> bool:
        """Whether it had the blob. If not, `target` is left empty."""
        path = self._directory / blob
        with contextlib.suppress(OSError):
            if self._is_ours():
                digest = hashlib.sha256()
                with path.open("rb") as source:
                    while block := source.read(_BLOCK_BYTES):
                        digest.update(block)
                        target.write(block)
                if digest.hexdigest() == blob:
                    return True
                path.unlink()
        target.seek(0)
        target.truncate()
        return False

    def keep(self, spec: TaskSpec, blobs: Path) -> None:
        """Copy what is worth it of a job's snapshot, which is in `blobs`."""
        try:
            if sizes := _worth_keeping(spec, blobs):
                private_directory(self._directory)
                self._keep(blobs, sizes)
        except (OSError, RotaError) as error:
            log.warning("cannot keep files for the next job in %s: %s", self._directory, error)
            if (
                isinstance(error, OSError) and error.errno in NO_ROOM
            ):  # such as a quota, which tasks need more
                self.sweep(keep_unused=False)

    def sweep(self, *, keep_unused: bool) -> None:
        """Give way to tasks that need the disk."""
        with contextlib.suppress(OSError):
            if self._is_ours() and (not keep_unused or leaves_too_little(self._directory)):
                self._trim(0)

    def _is_ours(self) -> bool:
        return is_directory_of(self._directory, os.getuid(), 0o077)

    def _keep(self, blobs: Path, sizes: dict[str, int]) -> None:
        most_bytes = min(_MOST_BYTES, shutil.disk_usage(self._directory).total // 10)
        chosen = set[str]()
        room_bytes = most_bytes
        for blob, size_bytes in sizes.items():  # a job that is too large must not push its own files out
            if size_bytes <= room_bytes:
                chosen.add(blob)
                room_bytes -= size_bytes
        self._trim(room_bytes, sparing=chosen)
        for blob in chosen:
            try:
                os.utime(self._directory / blob)
            except FileNotFoundError:
                if leaves_too_little(self._directory, sizes[blob]):
                    continue
                with Staged(self._directory) as staged, (blobs / blob).open("rb") as source:
                    self._start_sweeper()  # now, in case this agent is killed halfway
                    copy_range(source.fileno(), 0, sizes[blob], staged.file.fileno())
                    os.replace(staged.path, self._directory / blob)
        self._trim(most_bytes)  # another agent may have filled the same room
        self._start_sweeper()  # a boot or a logout may have ended it

    def _trim(self, most_bytes: int, sparing: Collection[str] = ()) -> None:
        """Remove the least recently used, until the files that are not spared are within this size."""
        found = {}
        for path in self._directory.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.name not in sparing:
                    found[path] = path.stat()
        size_bytes = 0
        for path in sorted(found, key=lambda path: found[path].st_mtime, reverse=True):
            size_bytes += found[path].st_size
            if size_bytes > most_bytes:
                path.unlink(missing_ok=True)

    def _start_sweeper(self) -> None:
        """A shell that removes old files, since no further agent may ever come."""
        lock = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                subprocess.run(
                    ["/bin/sh", "-c", _SWEEPER, "rota-cache-sweeper", str(_SWEEP_S), str(_KEEP_MINUTES)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd=self._directory,
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)


def _worth_keeping(spec: TaskSpec, blobs: Path) -> dict[str, int]:
    """The sizes of the large blobs that hold nothing secret. Small files share blobs."""
    if not spec.snapshot:
        return {}
    entries = decode_manifest((blobs / spec.snapshot.manifest).read_bytes())
    secret = {blob for sent in spec.send for blob in _secret_blobs(sent, entries)}
    sizes = {}
    for blob in filter(None, [*spec.snapshot.blobs, spec.container_blob]):
        with contextlib.suppress(FileNotFoundError):  # a task has taken it
            if blob not in secret and (size_bytes := (blobs / blob).stat().st_size) >= LARGE_BYTES:
                sizes[blob] = size_bytes
    return sizes


def _secret_blobs(sent: str, entries: list[Entry]) -> set[str]:
    """A secret travels only if --send names it or its directory. What is small may be one under any name."""
    names = [name for name in os.path.normpath(sent).split("/") if name not in ("", ".", "..")]
    files = [entry for entry in entries if names and names[-1] in entry.path.split("/")]
    is_small = sum(entry.size_bytes for entry in files) < LARGE_BYTES
    if is_small or any(name.startswith(".") or has_secret_name(name) for name in names):
        return {entry.blob for entry in files}
    return set()
