"""A real pseudo-terminal with a program on it, and what its screen shows."""

import contextlib
import fcntl
import os
import select
import termios

import pyte

from support.clusters import ROTA, until


class Terminal:
    def __init__(self, cluster, *args, size=(24, 80), program=ROTA, before=None, **options):
        self.near, self.far = os.openpty()
        termios.tcsetwinsize(self.near, size)
        if before:
            before(self.far)
        self.modes_before, self.raw = self.modes, b""
        self.screen = pyte.Screen(size[1], size[0])
        self._stream = pyte.ByteStream(self.screen)
        self.process = cluster.spawn(
            *args,
            program=program,
            env={"TERM": "vt100", "SHELL": "/bin/sh", "PS1": "ready> "},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.far) | options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.near)
        os.close(self.far)

    @property
    def modes(self):
        return termios.tcgetattr(self.near)

    @property
    def text(self):
        self.read()
        return "\n".join(line.rstrip() for line in self.screen.display)

    def read(self):
        with contextlib.suppress(OSError):
            while select.select([self.near], [], [], 0)[0] and (data := os.read(self.near, 1 << 16)):
                self.raw += data
                self._stream.feed(data)

    def shows(self, words):
        try:
            until(lambda: words in self.text or "Traceback" in self.text)
            assert words in self.text
        except AssertionError:
            raise AssertionError(f"{words!r} is not on the screen:\n{self.text}") from None
        return self

    def type(self, keys):
        os.write(self.near, keys.encode())
        return self

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        termios.tcsetwinsize(self.near, (rows, columns))

    def exit_status(self):
        until(lambda: self.read() or self.process.poll() is not None)
        self.read()
        return self.process.returncode
