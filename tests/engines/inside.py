"""A kind of pool that runs inside a lab, as the server would run it, and is called from a test."""

import os
import sys
import uuid

import msgspec

import rota
from rota.model.cluster.pools import Phase, PoolSpec
from rota.pools import kinds
from rota.pools.contract import Order, Place

from support.clusters import ROTA, until

TOKEN = "a-token-for-one-use"
_there = {}  # in the lab's process: the kind, and the other names that `before` sees


class Inside:
    """Its machines run shell code in place of rota, unless `rota` says otherwise. `before` is Python for it to run."""

    def __init__(self, lab, spec=None, *, prefix=None, before="", **options):
        self.prefix = prefix or f"rota-{uuid.uuid4().hex[:8]}-"
        settings = {"rota": "sh -c"} | lab.settings | options
        spec = PoolSpec("pool", settings.pop("kind"), **{"cpus": settings.pop("cpus")} | (spec or {}))
        place = Place(spec, self.prefix, lab.directory / uuid.uuid4().hex, tuple(ROTA))
        self._process = lab.python.fork(__name__, *lab.libraries)
        self._process.call(_make, place, settings, before)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.__exit__()

    def call(self, method, *arguments):
        return self._process.call(_call, method, arguments)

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


def _make(place, options, before):
    os.mkdir(place.directory, 0o700)
    module = kinds.module_of(place.spec.kind)
    kind = module.Kind(place, msgspec.convert(options, module.Options))
    _there.update(os=os, rota=rota, module=module, kind=kind)
    exec(before, _there)


def _call(method, arguments):
    try:
        return getattr(_there["kind"], method)(*arguments)
    finally:
        assert "ray" not in sys.modules
