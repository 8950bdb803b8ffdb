"""The kinds of pool, and reading a pool's settings: those of every pool, and those of its kind."""

import os
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import msgspec

from rota.errors import UsageError
from rota.model import toml_sections
from rota.model.cluster.nodes import parse_label
from rota.model.cluster.pools import CLOUD_KINDS, KINDS, PoolSpec, check_pool_name
from rota.model.input_limits import MAX_CPUS, MAX_GPUS, MAX_MACHINES, MAX_PRIORITY
from rota.model.jobs.job import Resources
from rota.model.jobs.submissions import check_request
from rota.model.jobs.task_credentials import Source
from rota.model.toml_sections import convert, whole
from rota.model.units import parse_duration, parse_size
from rota.pools import programs
from rota.pools.cloud import cloud_settings
from rota.pools.contract import Engine, Place

# Loaded on first use, since some import a large library.
_MODULES = {
    "command": "command",
    "ec2": "ec2.instances",
    "gridengine": "batch.gridengine",
    "htcondor": "batch.htcondor",
    "kubernetes": "kubernetes.pods",
    "openstack": "openstack.servers",
    "ray": "ray.actors",
    "slurm": "batch.slurm",
    "ssh": "ssh",
}
_TIMES = ("idle_timeout", "join_timeout", "queue_timeout", "lifetime")
_RENAMED = {"mem": "memory_bytes", "gpu_mem": "gpu_memory_bytes", "disk": "disk_bytes", "shared": "everyone"}
_RENAMED |= {name: f"{name}_s" for name in _TIMES}
_OF_STANDING = ("kind", "cpus", "queue", "priority", "max_machines", "everyone", "on_request")


def _labels(value: Any) -> dict[str, str]:
    words = (
        [f"{k}={v}" if v else k for k, v in value.items()]
        if isinstance(value, dict)
        else toml_sections.texts(value)
    )
    return dict(parse_label(label) for word in words for label in word.split(","))


_COMMON: dict[str, toml_sections.Parser] = {
    "kind": str,
    "cpus": partial(whole, 1, MAX_CPUS),
    "mem": parse_size,
    "gpus": partial(whole, 0, MAX_GPUS),
    "gpu_mem": parse_size,
    "disk": parse_size,
    "labels": _labels,
    "queue": partial(convert, str),
    "priority": partial(whole, -MAX_PRIORITY, MAX_PRIORITY),
    "min_machines": partial(whole, 0, MAX_MACHINES),
    "max_machines": partial(whole, 0, MAX_MACHINES),
    **dict.fromkeys(_TIMES, parse_duration),
    **dict.fromkeys(("everyone", "on_request"), partial(convert, bool)),
}
_NOT_OF_A_CLOUD = ("cpus", "mem", "gpus", "gpu_mem", "disk", "queue_timeout", "everyone")
_OF_A_CLOUD = {key: _COMMON[key] for key in _COMMON if key not in _NOT_OF_A_CLOUD}
_COMMON_BY_KIND = {
    "ssh": {key: _COMMON[key] for key in _OF_STANDING},
    **dict.fromkeys(CLOUD_KINDS, _OF_A_CLOUD | {"shared": _COMMON["everyone"]}),
}
_OF_A_CREDENTIAL: dict[str, toml_sections.Parser] = {
    "credential": partial(convert, str),
    "renew": partial(convert, str),
    "credential_lifetime": parse_duration,
}


def _credential(values: dict[str, Any], where: str) -> Source | None:
    path, command, lifetime_s = (values.pop(key, None) for key in _OF_A_CREDENTIAL)
    if path is None and (command or lifetime_s):
        raise UsageError(f"{where} has renew or credential_lifetime, but no credential")
    if path is not None and not os.path.isabs(path := os.path.expanduser(path)):
        raise UsageError(f"credential in {where}: {path!r} is not an absolute path")
    return None if path is None else Source(path, command, lifetime_s)


def parse(name: str, table: Mapping[str, Any]) -> PoolSpec:
    check_pool_name(name)
    where, kind = f"[pools.{name}]", str(table.get("kind", "")).lower()
    if kind not in KINDS:
        problem = f"has an unknown kind, {kind[:40]}" if kind else "needs a kind"
        raise UsageError(f"{where} {problem}", f"the kinds are {', '.join(KINDS)}")
    if kind in ("slurm", "gridengine") and isinstance(table.get("options"), str):
        table = {**table, "options": programs.words(table["options"])}
    fields = msgspec.structs.fields(module_of(kind).Options)
    common = _COMMON_BY_KIND.get(kind, _COMMON)
    of_cloud = cloud_settings.PARSERS if kind in CLOUD_KINDS else {}
    own: dict[str, toml_sections.Parser] = {f.encode_name: partial(convert, f.type) for f in fields}
    values = toml_sections.parse(table, own | common | of_cloud | _OF_A_CREDENTIAL, where)
    for field in fields:
        if field.required and field.encode_name not in values:
            raise UsageError(f"{where} needs {field.encode_name}")
    settings = {_RENAMED.get(key, key): values.pop(key) for key in values.keys() & common.keys()}
    settings["credential"] = _credential(values, where)
    if kind == "ssh":  # it takes every host, and all of each
        settings = {"cpus": 0, "max_machines": MAX_MACHINES} | settings
    if of_cloud:  # which keeps no queue, so a machine that stays pending is stuck
        join_timeout_s = settings.get("join_timeout_s", PoolSpec("", "").join_timeout_s)
        settings |= {"cloud": cloud_settings.take(values, where), "queue_timeout_s": join_timeout_s}
    settings.setdefault("max_machines", max(PoolSpec("", "").max_machines, settings.get("min_machines", 0)))
    settings |= {
        "kind": kind,
        "options": msgspec.json.decode(msgspec.json.encode(values)),
    }  # as it is read back
    spec = PoolSpec(name, **settings)
    if spec.min_machines > spec.max_machines:
        raise UsageError(f"{where} has min_machines above max_machines")
    if spec.gpu_memory_bytes and not spec.gpus:
        raise UsageError(f"{where} has gpu_mem, but no gpus")
    try:
        check_request(Resources(memory_bytes=spec.memory_bytes, gpu_memory_bytes=spec.gpu_memory_bytes))
        options_of(spec)
    except (msgspec.ValidationError, UsageError) as error:
        raise UsageError(f"{where}: {error}") from None
    return spec


def options_of(spec: PoolSpec) -> Any:
    return msgspec.convert(spec.options, module_of(spec.kind).Options)


def engine(place: Place) -> Engine:
    made: Engine = module_of(place.spec.kind).Kind(place, options_of(place.spec))
    return made


def module_of(kind: str) -> Any:
    return import_module(f"rota.pools.{_MODULES[kind]}")
