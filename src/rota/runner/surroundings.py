"""Where a slot's tasks run, and with which variables: in the submit directory, or in a copy of it."""

import glob
import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rota.errors import RotaError
from rota.model import environment
from rota.model.files import Entry
from rota.runner.directory import Directory, Place
from rota.runner.program import CannotStartError
from rota.runner.proxies import ProxyFile
from rota.wire.slots import Open

if TYPE_CHECKING:
    from rota.runner.workdir import Workdir


class Collected(NamedTuple):
    entries: list[Entry]
    notes: list[str]
    lost: str | None = None  # why some or all did not go back


class Surroundings:
    def __init__(self, opened: Open, place: Place) -> None:
        self.opened, self.desk, self.place = opened, Directory(Path(place.desk)), place
        self.snapshot = None if opened.in_place else opened.work.snapshot
        self.cwd = opened.work.cwd
        self.outputs: set[Path] = set()  # the files of --stdout and --stderr, which always go back
        self.proxy = ProxyFile(place.scratch, opened.work.proxy)
        self._workdir: Workdir | None = None

    @cached_property
    def packages(self) -> Path | None:
        """The job's own environment. It has been built, or has failed to be, before any task comes."""
        if not self.opened.work.packages:
            return None
        from rota.runner import environments

        link = self.desk.environment
        try:
            if not link.is_symlink():
                raise CannotStartError(link.read_text())
            environments.hold(link)
            return link.readlink()
        except OSError:
            raise CannotStartError("the build of its packages was killed; it may need more memory") from None

    def prepare(self, label: str) -> None:
        """Give the next task an empty temporary directory and, off the submitter's disk, fresh files."""
        self.outputs.clear()
        try:
            temporary = Path(self.place.scratch, "tmp")
            if not temporary.is_dir() or os.listdir(temporary):
                shutil.rmtree(temporary, ignore_errors=True)
                temporary.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.proxy.provide()
            if self.snapshot:
                self._copy_snapshot(label)
        except (OSError, RotaError) as error:
            raise CannotStartError(f"its files cannot be set up on {self.place.node}: {error}") from None

    def env(self) -> dict[str, str]:
        opened, of_node = self.opened, self.place.env | {"PWD": self.cwd} | self.proxy.variables
        if self.snapshot and (path := opened.work.env.get("PYTHONPATH")):
            of_node["PYTHONPATH"] = os.pathsep.join(map(self.moved, path.split(os.pathsep)))
        env = environment.of_slot(opened.work, opened.job, opened.request.cpus, of_node)
        if "BEARER_TOKEN_FILE" in of_node and "BEARER_TOKEN" not in opened.work.env_overrides:
            env.pop("BEARER_TOKEN", None)  # tools prefer it to the file, and nothing renews it
        if self.packages:
            env |= {
                "VIRTUAL_ENV": str(self.packages),
                "PATH": f"{self.packages}/bin:{env.get('PATH', os.defpath)}",
            }
        return env

    def moved(self, path: str) -> str:
        """Where a path of the submitter's is here."""
        source = self.opened.work.cwd
        return (
            os.path.normpath(f"{self.cwd}/{os.path.relpath(path, source)}")
            if Path(path).is_relative_to(source)
            else path
        )

    def python_path(self, in_place: list[str]) -> list[str]:
        """Where the submitter's own modules are here."""
        return (
            [os.path.normpath(f"{self.cwd}/{part}") for part in self.snapshot.python_path]
            if self.snapshot
            else in_place
        )

    def collect(self) -> Collected:
        """What was written since `prepare` and should go back."""
        opened, workdir, wanted = self.opened, self._workdir, self.opened.work.collect
        if not workdir:
            return Collected([], [])
        kept = [f"its files are kept in {self.place.node}:{self.cwd}"] if opened.keeps_files else []
        outputs = [
            f"./{glob.escape(str(p.relative_to(self.cwd)))}"
            for p in self.outputs
            if p.is_relative_to(self.cwd)
        ]
        patterns = [*wanted, *outputs] if wanted or kept else []
        if kept and not patterns:
            return Collected([], kept)
        try:
            entries, notes = workdir.collect(patterns, self.desk.results, self.place.max_transfer_bytes)
        except (OSError, RotaError) as error:
            return Collected([], kept, f"they cannot be sent back from {self.place.node}: {error}")
        if workdir.left_behind:
            return Collected(entries, kept, "; ".join(notes))
        if wanted and len(entries) <= len(outputs):
            notes.append(f"it wrote nothing that matches --collect {' '.join(wanted)}")
        return Collected(entries, notes + kept)

    def _copy_snapshot(self, label: str) -> None:
        from rota.runner.workdir import Workdir

        assert self.snapshot
        if self.opened.keeps_files or not self._workdir:
            path = Path(self.place.scratch, "work")
            if self.opened.keeps_files:
                path = Path(f"{self.place.scratch}-kept-{self.opened.job}.{label}")
                path.mkdir(mode=0o700)
            self._workdir, self.cwd = Workdir(path, self.snapshot, Path(self.place.blobs)), str(path)
        self._workdir.reset()
