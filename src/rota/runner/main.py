"""A runner's process. It starts before it has a slot, so that a new job need not wait for Python."""

import contextlib
import os
import select
import signal
import socket
import sys
from pathlib import Path

from rota.runner.directory import Directory
from rota.runner.link import Link
from rota.runner.slot import Slot
from rota.wire.slots import Open, Order


def main() -> None:
    directory, listener = Directory(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    _reset_signals()
    link = Link(listener)
    orders: list[Order] = []
    while not orders:
        orders = link.receive(select.select(link.descriptors, [], [])[0])
        if link.alone_since:
            return
    opened = orders[0]
    assert isinstance(opened, Open)
    slot = Slot(opened, directory, directory.read_place(), link)
    os.umask(opened.work.umask)
    with contextlib.suppress(PermissionError):  # it is nicer than that already
        if opened.work.nice:
            os.setpriority(os.PRIO_PROCESS, 0, opened.work.nice)
    for order in orders:
        slot.obey(order)
    slot.serve()
    directory.closed.touch()
    os._exit(0)  # the slot is free only now, so the interpreter's tidying up is skipped


def _reset_signals() -> None:
    """Tasks must not inherit what `nohup` or a shell's `&` did to whoever started the cluster."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
