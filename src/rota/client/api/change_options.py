"""From the options that change a job, a queue or a user to the request for it.

An option that is left out stays as it is. None, or the word "none", clears one that can be cleared.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypedDict, TypeVar

import msgspec

from rota.client.submit import cloud_keywords
from rota.client.submit.drafts import Names, check_option_names, labels_of, node_patterns
from rota.errors import UsageError
from rota.model.cluster.clouds import NO_CLOUD_OPTIONS, parse_money
from rota.model.units import parse_duration, parse_gpus, parse_size

S = TypeVar("S", bound=msgspec.Struct)
Duration = str | timedelta


class AlterOptions(cloud_keywords.CloudKeywords, total=False):
    priority: int
    urgent: bool
    queue: str
    max_running: int | None
    cpus: int
    mem: str | None
    gpus: float | None
    gpu_mem: str | None
    time: Duration | None
    node: Names | None
    label: Names | None
    pool: str | None
    exclusive: bool


class LimitOptions(TypedDict, total=False):
    max_cpus: int | None
    max_gpus: int | None
    max_jobs: int | None
    banned: bool | None


class QueueOptions(LimitOptions, total=False):
    policy: str
    placement: str
    closed: bool
    allow_alone: bool
    default_mem: str | None
    default_time: Duration | None
    max_time: Duration | None
    max_detached: Duration | None


class UserOptions(LimitOptions, total=False):
    admin: bool
    weight: float
    budget: float | str | None
    queue: str | None


def _count(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isascii() and value.strip().isdigit() else value


def _says_none(value: object) -> bool:
    return str(value[0] if isinstance(value, tuple) and value else value).strip().lower() in (
        "none",
        "unlimited",
    )


def _clearable(parse: Callable[[Any], Any], cleared: object = None) -> Callable[[Any], Any]:
    return lambda value: cleared if _says_none(value) else parse(value)


def _weight(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return (
            1 if str(value).lower() == "none" else float(value) if math.isfinite(float(value)) else str(value)
        )
    return value


_FIELDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "mem": ("memory_bytes", _clearable(parse_size)),
    "gpu_mem": ("gpu_memory_bytes", _clearable(parse_size)),
    "default_mem": ("default_memory_bytes", _clearable(parse_size)),
    "gpus": ("gpus", _clearable(parse_gpus)),
    "weight": ("weight", _weight),
    "budget": ("budget", _clearable(parse_money)),
    **{
        name: (field, _clearable(parse, getattr(NO_CLOUD_OPTIONS, field)))
        for name, (field, parse) in cloud_keywords.FIELDS.items()
    },
    "node": ("nodes", node_patterns),
    "label": ("labels", labels_of),
    **{
        name: (f"{name}_s", _clearable(parse_duration))
        for name in ("time", "default_time", "max_time", "max_detached")
    },
    **{name: (name, _clearable(_count)) for name in ("max_running", "max_cpus", "max_gpus", "max_jobs")},
}


def request(kind: type[S], options: Mapping[str, object], known: type, **more: object) -> S:
    check_option_names(options, known)
    fields = dict(more)
    for option, value in options.items():
        name, parse = _FIELDS.get(option, (option, lambda value: value))
        fields[name] = parse(value)
        try:
            msgspec.convert({name: fields[name]}, kind)
        except msgspec.ValidationError:
            raise UsageError(f"{str(value)[:40]!r} is not a value for {option.replace('_', '-')}") from None
    return msgspec.convert(fields, kind)
