"""The kind `ec2` without a server: it runs in the clouds' box, and is called from a test."""

import contextlib
import functools
import pickle
import subprocess
import sys
import uuid

import pytest

from rota.errors import from_code
from rota.host.home import Home
from rota.model.cluster.clouds import InstanceType, Shape
from rota.pools import kinds
from rota.pools.contract import Boot, LaunchRefusedError, Order, Place
from rota.server.net.tls_port import _own_certificate

from engines import ec2

LARGE = InstanceType("m5.large", price=0.1)
IMAGE = ec2.CLOUDS["east"]["images"][0]
_SERVE = """
import pickle, sys
from rota.errors import RotaError
from rota.pools import kinds

engines = {}
while sys.stdin.buffer.peek():
    key, place, before, method, arguments = pickle.load(sys.stdin.buffer)
    if key not in engines:
        kind = engines[key] = kinds.engine(place)
        exec(before)
    try:
        reply = getattr(engines[key], method)(*arguments), None
    except RotaError as error:
        reply = None, (error.code, str(error), getattr(error, "blame", None))
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.flush()
"""


class Pool:
    """Its calls run in the box. `before` is Python to run there, which sees `kind`."""

    def __init__(self, lab, process, certificate, before="", **settings):
        self.prefix = f"rota-{uuid.uuid4().hex[:10]}-"
        self._place = Place(kinds.parse("sky", lab.settings | settings), self.prefix, lab.directory, ())
        self._lab, self._process, self.certificate, self._before = lab, process, certificate, before

    def call(self, method, *arguments):
        pickle.dump((self.prefix, self._place, self._before, method, arguments), self._process.stdin)
        self._process.stdin.flush()
        result, error = pickle.load(self._process.stdout)
        if error:
            code, message, against = error
            raise LaunchRefusedError(message, against) if against else from_code(code, message, None)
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


@contextlib.contextmanager
def driving(lab):
    """Gives a maker of pools, which share one process."""
    certificate = new_certificate(lab)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*lab.prefix, sys.executable, "-c", _SERVE], **pipes) as process:
        yield functools.partial(Pool, lab, process, certificate)


def new_certificate(lab):
    (home := lab.directory / uuid.uuid4().hex).mkdir()
    (certificate := _own_certificate(Home.locate(home))).chmod(0o644)
    return certificate
