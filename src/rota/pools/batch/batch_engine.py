"""What Slurm, Grid Engine and HTCondor have in common: a machine is one job that runs a script.

Engines show a job's arguments, variables and even its script to other users, so the token is in none of
them. Each machine has a closed folder, and the engine makes the file TOKEN there the script's standard input.
"""

import math
import os
import pwd
import re
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from msgspec import Struct

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster import gpu_variables
from rota.model.cluster.pools import Sighting
from rota.model.jobs import environment
from rota.pools import programs, setup_lines
from rota.pools.batch import shared_listings
from rota.pools.contract import Order, Place, PoolFullError

TOKEN, LOG = "token", "log"
PREFIX = "rota-"  # of every pool's names
_LAST_BYTES = 2000
_JOB_ID = re.compile(r"^(\d+)(?:;\S+|\.0 - \1\.0)?$", re.MULTILINE)  # as each engine prints it for programs
# These describe the server's host, or a job around the server, and would be wrong on a machine.
_OF_THIS_HOST = ("ROTA_", "TMPDIR", "XDG_RUNTIME_DIR", *gpu_variables.NAMES)


class TimeLimit(NamedTuple):
    longest_s: float = math.inf
    # The site has no shorter default. The limit is then asked for by name: Slurm might give a job that names none its
    # account's, and never start it in a shorter partition. Grid Engine would not say when it ends.
    is_usual: bool = False


class BatchOptions(Struct, frozen=True, forbid_unknown_fields=True):
    account: str | None = None
    options: tuple[str, ...] = ()  # the engine's own
    setup: tuple[str, ...] = ()  # whole bash commands. One that fails ends the machine
    rota: programs.Program | None = None

    def __post_init__(self) -> None:
        programs.words(self.rota or "rota")

    def chosen(self, setting: str) -> str | None:
        """Its value, also where `options` gives that."""
        value: str | None = getattr(self, setting)
        return value


