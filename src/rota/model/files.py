"""Files that travel between a submitter and a node, and how to tell when they need not."""

from msgspec import Struct

_NETWORK_FILE_SYSTEMS = frozenset(
    "9p afs beegfs ceph cifs fuse.ceph-fuse fuse.glusterfs fuse.sshfs gpfs lustre nfs nfs4 panfs smb3 wekafs".split()  # noqa: SIM905
)


class Entry(Struct, frozen=True, array_like=True):
    """A file, directory or link. A file's bytes are a stretch of a blob, so small ones can share one."""

    path: str  # relative, with forward slashes
    mode: int  # as in stat, with the kind of file
    mtime_ns: int = 0
    size_bytes: int = 0
    blob: str = ""
    offset: int = 0
    link: str = ""


class Snapshot(Struct, frozen=True):
    """A copy of the submit directory, taken at submit."""

    manifest: str  # the blob that lists its entries
    blobs: tuple[str, ...]  # every blob that it needs, the manifest included
    size_bytes: int
    python_path: tuple[str, ...] = ()  # where in it the submitter's own modules are


class Site(Struct, frozen=True):
    """Which disks a host has."""

    machine: str = ""
    mounts: tuple[str, ...] = ()  # those from the network
    unknown: bool = (
        False  # of a pool that has not yet started a machine, which is given the benefit of the doubt
    )


class Origin(Struct, frozen=True):
    """Which disk a submit directory is on."""

    machine: str = ""
    mount: str | None = None
    shared: bool = False  # under the cluster's shared_paths

    def seen_from(self, site: Site) -> bool:
        """Judged by names alone: a probe file could be late to appear on a network mount."""
        return self.shared or site.unknown or self.machine == site.machine or self.mount in site.mounts


def machine_name(host_name: str, machine_id: str) -> str:
    """Both parts, because cloned machines often keep one of them."""
    return f"{host_name.strip()}/{machine_id.strip()}"


def parse_mounts(mountinfo: str) -> dict[str, str | None]:
    """Each mount point of /proc/self/mountinfo, with a name for it if it comes from the network."""
    mounts: dict[str, str | None] = {}
    for fields in map(str.split, mountinfo.splitlines()):
        if len(fields) >= 10:
            root, point, kind, source = fields[3], fields[4].replace("\\040", " "), fields[-3], fields[-2]
            mounts[point] = (
                f"{source.rstrip('/')}{root} on {point}" if kind in _NETWORK_FILE_SYSTEMS else None
            )
    return mounts


def site_of(machine: str, mountinfo: str) -> Site:
    return Site(machine, tuple(filter(None, parse_mounts(mountinfo).values())))
