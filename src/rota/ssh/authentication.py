"""Logging in to many hosts without being shut out.

From OpenSSH 9.8 on, sshd ignores an address that has failed four logins in a few seconds, and fail2ban one that
has failed five in ten minutes. That would lock the user's own ssh out too. So:

- Through each gateway one login goes first, alone. If the gateway stops it, the others get the same answer untried.
  A host that is dead or refuses the key says nothing against its gateway.
- Whoever has refused the key is left alone for a minute, and twice as long after each further refusal.
- Only a few logins are unauthenticated at once, and one that a busy sshd has dropped is tried again.
"""

import contextlib
import getopt
import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import NamedTuple

from rota.errors import UnreachableError
from rota.model.units import format_duration
from rota.ssh import ssh_program
from rota.ssh.parallel import holding, pause

_AT_ONCE = 8  # sshd starts to drop connections at ten that have not yet authenticated
_TURN_S = 2  # after which a login lets the next one start, so that dead hosts do not hold up the rest
_TRIES = 8
_TIMEOUT_S = 60
_TRUSTED_S = 5  # for so long after a gateway has let a login through, others follow it together
_OUTAGE_S = 2  # long enough to answer the logins that were waiting
_REFUSED_S = 60
_LONGEST_REFUSED_S = 600
_SSH_OPTIONS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"

_REFUSED = re.compile(r"Permission denied \(|Host key verification failed|Too many authentication")
_DROPPED = re.compile(r"exchange_identification|Connection (closed|reset) by|MaxStartups")
_FINAL = re.compile(r"open failed|forwarding failed|Could not resolve|connect to host|timed out")
_TRIED = re.compile(rb"debug1: Connecting to|ssh: Could not resolve|ssh: connect to host")
_LET_IN = re.compile(rb"Authenticated to|Authentication succeeded")


class Gateway(NamedTuple):
    name: str
    options: tuple[str, ...] = ()  # with which a login learns what the gateway says


class _Failure(NamedTuple):
    said: str
    is_gateways: bool = False

    @property
    def is_refusal(self) -> bool:
        return bool(_REFUSED.search(self.said))

    @property
    def needs_person(self) -> bool:
        return self.is_refusal and "HAS CHANGED" not in self.said

    @property
    def was_dropped(self) -> bool:
        return bool(_DROPPED.search(self.said)) and not _FINAL.search(self.said) and not self.is_refusal


@dataclass
class _History:
    """What a host or a gateway has lately answered."""

    first_login: threading.Lock = field(default_factory=threading.Lock)
    trusted_until: float = 0
    failure: _Failure | None = None
    left_alone_until: float = 0
    refusals: int = 0  # in a row
    prompts: int = 0  # logins in a row for which it needed a person

    @property
    def standing_failure(self) -> _Failure | None:
        return self.failure if time.monotonic() < self.left_alone_until else None

    def note_failure(self, failure: _Failure) -> None:
        wait_s = _OUTAGE_S
        if failure.is_refusal:
            wait_s = min(_REFUSED_S * 2**self.refusals, _LONGEST_REFUSED_S)
            self.refusals += 1
        self.failure = failure
        self.trusted_until = 0
        self.left_alone_until = time.monotonic() + wait_s


class Authenticator:
    """Any thread may use it, but only one at a time for each host."""

    def __init__(self, ssh: list[str], master: Callable[..., list[str]]) -> None:
        """`master` gives the command that logs in to a target, with further options."""
        self._ssh = ssh
        self._master = master
        self._turns = threading.Semaphore(_AT_ONCE)
        self._terminal = threading.Lock()
        self._hosts: dict[str, _History] = {}
        self._gateways: dict[str, _History] = {}

    def log_in(self, target: str, *, interactive: bool) -> None:
        gateway = gateway_of(target, ssh_program.ask([*self._ssh, "-G", "--", target]))
        history = self._hosts.setdefault(target, _History())
        failure = history.standing_failure
        if not failure:
            failure = self._log_in(target, gateway, interactive)
            if not failure:
                history.refusals = 0
                return
            if failure.is_refusal and not failure.is_gateways:
                history.note_failure(failure)
        hint = f"check that `ssh {target}` works" + ("" if interactive else " without asking anything")
        blamed = (
            f"its gateway {gateway.name} {_verdict(failure)}: " if gateway and failure.is_gateways else ""
        )
        raise UnreachableError(f"cannot log in to {target}: {blamed}{failure.said}", hint)

    def _log_in(self, target: str, gateway: Gateway | None, interactive: bool) -> _Failure | None:
        history = self._gateways.setdefault(gateway.name, _History()) if gateway else _History()
        with contextlib.ExitStack() as alone:
            alone.enter_context(holding(history.first_login))
            if failure := history.standing_failure:
                return failure
            is_first = time.monotonic() > history.trusted_until
            if not is_first:
                alone.close()
            # One that has twice needed a person will again, and would count each try without one as a failure.
            always_asks = interactive and history.prompts >= 2
            if not always_asks:
                failure = self._try_until_heard(target, gateway)
                is_asking = failure and failure.is_gateways and failure.needs_person
                history.prompts = history.prompts + 1 if is_asking else 0
            if always_asks or (interactive and failure and failure.needs_person):
                failure = self._try_at_terminal(target, gateway)
            if not failure or not failure.is_gateways:
                history.refusals = 0
                history.trusted_until = 0 if history.prompts else time.monotonic() + _TRUSTED_S
            elif is_first or failure.is_refusal:
                history.note_failure(failure)
            return failure

    def _try_until_heard(self, target: str, gateway: Gateway | None) -> _Failure | None:
        failure = self._try(target, gateway)
        for tries in range(1, _TRIES):
            if not failure or not failure.was_dropped:
                break
            pause(random.uniform(0.5, 1) * min(0.1 * 2**tries, 4))
            failure = self._try(target, gateway)
        return failure

    def _try(self, target: str, gateway: Gateway | None) -> _Failure | None:
        # BatchMode does not reach a gateway's ssh, and before 8.4 neither does SSH_ASKPASS_REQUIRE.
        environment = os.environ | {"SSH_ASKPASS_REQUIRE": "never", "SSH_ASKPASS": "false"}
        with _transcript(gateway) as log, contextlib.ExitStack() as turn:
            turn.enter_context(holding(self._turns))
            turn_ends = time.monotonic() + _TURN_S

            def give_way() -> None:
                log.update()
                if time.monotonic() > turn_ends:
                    turn.close()

            command = self._master(target, "-oBatchMode=yes", *log.options)
            process = ssh_program.spawn(command, stdout=log.stdout, stderr=log.stderr, env=environment)
            status = ssh_program.finish(process, _TIMEOUT_S, give_way)
            if status is None:
                return _Failure(f"timed out after {format_duration(_TIMEOUT_S)}")
            return log.failure() if status else None

    def _try_at_terminal(self, target: str, gateway: Gateway | None) -> _Failure | None:
        with holding(self._terminal), _transcript(gateway) as log:

            def relay() -> None:  # such as a second factor's instructions
                for line in log.update().decode(errors="replace").splitlines(keepends=True):
                    if not ssh_program.CHATTER.match(line):
                        print(line, end="", file=sys.stderr, flush=True)

            # To prompt, ssh must be in the foreground process group, where a gateway's ssh then stays.
            shielded = ["sh", "-c", 'trap "" INT QUIT HUP TSTP; exec "$@"', "sh"]
            command = [*shielded, *self._master(target, *log.options)]
            process = ssh_program.spawn(
                command, stdout=log.stdout, stderr=log.stderr, start_new_session=False
            )
            return log.failure() if ssh_program.finish(process, None, relay) else None


