"""The real server, on a thread of the test's own process, where a breakpoint or a monkeypatch reaches it.

An agent cannot run like this. It moves its process between cgroups, changes its limits, and hands its
environment on to runners.
"""

import contextlib
import gc
import io
import logging
import signal
import threading
from concurrent.futures import Future
from unittest import mock

import uvloop

from rota.host import locks
from rota.host.home import Home
from rota.host.launch import LOG_FORMAT

_LOGGERS = ("rota.server", "rota.jobs", "rota.store", "uvicorn")


class _Loop(uvloop.Loop):
    """Only the main thread may handle signals, so this keeps the handlers for `ServerThread` to call."""

    def __init__(self):
        self.signal_handlers = {}
        threading.current_thread().loop = self

    def add_signal_handler(self, number, handler, *args):
        self.signal_handlers[number] = lambda: handler(*args)


class ServerThread(threading.Thread):
    def __init__(self, home):
        super().__init__(name="rota server", daemon=True)
        self._home = Home.locate(home)
        self._ready = Future()
        self.log = io.StringIO()

    def start(self):
        """Returns once it serves."""
        thresholds = gc.get_threshold()
        with mock.patch.object(uvloop, "Loop", _Loop):
            super().start()
            self._ready.result()
        gc.set_threshold(*thresholds)

    def stop(self):
        with contextlib.suppress(RuntimeError):  # it has stopped already
            self.loop.call_soon_threadsafe(self.loop.signal_handlers[signal.SIGTERM])
        self.join()

    def run(self):
        try:
            with self._logging():
                self._serve()
        except BaseException as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)

    def _serve(self):
        from rota.server import settings
        from rota.server.event_loop import serve
        from rota.store.db.sqlite import Sqlite
        from rota.store.store import Store

        home = self._home
        home.create()
        lock = locks.acquire(home.server_lock, "another server", personal=False)
        went_down = False
        try:
            store = Store(Sqlite(home.database), home.blobs)
            chosen = settings.load(home.settings)
            went_down = serve(home, store, chosen, lock, None, None, self._ready.set_result, None)
        finally:
            lock.release("down" if went_down else "exit")

    @contextlib.contextmanager
    def _logging(self):
        """Apart from what the test itself logs, which it may be looking at."""
        handler = logging.StreamHandler(self.log)
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        handler.addFilter(lambda record: record.thread == self.ident)
        with contextlib.ExitStack() as stack:
            for logger in map(logging.getLogger, _LOGGERS):
                logger.setLevel(logging.INFO)
                logger.propagate = False
                logger.addHandler(handler)
                stack.callback(logger.removeHandler, handler)
            yield
