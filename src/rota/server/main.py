"""Starting a server: the lock, the settings and the agent first, and the slow imports after them."""

import gc
import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from rota.errors import RotaError
from rota.host import locks, restrictions, systemd, this_node, time_scale
from rota.host.home import Home, allocation, unusable
from rota.host.launch import start_logging
from rota.model.version import UNSTATED_PROTOCOL
from rota.server import settings
from rota.server.net.tls_port import Options, TlsPort
from rota.server.ops import server_log
from rota.server.personal import LocalAgent
from rota.wire.api import Problem


def run(options: Options | None, on_listening: Callable[[str], None]) -> None:
    """Serve in the foreground, until a signal or `rota down`. `on_listening` gets a token for agents."""
    home = this_node.daemon_home()
    start_logging()

    def ready(join_token: str | None) -> None:
        logging.getLogger(__name__).info("serving; any account here reaches it with ROTA_HOME=%s", home.path)
        if join_token:
            on_listening(join_token)

    _run(home, None, None, ready, options)


def main() -> None:
    """A personal server. Its standard output closes when it is ready, or says why it cannot start.

    With a lifeline, its client's pid, the cluster is private and ends with that client.
    """
    home = Home.locate(sys.argv[1])
    cpus = int(sys.argv[2])
    lifeline = int(sys.argv[3])
    if os.fork():  # so that it is no child of the client, which would have to reap it
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if not lifeline:  # a private cluster is part of its client
        restrictions.shed()
        systemd.leave_login()
    start_logging()
    try:
        _run(home, LocalAgent(home, cpus or None), lifeline or None, _close_stdout)
    except (RotaError, OSError) as error:
        logging.getLogger(__name__).error("%s", error, exc_info=isinstance(error, OSError))
        if isinstance(error, OSError):  # the log may be on the disk that is full
            error = unusable(f"the server cannot use {error.filename or home.path}", error)
        os.write(1, msgspec.json.encode(Problem.of(error)))
        sys.exit(1)
    os._exit(0)  # whoever waits for the lock need not wait for the interpreter to tidy up


def _close_stdout(join_token: str | None) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _stand_by(why: str) -> None:
    """What this process knows may be out of date by now, so it begins again as a new one."""
    logging.getLogger(__name__).error("%s; starting again", why)
    os.execv(sys.executable, sys.orig_argv)


def _leave(why: str) -> None:
    logging.getLogger(__name__).error("%s", why)
    os._exit(1)


def _run(
    home: Home,
    agent: LocalAgent | None,
    lifeline: int | None,
    ready: Callable[[str | None], None],
    options: Options | None = None,
) -> None:
    restrictions.limit_descriptors()  # each node and each client takes one
    time_scale.factor()  # a bad one is refused now, and not in the middle of a loop
    home.create()
    chosen = settings.load(home.settings)
    server_log.use(server_log.open_handler(chosen, home, personal=agent is not None), chosen)
    predecessor = locks.last_holder(home.server_lock)
    lock = locks.acquire(home.server_lock, "another server", personal=agent is not None)
    signal.signal(signal.SIGHUP, lambda *_: None)  # until it can reload; tasks would inherit SIG_IGN
    gc.disable()  # nothing that the imports make is garbage, and looking takes a fifth of their time
    # A server that a person started may take over from a personal one, whose agent is still there.
    (agent or LocalAgent(home, None)).replace_if_due()
    if agent:
        agent.keep_running()
        lock.describe(allocation=allocation(), lifetime=None if lifeline else systemd.lifetime())
    from rota.server.event_loop import serve
    from rota.server.ops import databases, state_files
    from rota.store.db.ids import IdFile
    from rota.store.store import Store

    if predecessor and predecessor.protocol == UNSTATED_PROTOCOL:  # which kept no such file
        IdFile(home.path).create()
    try:
        on_loss = _leave if agent else _stand_by
        database = databases.take(home, chosen, personal=agent is not None, on_loss=on_loss)
        if chosen.storage:
            state_files.share(home, Path(chosen.storage))
        tls_port = None
        if options:
            tls_port = TlsPort(home, replace(options, advertise=options.advertise or chosen.advertise))
        went_down = serve(home, Store(database, home.blobs), chosen, lock, agent, lifeline, ready, tls_port)
    except RotaError:
        if agent:
            agent.stop()
        lock.mark_ended("down")
        raise
    if went_down and agent:
        agent.stop()
    if went_down and lifeline:
        shutil.rmtree(home.path, ignore_errors=True)
    lock.mark_ended("down" if went_down else "exit")