class _Transcript:
    """What one login says. Behind a gateway, ssh's own words go to a pipe, and stderr has only the gateway's.

    ssh passes those on only under -v. The pipe is closed after the login, or a master's log would grow for months.
    """

    def __init__(self, gateway: Gateway | None, stderr: int, pipe: tuple[int, int]) -> None:
        self.options = ("-v", "-E", "/dev/stdout", *gateway.options) if gateway else ()
        self.stderr = stderr
        self._pipe, self.stdout = pipe
        self._from_stderr = b""
        self._from_pipe = b""

    def update(self) -> bytes:
        """Gives what is new."""
        from_stderr = os.pread(self.stderr, 1 << 20, len(self._from_stderr))
        from_pipe = b""
        with contextlib.suppress(BlockingIOError):
            from_pipe = os.read(self._pipe, 1 << 20)
        self._from_stderr += from_stderr
        self._from_pipe += from_pipe
        return from_stderr + from_pipe

    def failure(self) -> _Failure:
        self.update()
        both = _Failure(ssh_program.complaint(self._from_stderr + self._from_pipe))
        has_host_answered = b"Remote protocol version" in self._from_pipe
        if not self.options or has_host_answered:
            return both
        gateways = _Failure(ssh_program.complaint(self._from_stderr), is_gateways=True)
        if gateways.is_refusal:
            return gateways
        if _TRIED.search(self._from_stderr) and not _LET_IN.search(self._from_stderr):
            return gateways if gateways.was_dropped else both._replace(is_gateways=True)
        return both


@contextlib.contextmanager
def _transcript(gateway: Gateway | None) -> Iterator[_Transcript]:
    with TemporaryFile() as stderr:
        pipe = os.pipe()
        try:
            os.set_blocking(pipe[0], False)
            yield _Transcript(gateway, stderr.fileno(), pipe)
        finally:
            os.close(pipe[0])
            os.close(pipe[1])


def gateway_of(target: str, settings: str) -> Gateway | None:
    """From what `ssh -G` prints for the target."""
    found = re.search(r"^proxy(jump|command) (?!none$)(.+)$", settings, re.MULTILINE)
    if not found:
        return None
    kind, value = found.groups()
    gateway = Gateway(value) if kind == "jump" else _ssh_gateway(value)
    if not gateway:
        return Gateway(value)
    return gateway._replace(name=re.sub("%[hn]", target, gateway.name))  # gate-%h is another for each host


def _ssh_gateway(command: str) -> Gateway | None:
    """For a ProxyCommand that is a plain ssh. It is made verbose, since under -q a refusal looks like a dead host."""
    words = command.removeprefix("exec ").split()
    if os.path.basename(words[0]) != "ssh" or "--" in words or re.search(r"""["'\\`$]""", command):
        return None
    try:
        name, *after_name = getopt.getopt(words[1:], _SSH_OPTIONS)[1]
        remote_command = getopt.getopt(after_name, _SSH_OPTIONS)[1]
    except (getopt.GetoptError, ValueError):
        return None
    words.insert(len(words) - len(remote_command), "-v")
    return Gateway(name, (f"-oProxyCommand={' '.join(words)}",))


def _verdict(failure: _Failure) -> str:
    if failure.is_refusal:
        return "refuses the login"
    if failure.was_dropped:
        return "drops connections, as it does when it is busy and for some minutes after failed logins"
    return "cannot be reached"
