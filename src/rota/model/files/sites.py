"""Whether a node has a submit directory: that very one, and not another of the same name.

Names settle it for the submitter's own machine, unless one of the two is in a container there, and for a
network mount that both have from one source.
Otherwise the node looks at the directory, and compares it with the submitter's `Evidence`. It answers
with a reach: 0 if the directory is not there, 1 if it is, 2 if all below it is too, 3 if the same holds
for its parent, and so on. Each reach has a key, and a site remembers keys, so that one look serves all
the directories of a mount.
"""

import hashlib
from functools import lru_cache
from pathlib import PurePosixPath
from typing import NamedTuple

from msgspec import Struct

_NETWORK_FILE_SYSTEMS = frozenset(
    "9p afs beegfs ceph cifs fuse.ceph-fuse fuse.glusterfs fuse.sshfs gpfs lustre nfs nfs4 panfs smb3 wekafs".split()  # noqa: SIM905
)
MAX_WITNESSES, MAX_DEPTH = 8, 200


class MountNamespace(Struct, frozen=True, array_like=True):
    """A container may have its host's name, and other directories under the same paths."""

    boot: str  # within which the number holds
    number: int


class Site(Struct, frozen=True):
    """Which disks a host has."""

    machine: str = ""
    mounts: tuple[str, ...] = ()  # those from the network
    unknown: bool = False  # of a pool that has yet to start a machine, and gets the benefit of the doubt
    # What looks have found: keys, each with the time of the look.
    has: dict[str, float] = {}
    lacks: dict[str, float] = {}
    namespace: MountNamespace | None = None


class Origin(Struct, frozen=True):
    """Which disk a submit directory is on."""

    machine: str = ""
    mount: str | None = None
    shared: bool = False  # under the cluster's shared_paths
    keys: tuple[str, ...] = ()  # a site that has any of these has the directory; the narrowest is first
    namespace: MountNamespace | None = None  # only where a look can settle it for the others

    def seen_from(self, site: Site) -> bool:
        if self.shared or site.unknown or self._is_at_home(site) or self.mount in site.mounts:
            return True
        return any(key in site.has for key in self.keys)

    def _is_at_home(self, site: Site) -> bool:
        if self.machine != site.machine:
            return False
        own, other = self.namespace, site.namespace
        return not (own and other) or own.boot != other.boot or own.number == other.number

    def is_unknown_to(self, site: Site) -> bool:
        """Whether a look could tell."""
        return bool(self.keys) and self.keys[0] not in site.lacks and not self.seen_from(site)


class Witness(Struct, frozen=True, array_like=True):
    """Something in a directory. A copy has another inode and another time."""

    name: str
    inode: int
    ctime_ns: int


class Evidence(Struct, frozen=True):
    """What the submitter sees of the directory."""

    boot: str  # names the running kernel, within which device numbers hold
    device: int
    is_local: bool  # on a disk that only one machine can mount
    is_writable: bool
    inodes: tuple[int, ...]  # its own, and its parents' up to the mount point
    witnesses: tuple[Witness, ...]

    def keys(self, owner: str, machine: str, directory: str) -> tuple[str, ...]:
        """One for each reach from 1 on. They are hashes, because all users can see a site."""
        return _keys(owner, machine, directory, self.device, self.inodes)


@lru_cache(maxsize=64)
def _keys(owner: str, machine: str, directory: str, device: int, inodes: tuple[int, ...]) -> tuple[str, ...]:
    """Jobs come in loops from one directory."""
    path = PurePosixPath(directory)
    above = [path, *path.parents][: max(len(inodes), 1)]
    disk = owner, machine, device, str(above[-1])
    reaches = [f"{path} {inodes[:1]}", *(f"{each}/" for each in above)]
    return tuple(hashlib.sha256(ascii((disk, reach)).encode()).hexdigest()[:16] for reach in reaches)


class Mount(NamedTuple):
    kind: str
    name: str | None  # if it comes from the network


def machine_name(host_name: str, machine_id: str) -> str:
    """Both parts, because cloned machines often keep one of them."""
    return f"{host_name.strip()}/{machine_id.strip()}"


def parse_mounts(mountinfo: str) -> dict[str, Mount]:
    """Each mount point of /proc/self/mountinfo."""
    mounts = {}
    for fields in map(str.split, mountinfo.splitlines()):
        if len(fields) >= 10:
            root, point, kind, source = fields[3], fields[4].replace("\\040", " "), fields[-3], fields[-2]
            name = f"{source.rstrip('/')}{root} on {point}"
            mounts[point] = Mount(kind, name if kind in _NETWORK_FILE_SYSTEMS else None)
    return mounts


def mount_point(mounts: dict[str, Mount], directory: str) -> str:
    path = PurePosixPath(directory)
    return next((point for point in map(str, (path, *path.parents)) if point in mounts), "/")


def site_of(machine: str, mountinfo: str, namespace: MountNamespace | None = None) -> Site:
    mounts = tuple(mount.name for mount in parse_mounts(mountinfo).values() if mount.name)
    return Site(machine, mounts, namespace=namespace)
