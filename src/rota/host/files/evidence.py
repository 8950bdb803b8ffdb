"""Describing a directory on the submitter's side, and recognising it on a node.

Nothing is written, so this works in a directory that is read-only, on a node that joins a week later,
and on a network mount that shows new files late. Under one kernel, a device and an inode name a
directory. Between two, a network file system passes inode numbers and times of change on as they are.
Two local disks that agree in those are clones.
"""

import contextlib
import os
from functools import lru_cache
from itertools import islice
from pathlib import Path

import msgspec

from rota.host.home import boot_id, own_site
from rota.model.files.sites import (
    MAX_DEPTH,
    MAX_WITNESSES,
    Evidence,
    Mount,
    Witness,
    mount_point,
    parse_mounts,
)

_LOCAL_FILE_SYSTEMS = frozenset(
    "bcachefs btrfs exfat ext2 ext3 ext4 f2fs overlay ramfs rootfs squashfs tmpfs vfat xfs zfs".split()  # noqa: SIM905
)
_CANDIDATES = 32


def describe(directory: str) -> Evidence | None:
    try:
        return _describe(directory, _witness(directory, "."))
    except OSError:
        return None


@lru_cache(maxsize=16)
def _describe(directory: str, itself: Witness | None) -> Evidence:
    """Jobs are submitted in loops, so this is done again only once the directory has changed."""
    device, mounts = os.stat(directory).st_dev, parse_mounts(own_site()[1])
    inodes = tuple(inode for _, inode in _way_up(directory, mounts))
    witnesses = tuple(filter(None, (itself, *_oldest_in(directory))))
    is_writable = os.access(directory, os.W_OK)
    return Evidence(boot_id(), device, _is_local(directory, mounts), is_writable, inodes, witnesses)


def reach(directory: str, evidence: Evidence) -> int:
    """How much of the submitter's disk is here, as `model.sites` counts it."""
    try:
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))  # NFS then drops what it has cached
        mounts, real = parse_mounts(own_site()[1]), os.path.realpath(directory)
        if not _is_the_same(real, evidence, mounts):
            return 0
        found = 1
        if real == directory:
            for (path, inode), expected in zip(_way_up(directory, mounts), evidence.inodes, strict=False):
                hides_some = any(point.startswith(path.rstrip("/") + "/") for point in mounts.keys() - {"/"})
                if inode != expected or hides_some:
                    break
                found += 1
        return found
    except OSError:
        return 0


def _is_the_same(directory: str, evidence: Evidence, mounts: dict[str, Mount]) -> bool:
    status = os.stat(directory)
    if (status.st_ino,) != evidence.inodes[:1]:
        return False
    if evidence.is_writable and not os.access(directory, os.W_OK):
        return False
    if (boot_id(), status.st_dev) == (evidence.boot, evidence.device):
        return True
    if evidence.is_local and _is_local(directory, mounts):
        return False
    return any(witness == _witness(directory, witness.name) for witness in evidence.witnesses)


def _way_up(directory: str, mounts: dict[str, Mount]) -> list[tuple[str, int]]:
    """The directory and its parents within its file system, each with its inode."""
    top, device, way = mount_point(mounts, directory), os.stat(directory).st_dev, []
    for path in map(str, islice((Path(directory), *Path(directory).parents), MAX_DEPTH)):
        if (status := os.stat(path)).st_dev != device:
            break
        way.append((path, status.st_ino))
        if path == top:
            break
    return way


def _oldest_in(directory: str) -> list[Witness]:
    """What has not changed for long will probably stay as it is."""
    with os.scandir(directory) as items:
        names = [item.name for item in islice(items, _CANDIDATES) if item.name.isascii()]
    found = filter(None, (_witness(directory, name) for name in names))
    return sorted(found, key=lambda witness: witness.ctime_ns)[: MAX_WITNESSES - 1]


def _witness(directory: str, name: str) -> Witness | None:
    with contextlib.suppress(OSError, ValueError):
        status = os.lstat(os.path.join(directory, name))
        return Witness(name, status.st_ino, status.st_ctime_ns)
    return None


def _is_local(directory: str, mounts: dict[str, Mount]) -> bool:
    mount = mounts.get(mount_point(mounts, directory))
    return mount is None or mount.kind in _LOCAL_FILE_SYSTEMS


def main() -> None:
    """For a host that is reached by SSH, and has no agent yet."""
    print(reach(*msgspec.json.decode(input(), type=tuple[str, Evidence])))
