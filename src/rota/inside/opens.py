"""Noting how Python opens the files of a copy. Their content does not show it, and it decides how they land.

Commands load it too, in any Python from 3.8 on and before their own code, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

# Each record is one of these, a path, and a NUL.
CREATED = b"*"  # by an append
APPENDED = b"+"
CHECKED = b"?"  # whoever appends has also looked at what is there
EDITED = b"="
REPLACED = b"-"  # without a look at what was there
UPDATED = b"~"  # replaced after such a look

_LISTINGS = ("os.listdir", "os.scandir")
_EVENTS = frozenset(("open", "os.rename", "shutil.copyfile", "sqlite3.connect", *_LISTINGS))
_READ, _MISSED, _WRITTEN = "read", "missed", "written"
_MOST_PATHS, _LONGEST_LINE_BYTES = 100_000, 4_096
_NOT_A_PATH = (OSError, TypeError, ValueError)  # a descriptor or a bad path, and the program's own business


class Recorder:
    def __init__(self, log: str) -> None:
        self._log, self._top = log, os.getcwdb() + b"/"
        self._marks: dict[bytes, bytes] = {}  # the last of each path
        self._checked: set[bytes] = set()
        self._first_uses: dict[bytes, str] = {}
        self._has_calls = False  # then each rewrite counts, since each version is sent

    def start(self) -> None:
        def hear(event: str, details: tuple[Any, ...]) -> None:
            if event in _EVENTS:
                try:
                    self._hear(event, details)
                except _NOT_A_PATH:
                    return

        sys.addaudithook(hear)
        _Stat(self._note_missing).install()

    def begin_call(self) -> None:
        self._first_uses.clear()
        self._has_calls = True

    def _hear(self, event: str, details: tuple[Any, ...]) -> None:
        name = details[1] if event in ("os.rename", "shutil.copyfile") else details[0]
        path = self._in_copy("." if name is None else name)
        if not path:
            return
        if event == "os.rename":
            self._replace(path)
        elif event == "sqlite3.connect":
            self._mark(path, EDITED)
        elif event == "open":
            self._open(path, details[2])
        elif event in _LISTINGS:
            if "importlib" not in _opener().co_filename:
                self._first_uses[path] = _MISSED  # as any file that is not in it is
        elif self._first_uses.get(path) != _READ:  # shutil looks for its target, and writes it all the same
            self._first_uses[path] = _WRITTEN

    def _open(self, path: bytes, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_RDWR):
            self._use(path, _READ)
        elif flags & os.O_EXCL:
            self._use(path, _MISSED)
            self._replace(path)
        elif flags & os.O_TRUNC:
            self._replace(path)
        elif flags & os.O_APPEND:
            self._append(path, may_read=bool(flags & os.O_RDWR))
        else:
            self._mark(path, EDITED)

    def _replace(self, path: bytes) -> None:
        mark = REPLACED if self._use(path, _WRITTEN) == _WRITTEN else UPDATED
        if path in self._marks or len(self._marks) < _MOST_PATHS:
            self._mark(path, mark, again=self._has_calls)

    def _append(self, path: bytes, *, may_read: bool) -> None:
        first_use, mark, names = self._use(path, _WRITTEN), self._marks.get(path), _opener().co_names
        if "truncate" in names:
            self._mark(path, EDITED)
            return
        has_checked_directory = self._first_uses.get(os.path.dirname(path)) == _MISSED
        is_new = not os.path.lexists(path)
        is_only_touched = mark == EDITED and not is_new and not os.lstat(path).st_size
        has_only_header = mark == UPDATED and first_use == _MISSED and _is_one_line(path)
        if is_new or is_only_touched or has_only_header:
            self._mark(path, CREATED)
        else:
            if mark == REPLACED and has_checked_directory:  # so that may have been only for the first task
                self._mark(path, UPDATED)
            self._mark(path, APPENDED)
        checks = ("tell", "fstat", "seek") if may_read else ("tell", "fstat")
        if first_use != _WRITTEN or has_checked_directory or any(name in names for name in checks):
            self._note_check(path)

    def _note_missing(self, name: Any) -> None:
        try:
            if path := self._in_copy(name):
                self._use(path, _MISSED)
                if self._marks.get(path) == APPENDED:
                    self._note_check(path)
        except _NOT_A_PATH:
            return

    def _note_check(self, path: bytes) -> None:
        if path not in self._checked:
            self._checked.add(path)
            self._write(CHECKED, path)

    def _use(self, path: bytes, use: str) -> str:
        """Gives the first. Past the limit, any file may have been read."""
        if len(self._first_uses) >= _MOST_PATHS:
            return self._first_uses.get(path, _READ)
        return self._first_uses.setdefault(path, use)

    def _in_copy(self, name: Any) -> bytes | None:
        path = os.path.abspath(os.fsencode(name))
        return path if (path + b"/").startswith(self._top) else None

    def _mark(self, path: bytes, mark: bytes, *, again: bool = False) -> None:
        if again or mark != self._marks.get(path):
            self._marks[path] = APPENDED if mark == CREATED else mark
            self._write(mark, path)

    def _write(self, mark: bytes, path: bytes) -> None:
        # It is not kept open, since a program may close all descriptors and use their numbers again.
        descriptor = os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            os.write(descriptor, mark + path + b"\0")
        finally:
            os.close(descriptor)


class _Stat:
    """Stands in for `os.stat`, which has no audit event, and through which `exists` and its kin ask.

    It is no function, because classes that keep `os.stat` as an attribute would make a method of one.
    """

    def __init__(self, note_missing: Callable[[Any], None]) -> None:
        self.__wrapped__, self._note_missing = os.stat, note_missing
        self.__module__, self.__name__, self.__doc__ = "os", "stat", os.stat.__doc__

    def install(self) -> None:
        for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            functions.add(self)
        os.stat = self

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        try:
            status = self.__wrapped__(path, **options)
        except FileNotFoundError:
            self._note_missing(path)
            raise
        if not status.st_size:
            self._note_missing(path)
        return status

    def __reduce__(self) -> str:
        return "stat"


def _opener() -> CodeType:
    """The code that has caused this event. What it then does with an open file has no event, but shows in its names."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "pathlib", "pathlib._local"):
        frame = frame.f_back
    return frame.f_code


def _is_one_line(path: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.readline(_LONGEST_LINE_BYTES).endswith(b"\n") and not file.read(1)
