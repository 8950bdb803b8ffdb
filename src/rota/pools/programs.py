"""Runs an engine's own programs, for a bounded time."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence

from rota.errors import RefusedError, UnreachableError, UsageError
from rota.model.jobs.dialects import is_shim
from rota.model.jobs.environment import without_stand_ins
from rota.pools.contract import TIMEOUT_S

Program = str | tuple[str, ...]  # a line that is split as a shell would, or its words


def words(program: Program) -> tuple[str, ...]:
    try:
        split = shlex.split(program) if isinstance(program, str) else program
    except ValueError as error:
        raise UsageError(f"cannot split {program!r} into words: {error}") from None
    if not split:
        raise UsageError("a program's name is empty")
    return os.path.expanduser(split[0]), *split[1:]


def run(
    argv: Sequence[str],
    *,
    input: str = "",
    env: Mapping[str, str] | None = None,
    timeout_s: float = TIMEOUT_S,
    give_up_at: re.Pattern[str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """What the program said, whatever its status. `env` is its whole environment, or None for this one's.

    RefusedError means that it never started, and UnreachableError that it was killed for taking too long.
    It is also killed if it complains with words that match `give_up_at`, and then what it said is given.
    """
    env = without_stand_ins(os.environ if env is None else env)  # a batch script may have started this server
    program = find(argv[0], env)
    # Files, because a pipe would be waited on for as long as anything that the program left running has it.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(
                argv,
                executable=program,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                env=env,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise RefusedError(
                f"there is no program {argv[0]}", "it must be installed on the server's host, and on its PATH"
            ) from None
        except (OSError, ValueError) as error:  # the latter for a NUL in an argument
            raise RefusedError(f"cannot run {argv[0]}: {getattr(error, 'strerror', error)}") from None
        if give_up_at:
            threading.Thread(
                target=_watch, args=(process, os.dup(stderr.fileno()), give_up_at), daemon=True
            ).start()
        with process:
            try:
                process.communicate(input.encode(), timeout_s)
            except subprocess.TimeoutExpired:
                _kill(process)
                raise UnreachableError(f"{argv[0]} did not finish in {timeout_s:g} s") from None
        out, err = _read(stdout.fileno()), _read(stderr.fileno())
    return subprocess.CompletedProcess(argv, process.returncode, out, err)


def _watch(process: subprocess.Popen[bytes], stderr: int, pattern: re.Pattern[str]) -> None:
    while process.returncode is None:
        if pattern.search(_read(stderr)):
            _kill(process)
        time.sleep(0.05)
    os.close(stderr)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _read(file: int) -> str:
    return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")


def find(name: str, env: Mapping[str, str]) -> str:
    """Never one of rota's own stand-ins, which would queue a pool's machines behind the jobs that wait for them."""
    places = [""] if "/" in name else os.get_exec_path(env)
    found = [path for place in places if (path := shutil.which(name, path=place or os.curdir))]
    for path in found:
        if not is_shim(path):
            return path
    if found:
        raise RefusedError(f"there is no real {name}: {found[0]} was written by rota, and leads back to it")
    return name


def complaint(done: subprocess.CompletedProcess[str]) -> str:
    """Why a program failed, in its own words and on one line."""
    lines = [line.strip() for line in (done.stderr.strip() or done.stdout).splitlines() if line.strip()]
    return "; ".join(lines)[-1000:] or f"{done.args[0]} ended with status {done.returncode}"
