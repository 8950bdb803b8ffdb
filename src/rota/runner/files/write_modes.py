"""Telling how a task wrote a file. In place, an append keeps what other tasks wrote there, and a rewrite does not.

Python says so itself, in a worker or as the command. Otherwise it is known of the output files that rota opens,
and from the command's shell code.
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

from rota.host.files.archives import is_regular
from rota.host.files.file_versions import WriteMode
from rota.inside.opens import APPENDED, CHECKED, CREATED, EDITED, REPLACED, UPDATED
from rota.model.jobs import templates
from rota.model.jobs.task_spec import Command
from rota.runner.task_setup.task_environment import TaskEnvironment

_LARGEST_SCRIPT_BYTES = 1 << 20
_MOST_SCRIPTS = 20
_CLOCK_SKEW_S = 60
_REWRITES = {REPLACED: WriteMode.REPLACING, UPDATED: WriteMode.UPDATING}
_SHELL_SHEBANG = re.compile(rb"#!.*\b(ba|da|k|z)?sh\b")
_WORD = r"[^\s;&|<>()=,]+"
_APPENDED_TO = re.compile(rf"(?:>>|\btee\s+(?:-a|--append)\s)\s*({_WORD})")
_WRITTEN_TO = re.compile(rf"(?<!>)>\s*({_WORD})")
_ASSIGNMENT = re.compile(rf"(?:^|;)[ \t]*(\w+)=({_WORD})[ \t]*(?=$|;|#)", re.MULTILINE)
# As in `[ -f all.csv ] || echo a,b > all.csv`, or the same with `if`.
_HEADER_IF_NEW = re.compile(
    rf"\s-[efs]\s+({_WORD})[\s\];]*(?:\|\||&&|then)\s*(?:echo|printf)\s[^\n>]{{0,999}}>>?\s*\1"
)


def of_command(task_env: TaskEnvironment) -> Callable[[str], WriteMode]:
    by_name = cache(lambda: in_shell_code(_shell_code(task_env)))  # many tasks write no file
    python = OfPython(task_env)

    def write_mode(path: str) -> WriteMode:
        whole = Path(task_env.cwd, path)
        if whole in task_env.outputs:
            return WriteMode.APPENDING if whole in task_env.added_to else WriteMode.REPLACING
        if whole.lstat().st_mtime < task_env.prepared_at - _CLOCK_SKEW_S:  # it was unpacked, or moved here
            return WriteMode.REPLACING
        known = python.write_mode(path)
        if known is not WriteMode.UNKNOWN:
            return known
        return by_name().get(whole.name, WriteMode.UNKNOWN)

    return write_mode


def _shell_code(task_env: TaskEnvironment) -> str:
    """The command, with each shell script of the copy that it names, and those that they name."""
    command = task_env.opened.spec.program
    workdir = task_env.workdir
    assert isinstance(command, Command) and workdir
    texts = ["\n".join(templates.arguments(command, task_env.values))]
    if command.script and not command.script.is_python:
        texts.append(_read(f"{task_env.config.blobs}/{command.script.blob}"))
    seen = set[str]()
    for text in texts:  # which grows
        for word in re.findall(_WORD, text):
            path = os.path.normpath(
                _unquoted(word).removeprefix("$PWD/").removeprefix(f"{task_env.opened.spec.cwd}/")
            )
            if path not in seen and workdir.version(path) and len(texts) < _MOST_SCRIPTS:
                seen.add(path)
                source = f"{task_env.cwd}/{path}"
                if _is_shell_script(source):
                    texts.append(_read(source))
    return "\n".join(texts)


def _is_shell_script(path: str) -> bool:
    if not is_regular(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return path.endswith((".sh", ".bash")) or bool(_SHELL_SHEBANG.match(file.readline(256)))


@lru_cache(1)
def in_shell_code(code: str) -> dict[str, WriteMode]:
    """By file name, without its directory. One that is also mentioned in another way may be written by any program."""
    if ">" not in code and "tee" not in code:
        return {}
    code = _with_variables_replaced(code)
    with_header = set(map(_name, _HEADER_IF_NEW.findall(code)))
    code = _HEADER_IF_NEW.sub(" ", code)
    mentioned = Counter(map(_name, re.findall(_WORD, code)))
    found = {
        name: WriteMode.REPLACING if mentioned[name] == times else WriteMode.REWRITING
        for name, times in Counter(map(_name, _WRITTEN_TO.findall(code))).items()
    }
    for name, times in Counter(map(_name, _APPENDED_TO.findall(code))).items():
        if mentioned[name] == times:
            found[name] = WriteMode.APPENDING_AFTER_HEADER if name in with_header else WriteMode.APPENDING
        else:
            found.pop(name, None)
    return found


def _with_variables_replaced(code: str) -> str:
    """Those that are set once, as in `out=results.csv`."""
    found = _ASSIGNMENT.findall(code)
    times = Counter(name for name, _ in found)
    values = {name: value for name, value in found if times[name] == 1}
    code = _ASSIGNMENT.sub(lambda match: " " if match[1] in values else match[0], code)
    return re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda match: values.get(match[1] or match[2], match[0]), code)


def _name(word: str) -> str:
    return os.path.basename(_unquoted(word))


def _unquoted(word: str) -> str:
    return word.replace('"', "").replace("'", "")


def _read(script: str) -> str:
    with open(script, errors="replace") as file:
        return file.read(_LARGEST_SCRIPT_BYTES)


class OfPython:
    """Reads what `inside/opens.py` records."""

    def __init__(self, task_env: TaskEnvironment) -> None:
        self._task_env = task_env
        self._offset = 0
        self._marks: dict[str, bytes] = {}  # the last of each real path
        self._checked: set[str] = set()
        self._rewrites: dict[str, WriteMode] = {}  # since each was last asked about

    def write_mode(self, path: str) -> WriteMode:
        """For one new version of the file."""
        real = self._catch_up(path)
        if real in self._rewrites:
            return self._rewrites.pop(real)
        mark = self._marks.get(real)
        workdir = self._task_env.workdir
        # One that something else has made since the last version is that program's.
        if mark == CREATED or (mark == APPENDED and workdir and workdir.version(path)):
            return WriteMode.CHECKING_AND_APPENDING if real in self._checked else WriteMode.OPENING_TO_APPEND
        return WriteMode.EDITING if mark == EDITED else WriteMode.UNKNOWN

    def is_appended_to(self, path: str) -> bool:
        return self._marks.get(self._catch_up(path)) in (CREATED, APPENDED)

    def _catch_up(self, path: str) -> str:
        """Gives the path as the records have it."""
        with open(self._task_env.spool.opens, "a+b") as file:
            file.seek(self._offset)
            *records, _ = file.read().split(b"\0")
        for record in records:
            self._offset += len(record) + 1
            self._note(record[:1], os.path.realpath(os.fsdecode(record[1:])))
        return os.path.realpath(f"{self._task_env.cwd}/{path}")

    def _note(self, mark: bytes, real: str) -> None:
        if mark == CHECKED:
            self._checked.add(real)
            return
        if mark != APPENDED or self._marks.get(real) != CREATED:  # another process may have made it
            self._marks[real] = mark
        if mark == CREATED:
            self._rewrites.pop(real, None)
        elif mark in _REWRITES:
            self._rewrites[real] = _REWRITES[mark]
