"""Noting how a worker opens the files of its copy. Their content does not show it, and it decides how they land."""

import os
import sys
from typing import Any

# Each record is one of these, a path, and a NUL.
CREATED = b"*"  # by an append
APPENDED, EDITED, EMPTIED = b"+", b"=", b"-"


def record_in(log: str) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    top = os.getcwdb() + b"/"
    marks: dict[bytes, bytes] = {}

    def record(name: Any, flags: int) -> None:
        path = os.path.abspath(os.fsencode(name))
        if not path.startswith(top):
            return
        if flags & (os.O_TRUNC | os.O_EXCL):
            mark = EMPTIED if path in marks or os.path.lexists(path) else None
        elif flags & os.O_APPEND:
            mark = APPENDED if os.path.lexists(path) else CREATED
        else:
            mark = EDITED
        if mark and (mark != marks.get(path) or mark in (CREATED, EMPTIED)):
            marks[path] = APPENDED if mark == CREATED else mark
            os.write(descriptor, mark + path + b"\0")

    def hear(event: str, details: tuple[Any, ...]) -> None:
        try:
            if event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR):
                record(details[0], details[2])
            elif event == "sqlite3.connect":
                record(details[0], os.O_RDWR)
        except (OSError, TypeError, ValueError):  # a descriptor or a bad path, and the call's own business
            return

    sys.addaudithook(hear)
