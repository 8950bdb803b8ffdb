"""Taking back what a slot had: its processes, its cgroups and its files. All of this blocks."""

import contextlib
import fcntl
import os
import signal
import time
from pathlib import Path

from rota.agent.slots import user_directories
from rota.model.jobs.environment import SLOT_MARKER
from rota.runner import faults
from rota.runner.limits.cgroups import Cgroups
from rota.runner.removal import remove_tree
from rota.runner.slot_directory import Directory, SlotConfig

_SWEEP_S = 10  # its user could go on starting marked processes from outside the slot


def clear(directory: Directory, config: SlotConfig | None, is_building: bool = False) -> None:
    """End every process that a runner left, and remove its cgroups and scratch directory."""
    account = config and config.account
    if config:
        Cgroups(config.cgroups).destroy()
    _end_supervisor(directory)
    has_own_build = is_building and not account  # of packages. It is the agent's child, and not the runner's
    if has_own_build or not directory.closed.exists():
        _kill_marked(directory.path.name, account.uid if account else os.getuid())
    if config and account:
        user_directories.remove_as(account, Path(config.scratch))
    elif config:
        _remove(config.scratch)


def remove(directory: Directory, config: SlotConfig | None) -> None:
    """Remove the rest, once the server has it all."""
    if config and config.account:
        user_directories.remove_as(config.account, Path(config.spool))
    _remove(directory.path)


def _remove(path: str | Path) -> None:
    remove_tree(path)
    if os.path.lexists(path):
        faults.check_descriptors()  # raises if that is the cause, so that the caller tries again
        remove_tree(path)


def _end_supervisor(directory: Directory) -> None:
    """The pid in its lock is good for as long as the lock is held."""
    with contextlib.suppress(FileNotFoundError), directory.supervisor.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            with contextlib.suppress(ProcessLookupError, ValueError):
                pid = int(lock.read())
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)  # a stopped one would never hear it
            fcntl.flock(lock, fcntl.LOCK_SH)


def _kill_marked(marker: str, uid: int) -> None:
    """Anybody can set a variable, so the marker counts only in processes of the slot's account."""
    import psutil

    deadline = time.monotonic() + _SWEEP_S
    while time.monotonic() < deadline:
        marked = [
            process
            for process in psutil.process_iter(["environ", "uids"])
            if (process.info["environ"] or {}).get(SLOT_MARKER) == marker and process.info["uids"].real == uid
        ]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.suspend()  # so that it forks no child that the listing misses
                for doomed in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.Error):
                        if doomed.uids().real == uid or not uid:  # root's own tasks may change accounts
                            doomed.send_signal(signal.SIGKILL)
        time.sleep(0.01)
