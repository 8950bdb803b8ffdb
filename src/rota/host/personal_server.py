"""Starting a personal server. A client does that when none answers, and an agent when its own has died."""

import contextlib
import fcntl
import subprocess
from collections.abc import Iterator

import msgspec

from rota.errors import UnreachableError
from rota.host import locks
from rota.host.home import Home, unusable
from rota.host.launch import python_command
from rota.wire.api import Problem


@contextlib.contextmanager
def turn(home: Home) -> Iterator[None]:
    """Of many who would start or stop the server at once, one does and the rest wait."""
    with contextlib.ExitStack() as stack:
        # Where not even an empty file can be made, the server's own lock still lets only one through.
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context((home.path / "start.lock").open("ab")), fcntl.LOCK_EX)
        yield


def start_server(home: Home, cpus: int = 0, lifeline: int = 0) -> None:
    """Returns once it serves. With a lifeline, a pid, the cluster is private and ends with that process."""
    try:
        log = home.server_log.open("ab")
    except OSError as error:
        raise unusable(f"cannot start a cluster in {home.path}", error) from None
    with log:
        said = subprocess.run(
            python_command("rota.server.main", str(home.path), str(cpus), str(lifeline)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            start_new_session=True,  # so that Ctrl-C and a closed terminal do not reach it
        ).stdout
    if locks.is_held(home.server_lock):  # by this server, or by one that a person started meanwhile
        return
    if said:
        raise msgspec.json.decode(said, type=Problem).error()
    last_line = (home.server_log.read_bytes()[-1000:].splitlines() or [b""])[-1].decode(errors="replace")
    raise UnreachableError(f"the server did not start: {last_line}", f"see {home.server_log}")


def has_crashed(home: Home) -> bool:
    """Whether a personal server of this host has gone without meaning to."""
    holder = locks.last_holder(home.server_lock)
    was_serving = holder and holder.personal and holder.is_here and not holder.ended
    return bool(was_serving) and not locks.is_held(home.server_lock)


def restart_if_crashed(home: Home) -> None:
    with turn(home):
        if has_crashed(home):
            start_server(home)
