"""What the labs of Slurm, Grid Engine and HTCondor have in common, and a way to call a kind inside one."""

import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path

import msgspec

from rota.model.cluster.pools import Phase, PoolSpec
from rota.pools.contract import Order, Place

from engines.box import UIDS, Box
from engines.lab_python import LabPython
from support.clusters import until


class BatchLab:
    """One host with two CPUs, which is also where tester submits. A subclass has `_start`, and `_SHOW_ALL`."""

    _SPOOLS = ()  # outside the box's directory

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.box = stack.enter_context(Box("cluster"))
            self.directory = self.box.home()
            self._start()
            self.prefix = self.box.enter()
            self.python = stack.enter_context(LabPython.start(self.prefix))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @contextlib.contextmanager
    def driving(self, module):
        """Gives a maker of `Driven` kinds, and leaves the queue empty."""
        yield functools.partial(Driven, self, module)
        until(lambda: not [self.kill(name) for name in self.queue()])  # a submission may arrive late

    def seen_by_others(self):
        return self.box.shell(self._SHOW_ALL, "other", check=False) + self.box.seen_by_others(*self._SPOOLS)


@contextlib.contextmanager
def replaced(path, text):
    """For a while, the file holds this."""

    def put(content):
        (new := path.with_suffix(".new")).write_text(content)
        new.chmod(0o644)
        new.replace(path)

    before = path.read_text()
    put(text)
    try:
        yield
    finally:
        put(before)


class Driven:
    """A kind whose every call runs in a new process of tester's, as after a restart of the server.

    Its machines run `code` in a shell, where a real one runs rota.
    """

    def __init__(self, lab, module, code="exec sleep 600", *, folder="pool", env=None, **settings):
        self._lab, self._env = lab, env or {}
        top = Path(tempfile.mkdtemp(dir=lab.directory))
        self.directory = top / folder
        self.directory.mkdir()
        for path in (top, self.directory):
            path.chmod(0o755)
            os.chown(path, UIDS["tester"], UIDS["tester"])
        prefix = f"rota-{os.urandom(4).hex()}-a-name-too-long-for-any-column-of-a-table-"
        self.name, self.token = prefix + "1", "token-" + os.urandom(8).hex()
        settings = lab.settings | settings
        spec = {
            key: settings.pop(key)
            for key in PoolSpec.__struct_fields__
            if key in settings and key != "options"
        }
        place = Place(PoolSpec("pool", **spec), prefix, self.directory, ("/bin/sh", "-c", code, "rota"))
        self._kind = module.Kind(place, msgspec.convert(settings, module.Options))

    def launch(self, *arguments):
        self.call("launch", Order(self.name, self.token, arguments))
        return self

    def seen(self, phase, words=""):
        """The machine, once it is in this phase and its message has these words."""
        return until(lambda: [m for m in self.call("list") if m.phase is phase and words in m.message])[0]

    def running(self):
        """The machine, once its script has printed something."""
        log = self.directory / self.name / "log"
        until(lambda: log.exists() and log.read_text())
        return self.seen(Phase.RUNNING)

    def last_words(self):
        """What it printed, or else what the engine says of its end."""
        until(lambda: all(machine.gone for machine in self.call("list")))
        said = "".join(machine.message for machine in self.call("list"))
        return self.call("last_words", self.name) or said

    def call(self, method, *arguments):
        with self._lab.python.fork(__name__, type(self._kind).__module__) as process:
            return process.call(_call_with, self._env, getattr(self._kind, method), arguments)


def _call_with(env, method, arguments):
    os.environ.update(env)
    time.tzset()
    return method(*arguments)
