"""What a client can do to pools."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from rota.client.transport.connection import Connection
from rota.errors import NotFoundError, RefusedError, UsageError
from rota.model.cluster.clouds import Ban
from rota.model.cluster.pools import (
    CLOUD_KINDS,
    KINDS,
    KINDS_WITH_ALLOCATIONS,
    PoolSpec,
    check_pool_name,
    name_for,
)
from rota.model.jobs.job import JobPolicy
from rota.model.options.kinds import On
from rota.model.views import PoolView
from rota.wire import api

_AGENT_BYTES = 256 << 20
_ON_REQUEST = {"on_request": True, "idle_timeout": "20s"}
_SBATCH_VARIABLES = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_CLUSTERS": "cluster",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
}


class PoolVerbs:
    _connection: Connection

    def pools(self) -> list[PoolView]:
        return self._connection.request("GET", "/pools", list[PoolView])

    def add_pool(self, name: str, /, **settings: Any) -> PoolView:
        """The settings are those of rota.toml. For the server's own account."""
        return self._connection.request("POST", pool_path(name), PoolView, body=api.AddPool(_plain(settings)))

    def remove_pool(self, name: str) -> None:
        """Its machines finish their tasks first."""
        self._connection.request("DELETE", pool_path(name), type(None))

    def pause_pool(self, name: str) -> PoolView:
        """Start no more machines. Those that it has stay while they are used."""
        return self._connection.request("POST", f"{pool_path(name)}/pause", PoolView)

    def resume_pool(self, name: str) -> PoolView:
        """End a pause, also one after failures."""
        return self._connection.request("POST", f"{pool_path(name)}/resume", PoolView)

    def bans(self, pool: str | None = None, subject: str | None = None) -> list[Ban]:
        """The images and instance types that clouds do not boot for now, because they have failed."""
        if not (chosen := [each for each in self.pools() if pool in (None, each.spec.name)]) and pool:
            raise NotFoundError(f"there is no pool {pool[:100]!r}", "`rota pools` lists them")
        return [ban for each in chosen for ban in each.bans if ban.is_about(subject)]

    def clear_bans(self, pool: str | None = None, subject: str | None = None) -> list[Ban]:
        """Those of one pool, of one image or instance type, or all. Gives those that were lifted."""
        return self._connection.request("POST", "/bans/clear", list[Ban], body=api.ClearBans(pool, subject))

    def reload_pools(self) -> list[PoolView]:
        """Read the pools in the server's rota.toml again."""
        return self._connection.request("POST", "/pools", list[PoolView])


def parse_settings(words: list[str]) -> dict[str, Any]:
    """KEY=VALUE. A value is text, unless it starts like a list or a table in TOML. A repeated key makes a list."""
    values: dict[str, list[Any]] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not key or not equals:
            raise UsageError(f"{word[:60]!r} is not a setting", "write it like partition=gpu")
        values.setdefault(key.replace("-", "_"), []).append(
            _toml(key, text) if text[:1] in ("[", "{") else text
        )
    return {key: given[0] if len(given) == 1 else given for key, given in values.items()}


