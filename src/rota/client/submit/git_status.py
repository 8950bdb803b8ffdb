"""What git says of a directory. Asking takes longer than a submit, so in a long, rapid series of them only some ask."""

import os
import re
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

_PATIENCE_S = 3
_SHARE = 0.02  # of the time
_SAVED_UP_S = 0.25
_GIT = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false")
_STATUS = ("status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-z")


class Status(NamedTuple):
    commit: str | None = None
    has_edits: bool = False
    untracked: Sequence[str] = ()


class _Git:
    def __init__(self) -> None:
        self._known: dict[str, Status] = {}
        self._asked: dict[str, subprocess.Popen[bytes] | None] = {}
        self._paid_until = 0.0

    def ask_ahead(self, directory: str) -> None:
        """So that git works while a command that is about to submit is still loading."""
        self._asked[directory] = _start(directory)

    def of(self, directory: str) -> Status:
        began = time.monotonic()
        if directory not in self._known or began >= self._paid_until:
            process = self._asked.pop(directory, None) or _start(directory)
            if not process:
                return Status()
            self._known[directory] = _answer(process)
            took_s = time.monotonic() - began
            self._paid_until = max(self._paid_until, began - _SAVED_UP_S / _SHARE) + took_s / _SHARE
        return self._known[directory]


_git = _Git()
ask_ahead = _git.ask_ahead
of = _git.of


def _start(directory: str) -> subprocess.Popen[bytes] | None:
    if not _is_in_repository(directory):
        return None
    try:
        return subprocess.Popen(
            [*_GIT, "-C", directory, *_STATUS],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return None


def _is_in_repository(directory: str) -> bool:
    while not os.path.lexists(os.path.join(directory, ".git")):
        if directory == (directory := os.path.dirname(directory)):
            return False
    return True


def _answer(process: subprocess.Popen[bytes]) -> Status:
    with process:
        try:
            output, _ = process.communicate(timeout=_PATIENCE_S)
        except subprocess.TimeoutExpired:
            process.kill()
            return Status()
    lines = os.fsdecode(output).removesuffix("\0").split("\0")
    commit = re.fullmatch(r"# branch\.oid ([0-9a-f]+)", lines[0])
    if process.returncode or not commit:
        return Status()
    has_edits = any(not line.startswith(("#", "?")) for line in lines)
    return Status(commit[1], has_edits, [line[2:] for line in lines if line.startswith("?")])
