"""What the daemons of tests have logged, and whether one has crashed."""

import contextlib
import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

_SHOWN_BYTES = 20_000
_LOOK_S = 1
_INTERRUPTION = signal.SIGRTMIN  # which no test uses
_CRASH_SIGNALS = (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV)
# In a home, or in that of an agent that has joined from elsewhere.
_LOGS_IN_A_HOME = ("*.log", "*/*/runners/*/log")

watched = []  # every Daemon of a cluster that is open


@dataclass(eq=False)
class Daemon:
    name: str
    process: Popen
    log: Path | None  # None if the test reads its standard error from a pipe
    is_starting: bool = True

    def has_failed(self):
        """Tests kill daemons, and have them refuse things. But none should crash, or end before it is up."""
        return self.has_crashed() or (self.is_starting and self.process.poll() is not None)

    def has_crashed(self):
        status = self.process.poll()
        if status is not None and -status in _CRASH_SIGNALS:
            return True
        return status == 1 and self.log is not None and _ends_with_traceback(self.said())

    def said(self, start=0):
        return _tail(self.log, start) if self.log else _unread(self.process.stderr)


def check():
    """Fail the test if a daemon has failed, since what it waits for may then never come."""
    for daemon in list(watched):
        if daemon.has_failed():
            watched.remove(daemon)
            status = daemon.process.returncode
            raise AssertionError(f"{daemon.name} has ended with status {status}:\n{daemon.said()}")


@contextlib.contextmanager
def interrupting_on_a_crash():
    """For waits that do not poll, like `Client.wait`."""
    is_over = threading.Event()

    def watch():
        while not is_over.wait(_LOOK_S):
            if any(daemon.has_crashed() for daemon in list(watched)):
                signal.pthread_kill(threading.main_thread().ident, _INTERRUPTION)

    signal.signal(_INTERRUPTION, lambda *_: is_over.is_set() or check())
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def logs_in(home):
    """Those of a personal cluster's daemons, and of runners."""
    return {str(path): _tail(path) for pattern in _LOGS_IN_A_HOME for path in home.glob(pattern)}


def _ends_with_traceback(text):
    """Rather than having one among its other lines, which start with the time."""
    _, found, rest = text.rpartition("Traceback (most recent call last)")
    return bool(found) and not any(line[:4].isdigit() for line in rest.splitlines())


def _tail(path, start=0):
    try:
        with path.open("rb") as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - _SHOWN_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _unread(pipe):
    with contextlib.suppress(OSError, ValueError):
        os.set_blocking(pipe.fileno(), False)
        return os.read(pipe.fileno(), 1 << 16).decode(errors="replace")
    return ""
