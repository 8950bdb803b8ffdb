"""A site whose three programs start agents as processes of this machine, which reach the server on loopback."""

import contextlib
import functools
import os
import shutil
import signal
import tempfile
from pathlib import Path

from engines.lab_python import LabPython

_PROGRAMS = {
    "launch": """
        [ "$1" != --over-quota ] || { echo "over quota" >&2; exit 1; }
        (umask 077; cat > "$1.sh")
        setsid sh "$1.sh" &
        echo $! > "$1.new"; mv "$1.new" "$1.pid"
    """,
    "list": """
        for file in "$1"*.pid; do
            if grep -qs '^State:.[^Z]' "/proc/$(cat "$file" 2> /dev/null)/status"; then echo "${file%.pid} running"; fi
        done
    """,
    "terminate": 'kill "$(cat "$1.pid")" 2> /dev/null || true',
}


def unavailable():
    return None


class Lab:
    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="site-"))
        (state := self.directory / "state").mkdir()
        self._state, self.prefix = state, ["env", "-C", str(self.directory)]
        for name, code in _PROGRAMS.items():
            (state / name).write_text(f"#!/bin/sh\ncd {state}\n[ ! -e down ] || exit 1\n{code}\n")
            (state / name).chmod(0o700)
        self.settings = {"kind": "command"} | {name: str(state / name) for name in _PROGRAMS}
        self.refused = {"launch": f"{state}/launch --over-quota"}, "over quota"
        self._stack = contextlib.ExitStack()
        return self

    def __exit__(self, *_):
        for name in self.queue():
            self.kill(name)
        self._stack.close()
        shutil.rmtree(self.directory, ignore_errors=True)

    @functools.cached_property
    def python(self):
        return self._stack.enter_context(LabPython.start(self.prefix))

    def queue(self):
        return [path.stem for path in self._state.glob("*.pid") if self._read(path.stem, "cmdline")]

    def kill(self, name):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int((self._state / f"{name}.pid").read_text()), signal.SIGTERM)

    def seen_by_others(self):
        return "".join(self._read(name, "cmdline") for name in self.queue())

    @contextlib.contextmanager
    def unreachable(self):
        (self._state / "down").touch()
        try:
            yield
        finally:
            (self._state / "down").unlink()

    def _read(self, name, what):
        try:
            return Path(f"/proc/{int((self._state / f'{name}.pid').read_text())}/{what}").read_text()
        except OSError:
            return ""
