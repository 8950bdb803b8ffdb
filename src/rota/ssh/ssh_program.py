"""The system's ssh: finding it, running it so that Ctrl-C need not wait, and reading what it says."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable
from tempfile import TemporaryFile
from typing import IO, Any

from rota.errors import UsageError
from rota.ssh.parallel import POLL_S, pause

MAX_OUTPUT_BYTES = 16 << 20
CHATTER = re.compile(r"debug\d|OpenSSH_|Authenticated to|Transferred:|Bytes per second|@@@")
_OLDEST = (7, 6)  # the first with RemoteCommand, which a login must switch off
_ASK_TIMEOUT_S = 30


def find() -> list[str]:
    """The start of its command line."""
    try:
        command = shlex.split(os.environ.get("ROTA_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise UsageError(f"ROTA_SSH is not a command: {error}", "quote it as in a shell") from None
    if not shutil.which(command[0]):
        raise UsageError(f"there is no program {command[0]}", "install OpenSSH's client, or set ROTA_SSH")
    version = re.search(r"OpenSSH_(\d+)\.(\d+)", ask([*command, "-V"]))
    if version and (int(version[1]), int(version[2])) < _OLDEST:
        raise UsageError(
            f"{shlex.join(command)} is OpenSSH {version[1]}.{version[2]}, "
            f"and rota needs {_OLDEST[0]}.{_OLDEST[1]} or newer",
            "install a newer client, such as conda-forge's openssh, and put it on PATH or in ROTA_SSH",
        )
    return command


def ask(command: list[str]) -> str:
    """All that it prints, for a question that needs no connection."""
    with TemporaryFile() as answer:
        finish(spawn(command, stdout=answer, stderr=answer), _ASK_TIMEOUT_S)
        return os.fsdecode(contents(answer))


def spawn(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "start_new_session": True} | options
    return subprocess.Popen(command, **options)


def finish(
    process: subprocess.Popen[bytes], timeout_s: float | None, meanwhile: Callable[[], None] = lambda: None
) -> int | None:
    """The exit status, or None if time ran out. However this ends, the process has ended too."""
    started = time.monotonic()
    try:
        while process.poll() is None:
            waited_s = time.monotonic() - started
            if timeout_s is not None and waited_s > timeout_s:
                return None
            meanwhile()
            pause(min(POLL_S + waited_s / 20, 0.1))
        return process.returncode
    finally:
        process.terminate()  # before killing, so that a password prompt turns the echo back on
        try:
            process.wait(1)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def contents(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), min(os.fstat(file.fileno()).st_size, 2 * MAX_OUTPUT_BYTES), 0)


def complaint(log: bytes) -> str:
    """The end of what ssh said, on one line."""
    lines = [line.strip(" @\t") for line in log.decode(errors="replace").splitlines()]
    lines = [line for line in dict.fromkeys(lines) if line and not CHATTER.match(line)]
    warnings = [line for line in lines[:-4] if "HAS CHANGED" in line]
    return "; ".join(line.rstrip(".")[:200] for line in warnings + lines[-4:]) or "ssh gave no reason"
