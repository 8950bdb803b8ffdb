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
import random
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any

from rota.errors import RefusedError, UnreachableError, UsageError
from rota.model.cluster.host_patterns import check_target
from rota.model.units import format_duration, format_size
from rota.ssh.parallel import each, pause

MAX_OUTPUT_BYTES = 16 << 20
_MAX_SOCKET_PATH_BYTES = 107 - 17  # ssh first binds a name with a random suffix
_LOGINS_AT_ONCE = 8  # sshd starts to drop connections at ten that have not yet authenticated
_TURN_S = 2  # after which a login lets the next one start, so that dead hosts do not hold up the rest
_LOGIN_TRIES = 8
_LOGIN_TIMEOUT_S = 60
_POLL_S = 0.005

_PLAIN = ("-T", "-oClearAllForwardings=yes", "-oRemoteCommand=none", "-oPermitLocalCommand=no")
_MASTER = (
    *("-f", "-N", "-oControlMaster=yes", "-oControlPersist=600", "-oConnectTimeout=10"),
    *("-oServerAliveInterval=3", "-oServerAliveCountMax=4", "-oLogLevel=INFO"),
)
_SESSION = ("-oControlMaster=no", "-oBatchMode=yes", "-oProxyCommand=false")

_NEEDS_PERSON = re.compile(r"Permission denied \(|Host key verification failed|Too many authentication")
_DROPPED = re.compile(r"exchange_identification|Connection (closed|reset) by|MaxStartups")
_FINAL = re.compile(r"open failed|forwarding failed|Could not resolve|connect to host|timed out")
_CHATTER = re.compile(r"debug\d|OpenSSH_|Authenticated to|Transferred:|Bytes per second|@@@")


class TimedOutError(UnreachableError):
    """The host was reached, but a script did not end in time."""


class Logins:
    def __init__(self, directory: Path, *, interactive: bool) -> None:
        self._directory = directory.absolute()
        self._interactive = interactive
        self._ssh = _ssh_command()
        self._turns = threading.Semaphore(_LOGINS_AT_ONCE)
        self._terminal = threading.Lock()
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
        return _spawn(self._session(target, script), stdin=subprocess.PIPE, stderr=stderr)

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
            status = _finish(_spawn(command, stderr=log), _LOGIN_TIMEOUT_S)
            return None if status == 0 else _complaint(_contents(log))

    def _close(self, path: Path) -> None:
        if _listens(path):
            self._control(path, "exit")
        path.unlink(missing_ok=True)

    def _open(self, target: str, interactive: bool) -> None:
        path = self._socket(target)
        if _listens(path):
            return
        with path.with_suffix(".lock").open("w") as lock:
            _acquire(lambda: _try_flock(lock))
            if _listens(path):
                return
            path.unlink(missing_ok=True)
            failure = self._log_in_with_retries(target)
            if failure and interactive and _NEEDS_PERSON.search(failure) and "HAS CHANGED" not in failure:
                failure = self._log_in_at_terminal(target)
        if failure:
            hint = f"check that `ssh {target}` works" + ("" if interactive else " without asking anything")
            raise UnreachableError(f"cannot log in to {target}: {failure}", hint)

    def _master(self, target: str, *options: str) -> list[str]:
        return self._command(self._socket(target), *_PLAIN, *_MASTER, *options, "--", target)

    def _log_in_with_retries(self, target: str) -> str | None:
        # Only under -v does a master pass on what its jump host says, and only that tells a busy jump
        # host from one that will never let us through.
        failure = self._log_in(target)
        for tries in range(1, _LOGIN_TRIES):
            if not failure or not _was_dropped(failure):
                break
            pause(random.uniform(0.5, 1) * min(0.1 * 2**tries, 4))
            failure = self._log_in(target, "-v")
        return failure

    def _log_in(self, target: str, *options: str) -> str | None:
        command = self._master(target, "-oBatchMode=yes", *options)
        environment = os.environ | {"SSH_ASKPASS_REQUIRE": "never"}  # BatchMode does not reach a jump host
        with TemporaryFile() as log, contextlib.ExitStack() as turn:
            turn.enter_context(_holding(self._turns))
            turn_ends = time.monotonic() + _TURN_S

            def give_way() -> None:
                if time.monotonic() > turn_ends:
                    turn.close()

            status = _finish(_spawn(command, stderr=log, env=environment), _LOGIN_TIMEOUT_S, give_way)
            if status is None:
                return f"timed out after {format_duration(_LOGIN_TIMEOUT_S)}"
            return _complaint(_contents(log)) if status else None

    def _log_in_at_terminal(self, target: str) -> str | None:
        # To prompt, ssh must be in the foreground process group, where a jump host's ssh then stays.
        command = ["sh", "-c", 'trap "" INT QUIT HUP TSTP; exec "$@"', "sh", *self._master(target)]
        with _holding(self._terminal), TemporaryFile() as log:
            shown = 0

            def relay() -> None:  # a second factor's instructions come on stderr
                nonlocal shown
                if news := os.pread(log.fileno(), 4096, shown):
                    shown += len(news)
                    print(news.decode(errors="replace"), end="", file=sys.stderr, flush=True)

            status = _finish(_spawn(command, stderr=log, start_new_session=False), None, relay)
            return _complaint(_contents(log)) if status else None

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

            process = _spawn(self._session(target, framed), stdin=source, stdout=out, stderr=err)
            if _finish(process, timeout_s, check_size) is None:
                raise TimedOutError(f"{target} did not finish within {format_duration(timeout_s or 0)}")
            stdout = _contents(out)
            stderr = _contents(err)
        start = f"{mark}\n".encode()
        if ending := re.search(rf"{mark}=(\d+)\n".encode(), stderr):
            stderr = stderr[: ending.start()].partition(start)[2]
            return subprocess.CompletedProcess(script, int(ending[1]), stdout.partition(start)[2], stderr)
        if start in stderr or process.returncode == 255:
            said = _complaint(stderr)
            if start in stderr or "mux_client" in said:  # the script's words, or those of the barred fallback
                said = "it closed before the command ended"
            raise UnreachableError(f"lost the connection to {target}: {said}")
        raise UnreachableError(
            f"{target} does not run commands: {_complaint(stdout + stderr)}",
            f"check that `ssh {target} sh -c true` works",
        )


