"""The files that `rota setup` writes. All are checked and shown before any is written.

A file is rota's to replace if it has the mark, with a checksum of the rest. So one that an admin has edited is kept.
"""

import difflib
import hashlib
import os
import re
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

import click
import tomli_w

from rota.client import site
from rota.compat.shims import installation
from rota.errors import RefusedError
from rota.model.jobs.dialects import STAND_INS, Dialect, is_shim
from rota.model.text import plain

FAMILIES = {"slurm": Dialect.SLURM, "gridengine": Dialect.GRID_ENGINE}
_TITLES = {Dialect.SLURM: "Slurm", Dialect.GRID_ENGINE: "Grid Engine"}
_SITE_COMMENT = "# Only that key counts here. The server's settings go in the rota.toml of its home.\n"
_MARK = re.compile(r"^# Written by `rota setup` \((\w+)\)\..*\n", re.MULTILINE)


@dataclass(frozen=True)
class File:
    path: Path
    text: str
    was: str | None  # None if it is new
    mode: int = 0o644

    @property
    def changes(self) -> bool:
        return self.text != self.was

    def show(self) -> None:
        if not self.changes:
            click.echo(f"keep {self.path}")
            return
        lines = self.text.splitlines()
        if self.was is not None:
            lines = list(difflib.unified_diff(self.was.splitlines(), lines, lineterm="", n=1))[2:]
        click.echo(f"{'write' if self.was is None else 'change'} {self.path}")
        for line in lines:
            click.echo(f"    {plain(line)}".rstrip())

    def write(self) -> None:
        path = self.path.resolve()
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(self.text)
            partial.chmod(self.mode)
            partial.replace(path)
        except OSError as error:
            raise RefusedError(f"cannot write {self.path}: {error.strerror}") from None


@dataclass
class Plan:
    bin_dir: Path
    files: list[File] = field(default_factory=list)
    families: list[Dialect] = field(default_factory=list)  # of the stand-ins to write
    notes: list[str] = field(default_factory=list)

    def add(self, path: Path, text: str, hint: str, mode: int = 0o644) -> File:
        was = read(path)
        if was is not None and not is_marked(was):
            why = "has been edited" if _MARK.search(was) else "was not written by `rota setup`"
            raise RefusedError(f"{path} {why}, so nothing was changed", hint)
        self.files.append(file := File(path, _marked(text), was, mode))
        return file

    def name_server(self, server: str) -> None:
        """Only that key is ever added, since the file is the admin's too."""
        was = read(site.SITE_SETTINGS)
        line = "" if site.site_server() else tomli_w.dumps({"server": server})
        self.files.append(File(site.SITE_SETTINGS, line + (_SITE_COMMENT if was is None else was), was))

    def add_rota(self) -> None:
        path = self.bin_dir / "rota"
        was = read(path)
        if was is None or is_marked(was):
            script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m rota "$@"\n'
            self.add(path, script, "choose another --bin-dir", 0o755)
        elif path.resolve() != Path(sys.executable).with_name("rota").resolve():
            self.notes.append(f"{path} is kept, and may not be this installation: users will run that one")

    def add_stand_ins(self, chosen: tuple[str, ...]) -> None:
        """Unless they are asked for by name, none goes in front of a real scheduler."""
        for name, dialect in FAMILIES.items():
            paths = [self.bin_dir / command for command in STAND_INS[dialect]]
            title = _TITLES[dialect]
            real = site.real_command(dialect)
            in_the_way = next((path for path in paths if os.path.lexists(path) and not is_shim(path)), None)
            is_asked = name in chosen or "all" in chosen
            if chosen and not is_asked:
                continue
            if is_asked and in_the_way:
                raise RefusedError(
                    f"{in_the_way} was not written by rota, so nothing was changed",
                    "remove it, or choose another --bin-dir",
                )
            if in_the_way or (real and not is_asked and not any(map(is_shim, paths))):
                self.notes.append(
                    f"{title} is installed ({in_the_way or real}), so it gets no stand-ins; "
                    f"--stand-ins {name} sends its users to rota"
                )
                continue
            self.families.append(dialect)
            if real:
                self.notes.append(
                    f"the stand-ins hide {title}'s {real}, where {self.bin_dir} is first on PATH"
                )

    def show(self) -> None:
        for file in self.files:
            file.show()
        for dialect in self.families:
            click.echo(f"write {_TITLES[dialect]}'s stand-ins in {self.bin_dir}")
            click.echo(f"    {' '.join(STAND_INS[dialect])}")

    def write(self) -> None:
        for file in self.files:
            if file.changes:
                file.write()
        if self.families:
            installation.write(
                str(self.bin_dir),
                slurm=Dialect.SLURM in self.families,
                gridengine=Dialect.GRID_ENGINE in self.families,
            )


def read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return "" if path.is_symlink() else None
    except OSError as error:
        raise RefusedError(f"cannot read {path}: {error.strerror}") from None


def is_marked(text: str) -> bool:
    mark = _MARK.search(text)
    return bool(mark and mark[1] == _checksum(text.replace(mark[0], "", 1)))


def _marked(text: str) -> str:
    mark = f"# Written by `rota setup` ({_checksum(text)}). Once it is edited, rota leaves it alone.\n"
    start = text.index("\n") + 1 if text.startswith("#!") else 0
    return text[:start] + mark + text[start:]


def _checksum(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
