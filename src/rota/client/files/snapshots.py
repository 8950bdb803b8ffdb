"""Taking a snapshot of the submit directory.

Everything is listed before anything is read, so that a directory that is too large is refused quickly.
What is sent by name is listed first: the walk then passes over it, and it counts against no size limit.
What is left out is listed as such, so that a node which has the directory can link it in.
"""

import contextlib
import heapq
import os
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from rota.client.files import editable
from rota.client.files.ignores import Rules
from rota.client.pickling import own_modules
from rota.errors import TooLargeError, UsageError
from rota.host.files.archives import (
    MAX_FILES,
    MODULES,
    Packer,
    Staged,
    describe,
    encode_manifest,
    is_under,
    is_utf8,
)
from rota.host.files.exclusions import CACHES, CODE, RESULT_DIRECTORY, VERSION_CONTROL, is_secret, own_home
from rota.model import os_errors
from rota.model.files.snapshots import FOR_RESULTS, LEFT_OUT, PARTIAL, Entry, Snapshot, parents
from rota.model.input_limits import MAX_BLOB_BYTES
from rota.model.text import listed, shown
from rota.model.units import format_size

MAX_SNAPSHOT_BYTES = 256 << 20
MAX_SENT_FILES = 500_000
_DATA_BYTES = 4 << 20
_TOO_MUCH_HINT = "list what tasks do not need in .rotaignore, and name what they do need with --send"


@dataclass(frozen=True)
class Taken:
    snapshot: Snapshot
    blobs: dict[str, Path]  # a temporary file, or for a large file the original
    notes: list[str]
    _temporary: tempfile.TemporaryDirectory[str]

    def close(self) -> None:
        self._temporary.cleanup()


@dataclass(frozen=True)
class Contents:
    """What goes into a snapshot, besides what the ignore rules let through."""

    send: Sequence[str] = ()
    module_path: Sequence[str] = ()
    editable: Mapping[str, str] = field(default_factory=dict)  # packages, by file name
    resumed: Sequence[str] = ()  # what tasks have written and may go on from, if it is still there
    secrets: Sequence[str] = ()  # real paths, beyond those that look like one
    leaves_data: bool = False  # if it is too large, the largest files are left out


def contents_for(
    directory: str,
    send: Sequence[str],
    module_path: Sequence[str],
    program: str | None,
    *,
    secrets: Sequence[str] = (),
    frozen: bool,
) -> Contents:
    packages = editable.packages(directory, program, outside_too=frozen)
    return Contents(send, module_path, packages, secrets=list(map(os.path.realpath, secrets)))


def take(directory: str, contents: Contents = Contents()) -> Taken:
    taken_at = time.time()
    listing = _Listing(directory, contents.secrets)
    for path in contents.send:
        listing.add_sent(path)
    for path in contents.resumed:
        listing.add_resumed(path)
    listing.add_directory()
    python_path = listing.add_modules(contents.module_path) if contents.module_path else ()
    editable_path = listing.add_packages(contents.editable)
    is_partial = contents.leaves_data and listing.leave_largest()
    listing.check_size()
    try:
        return _pack(listing, Snapshot("", (), 0, python_path, editable_path, is_partial, taken_at))
    except OSError as error:
        raise os_errors.of_staging(error, f"cannot take a snapshot of {directory}") from None


def _pack(listing: "_Listing", snapshot: Snapshot) -> Taken:
    temporary = tempfile.TemporaryDirectory(prefix="rota-snapshot-")
    try:
        packer = Packer(Path(temporary.name))
        for path, (entry, source) in sorted(listing.found.items()):
            try:
                packer.add(entry, source)
            except (FileNotFoundError, PermissionError) as error:
                if error.filename != source:
                    raise
                del listing.found[path]
                listing.leave_out(path, _reason(error))
        entries = [*packer.finish(), *listing.left_out()]
        manifest = packer.store(encode_manifest(entries))
        size_bytes = sum(entry.size_bytes for entry in entries)
        snapshot = replace(
            snapshot, manifest=manifest, blobs=tuple(sorted(packer.blobs)), size_bytes=size_bytes
        )
        return Taken(snapshot, packer.blobs, listing.notes(), temporary)
    except BaseException:
        temporary.cleanup()
        raise