def _ssh_command() -> list[str]:
    try:
        command = shlex.split(os.environ.get("ROTA_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise UsageError(f"ROTA_SSH is not a command: {error}", "quote it as in a shell") from None
    if not shutil.which(command[0]):
        raise UsageError(f"there is no program {command[0]}", "install OpenSSH's client, or set ROTA_SSH")
    return command


def _for_any_shell(script: str) -> str:
    escaped = re.sub(rb"[^\w ./=:,;|&<>(){}]", lambda match: b"\\%03o" % match[0][0], os.fsencode(script))
    return f"""exec sh -c 'eval "$(printf "{escaped.decode()}")"'"""


def _spawn(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "start_new_session": True} | options
    return subprocess.Popen(command, **options)


def _finish(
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
            pause(min(_POLL_S + waited_s / 20, 0.1))
        return process.returncode
    finally:
        process.terminate()  # before killing, so that a password prompt turns the echo back on
        try:
            process.wait(1)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _acquire(attempt: Callable[[], bool]) -> None:
    pause(0)
    while not attempt():
        pause(4 * _POLL_S)


@contextlib.contextmanager
def _holding(lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
    _acquire(lambda: lock.acquire(blocking=False))
    try:
        yield
    finally:
        lock.release()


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


def _contents(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), 2 * MAX_OUTPUT_BYTES, 0)


def _was_dropped(failure: str) -> bool:
    return bool(_DROPPED.search(failure) and not _FINAL.search(failure) and not _NEEDS_PERSON.search(failure))


def _complaint(log: bytes) -> str:
    """The end of what ssh said, on one line."""
    lines = [line.strip(" @\t") for line in log.decode(errors="replace").splitlines()]
    lines = [line for line in dict.fromkeys(lines) if line and not _CHATTER.match(line)]
    warnings = [line for line in lines[:-4] if "HAS CHANGED" in line]
    return "; ".join(line.rstrip(".")[:200] for line in warnings + lines[-4:]) or "ssh gave no reason"
