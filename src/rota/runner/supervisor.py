"""The process that stays root above a runner which becomes a user.

That user can kill or stop the runner, but not its supervisor, which is a subreaper too. Once the runner has
ended or stopped, the supervisor kills whatever is left, and it alone says that the slot closed in good order.
It opens no path of the user's and hears nothing from below but exit statuses. The agent hands it a lock
that it holds for life, and ends the slot by sending it SIGTERM.
"""

import contextlib
import importlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from rota.host.environments import building, store
from rota.model.jobs.environment import SLOT_MARKER
from rota.runner import environments
from rota.runner.limits import privileges
from rota.runner.limits.cgroups import Cgroups
from rota.runner.limits.process_tree import become_subreaper, children
from rota.runner.reports.link import Link
from rota.runner.slot_directory import Directory, SlotConfig
from rota.wire.slots import Open

_AWAITED = {signal.SIGCHLD, signal.SIGTERM}
_LOOK_AGAIN_S = 0.05
# What a runner imports on demand. It is loaded first, as the account may be unable to read rota's files.
_LAZY = (
    "rota.runner.calls",
    "rota.runner.files.command_files",
    "rota.runner.files.directory_sync",
    "rota.runner.files.python_site",
    "rota.runner.removal",
    "rota.runner.setup_role.forked_slot",
    "rota.runner.task_setup.script_file",
)


def preload() -> None:
    for name in _LAZY:
        importlib.import_module(name)


def supervise(
    opened: Open, directory: Directory, config: SlotConfig, link: Link, lock: int, serve: Callable[[], None]
) -> NoReturn:
    """Run `serve` in a child, and beside it the build of the job's packages."""
    become_subreaper()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    preload()
    runner = _fork(serve, lock)
    link.close()
    builder = _fork(lambda: _build(opened, config), lock) if opened.spec.packages else None
    status = _outlive(runner, builder, directory)
    if status < 0:
        sys.exit(f"it was killed by signal {-status}")
    if status == 0:
        directory.closed.touch()
    os._exit(status)


def _fork(work: Callable[[], None], lock: int) -> int:
    if pid := os.fork():
        return pid
    try:
        os.close(lock)
        os.setsid()  # job control reaches any process of a session, root's too
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _outlive(runner: int, builder: int | None, directory: Directory) -> int:
    """Returns how the runner ended, once no descendant is left."""
    result = 0
    must_end = False
    with contextlib.suppress(ChildProcessError):
        while True:
            if signal.sigwait(_AWAITED) == signal.SIGTERM:
                must_end = True
            for pid, status in _changed_children():
                if os.WIFSTOPPED(status):
                    if pid == runner:  # it would enforce no limit and obey no order
                        must_end = True
                elif pid == runner:
                    runner = 0
                    result = os.waitstatus_to_exitcode(status)
                    must_end = True
                elif pid == builder:
                    builder = None
                    directory.environment.touch()  # the agent holds the tasks back until then
            if must_end:
                # Only its own children, whose pids cannot pass to strangers. Theirs are its own in turn.
                for pid in children(os.getpid()):
                    os.kill(pid, signal.SIGKILL)
    return result


def _changed_children() -> Iterator[tuple[int, int]]:
    """The pid and status of each that has ended or stopped. Raises ChildProcessError once there is no child."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
        if not pid:
            return
        yield pid, status


def _build(opened: Open, config: SlotConfig) -> None:
    """Building runs code of the user's choice, so it gets the account and the limits of a task."""
    account = config.account
    assert account
    for cgroup_file in Cgroups(config.cgroups).open_for_joining():
        os.write(cgroup_file, b"0")
        os.close(cgroup_file)
    uv = building.locate_uv()
    privileges.drop(account.uid, account.gid, account.groups)
    os.umask(0o077)
    root = Path(account.environments)
    os.environ.update({name: config.env[name] for name in ("HOME", "USER", "LOGNAME")})
    os.environ.update(PATH=account.path, TMPDIR=config.scratch, ROTA_UV=uv or "")
    if not os.access(config.env["HOME"], os.W_OK):
        os.environ.update(XDG_CACHE_HOME=str(root / "cache"), XDG_DATA_HOME=str(root / "data"))
    assert opened.spec.packages
    while not all(Path(config.blobs, blob).exists() for blob in opened.spec.packages.blobs):
        time.sleep(_LOOK_AGAIN_S)  # the agent is fetching them
    link = Directory(Path(config.spool)).environment
    environments.provide(root, opened.spec, config.env[SLOT_MARKER], link, config.blobs)
    store.sweep(root, store.UNUSED_S)