class _Listing:
    def __init__(self, directory: str, secrets: Sequence[str]) -> None:
        if not os.path.isdir(directory) or not os.access(directory, os.R_OK | os.X_OK):
            raise UsageError(f"cannot read the directory {directory}", "submit from one that you can read")
        self.found: dict[str, tuple[Entry, str]] = {}  # by path in the snapshot, with where it is here
        self._given = os.path.abspath(directory)
        self._top = os.path.realpath(directory)
        self._sent: dict[str, str] = {}  # the real path of each that was named
        self._counted: list[Entry] = []  # those that the limits apply to
        self._ignored: list[str] = []
        self._unfit: dict[str, str] = {}
        self._unmentioned: list[str] = []  # left out, and nobody needs telling
        self._secret: list[str] = []
        self._sent_secrets: set[str] = set()
        self._brought: set[str] = set()  # modules from outside
        self._large: list[str] = []
        self._secrets = set(secrets)
        self._home = own_home()

    def add_sent(self, name: str) -> None:
        source = os.path.normpath(os.path.join(self._top, name))
        inside = next((top for top in (self._top, self._given) if is_under(source, top)), None)
        path = os.path.relpath(source, inside) if inside else os.path.basename(source)
        if not name or not path:
            raise UsageError(f"cannot send {name!r}", "name a file or a directory")
        try:
            status = os.stat(source)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"cannot send {shown(name)}: {_reason(error)}", f"paths are relative to {self._given}"
            ) from None
        real = os.path.realpath(source)
        parents = [str(parent) for parent in reversed(Path(path).parents[:-1])]
        self._check_clash(path, real)
        for parent in parents:
            place = os.path.realpath(os.path.join(self._top, parent))
            self._check_clash(parent, place)
            self._add(parent, place, os.stat(place), place, limited=False)
        self._sent[path] = real
        if self._is_secret(real, status):
            self._sent_secrets.add(path)
        if path != "." and not self._add(path, real, status, real, limited=False):
            self.leave_out(path, self._unfit[path])
        if stat.S_ISDIR(status.st_mode):
            self._walk(real, path, self._top if inside and real == source else real, None)

    def add_resumed(self, path: str) -> None:
        source = os.path.join(self._top, path)
        is_plain = (
            os.path.realpath(source) == source and os.path.isfile(source) and os.access(source, os.R_OK)
        )
        if is_plain and path not in self.found and not self._is_secret(source, os.stat(source)):
            self.add_sent(path)

    def add_directory(self) -> None:
        if "." not in self._sent:
            self._walk(self._top, ".", self._top, Rules())

    def add_modules(self, module_path: Sequence[str]) -> tuple[str, ...]:
        directories = dict.fromkeys(os.path.realpath(os.path.join(self._top, path)) for path in module_path)
        places: list[str | None] = []
        for directory in directories:
            if os.path.isdir(directory) and not own_modules.offers_only_rota(directory):
                if directory == self._top:
                    places.append(".")
                elif own_modules.is_own(directory):
                    place = self._place_of(directory)
                    places.append(place or self._bring(own_modules.offered(directory), directory))
        places += self.add_packages(own_modules.imported_from_elsewhere(directories))
        return tuple(dict.fromkeys(filter(None, places)))

    def add_packages(self, sources: Mapping[str, str]) -> tuple[str, ...]:
        """Gives the directories of the snapshot from which they can be imported."""
        places = list[str | None]()
        elsewhere = {}
        for name, source in sources.items():
            if os.path.basename(source) == name and (place := self._place_of(source)):
                places.append(os.path.dirname(place) or ".")
            elif source not in self._brought:
                elsewhere[name] = source
        places.append(self._bring(elsewhere, None))
        return tuple(dict.fromkeys(filter(None, places)))

    def _place_of(self, source: str) -> str | None:
        path = os.path.relpath(source, self._top)
        return path if path in self.found else None

    def _bring(self, modules: dict[str, str], directory: str | None) -> str | None:
        """Put modules from outside the snapshot in a directory of their own, and say which."""
        if not modules:
            return None
        place = next(path for number in count() if (path := f"{MODULES}/{number}") not in self.found)
        for path in (MODULES, place):
            self.found[path] = Entry(path, stat.S_IFDIR | 0o755), ""
        self._brought.update(modules.values())
        rules = Rules().entering(directory, f"{place}/") if directory else Rules()
        for name, source in modules.items():
            path = f"{place}/{name}"
            real = os.path.realpath(source)
            try:
                status = os.stat(real)
            except OSError as error:
                self.leave_out(path, _reason(error))
                continue
            if rules.ignore(path, real, stat.S_ISDIR(status.st_mode)):
                self._ignored.append(source)
            elif self._add(path, real, status, real, limited=True) and stat.S_ISDIR(status.st_mode):
                self._walk(real, path, real, rules)
        return place

    def _walk(self, source: str, path: str, top: str, rules: Rules | None) -> None:
        """List what is in a directory; without rules, all of it."""
        pending = [(source, path, rules)]
        while pending:
            source, path, rules = pending.pop()
            prefix = "" if path == "." else f"{path}/"
            rules = rules and rules.entering(source, prefix)
            try:
                with os.scandir(source) as items:
                    for item in items:
                        if self._visit(item, prefix + item.name, top, rules):
                            pending.append((item.path, prefix + item.name, rules))
            except OSError as error:
                self.leave_out(path, _reason(error))

    def _visit(self, item: os.DirEntry[str], path: str, top: str, rules: Rules | None) -> bool:
        """List one thing, and say whether to look inside it."""
        if Staged.is_one(item.name):  # of a delivery that is under way
            return False
        try:
            status = item.stat(follow_symlinks=False)
            is_directory = stat.S_ISDIR(status.st_mode)
            if rules and (item.name in CACHES or item.name in VERSION_CONTROL):
                self._unmentioned += [path] * (item.name in VERSION_CONTROL)
                return False
            is_named = path in self.found or self._is_in_sent_secret(path)
            if not is_named and self._is_secret(item.path, status):
                self._secret.append(path + "/" * is_directory)
                return False
            if rules and rules.ignore(path, item.path, is_directory):
                if path not in self._sent:
                    self._ignored.append(path + "/" * is_directory)
                    if is_directory and path in self.found:  # something in it was sent
                        self.found[path] = replace(self.found[path][0], link=PARTIAL), item.path
                return False
            if path in self.found:  # it was sent, or something in it was
                real = os.path.realpath(item.path)
                self._check_clash(path, real)
                return path not in self._sent and item.is_dir() and is_under(real, top)
            return self._add(path, item.path, status, top, limited=rules is not None) and is_directory
        except OSError as error:
            self.leave_out(path, _reason(error))
            return False

    def _is_secret(self, source: str, status: os.stat_result) -> bool:
        return source in self._secrets or is_secret(source, status, self._home)

    def _is_in_sent_secret(self, path: str) -> bool:
        """Sending .ssh names the keys in it. Sending a project does not name its .env."""
        return bool(self._sent_secrets) and not self._sent_secrets.isdisjoint(parents(path))

    def _add(self, path: str, source: str, status: os.stat_result, top: str, *, limited: bool) -> bool:
        entry = describe(path, source, status, top)
        if isinstance(entry, str):
            self._unfit[path] = entry
            return False
        self.found[path] = entry, source
        if limited:
            self._counted.append(entry)
            if len(self._counted) > MAX_FILES:
                raise self._too_many()
        elif entry.size_bytes > MAX_BLOB_BYTES:
            raise UsageError(
                f"cannot send {shown(path)}: it is {format_size(entry.size_bytes)}, "
                f"and the limit for a file is {format_size(MAX_BLOB_BYTES)}",
                "split it, or put it on a disk that the nodes share",
            )
        elif len(self.found) > MAX_SENT_FILES:
            raise UsageError(f"--send names more than {MAX_SENT_FILES:,} files", "send them as an archive")
        return True

    def _check_clash(self, path: str, real: str) -> None:
        entry, other = self.found.get(path, (None, real))
        if entry and os.path.realpath(other) != real:
            raise UsageError(
                f"{other} and {real} would both be {shown(path)} in the snapshot",
                "rename one, or send a link to it that has another name",
            )

    def leave_out(self, path: str, why: str) -> None:
        if path in self._sent:
            raise UsageError(f"cannot send {shown(path)}: {why}", "name a readable file or directory")
        self._unfit[path] = why

    def left_out(self) -> list[Entry]:
        named = (*self._ignored, *self._unfit, *self._unmentioned, *self._secret, *self._large)
        entries = {}
        for path in (each.rstrip("/") for each in named):
            is_here = path != "." and not path.startswith(("/", f"{MODULES}/")) and is_utf8(path)
            if (
                is_here
                and path not in self.found
                and (not (parent := os.path.dirname(path)) or parent in self.found)
            ):
                entries[path] = self._stand_in(path)
        return list(entries.values())

    def _stand_in(self, path: str) -> Entry:
        source = os.path.join(self._top, path)
        with contextlib.suppress(OSError), os.scandir(source) as items:
            if RESULT_DIRECTORY.fullmatch(os.path.basename(path)) or not any(items):
                return Entry(path, LEFT_OUT, os.stat(source).st_mtime_ns, link=FOR_RESULTS)
        return Entry(path, LEFT_OUT)

    def leave_largest(self) -> bool:
        """Until the rest is within the limit. Says whether any had to go."""
        size_bytes = sum(entry.size_bytes for entry in self._counted)
        if size_bytes <= MAX_SNAPSHOT_BYTES:
            return False
        # Once it is tied to the directory, there is no reason to copy any data.
        for entry in sorted(self._counted, key=lambda entry: -entry.size_bytes):
            if size_bytes <= MAX_SNAPSHOT_BYTES and entry.size_bytes < _DATA_BYTES:
                break
            if not entry.path.startswith(f"{MODULES}/") and not entry.path.lower().endswith(CODE):
                size_bytes -= entry.size_bytes
                self._large.append(entry.path)
                del self.found[entry.path]
        self._counted = [entry for entry in self._counted if entry.path in self.found]
        return True

    def check_size(self) -> None:
        size_bytes = sum(entry.size_bytes for entry in self._counted)
        if size_bytes <= MAX_SNAPSHOT_BYTES:
            return
        sizes = Counter({entry.path: entry.size_bytes for entry in self._counted})
        if sum(size for _, size in sizes.most_common(5)) < size_bytes / 2:  # no few files are to blame
            sizes = Counter()
            for entry in self._counted:
                sizes[_group(entry.path)] += entry.size_bytes
        largest = [f"{shown(path)} ({format_size(size)})" for path, size in sizes.most_common(5) if size]
        raise TooLargeError(
            f"a snapshot of {self._given} would be {format_size(size_bytes)}, and the limit is "
            f"{format_size(MAX_SNAPSHOT_BYTES)}; largest: {', '.join(largest)}",
            _TOO_MUCH_HINT,
        )

    def _too_many(self) -> TooLargeError:
        counts = Counter(_group(entry.path) if "/" in entry.path else "./" for entry in self._counted)
        fullest = [f"{shown(path)} ({number:,})" for path, number in counts.most_common(5)]
        return TooLargeError(
            f"a snapshot of {self._given} would have more than {MAX_FILES:,} files; "
            f"most so far: {', '.join(fullest)}",
            _TOO_MUCH_HINT,
        )

    def notes(self) -> list[str]:
        notes = [
            f"{why}, so only on nodes that have the directory: {_first(paths)} (--send PATH takes one along)"
            for why, paths in {"ignored": self._ignored, "may hold secrets": self._secret}.items()
            if paths
        ]
        if self._large:
            notes.append(f"too large for the snapshot, so used in place: {_first(self._large)}")
        if self._unfit:
            reasons = [f"{shown(path)} ({why})" for path, why in heapq.nsmallest(4, self._unfit.items())]
            follow = "; --send PATH follows a link" if "link leads outside" in self._unfit.values() else ""
            notes.append(f"left out of the snapshot: {listed(reasons, len(self._unfit))}{follow}")
        return notes


def _first(paths: list[str]) -> str:
    shallowest = heapq.nsmallest(4, paths, key=lambda path: (path.count("/", 0, -1), path))
    return listed([shown(path) for path in shallowest], len(paths))


def _group(path: str) -> str:
    """The top directory that a path is in; for modules from outside, the package."""
    depth = 3 if path.startswith(f"{MODULES}/") else 1
    parts = path.split("/", depth)
    return "/".join(parts[:depth]) + "/" * (len(parts) > depth)


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
