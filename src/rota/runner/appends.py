"""Telling whether a task made a new file by appending. In place, it would have added to any file of that name.

A worker says so itself. For a command it is known of the output files that rota opens, and of a name that its
shell code mentions only after `>>` or `tee -a`.
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from rota.inside.opens import APPENDED, CREATED
from rota.model import templates
from rota.model.work import Command
from rota.runner.surroundings import Surroundings
from rota.wire.versions import Creation

_LARGEST_SCRIPT_BYTES = 1 << 20
_WORD = r"[^\s;&|<>()=,]+"
_APPENDED_TO = re.compile(rf"(?:>>|\btee\s+(?:-a|--append)\s)\s*({_WORD})")


def of_command(around: Surroundings) -> Callable[[str], Creation]:
    def creation(path: str) -> Creation:
        is_known = Path(around.cwd, path) in around.added_to or os.path.basename(path) in names
        return Creation.BY_APPENDING if is_known else Creation.UNKNOWN

    command = around.opened.work.program
    assert isinstance(command, Command)
    script = command.script and not command.script.is_python and f"{around.place.blobs}/{command.script.blob}"
    code = [*templates.arguments(command, around.values), _read(script) if script else ""]
    names = only_appended_to("\n".join(code))
    return creation


@lru_cache(1)
def only_appended_to(code: str) -> set[str]:
    """File names, without their directories."""
    appended = Counter(map(_name, _APPENDED_TO.findall(code)))
    mentioned = Counter(map(_name, re.findall(_WORD, code))) if appended else appended
    return {name for name, times in appended.items() if mentioned[name] == times}


def _name(word: str) -> str:
    return os.path.basename(word.replace('"', "").replace("'", ""))


@lru_cache(1)
def _read(script: str) -> str:
    with open(script, errors="replace") as file:
        return file.read(_LARGEST_SCRIPT_BYTES)


class OfWorker:
    """Reads what `inside/opens.py` records."""

    def __init__(self, around: Surroundings) -> None:
        self._around, self._offset = around, 0
        self._marks: dict[str, bytes] = {}  # the last of each real path

    def creation(self, path: str) -> Creation:
        return Creation.BY_APPENDING_ROWS if self._mark(path) == CREATED else Creation.UNKNOWN

    def is_appended_to(self, path: str) -> bool:
        return self._mark(path) in (CREATED, APPENDED)

    def _mark(self, path: str) -> bytes | None:
        with open(self._around.desk.opens, "a+b") as file:
            file.seek(self._offset)
            *records, _ = file.read().split(b"\0")
        for record in records:
            self._offset += len(record) + 1
            self._marks[os.path.realpath(os.fsdecode(record[1:]))] = record[:1]
        return self._marks.get(os.path.realpath(f"{self._around.cwd}/{path}")) if self._marks else None
