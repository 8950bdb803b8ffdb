"""Where a slot's tasks run, and with which variables: in the submit directory, or in a copy of it."""

import os
import time
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from rota.errors import RotaError
from rota.host import launch, shim_scripts
from rota.model.files.snapshots import Entry
from rota.model.jobs import environment
from rota.model.jobs.task_spec import Python
from rota.runner import faults
from rota.runner.program import CannotStartError
from rota.runner.removal import remove_tree
from rota.runner.slot_directory import Directory, SlotConfig
from rota.runner.task_setup.brought_environment import Brought
from rota.runner.task_setup.credential_file import CredentialFile
from rota.wire.slots import Open

if TYPE_CHECKING:
    from rota.runner.containers.container import Container
    from rota.runner.files.parents import Parents
    from rota.runner.files.workdir import Workdir


class TaskEnvironment:
    def __init__(self, opened: Open, config: SlotConfig) -> None:
        self.opened = opened
        self.spool = Directory(Path(config.spool))
        self.config = config
        self.snapshot = None if opened.in_place else opened.spec.snapshot
        self.cwd = opened.spec.cwd
        self.outputs: set[Path] = set()  # the files of --stdout and --stderr, which always go back
        self.added_to: set[Path] = set()  # those of them that were not emptied first
        self.credential = CredentialFile(config.scratch, opened.spec.credential)
        self.carried: list[Entry] = []  # what earlier attempts of the next task wrote
        self.values: dict[str, str] = {}  # the task's, for placeholders
        self.workdir: Workdir | None = None
        self.parents: Parents | None = None
        self.container: Container | None = None
        self.prepared_at = 0.0
        self.ends_at: float | None = None  # when the next task is to be stopped, on the monotonic clock
        self._brought = Brought.of(opened.spec)
        self._temporary = os.path.join(config.scratch, "tmp")
        self._canary = Path(config.scratch, "canary")  # older, by every clock of a file, than any in the copy

    @cached_property
    def packages(self) -> Path | None:
        """The job's own environment. It has been built, or has failed to be, before any task comes."""
        if not self.opened.spec.packages and not self._brought:
            return None
        from rota.host.environments import store

        if self._brought:
            store.hold(Path(self._brought.here))
            return Path(self._brought.here)
        link = self.spool.environment
        try:
            if not link.is_symlink():
                raise CannotStartError(link.read_text())
            store.hold(link)
            return link.readlink()
        except OSError:
            raise CannotStartError("the build of its packages was killed; it may need more memory") from None

    def prepare(self, label: str) -> None:
        """Give the next task an empty temporary directory and, off the submitter's disk, fresh files."""
        self.outputs.clear()
        self.added_to.clear()
        self.prepared_at = time.time()
        opened = self.opened
        # Until a task's own files have reached the directory, it goes on in a copy.
        self.snapshot = opened.spec.snapshot if self.carried or not opened.in_place else None
        self.cwd = opened.spec.cwd
        try:
            if not _is_empty_directory(self._temporary):
                if os.path.lexists(self._temporary):
                    remove_tree(self._temporary)
                os.makedirs(self._temporary, mode=0o700, exist_ok=True)
            self.credential.provide()
            if self.snapshot:
                self._copy_snapshot(label)
        except (OSError, RotaError) as error:
            raise CannotStartError(f"its files cannot be set up on {self.config.node}: {error}") from None

    @property
    def is_beside_server(self) -> bool:
        """Then a full disk has paused the whole cluster, and giving a result up would gain nothing."""
        return "ROTA_HOME" in self.config.env

    def fault(self, known: str | None = None) -> str | None:
        """What is wrong with the node, if anything."""
        if not self.config.may_blame_node:
            return None
        return known or faults.find(self.spool.path, self.config.scratch)

    def python_command(self, module: str, *arguments: str) -> list[str]:
        """What runs the `main` of one of rota's modules from inside a task."""
        command = self.container.python_command if self.container else launch.python_command
        return command(module, *arguments)

    def python_script(self, module: str, *arguments: str) -> str:
        """The same as a shell script, which adds its own arguments."""
        has_bash = self.container.has_bash if self.container else os.path.exists("/bin/bash")
        return shim_scripts.script_for(self.python_command(module, *arguments), has_bash=has_bash)

    def own_file(self, path: str) -> str:
        """Where a task finds a file of rota or of its libraries."""
        return self.container.own_file(path) if self.container else path

    def env(self) -> dict[str, str]:
        opened = self.opened
        spec = opened.spec
        of_node = self.config.env | {"PWD": self.cwd} | self.credential.variables
        if self.container:
            spec = self.container.with_variables(spec)
            of_node.pop("PATH", None)
        if self.snapshot:
            submitted = spec.env.get("PYTHONPATH")
            if submitted:
                of_node["PYTHONPATH"] = os.pathsep.join(map(self.moved, submitted.split(os.pathsep)))
            if self.snapshot.editable_path:
                paths = [of_node.get("PYTHONPATH"), *self._here(self.snapshot.editable_path)]
                of_node["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        env = environment.of_slot(spec, opened.job, opened.request.cpus, of_node)
        env[environment.SLOT_NAME] = environment.slot_name(opened.slot, opened.submitted_at)
        env |= environment.of_outcomes(opened.outcomes)
        if self.snapshot or self._brought:
            submitters = (spec.env.keys() - of_node.keys()) | spec.env_overrides.keys()
            env |= {name: self.moved_argument(env[name]) for name in submitters}
        if "BEARER_TOKEN_FILE" in of_node and "BEARER_TOKEN" not in opened.spec.env_overrides:
            env.pop("BEARER_TOKEN", None)  # tools prefer it to the file, and nothing renews it
        if self.packages:
            env["PATH"] = f"{self.packages}/bin:{env.get('PATH', os.defpath)}"
            if (self.packages / "pyvenv.cfg").exists():  # or it is conda's
                env["VIRTUAL_ENV"] = str(self.packages)
        if self._brought:
            env |= self._brought.variables
        return env

    def moved(self, path: str) -> str:
        """Where a path of the submitter's is here."""
        source = self.opened.spec.cwd
        if not Path(path).is_relative_to(source):
            return path
        return os.path.normpath(f"{self.cwd}/{os.path.relpath(path, source)}")

    def moved_argument(self, argument: str) -> str:
        """For paths into a submit directory, or a Python environment, that is not here."""
        if self._brought:
            argument = self._brought.translate(argument)
        if not self.snapshot:
            return argument
        from rota.inside.paths import Copy

        return Copy(self.opened.spec.cwd, self.cwd, not self.opened.shares_disk).translate(argument)

    def python_path(self, in_place: list[str]) -> list[str]:
        """Where the submitter's own modules are here."""
        if not self.snapshot:
            return in_place
        return self._here((*self.snapshot.python_path, *self.snapshot.editable_path))

    @property
    def nodes_directory(self) -> Path:
        """Of a task with --nodes."""
        return Path(self.config.scratch, "nodes")

    def files_with_leader(self) -> set[str]:
        """Those in a member's copy that it has passed on, and that are for the leader to send back or to change."""
        if not self.opened.node_rank:
            return set()
        from rota.host.steps import copies, task_directory

        directory = task_directory.TaskDirectory(self.nodes_directory)
        return (
            set(map(os.fsdecode, copies.MemberCopy(directory).with_leader()))
            if directory.exchanged.exists()
            else set()
        )

    @property
    def was_swept(self) -> bool:
        """Whether a cleaner of old files has been here. What it deletes must not pass for the task's doing."""
        return not self._canary.exists()

    def _here(self, paths: tuple[str, ...]) -> list[str]:
        return [os.path.normpath(f"{self.cwd}/{path}") for path in paths]

    def _copy_snapshot(self, label: str) -> None:
        from rota.runner.files.parents import Parents
        from rota.runner.files.workdir import Workdir

        assert self.snapshot
        opened = self.opened
        if not self.workdir:
            self._canary.touch()
            os.utime(self._canary, (0, 0))
        if opened.keeps_files or not self.workdir:
            if opened.keeps_files:
                path = Path(f"{self.config.scratch}-kept-{opened.job}.{label}")
                path.mkdir(mode=0o700)
            else:
                self.parents = Parents(
                    Path(self.config.scratch, "work"), opened.spec.cwd, is_here=opened.shares_disk
                )
                path = self.parents.copy
            original = opened.spec.cwd if opened.shares_disk else None
            is_live = isinstance(opened.spec.program, Python)
            brought = self._brought.links_in(opened.spec.cwd) if self._brought else None
            blobs = Path(self.config.blobs)
            self.workdir = Workdir(path, self.snapshot, blobs, original, is_live=is_live, brought=brought)
        if self.parents:
            self.parents.reset()
        self.cwd = str(self.workdir.path)
        needed = [*opened.spec.program.blobs, opened.spec.container_blob]
        spare = set(self.snapshot.blobs).difference(needed) if opened.takes_blobs else ()
        self.workdir.reset(self.carried, spare)


def _is_empty_directory(path: str) -> bool:
    try:
        return not os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
