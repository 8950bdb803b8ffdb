"""One ssh login for each host, shared by every command that follows, in this process or another.

- A login is a ControlMaster. It belongs to no process group or terminal of ours, and its stderr is a file.
- Commands go through the master or fail. They never fall back to a login of their own.
- The user's login shell sees only letters and octal escapes, so it need not be a Bourne shell.
- A script's output and status are framed by a marker. What lies outside is noise from rc files, and a
  missing status is a lost connection.
"""

import contextlib
import fcntl
import hashlib
import io
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO

from rota.errors import RefusedError, UnreachableError, UsageError
from rota.model.cluster.host_patterns import check_target
from rota.model.units import format_duration, format_size
from rota.ssh import ssh_program
from rota.ssh.authentication import Authenticator
from rota.ssh.parallel import acquire, each
from rota.ssh.ssh_program import MAX_OUTPUT_BYTES, complaint, contents, finish, spawn

_MAX_SOCKET_PATH_BYTES = 107 - 17  # ssh first binds a name with a random suffix
_CONTROL_TIMEOUT_S = 60

_PLAIN = ("-T", "-oClearAllForwardings=yes", "-oRemoteCommand=none", "-oPermitLocalCommand=no")
_MASTER = (
    *("-f", "-N", "-oControlMaster=yes", "-oControlPersist=600", "-oConnectTimeout=10"),
    *("-oServerAliveInterval=3", "-oServerAliveCountMax=4", "-oLogLevel=INFO"),
)
_SESSION = ("-oControlMaster=no", "-oBatchMode=yes", "-oProxyCommand=false")


class TimedOutError(UnreachableError):
    """The host was reached, but a script did not end in time."""


