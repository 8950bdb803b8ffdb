"""Noting which files a worker opens to append to. Their content does not show it, and it decides how they land."""

import os
import sys
from typing import Any

CREATED, APPENDED, EMPTIED = b"*", b"+", b"-"  # each record is one of these, a path, and a NUL


def record_in(log: str) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    appended: set[bytes] = set()

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(details[0], int) or not details[2] & (os.O_APPEND | os.O_TRUNC):
            return
        try:
            path = os.path.abspath(os.fsencode(details[0]))
            if details[2] & os.O_TRUNC:
                mark = EMPTIED if path in appended else None
                appended.discard(path)
            else:
                mark = None if path in appended else APPENDED
                mark = mark if os.path.lexists(path) else CREATED
                appended.add(path)
            if mark:
                os.write(descriptor, mark + path + b"\0")
        except OSError:  # it would pass for a failure of the call's own `open`
            return

    sys.addaudithook(hear)
