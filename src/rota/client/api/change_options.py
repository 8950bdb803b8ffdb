"""From the options that change a job, a queue or a user to the request for it.

An option that is left out stays as it is. None, or the word "none", clears one that can be cleared.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar

import msgspec

from rota.errors import UsageError
from rota.model.cluster.clouds import parse_money
from rota.model.options import storing
from rota.model.options.kinds import Duration, Names, names_in, node_patterns
from rota.model.options.table import OPTIONS
from rota.model.units import parse_duration, parse_size
from rota.wire.alter import Alter

S = TypeVar("S", bound=msgspec.Struct)
_TOTAL = "total_"  # such an option is a limit on all of a queue's jobs together


class LimitOptions(TypedDict, total=False):
    max_cpus: int | None
    max_mem: str | None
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
    priority: int
    default: bool
    alias: Names | None
    nodes: Names | None
    total_cpus: int | None
    total_mem: str | None
    total_gpus: int | None
    total_jobs: int | None


class UserOptions(LimitOptions, total=False):
    admin: bool
    weight: float
    budget: float | str | None
    project: str | None
    queue: str | None


def of_job(options: Mapping[str, object]) -> Alter:
    storing.check_names(options, OPTIONS)
    fields = {}
    for name, value in options.items():
        option = OPTIONS[name]
        if option.fixed:
            raise UsageError(f"{option.flag} cannot be altered: {option.fixed}")
        default = storing.default_of(option)
        if value is None and name == "name":
            raise UsageError("a job cannot be without a name")
        # Where there is always a value, the word is one too: a queue may be called none.
        is_cleared = value is None or (not default and says_none(value))
        fields[option.field] = default if is_cleared else option.parse(value)
        _check_type(Alter, option.field, fields[option.field], name, value)
    return msgspec.convert(fields, Alter)


def of_queue_or_user(kind: type[S], options: Mapping[str, object], known: type, **more: object) -> S:
    storing.check_names(options, known.__annotations__)
    fields: dict[str, Any] = dict(more)
    for name, value in options.items():
        field, parse = _FIELDS.get(name, (name, lambda value: value))
        if name.startswith(_TOTAL):
            field, parse = _FIELDS[f"max_{name.removeprefix(_TOTAL)}"]
            total = fields.setdefault("in_all", {})
            total[field] = parse(value)
            _check_type(kind, field, total[field], name, value)
        else:
            fields[field] = parse(value)
            _check_type(kind, field, fields[field], name, value)
    return msgspec.convert(fields, kind)


def says_none(value: object) -> bool:
    """Also as the only word of an option that may be repeated."""
    if isinstance(value, tuple | list) and len(value) == 1:
        value = value[0]
    return str(value).strip().lower() in ("none", "unlimited")


def _check_type(kind: type[msgspec.Struct], field: str, parsed: object, option: str, given: object) -> None:
    try:
        msgspec.convert({field: parsed}, kind)
    except msgspec.ValidationError:
        raise UsageError(f"{str(given)[:40]!r} is not a value for {option.replace('_', '-')}") from None


def _count(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isascii() and value.strip().isdigit() else value


def _priority(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        return 0 if says_none(value) else int(str(value))
    return value


def _clearable(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if says_none(value) else parse(value)


def _weight(value: Any) -> Any:
    if str(value).lower() == "none":
        return 1
    with contextlib.suppress(TypeError, ValueError):
        return float(value) if math.isfinite(float(value)) else str(value)
    return value


# The options of queues and users that need parsing, each with its field.
_FIELDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "default_mem": ("default_memory_bytes", _clearable(parse_size)),
    "default_time": ("default_time_s", _clearable(parse_duration)),
    "max_time": ("max_time_s", _clearable(parse_duration)),
    "max_detached": ("max_detached_s", _clearable(parse_duration)),
    "max_cpus": ("max_cpus", _clearable(_count)),
    "priority": ("priority", _priority),
    "default": ("is_default", lambda value: value),
    "alias": ("aliases", lambda value: () if says_none(value) else names_in(value)),
    "nodes": ("node_patterns", lambda value: () if says_none(value) else node_patterns(value)),
    "max_mem": ("max_memory_bytes", _clearable(parse_size)),
    "max_gpus": ("max_gpus", _clearable(_count)),
    "max_jobs": ("max_jobs", _clearable(_count)),
    "weight": ("weight", _weight),
    "project": ("project", _clearable(lambda name: name)),
    "budget": ("budget", _clearable(parse_money)),
}