class Logins:
    def __init__(self, directory: Path, *, interactive: bool) -> None:
        self._directory = directory.absolute()
        self._interactive = interactive
        self._ssh = ssh_program.find()
        self._authenticator = Authenticator(self._ssh, self._master)
        if len(bytes(self._socket("host"))) > _MAX_SOCKET_PATH_BYTES:
            raise UsageError(f"the path {directory} is too long for ssh's sockets", "use a shorter one")

    def open(self, target: str) -> None:
        self._open(target, self._interactive)

    def run(
        self, target: str, script: str, *, stdin: bytes | IO[bytes] = b"", timeout_s: float | None = 60
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a script in `sh`, logging in first if need be."""
        self.open(target)
        return self._run(target, script, stdin, timeout_s)

    def start(
        self, target: str, script: str, *, forward: tuple[str, str], stderr: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        """Start a script for which the socket forward[0], on the host, leads to forward[1] here.

        The forwarding lasts as long as the login. The script's stdout is dropped.
        """
        self._open(target, interactive=False)
        remote, local = forward
        # The master takes a repeated request as met, and sshd will not bind over a socket left behind.
        request = ("-R", f"[{remote}]:" + (f"[{local}]" if local.startswith("/") else local))
        self._control(self._socket(target), "cancel", *request)
        path = shlex.quote(remote)
        parent = shlex.quote(str(PurePosixPath(remote).parent))
        self._run(target, f"umask 077; mkdir -p {parent}; if [ -S {path} ]; then rm -f {path}; fi", b"", 60)
        if refusal := self._control(self._socket(target), "forward", *request):
            raise RefusedError(
                f"{target} refuses to forward the socket {remote}: {refusal}",
                "its sshd must allow remote forwarding: see AllowStreamLocalForwarding and AllowTcpForwarding",
            )
        return spawn(self._session(target, script), stdin=subprocess.PIPE, stderr=stderr)

    def close(self, target: str) -> None:
        self._close(self._socket(target))

    def close_all(self) -> None:
        each(self._close, list(self._directory.glob("*.ssh")))

    def _socket(self, target: str) -> Path:
        return self._directory / f"{hashlib.sha256(check_target(target).encode()).hexdigest()[:12]}.ssh"

    def _command(self, path: Path, *options: str) -> list[str]:
        return [*self._ssh, "-S", str(path).replace("%", "%%"), *options]

    def _session(self, target: str, script: str) -> list[str]:
        return self._command(self._socket(target), *_PLAIN, *_SESSION, "--", target, _for_any_shell(script))

    def _control(self, path: Path, request: str, *options: str) -> str | None:
        """Ask the master for something. Returns ssh's complaint, if any."""
        # Without the user's configuration, whose own forwardings would join the request.
        command = self._command(path, "-F", os.devnull, "-O", request, *options, "master")
        with TemporaryFile() as log:
            status = finish(spawn(command, stderr=log), _CONTROL_TIMEOUT_S)
            return None if status == 0 else complaint(contents(log))

    def _close(self, path: Path) -> None:
        if _listens(path):
            self._control(path, "exit")
        path.unlink(missing_ok=True)

    def _open(self, target: str, interactive: bool) -> None:
        path = self._socket(target)
        if _listens(path):
            return
        with path.with_suffix(".lock").open("w") as lock:
            acquire(lambda: _try_flock(lock))
            if _listens(path):
                return
            path.unlink(missing_ok=True)
            self._authenticator.log_in(target, interactive=interactive)

    def _master(self, target: str, *options: str) -> list[str]:
        return self._command(self._socket(target), *_PLAIN, *_MASTER, *options, "--", target)

    def _run(
        self, target: str, script: str, stdin: bytes | IO[bytes], timeout_s: float | None
    ) -> subprocess.CompletedProcess[bytes]:
        mark = f"rota-{secrets.token_hex(8)}"
        framed = f'echo {mark}; echo {mark} >&2; sh -c {shlex.quote(script)}; echo "{mark}=$?" >&2'
        # Files, not pipes: the master is handed these, and would keep a pipe open after ssh is killed.
        with _as_file(stdin) as source, TemporaryFile() as out, TemporaryFile() as err:

            def check_size() -> None:
                if sum(os.fstat(file.fileno()).st_size for file in (out, err)) > MAX_OUTPUT_BYTES:
                    raise RefusedError(
                        f"{target} printed more than {format_size(MAX_OUTPUT_BYTES)}", "send it to a file"
                    )

            process = spawn(self._session(target, framed), stdin=source, stdout=out, stderr=err)
            if finish(process, timeout_s, check_size) is None:
                raise TimedOutError(f"{target} did not finish within {format_duration(timeout_s or 0)}")
            stdout = contents(out)
            stderr = contents(err)
        start = f"{mark}\n".encode()
        if ending := re.search(rf"{mark}=(\d+)\n".encode(), stderr):
            stderr = stderr[: ending.start()].partition(start)[2]
            return subprocess.CompletedProcess(script, int(ending[1]), stdout.partition(start)[2], stderr)
        if start in stderr or process.returncode == 255:
            said = complaint(stderr)
            if start in stderr or "mux_client" in said:  # the script's words, or those of the barred fallback
                said = "it closed before the command ended"
            raise UnreachableError(f"lost the connection to {target}: {said}")
        raise UnreachableError(
            f"{target} does not run commands: {complaint(stdout + stderr)}",
            f"check that `ssh {target} sh -c true` works",
        )


def _for_any_shell(script: str) -> str:
    escaped = re.sub(rb"[^\w ./=:,;|&<>(){}]", lambda match: b"\\%03o" % match[0][0], os.fsencode(script))
    return f"""exec sh -c 'eval "$(printf "{escaped.decode()}")"'"""


def _try_flock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@contextlib.contextmanager
def _as_file(data: bytes | IO[bytes]) -> Iterator[IO[bytes]]:
    if isinstance(data, io.BufferedReader | io.FileIO) and (not data.seekable() or data.tell() == 0):
        yield data
        return
    with TemporaryFile() as file:
        if isinstance(data, bytes):
            file.write(data)
        else:
            shutil.copyfileobj(data, file)
        file.seek(0)
        yield file
