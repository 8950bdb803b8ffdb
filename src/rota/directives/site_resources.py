"""The resources that differ from site to site, and what they come to on this cluster.

A dialect's parsers only collect them, as `Asked`, since the cluster's table says what each means. Some have a meaning
without the table: a constraint is a label, and Slurm's --tmp is disk. Any other is refused.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rota.directives.options import Said, amount, located
from rota.errors import UsageError
from rota.model.cluster.nodes import parse_label
from rota.model.cluster.site_resources import Target, Use, parse_target
from rota.model.jobs.dialects import Dialect
from rota.model.units import parse_size

# Gives the cluster's table, or None if no cluster can be asked. It is called only for a script that needs it.
GetTable = Callable[[], Mapping[str, str] | None]

LABEL = Target(Use.LABEL)
NOTHING = Target(Use.NOTHING)
_KEY = "site "  # starts the keys of a `Said` that hold them
_YES = ("", "true", "yes", "y")
_NO = ("false", "no", "n")
_NUMBER = r"[0-9]*\.?[0-9]+"
_ARCHES = {"x86_64": r"[^!|]*(amd64|x86_64|x64)", "aarch64": r"[^!|]*(arm64|aarch64)"}


class Asked(NamedTuple):
    name: str
    value: str = ""
    default: Target | None = None  # what it means if the table lacks it
    is_count: bool = False  # its value says how many, and so is no part of a label
    times: int = 1  # the number of PBS's chunks that ask for it
    likely: Target | None = None  # for the refusal to suggest, where its option tells

    @property
    def written(self) -> str:
        return f"{self.name}={self.value}" if self.value else self.name


@dataclass
class Mapped:
    gpus: Counter[str] = field(default_factory=Counter)  # by the resource's name
    disk_bytes: int = 0
    memory_bytes: int = 0  # for each CPU
    labels: dict[str, str] = field(default_factory=dict)  # each with its resource's name
    places: dict[Use, str] = field(default_factory=dict)
    idle: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # since no cluster could be asked


def collected(key: str, asked: Iterable[Asked]) -> dict[str, tuple[Asked, ...]]:
    """As a parser gives them. A later option with the same `key` replaces these."""
    return {_KEY + key.lower(): tuple(asked)}


def keys_in(said: Said) -> list[str]:
    return [key for key in said.values if key.startswith(_KEY)]


def of_qsub(name: str, value: str, times: int = 1) -> Asked:
    """One of -l."""
    return Asked(name, value, _arch(value.lower()) if name in ("arch", "a") else None, times=times)


def _arch(value: str) -> Target | None:
    if re.fullmatch(r"(lx|linux)?[-*]*", value):
        return NOTHING
    found = (name for name, pattern in _ARCHES.items() if re.fullmatch(pattern, value))
    return next((Target(Use.LABEL, f"arch={name}") for name in found), None)


def of_gpu_type(label: str) -> Asked:
    return Asked("gpu_type", label.removeprefix("gpu="), Target(Use.LABEL, label))


def map_all(said: Said, get_table: GetTable) -> Mapped:
    mapped = Mapped()
    for key in keys_in(said):
        for asked in said.get(key):
            add(mapped, asked, said.places[key], get_table())
    return mapped


def with_amounts(said: Said, mapped: Mapped, dialect: Dialect) -> Said:
    """A copy, in which the site's resources stand as the dialect's own. Two names for GPUs mean the same ones."""
    both = Said()
    both.overrule(said)
    if mapped.disk_bytes:
        both.put("disk", mapped.disk_bytes, mapped.places[Use.DISK])
    if mapped.memory_bytes and dialect is not Dialect.SLURM:
        key = "pmem" if dialect is Dialect.PBS else "mem_per_core"
        both.put(key, max(mapped.memory_bytes, said.get(key) or 0), mapped.places[Use.MEMORY])
    elif mapped.memory_bytes and "memory" not in said:
        both.put("memory", ("cpu", mapped.memory_bytes), mapped.places[Use.MEMORY])
    gpus = max(mapped.gpus.values(), default=0)
    if dialect is Dialect.SLURM:
        kind, own = said.get("gpus_per_node", (None, 0))
        if gpus > own and "gpus_per_task" not in said:
            both.put("gpus_per_node", (kind, gpus), mapped.places[Use.GPUS])
    elif gpus > said.get("gpus", 0):
        both.put("gpus", gpus, mapped.places[Use.GPUS])
    return both


def add(mapped: Mapped, asked: Asked, place: str, table: Mapping[str, str] | None) -> None:
    of_value = table and asked.value and table.get(asked.written.lower())
    entry = of_value or (table and table.get(asked.name.lower()))
    target = parse_target(entry) if entry else asked.default
    if not target and table is None:
        mapped.unchecked.append(asked.name[:40])
        return
    if of_value and target and target.use is Use.LABEL:  # then even 0 and false ask for the label
        target = Target(Use.LABEL, target.detail or asked.written)
        asked = asked._replace(value="")
    try:
        _add(mapped, asked, target or _refuse(asked), place)
    except UsageError as error:
        raise located(place, located(asked.name[:40], error)) from None


def _add(mapped: Mapped, asked: Asked, target: Target, place: str) -> None:
    value = asked.value.rpartition(":")[2] if asked.is_count else asked.value  # after a type, as in ssd:10
    is_zero = bool(re.fullmatch(r"0+(\.0*)?[a-z]{0,3}", value.lower()))
    if target.use is Use.NOTHING or is_zero or value.lower() in _NO:
        mapped.idle.append(asked.name[:40])
        return
    mapped.places[target.use] = place
    if target.use is Use.GPUS:
        mapped.gpus[asked.name] += asked.times * (1 if value.lower() in _YES else amount(value))
    elif target.use is Use.DISK:
        mapped.disk_bytes += asked.times * _size_bytes(asked, value, target)
    elif target.use is Use.MEMORY:
        mapped.memory_bytes = max(mapped.memory_bytes, _size_bytes(asked, value, target))
    else:
        is_bare = asked.is_count or value.lower() in (*_YES, "1")
        label = target.detail or (asked.name if is_bare else asked.written)
        parse_label(label)
        mapped.labels[label] = asked.name


def _size_bytes(asked: Asked, value: str, target: Target) -> int:
    if not re.fullmatch(_NUMBER, value):
        return parse_size(value)
    if not target.detail:
        raise UsageError(
            f"the size {value[:40]} has no unit, and this cluster gives it none",
            f"write one, like {value[:40]}G; or {for_an_admin(asked.name, Target(target.use, 'G'))}",
        )
    return parse_size(value + target.detail)


def _refuse(asked: Asked) -> Target:
    raise UsageError(
        "this cluster has no such resource", f"remove it, or {for_an_admin(asked.name, _guess(asked))}"
    )


def for_an_admin(name: str, target: Target) -> str:
    key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
    return f'an admin adds a line like {key[:200]} = "{target}" under [resources] in the server\'s rota.toml'


def _guess(asked: Asked) -> Target:
    name = asked.name.lower()
    value = asked.value.lower()
    is_size = bool(re.fullmatch(rf"{_NUMBER}[kmgt]i?b?", value))
    if asked.likely:
        return asked.likely
    if re.search(r"gpu|cuda", name) and (value.isdecimal() or value in _YES):
        return Target(Use.GPUS)
    if re.search(r"mem|ram|rss", name) and is_size:
        return Target(Use.MEMORY)
    if re.search(r"scratch|te?mp|disk|file|fs$|ssd|nvme", name) and re.search(_NUMBER, value):
        return Target(Use.DISK, "" if is_size else "G")
    is_a_name = re.fullmatch(r"[a-z][\w.+-]*", value) or value in _YES
    return LABEL if is_a_name else NOTHING
