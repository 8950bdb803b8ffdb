"""The process that talks to Ray for one pool: a line of JSON in, a line out, until its input ends.

It needs nothing but Ray's core. Without the dashboard Ray does not say whether an actor has started, so each
holder keeps a note in Ray's key-value store.
"""

import contextlib
import inspect
import json
import os
import socket
import sys
import time
import traceback
from typing import Any

import msgspec
import ray
from ray._private import state
from ray._private.services import canonicalize_bootstrap_address
from ray.experimental import internal_kv

from rota.errors import RefusedError, RotaError, UnreachableError
from rota.model.cluster.pools import Phase, Sighting
from rota.model.units import format_size
from rota.pools.ray import ray_holder, ray_watchdog
from rota.pools.ray.ray_holder import NAMESPACE

_ANSWER_S = 5


class Driver:
    def __init__(self) -> None:
        self.address = ""  # once it has connected
        self._handles: dict[str, Any] = {}  # only through one does Ray say why an actor died

    def connect(self) -> None:
        """Ray would retry for minutes, so the port is tried first, before every request."""
        address = self.address or _locate()
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _ANSWER_S).close()
        except (OSError, ValueError, OverflowError) as error:
            raise RefusedError(f"cannot reach Ray at {address}: {error}") from None
        if not self.address:
            ray.init(address=address, namespace=NAMESPACE, log_to_driver=False)
            ray.cloudpickle.register_pickle_by_value(ray_holder)  # Ray's own Python may lack rota
            self._holder = ray.remote(ray_holder.Holder)
            self.address = address

    def launch(self, name: str, needs: dict[str, Any], node_request: dict[str, Any]) -> None:
        try:
            holder = self._holder.options(name=name, lifetime="detached", max_restarts=0, **needs)
        except (ValueError, TypeError) as error:
            raise RefusedError(str(error)) from None
        try:
            self._handles[name] = handle = holder.remote(name, inspect.getsource(ray_watchdog), node_request)
        except ValueError as error:  # a name in use, or amounts that Ray checks only now
            raise (UnreachableError if self._find(name) else RefusedError)(str(error)) from None
        # Until Ray has the whole request, even a detached actor would end with this process.
        while state.actors(handle._actor_id.hex()).get("State") == "DEPENDENCIES_UNREADY":
            time.sleep(0.01)

    def list(self, prefix: str, needs: dict[str, float]) -> list[Sighting]:
        found, waiting = [], ""
        for name in ray.util.list_named_actors():
            if name.startswith(prefix) and (handle := self._handles.get(name) or self._find(name)):
                actor = handle._actor_id.hex()
                if note := _note(name):
                    found.append(Sighting(name, actor, Phase.RUNNING, ends_at=note["ends_at"]))
                else:
                    waiting = waiting or _why_waiting(needs)
                    found.append(Sighting(name, actor, Phase.QUEUED, waiting))
        return found

    def terminate(self, name: str) -> None:
        if handle := self._find(name):
            ray.kill(handle)
        self._handles.pop(name, None)  # why it died is no news

    def last_words(self, name: str) -> str:
        note, handle, cause = _note(name), self._handles.pop(name, None), ""
        if handle and not note.get("finished"):
            try:
                ray.get(handle.__ray_ready__.remote(), timeout=_ANSWER_S)
            except ray.exceptions.RayError as error:
                # The indented lines only say which actor it was.
                cause = " ".join(line for line in str(error).splitlines() if not line.startswith("\t"))
        internal_kv._internal_kv_del(name, namespace=NAMESPACE)
        return f"{note.get('output', '').strip()}\n{cause}".strip()

    def _find(self, name: str) -> Any:
        with contextlib.suppress(ValueError):
            self._handles[name] = ray.get_actor(name)
            return self._handles[name]
        return None


def _locate() -> str:
    """An address with a host and a port, given which Ray never starts a cluster."""
    given = os.environ["RAY_ADDRESS"]
    if given == "local" or "://" in given:
        raise RefusedError(
            f"{given} is not the address of a Ray cluster's head",
            "set the pool's `address` to HOST:PORT, and run the server on one of the cluster's nodes",
        )
    try:
        return str(canonicalize_bootstrap_address(given))
    except (OSError, ValueError) as error:
        raise RefusedError(
            f"no Ray cluster was found: {error}", "start one with `ray start`, or set the pool's `address`"
        ) from None


def _note(name: str) -> dict[str, Any]:
    return dict(json.loads(internal_kv._internal_kv_get(name, namespace=NAMESPACE) or "{}"))


def _why_waiting(needs: dict[str, float]) -> str:
    """One that fits nowhere still waits, as Ray's autoscaler may add a node for it."""
    amounts = ", ".join(
        f"{name}: {format_size(int(amount)) if name == 'memory' else f'{amount:g}'}"
        for name, amount in needs.items()
    )
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if any(all(node.get(name, 0) >= amount for name, amount in needs.items()) for node in nodes):
        return f"waiting for Ray to grant {amounts}"
    return f"no node of the Ray cluster has {amounts}"


def main() -> None:
    driver, replies = Driver(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Ray prints
    for line in sys.stdin:
        verb, *arguments = json.loads(line)
        reached = False
        reply: dict[str, Any]
        try:
            driver.connect()
            reached = True
            reply = {"result": getattr(driver, verb)(*arguments)}
        except RotaError as error:
            # A cluster that comes back may be another one, which this process could not join.
            lost = bool(driver.address) and not reached
            reply = {"error": [error.code, error.message, error.hint], "broken": lost}
        except Exception as error:
            traceback.print_exc()
            code = UnreachableError.code if reached else RefusedError.code
            reply = {"error": [code, f"Ray: {' '.join(str(error).split())}", None], "broken": True}
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()


if __name__ == "__main__":
    main()
