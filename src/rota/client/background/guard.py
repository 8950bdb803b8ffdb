"""A child process that acts when its parent has gone, even by SIGKILL. It sees that as the end of a pipe."""

import contextlib
import os
import signal
from collections.abc import Callable

_IGNORED = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGTTOU


class Guard:
    def __init__(self, watch: Callable[[int], None]) -> None:
        """Forks. The child runs `watch` on the pipe's other end, and then exits."""
        reader, self.writer = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(self.writer)
                for number in _IGNORED:
                    signal.signal(number, signal.SIG_IGN)
                watch(reader)
            finally:
                os._exit(0)
        os.close(reader)

    def dismiss(self) -> None:
        """Before `writer` is closed, or the child acts."""
        with contextlib.suppress(ChildProcessError, ProcessLookupError):  # SIGCHLD may be ignored
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
