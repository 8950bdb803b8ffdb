"""The kinds of pool, and reading a pool's settings: those of every pool, and those of its kind."""

import contextlib
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import msgspec

from rota.errors import UsageError
from rota.model import tables
from rota.model.jobs import Request
from rota.model.limits import MAX_CPUS, MAX_GPUS, MAX_MACHINES, MAX_PRIORITY, check_number
from rota.model.nodes import parse_label
from rota.model.pools import KINDS, PoolSpec, check_pool_name
from rota.model.submissions import check_request
from rota.model.units import parse_duration, parse_size
from rota.pools import programs
from rota.pools.contract import Engine, Place

_TIMES = ("idle_timeout", "join_timeout", "queue_timeout", "lifetime")
_RENAMED = {"mem": "memory_bytes", "gpu_mem": "gpu_memory_bytes"} | {name: f"{name}_s" for name in _TIMES}
_OF_STANDING = ("kind", "cpus", "queue", "priority", "max_machines", "everyone", "on_request")


def _whole(least: int, most: int, value: Any) -> Any:
    number = _convert(int, value)
    check_number("it", number, least, most)
    return number


def _convert(kind: Any, value: Any) -> Any:
    """As people write it: one item for a list, a number for a name, and on a command line, text for anything."""
    for form in (value, [value], *([str(value)] if type(value) is int else ())):
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.to_builtins(msgspec.convert(form, kind, strict=False))
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{str(value)[:60]!r} cannot be used: {error}") from None


def _labels(value: Any) -> dict[str, str]:
    words = (
        [f"{k}={v}" if v else k for k, v in value.items()] if isinstance(value, dict) else tables.texts(value)
    )
    return dict(parse_label(label) for word in words for label in word.split(","))


_COMMON: dict[str, tables.Parser] = {
    "kind": str,
    "cpus": partial(_whole, 1, MAX_CPUS),
    "mem": parse_size,
    "gpus": partial(_whole, 0, MAX_GPUS),
    "gpu_mem": parse_size,
    "labels": _labels,
    "queue": partial(_convert, str),
    "priority": partial(_whole, -MAX_PRIORITY, MAX_PRIORITY),
    "min_machines": partial(_whole, 0, MAX_MACHINES),
    "max_machines": partial(_whole, 0, MAX_MACHINES),
    **dict.fromkeys(_TIMES, parse_duration),
    **dict.fromkeys(("everyone", "on_request"), partial(_convert, bool)),
}


def parse(name: str, table: Mapping[str, Any]) -> PoolSpec:
    check_pool_name(name)
    where, kind = f"[pools.{name}]", str(table.get("kind", "")).lower()
    if kind not in KINDS:
        problem = f"has an unknown kind, {kind[:40]}" if kind else "needs a kind"
        raise UsageError(f"{where} {problem}", f"the kinds are {', '.join(KINDS)}")
    if kind in ("slurm", "gridengine") and isinstance(table.get("options"), str):
        table = {**table, "options": programs.words(table["options"])}
    fields = msgspec.structs.fields(_module(kind).Options)
    common = {key: _COMMON[key] for key in _OF_STANDING} if kind == "ssh" else _COMMON
    values = tables.parse(table, {f.encode_name: partial(_convert, f.type) for f in fields} | common, where)
    for field in fields:
        if field.required and field.encode_name not in values:
            raise UsageError(f"{where} needs {field.encode_name}")
    settings = {_RENAMED.get(key, key): values.pop(key) for key in values.keys() & common.keys()}
    if kind == "ssh":  # it takes every host, and all of each
        settings = {"cpus": 0, "max_machines": MAX_MACHINES} | settings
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
        check_request(Request(memory_bytes=spec.memory_bytes, gpu_memory_bytes=spec.gpu_memory_bytes))
        options_of(spec)
    except (msgspec.ValidationError, UsageError) as error:
        raise UsageError(f"{where}: {error}") from None
    return spec


def options_of(spec: PoolSpec) -> Any:
    return msgspec.convert(spec.options, _module(spec.kind).Options)


def engine(place: Place) -> Engine:
    made: Engine = _module(place.spec.kind).Kind(place, options_of(place.spec))
    return made


def _module(kind: str) -> Any:
    return import_module(f"rota.pools.{kind}")
