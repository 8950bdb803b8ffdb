"""A kind of cloud without a server: it runs in the clouds' box, and is called from a test."""

import uuid

import pytest

from rota.errors import RotaError
from rota.host.home import Home
from rota.model.cluster.clouds import InstanceType, Shape
from rota.pools import kinds
from rota.pools.contract import Boot, LaunchRefusedError, Order, Place
from rota.server.net.tls_port import _own_certificate

from engines import ec2

LARGE = InstanceType("m5.large", price=0.1)
IMAGE = ec2.CLOUDS["east"]["images"][0]
_kinds = {}  # in the lab's process, by prefix


class Pool:
    """Its calls run in the box. `before` is Python to run there, which sees `kind`."""

    def __init__(self, lab, before="", **settings):
        self.prefix = f"rota-{uuid.uuid4().hex[:10]}-"
        self.certificate = new_certificate(lab)
        self._lab = lab
        settings = {key: value for key, value in (lab.settings | settings).items() if value is not None}
        self._place = Place(kinds.parse("cloud", settings), self.prefix, lab.directory, ())
        self._before = before

    def call(self, method, *arguments):
        result, error = self._lab.python.call(_call, self._place, self._before, method, arguments)
        if error:
            kind, message, against = error
            raise kind(message, against)
        return result

    def launch(self, number=1, secret="sesame", endpoints=("127.0.0.1:1",), type=LARGE, image=IMAGE, **shape):
        boot = Boot(Shape(type, image, **shape), "ada", 1 << 30, endpoints, self.certificate, secret)
        self.call("launch", Order(f"{self.prefix}{number}", f"rota-join-{secret}", ("agent", "-"), boot))
        return self._lab.instances(ended=True)[-1]

    def refusal(self, **shape):
        with pytest.raises(LaunchRefusedError) as raised:
            self.launch(**shape)
        assert not self._lab.instances()
        return raised.value.blame, raised.value.message


def _call(place, before, method, arguments):
    if place.prefix not in _kinds:
        _kinds[place.prefix] = kinds.engine(place)
        exec(before, {"kind": _kinds[place.prefix]})
    try:
        return getattr(_kinds[place.prefix], method)(*arguments), None
    except RotaError as error:
        return None, (type(error), str(error), getattr(error, "blame", None))


def new_certificate(lab):
    (home := lab.directory / uuid.uuid4().hex).mkdir()
    (certificate := _own_certificate(Home.locate(home))).chmod(0o644)
    return certificate