class BatchEngine(ABC):
    """The contract's `BatchSystemEngine`."""

    # Words of a failed submission that mean that the answer was lost, so that there may be a job after all.
    in_doubt: ClassVar[re.Pattern[str]]
    # Words that mean that the account, or the whole site, may have no more jobs just now.
    full: ClassVar[re.Pattern[str]]
    # Words after which the command would go on trying by itself.
    retrying: ClassVar[re.Pattern[str] | None] = None
    # Variables that let the commands in, and that are wrong or unsafe on a machine.
    credentials: ClassVar[tuple[str, ...]] = ()
    # The starts of the names of variables that change what the engine's commands do.
    steering: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, place: Place, options: BatchOptions, directory: str | None = None, system: str | None = None
    ) -> None:
        """`system` names the batch system, at a site that has several."""
        self.listed_at = 0.0
        self._system = type(self), system
        self._place, self._setup = place, options.setup
        self._rota = programs.words(options.rota or place.rota)
        self._directory = Path(directory) if directory else place.directory.absolute()
        self._lifetime_s = place.spec.lifetime_s  # what is asked of the engine

    def try_out(self) -> None:  # noqa: B027
        """Most cannot."""

    def learn_longest_life_s(self) -> float:
        limit = self._time_limit()
        wanted_s = self._place.spec.lifetime_s or (limit.longest_s if limit.is_usual else math.inf)
        self._lifetime_s = min(wanted_s, limit.longest_s) if math.isfinite(wanted_s) else None
        return limit.longest_s

    def list(self) -> list[Sighting]:
        self.listed_at, machines = shared_listings.latest(self._system, self._list_all)
        return [self._with_hint(each) for each in machines if each.name.startswith(self._place.prefix)]

    def launch(self, order: Order) -> str | None:
        folder = self._directory / order.name
        shutil.rmtree(folder, ignore_errors=True)
        try:
            return self._submit(order, folder)
        except RefusedError:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def last_words(self, name: str) -> str:
        folder = self._directory / name
        try:
            with (folder / LOG).open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_BYTES))
                return log.read().decode(errors="replace").strip()
        except OSError:
            return ""  # it never ran
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @abstractmethod
    def _list_all(self) -> Sequence[Sighting]:
        """The account's machines, of whatever pool."""

    @abstractmethod
    def _printing_end(self) -> str:
        """Shell code that prints when the job around it will be ended, as a Unix time, if the engine says."""

    def _with_hint(self, machine: Sighting) -> Sighting:
        return machine

    @abstractmethod
    def _submission(self, name: str, folder: Path, script: str) -> tuple[Sequence[str], str]:
        """The command that submits the script, and its input."""

    def _submission_of(self, order: Order, folder: Path) -> tuple[Sequence[str], str]:
        return self._submission(order.name, folder, self._script(order))

    def _time_limit(self) -> TimeLimit:
        return TimeLimit()

    def _checks(self) -> Iterable[str]:
        """Lines for the start of the script."""
        if self.credentials:
            yield "unset " + " ".join(self.credentials)
        name = environment.MACHINE_ENDS_AT
        yield f'[ -n "${name}" ] || export {name}="$(exec < /dev/null 2> /dev/null; {self._printing_end()})"'

    def _submit(self, order: Order, folder: Path) -> str | None:
        """Gives the job's id."""
        try:
            folder.mkdir(mode=0o700)
            write_private(folder / TOKEN, order.token + "\n")
            argv, text = self._submission_of(order, folder)
        except OSError as error:
            raise RefusedError(f"cannot write in {self._directory}: {error.strerror}") from None
        done = self._run(argv, text)
        if not done.returncode:
            ids = _JOB_ID.findall(done.stdout)
            return ids[0] if len(ids) == 1 else None  # a site's wrapper may print anything
        said = done.stderr + done.stdout
        numbered = done.stdout[:1].isdigit()  # it printed a job's id before it failed
        if self.full.search(said) and not numbered:
            raise PoolFullError(programs.complaint(done))
        # A wrapper's shell adds 128 to the signal.
        killed = done.returncode < 0 or 128 < done.returncode < 128 + 32
        doubt = killed or numbered or self.in_doubt.search(said)
        raise (UnreachableError if doubt else RefusedError)(programs.complaint(done))

    def _script(self, order: Order, *first_lines: str) -> str:
        lines = ["#!/bin/bash", "exec 2>&1", *first_lines, *self._checks(), *setup_lines.checked(self._setup)]
        return "\n".join([*lines, "exec " + shlex.join([*self._rota, *order.arguments]), ""])

    def _run(self, argv: Sequence[str], text: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
        dropped = (*_OF_THIS_HOST, *self.steering)
        kept = {n: v for n, v in environment.of_submitter(os.environ).items() if not n.startswith(dropped)}
        kept |= {name: os.environ[name] for name in self.credentials if name in os.environ}
        return programs.run(argv, input=text, env=kept | variables, give_up_at=self.retrying)

    def _ask(self, argv: Sequence[str], *, harmless: str | None = None, **variables: str) -> str:
        """What the command printed. It must succeed, or else say something that matches `harmless`."""
        done = self._run(argv, **variables)
        if done.returncode and not (harmless and re.search(harmless, done.stderr + done.stdout)):
            raise UnreachableError(programs.complaint(done))
        return done.stdout


def finding(name: str) -> str:
    """Shell code that puts a program's path in the variable of its name. The first on the PATH may be rota's own."""
    return f'{name}={shlex.quote(programs.find(name, os.environ))}; [ -x "${name}" ] || {name}={name}'


def after_seconds(code: str) -> str:
    """For `_printing_end`, from shell code that prints the job's time limit, or a word if it has none."""
    return f"limit=$({code}); [[ $limit =~ ^[0-9]+$ ]] && echo $(($(date +%s) + limit))"


def write_private(path: Path, text: str, mode: int = 0o600) -> None:
    path.touch(mode)
    path.write_text(text, encoding="utf-8")


def user_name() -> str:
    """The account that the engine sees, whatever USER says."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        raise UnreachableError(f"this host knows no name for the user id {os.getuid()}") from None


def mebibytes(size_bytes: float) -> int:
    return int(-(-size_bytes // 2**20))


def unseen(directory: Path) -> str:
    return f"if machines cannot see {directory}, set the pool's `directory` to one that they can"


def check_options(given: Iterable[str], reserved: Collection[str]) -> None:
    """Refuse the engine's options with which a machine could not be found again, or would not be one job."""
    for option in given:
        if option in reserved:
            raise ValueError(f"`options` cannot hold {option}, since rota must decide that itself")


def check_directory(directory: str | None) -> None:
    if directory is not None and not os.path.isabs(directory):
        raise ValueError(f"`directory` must be an absolute path, not {directory!r}")