def _toml(key: str, text: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"the value of {key} is not valid TOML: {error}", 'quote texts, as in ["-q", "x"]'
        ) from None


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Paths and the like become text."""
    return dict(json.loads(json.dumps(dict(settings), default=str)))


def parse_on(on: On) -> dict[str, Any]:
    if isinstance(on, Mapping) and "kind" in on:
        return _plain(on)
    if not isinstance(on, str):
        raise UsageError(f"on is a pool, a kind, or a table with a kind, not {on!r}")
    kind, _, rest = on.partition(":")
    # Only before another KEY=, so that partition=a,b stays whole.
    return parse_settings(re.split(r",(?=\s*[a-z_-]+\s*=)", rest) if rest else []) | {"kind": kind.strip()}


def kind_of(on: Mapping[str, Any], known_pools: Callable[[], list[PoolView]]) -> str | None:
    """Of the pool that `on` leads to."""
    word = str(on["kind"])
    if word.lower() in KINDS:
        return word.lower()
    return next((view.spec.kind for view in known_pools() if view.spec.name == word), None)


def pool_for(
    connection: Connection, on: dict[str, Any], policy: JobPolicy, for_site: Mapping[str, Any]
) -> PoolSpec:
    """The pool that `on` means: one that is there, or else one that is made now in the shape of the request.

    `for_site` are the settings that the job's script asks for. Those of `on` win over them, and a pool's own do not.
    """
    known = _known_pool(connection, str(on["kind"])) if len(on) == 1 else None
    defaults = _of_shell() if (known.kind if known else str(on["kind"]).lower()) == "slurm" else {}
    if not known:
        return _new_pool(connection, on, policy, defaults | dict(for_site))
    if not for_site and not defaults:
        return known
    asked = api.AddPool(dict(for_site), defaults)
    return connection.request("POST", f"{pool_path(known.name)}/variants", PoolView, body=asked).spec


def _known_pool(connection: Connection, word: str) -> PoolSpec | None:
    """By its name, or its kind."""
    views = connection.request("GET", "/pools", list[PoolView])
    specs = {view.spec.name: view.spec for view in views if view.state != "removed"}
    if word in specs:
        return specs[word]
    of_kind = [name for name, spec in specs.items() if spec.kind == word.lower() and not spec.on_request]
    if len(of_kind) > 1:
        raise RefusedError(f"several pools are of that kind: {', '.join(of_kind)}", "name one")
    return specs[of_kind[0]] if of_kind else None


def _of_shell() -> dict[str, Any]:
    """What sbatch would take from the submitter's variables."""
    return {setting: value for name, setting in _SBATCH_VARIABLES.items() if (value := os.environ.get(name))}


def _new_pool(
    connection: Connection, settings: dict[str, Any], policy: JobPolicy, defaults: dict[str, Any]
) -> PoolSpec:
    kind = str(settings["kind"])
    if kind.lower() == "ssh":
        raise UsageError("SSH hosts need no pool", "name them with --hosts")
    if kind.lower() not in KINDS:
        raise NotFoundError(
            f"{kind[:40]!r} is neither a pool nor a kind of one", f"the kinds are {', '.join(KINDS)}"
        )
    if policy.request.node_count > 1 and kind.lower() not in KINDS_WITH_ALLOCATIONS:
        raise RefusedError(
            f"{kind.lower()} pools start their machines one by one, so those cannot share a task",
            "only a slurm pool starts machines together, for --nodes",
        )
    settings = {
        **(_ON_REQUEST if kind.lower() in CLOUD_KINDS else _shaped_for(policy, kind.lower())),
        **settings,
        "kind": kind.lower(),
    }
    path = pool_path(name_for(kind.lower(), settings, defaults))
    return connection.request(
        "POST", path, PoolView, body=api.AddPool(settings, defaults, for_a_job=True)
    ).spec


def _shaped_for(policy: JobPolicy, kind: str) -> dict[str, Any]:
    """A machine for one task at a time fits any site that could run the task at all."""
    request = policy.request
    settings: dict[str, Any] = {"cpus": request.cpus, **_ON_REQUEST}
    if request.node_count > PoolSpec("", "").max_machines:
        settings["max_machines"] = request.node_count
    if memory_bytes := policy.max_memory_bytes or request.memory_bytes:
        settings["mem"] = f"{memory_bytes + _AGENT_BYTES}B"
    if request.wants_gpus:
        settings["gpus"] = math.ceil(request.gpus or 1)
    if request.disk_bytes and kind != "slurm":  # which refuses any --tmp where the site has set no TmpDisk
        settings["disk"] = f"{request.disk_bytes}B"
    if request.time_s:
        minutes = math.ceil(request.time_s / 60)
        settings["lifetime"] = f"{minutes + min(max(minutes, 3), 15)}m"
    return settings


def pool_path(name: str) -> str:
    check_pool_name(name)
    return f"/pools/{name}"
