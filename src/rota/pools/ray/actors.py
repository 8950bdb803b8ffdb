"""Machines that are shares of a Ray cluster.

Each is a detached, named actor that holds the resources while an agent runs: see `ray_holder`. Ray is large, slow
to connect, unpickles what it is sent, and ends its process when it loses the cluster. So it is loaded only in
`ray_driver`, a child that is started at the first call and again after any failure.
"""

import os
import select
import subprocess
import sys
from importlib.util import find_spec
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rota.errors import RefusedError, UnreachableError, from_code
from rota.model.cluster.pools import Sighting
from rota.pools import programs, setup_lines
from rota.pools.contract import TIMEOUT_S, Order, Place


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    address: Annotated[str, Meta(min_length=1)] | None = None
    resources: dict[str, Annotated[float, Meta(gt=0)]] = {}
    setup: tuple[str, ...] = ()
    rota: programs.Program | None = None  # on Ray's nodes

    def __post_init__(self) -> None:
        programs.words(self.rota or "rota")


class Kind:
    def __init__(self, place: Place, options: Options) -> None:
        self._place, self._options = place, options
        self._log = place.directory / "ray.log"
        self._driver: subprocess.Popen[bytes] | None = None

    def launch(self, order: Order) -> None:
        spec, options = self._place.spec, self._options
        needs = {"num_cpus": spec.cpus, "num_gpus": spec.gpus, "memory": spec.memory_bytes}
        agent = [*programs.words(options.rota or self._place.rota), *order.arguments]
        argv = setup_lines.before(options.setup, agent, "bash")
        node_request = {"argv": argv, "token": order.token, "lifetime_s": spec.lifetime_s}
        self._ask("launch", order.name, needs | {"resources": options.resources}, node_request)

    def list(self) -> list[Sighting]:
        spec = self._place.spec
        needs = {"CPU": spec.cpus, "GPU": spec.gpus, "memory": spec.memory_bytes} | self._options.resources
        needs = {name: amount for name, amount in needs.items() if amount}
        return msgspec.convert(self._ask("list", self._place.prefix, needs), list[Sighting])

    def terminate(self, machine: Sighting) -> None:
        self._ask("terminate", machine.name)

    def last_words(self, name: str) -> str:
        return str(self._ask("last_words", name))

    def close(self) -> None:
        """The machines run on."""
        driver, self._driver = self._driver, None
        if driver:
            with driver:
                driver.kill()

    def _ask(self, *request: Any) -> Any:
        if not self._driver or self._driver.poll() is not None:
            self.close()
            self._driver = self._start()
        requests, replies = self._driver.stdin, self._driver.stdout
        assert requests and replies
        try:
            os.write(requests.fileno(), msgspec.json.encode(request) + b"\n")
            if not select.select([replies], [], [], TIMEOUT_S)[0]:
                self.close()
                raise UnreachableError(f"no answer from Ray in {TIMEOUT_S} s", f"see {self._log}")
            reply = msgspec.json.decode(replies.readline())
        except (OSError, ValueError):
            self.close()
            raise UnreachableError("the connection to Ray was lost", f"see {self._log}") from None
        if reply.get("broken"):
            self.close()
        if "error" in reply:
            raise from_code(*reply["error"])
        return reply["result"]

    def _start(self) -> subprocess.Popen[bytes]:
        if not find_spec("ray"):
            raise RefusedError(
                "Ray is not installed", "pip install 'rota[ray]', with the cluster's version of Ray"
            )
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path)),
            "RAY_ADDRESS": self._options.address or os.environ.get("RAY_ADDRESS") or "auto",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or, under `uv run`, Ray uploads the working directory
        }
        try:
            with self._log.open("wb") as log:
                return subprocess.Popen(
                    [sys.executable, "-P", "-m", "rota.pools.ray.ray_driver"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd="/",  # Ray puts this on its workers' path
                    env=env,
                    start_new_session=True,
                )
        except OSError as error:
            raise RefusedError(f"cannot start a driver for Ray: {error}") from None
