"""Listing what goes into a snapshot, without reading any file.

What is sent by name is listed first: the walk then passes over it, and it counts against no size limit.
"""

import os
import stat
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rota.client.files import size_limits
from rota.client.files.ignores import Rules
from rota.client.files.omissions import Omissions
from rota.client.pickling import own_modules
from rota.errors import UsageError
from rota.host.files.archives import (
    MODULES,
    Staged,
    describe,
    is_under,
)
from rota.host.files.exclusions import CACHES, VERSION_CONTROL, is_secret, own_home
from rota.model.files.snapshots import PARTIAL, Entry, parents
from rota.model.text import shown


class Found(NamedTuple):
    entry: Entry
    source: str  # where it is on this machine


class Listing:
    def __init__(self, directory: str, secrets: Sequence[str]) -> None:
        if not os.path.isdir(directory) or not os.access(directory, os.R_OK | os.X_OK):
            raise UsageError(f"cannot read the directory {directory}", "submit from one that you can read")
        self.found: dict[str, Found] = {}  # by path in the snapshot
        self._given = os.path.abspath(directory)
        self._top = os.path.realpath(directory)
        self._sent: dict[str, str] = {}  # the real path of each that was named
        self._sent_secrets: set[str] = set()
        self._brought: set[str] = set()  # modules from outside
        self.budget = size_limits.Budget(self._given)
        self.omitted = Omissions()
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
                f"cannot send {shown(name)}: {reason(error)}", f"paths are relative to {self._given}"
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
            self.leave_out(path, self.omitted.unfit[path])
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
            self.found[path] = Found(Entry(path, stat.S_IFDIR | 0o755), "")
        self._brought.update(modules.values())
        rules = Rules().entering(directory, f"{place}/") if directory else Rules()
        for name, source in modules.items():
            path = f"{place}/{name}"
            real = os.path.realpath(source)
            try:
                status = os.stat(real)
            except OSError as error:
                self.leave_out(path, reason(error))
                continue
            if rules.ignore(path, real, stat.S_ISDIR(status.st_mode)):
                self.omitted.ignored.append(source)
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
                self.leave_out(path, reason(error))

    def _visit(self, item: os.DirEntry[str], path: str, top: str, rules: Rules | None) -> bool:
        """List one thing, and say whether to look inside it."""
        if Staged.is_one(item.name):  # of a delivery that is under way
            return False
        try:
            status = item.stat(follow_symlinks=False)
            is_directory = stat.S_ISDIR(status.st_mode)
            if rules and (item.name in CACHES or item.name in VERSION_CONTROL):
                if item.name in VERSION_CONTROL:
                    self.omitted.unmentioned.append(path)
                return False
            is_named = path in self.found or self._is_in_sent_secret(path)
            if not is_named and self._is_secret(item.path, status):
                self.omitted.secret.append(f"{path}/" if is_directory else path)
                return False
            if rules and rules.ignore(path, item.path, is_directory):
                if path not in self._sent:
                    self.omitted.ignored.append(f"{path}/" if is_directory else path)
                    if is_directory and path in self.found:  # something in it was sent
                        self.found[path] = Found(replace(self.found[path].entry, link=PARTIAL), item.path)
                return False
            if path in self.found:  # it was sent, or something in it was
                real = os.path.realpath(item.path)
                self._check_clash(path, real)
                return path not in self._sent and item.is_dir() and is_under(real, top)
            return self._add(path, item.path, status, top, limited=rules is not None) and is_directory
        except OSError as error:
            self.leave_out(path, reason(error))
            return False

    def _is_secret(self, source: str, status: os.stat_result) -> bool:
        return source in self._secrets or is_secret(source, status, self._home)

    def _is_in_sent_secret(self, path: str) -> bool:
        """Sending .ssh names the keys in it. Sending a project does not name its .env."""
        return bool(self._sent_secrets) and not self._sent_secrets.isdisjoint(parents(path))

    def _add(self, path: str, source: str, status: os.stat_result, top: str, *, limited: bool) -> bool:
        entry = describe(path, source, status, top)
        if isinstance(entry, str):
            self.omitted.unfit[path] = entry
            return False
        self.found[path] = Found(entry, source)
        if limited:
            self.budget.count(entry)
        else:
            size_limits.check_sent(entry, len(self.found))
        return True

    def _check_clash(self, path: str, real: str) -> None:
        other = self.found.get(path)
        if other and os.path.realpath(other.source) != real:
            raise UsageError(
                f"{other.source} and {real} would both be {shown(path)} in the snapshot",
                "rename one, or send a link to it that has another name",
            )

    def leave_out(self, path: str, why: str) -> None:
        if path in self._sent:
            raise UsageError(f"cannot send {shown(path)}: {why}", "name a readable file or directory")
        self.omitted.unfit[path] = why

    def left_out(self) -> list[Entry]:
        return self.omitted.entries(self._top, self.found)

    def leave_largest(self) -> bool:
        """Until the rest is within the limit. Says whether it was over."""
        if not self.budget.is_exceeded:
            return False
        for path in self.budget.drop_largest():
            self.omitted.large.append(path)
            del self.found[path]
        return True


def reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
