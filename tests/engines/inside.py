"""A kind of pool that runs inside a lab, as the server would run it, and is called from a test."""

import pickle
import subprocess
import sys
import uuid

from rota.model.cluster.pools import Phase, PoolSpec
from rota.pools.contract import Order, Place

from support.clusters import ROTA, until

_SERVE = """
import importlib, os, pickle, sys, msgspec, rota

place, options, before = pickle.load(sys.stdin.buffer)
os.mkdir(place.directory, 0o700)
module = kinds.module_of(place.spec.kind)
kind = module.Kind(place, msgspec.convert(options, module.Options))
exec(before)
while sys.stdin.buffer.peek():
    method, arguments = pickle.load(sys.stdin.buffer)
    try:
        reply = getattr(kind, method)(*arguments)
    except rota.RotaError as error:
        reply = error
    assert "ray" not in sys.modules
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.flush()
"""
TOKEN = "a-token-for-one-use"


class Inside:
    """Its machines run shell code in place of rota, unless `rota` says otherwise. `before` is Python for it to run."""

    def __init__(self, lab, spec=None, *, prefix=None, before="", **options):
        self.prefix = prefix or f"rota-{uuid.uuid4().hex[:8]}-"
        settings = {"rota": "sh -c"} | lab.settings | options
        spec = PoolSpec("pool", settings.pop("kind"), **{"cpus": settings.pop("cpus")} | (spec or {}))
        place = Place(spec, self.prefix, lab.directory / uuid.uuid4().hex, tuple(ROTA))
        self._process = subprocess.Popen(
            [*lab.prefix, sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._send((place, settings, before))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def call(self, method, *arguments):
        self._send((method, arguments))
        if isinstance(reply := pickle.load(self._process.stdout), Exception):
            raise reply
        return reply

    def launch(self, *arguments, number=1, token=TOKEN):
        self.call("launch", Order(name := f"{self.prefix}{number}", token, arguments))
        return name

    def sighting(self, phase=Phase.RUNNING, saying=""):
        """Waits for a machine in this phase."""
        return until(
            lambda: next((m for m in self.call("list") if m.phase == phase and saying in m.message), None), 60
        )

    def clear(self):
        """Ends every machine, and returns their last words."""
        for machine in (machines := self.call("list")):
            self.call("terminate", machine)
        until(lambda: not self.call("list"))
        return "".join(self.call("last_words", machine.name) for machine in machines)

    def _send(self, message):
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
