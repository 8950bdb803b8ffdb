"""Finding and packing what has changed in a submit directory since its snapshot, or since the last search.

What git ignores counts too once it is written, since programs keep their intermediate results there.
Secrets, environments and what a .rotaignore names stay here, unless the snapshot has them.
"""

import contextlib
import os
import stat
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

from msgspec.structs import replace

from rota.client.files.ignores import Rules
from rota.client.notices import tell
from rota.errors import TooLargeError
from rota.host.files import archives, exclusions, gathering
from rota.host.files.file_versions import (
    Signature,
    Versions,
    WriteMode,
    is_replaced,
    lasting_signature,
    signature,
    unsure_signature,
)
from rota.host.files.mapped_files import MappedFiles
from rota.model.files.snapshots import LEFT_OUT, REMOVED, Edit, Entry, parents
from rota.model.text import shown
from rota.model.units import format_size
from rota.wire.api import Taken

MAX_CHANGED_FILES = 200_000
_MOST_LEFT_OUT = 10_000  # files that are searched for changes, in all the directories that were left out

Found = dict[str, os.stat_result | None]  # by path; None for one that is gone


class DirectoryChanges:
    def __init__(self, directory: str, manifest: list[Entry], taken: Taken, earlier: list[Entry]) -> None:
        """`earlier` is what clients before this one have sent."""
        self._top = os.path.realpath(directory)
        self._home = exclusions.own_home()
        self._taken = taken
        self._from_outside = {archives.MODULES, *_sent_from_outside(directory, taken.send)}
        own = [
            entry for entry in manifest if self._from_outside.isdisjoint((entry.path, *parents(entry.path)))
        ]
        self._snapshot = {entry.path: entry for entry in own if entry.mode != LEFT_OUT}
        self._left_out = {entry.path for entry in own if entry.is_left_out}
        wholly = self._left_out - self._snapshot.keys()
        self._unsearched = wholly if taken.is_everywhere else self._data_sets(wholly)
        # What calls have written there.
        self._singled_out = self._in_unsearched(entry.path for entry in earlier)
        self._sent = dict(self._snapshot)  # the version that a copy has, or will get
        self._note_sent(earlier)
        self._seen: dict[str, Signature] = {}
        self._edited: set[str] = set()  # of those that were last found, the ones changed in place
        self._mapped = MappedFiles()
        self._large: dict[str, int] = {}
        self._versions = Versions(None, is_live=True)
        self._own_output = {(s.st_dev, s.st_ino) for s in _statuses_of_output()}
        self._has_looked = False
        self._told: set[str] = set()

    def find(self, written: dict[str, Entry]) -> Found:
        """`written` is what calls have landed. Their workers must hear of it even if it is gone again."""
        self._singled_out |= self._in_unsearched(written)
        self._mapped.touch_changed(self._top, [os.getpid()], new_ones_too=not self._has_looked)
        found: Found = {}
        earlier, self._seen = self._seen, {}
        self._edited = set()
        for path, status, rules in self._walk():
            was = earlier.get(path) if self._has_looked else self._as_sent(path, status)
            is_same = was == signature(status) and path not in written
            if is_same or not self._may_go(path, status, rules) or self._is_frozen(path, written):
                self._seen[path] = signature(status)
                continue
            found[path] = status
            if not is_replaced(was, status):
                self._edited.add(path)
                self._seen[path] = unsure_signature(status)  # for a search that comes before it is packed
        for path in (self._sent.keys() | written.keys()) - self._seen.keys() - found.keys():
            if not os.path.lexists(f"{self._top}/{path}") and not self._is_frozen(path, written):
                found[path] = None
        self._has_looked = True
        self._check_count(found)
        return found

    def pack(
        self, found: Found, written: dict[str, Entry], packer: archives.Packer, seen_at_ns: int
    ) -> list[Entry]:
        entries = []
        for path, status in sorted(found.items()):
            if status is None:
                entries.append(Entry(path, REMOVED))
                self._large.pop(path, None)
                continue
            self._seen[path] = lasting_signature(status, seen_at_ns)
            source = f"{self._top}/{path}"
            of_call = written.get(path)
            former = self._sent.get(path)
            entry = self._describe(path, status)
            if entry.mode == LEFT_OUT:
                entries.append(entry)
            elif of_call and _is_as_landed(entry, of_call):
                entries.append(replace(of_call, was=None, append=None))  # which the server has
                self._seen[path] = signature(status)
            elif of_call and former and (former.stamp, former.mode) == (entry.stamp, entry.mode):
                entries.append(former)  # it has been restored, and a worker still has the call's
            elif not self._versions.add(packer, entry, source, former, WriteMode.REWRITING):
                self._seen[path] = unsure_signature(status)
        entries += self._versions.finish(packer)
        self._note_sent(entries)
        return entries

    def _describe(self, path: str, status: os.stat_result) -> Entry:
        """One that cannot travel is named all the same, so that no former version passes for it."""
        source = f"{self._top}/{path}"
        entry = archives.describe(path, source, status, self._top)
        if isinstance(entry, str):
            return Entry(path, LEFT_OUT)
        if entry.is_file and not (os.access(source, os.R_OK) and self._has_room_for(entry)):
            return Entry(path, LEFT_OUT, entry.mtime_ns, entry.size_bytes)
        return replace(entry, edit=Edit.IN_PLACE) if path in self._edited else entry

    def _note_sent(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.mode == REMOVED:
                self._sent.pop(entry.path, None)
            else:
                self._sent[entry.path] = entry

    def _in_unsearched(self, paths: Iterable[str]) -> set[str]:
        return {path for path in paths if not self._unsearched.isdisjoint((path, *parents(path)))}

    def _walk(self) -> Iterator[tuple[str, os.stat_result, Rules]]:
        pending = deque([("", self._top, Rules(files=(".rotaignore",)))])
        while pending:
            prefix, source, rules = pending.popleft()
            rules = rules.entering(source, prefix)
            for item, status in gathering.listing(source):
                path = prefix + item.name
                is_directory = stat.S_ISDIR(status.st_mode)
                if (
                    item.name in exclusions.NEVER_SEARCHED
                    or item.name.startswith(".rota-")
                    or path in self._from_outside
                ):
                    continue
                if path in self._unsearched:
                    continue
                if is_directory and not self._may_go(path, status, rules):
                    continue
                yield path, status, rules
                if is_directory:
                    pending.append((f"{path}/", item.path, rules))
            if not prefix:
                yield from self._look_at_singled_out(rules)

    def _look_at_singled_out(self, rules: Rules) -> Iterator[tuple[str, os.stat_result, Rules]]:
        for path in self._singled_out:
            with contextlib.suppress(OSError):
                if not any(rules.ignore(at, f"{self._top}/{at}", True) for at in parents(path)):
                    yield path, os.lstat(f"{self._top}/{path}"), rules

    def _as_sent(self, path: str, status: os.stat_result) -> Signature | None:
        """Its signature, if it has not changed since the snapshot."""
        if entry := self._sent.get(path):
            if entry.is_directory:
                is_same = stat.S_ISDIR(status.st_mode)
            else:
                is_same = entry.stamp == archives.stamp_of(status) and status.st_ctime < self._taken.at
        else:
            is_left_out = not self._left_out.isdisjoint((path, *parents(path)))
            is_same = is_left_out and status.st_ctime < self._taken.at
        return signature(status) if is_same else None

    def _may_go(self, path: str, status: os.stat_result, rules: Rules) -> bool:
        source = f"{self._top}/{path}"
        if (status.st_dev, status.st_ino) in self._own_output or not archives.is_utf8(path):
            return False
        if exclusions.is_database_index(source):
            return False
        if path in self._snapshot:
            return True
        is_ignored = rules.ignore(path, source, stat.S_ISDIR(status.st_mode))
        return not is_ignored and not exclusions.is_secret(source, status, self._home)

    def _is_frozen(self, path: str, written: dict[str, Entry]) -> bool:
        is_code = path in self._snapshot and path.lower().endswith(exclusions.CODE)
        if not self._taken.is_frozen or not is_code or path in written:
            return False
        if not path.endswith(".py"):  # the program itself may have rewritten it, for its next calls
            self._tell_once(
                "frozen", f"{shown(path)} has changed, but under snapshot=True calls keep the old one"
            )
        return True

    def _tell_once(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            tell(text)

    def _data_sets(self, left_out: set[str]) -> set[str]:
        """The largest directories, without which the rest are few enough to search."""
        sources = {
            path: f"{self._top}/{path}"
            for path in left_out
            if os.path.basename(path) not in exclusions.NEVER_SEARCHED
        }
        counts = {path: _count_files(at) for path, at in sources.items() if not exclusions.is_installed(at)}
        smallest_first = sorted(counts, key=counts.__getitem__)
        totals = accumulate(counts[path] for path in smallest_first)
        return {path for path, total in zip(smallest_first, totals, strict=True) if total > _MOST_LEFT_OUT}

    def _has_room_for(self, entry: Entry) -> bool:
        self._large.pop(entry.path, None)
        if entry.size_bytes < archives.LARGE_BYTES or entry.path in self._snapshot:
            return True
        if sum(self._large.values()) + entry.size_bytes <= archives.MAX_FOLLOWING_BYTES:
            self._large[entry.path] = entry.size_bytes
            return True
        self._tell_once(
            "large",
            f"calls on nodes without the directory cannot open {shown(entry.path)}, or further large files: "
            f"only {format_size(archives.MAX_FOLLOWING_BYTES)} of new ones follows them. Give one to a call with "
            "`executor.using(files=[...])`, and name in .rotaignore those that no call reads",
        )
        return False

    def _check_count(self, found: Found) -> None:
        if len(self._sent) + len(found) <= MAX_CHANGED_FILES:
            return
        new = (self._sent.keys() | found.keys()) - self._snapshot.keys()
        if len(new) > MAX_CHANGED_FILES:
            [(fullest, _)] = Counter(path.partition("/")[0] for path in new).most_common(1)
            raise TooLargeError(
                f"more than {MAX_CHANGED_FILES:,} new files in {self._top} would follow the calls to their nodes; "
                f"the most are in {shown(fullest)}",
                "name in .rotaignore those that no call reads",
            )


def _sent_from_outside(directory: str, send: tuple[str, ...]) -> Iterator[str]:
    """The paths in a snapshot that stand for something elsewhere, or behind a link."""
    tops = os.path.realpath(directory), directory
    for source in (os.path.normpath(os.path.join(tops[0], name)) for name in send):
        if top := next((top for top in tops if archives.is_under(source, top)), None):
            path = os.path.relpath(source, top)
            yield from (at for at in (path, *parents(path)) if os.path.islink(f"{top}/{at}"))
        else:
            yield os.path.basename(source)


def _is_as_landed(entry: Entry, written: Entry) -> bool:
    """Some disks keep only whole seconds."""
    times = written.mtime_ns, written.mtime_ns - written.mtime_ns % 1_000_000_000
    return (entry.mode, entry.size_bytes) == (written.mode, written.size_bytes) and entry.mtime_ns in times


def _count_files(directory: str) -> int:
    """It stops once there are too many."""
    count = 0
    pending = [] if os.path.islink(directory) else [directory]
    while pending and count <= _MOST_LEFT_OUT:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as items:
            found = list(islice(items, _MOST_LEFT_OUT + 1))
            count += len(found)
            pending += (item.path for item in found if item.is_dir(follow_symlinks=False))
    return count


def _statuses_of_output() -> Iterator[os.stat_result]:
    """Output that goes to a file, as under nohup, would be sent again before every call."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            yield os.fstat(descriptor)
