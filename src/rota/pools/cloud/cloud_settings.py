"""Reading the settings that every cloud has."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from rota.errors import UsageError
from rota.model import toml_sections
from rota.model.cluster.clouds import (
    CONDOR_HOST,
    Cloud,
    Condor,
    InstanceType,
    check_word,
    parse_arch,
    parse_money,
)
from rota.model.input_limits import MAX_CPUS, MAX_GPUS, MAX_MACHINES, check_count
from rota.model.toml_sections import convert, whole
from rota.model.units import parse_duration, parse_size

_MOST_TYPES = 100  # what one call to EC2 describes
_OF_A_TYPE: dict[str, toml_sections.Parser] = {
    "cpus": partial(whole, 1, MAX_CPUS),
    "mem": parse_size,
    "gpus": partial(whole, 0, MAX_GPUS),
    "gpu_mem": parse_size,
    "arch": parse_arch,
    "price": parse_money,
}
_RENAMED = {
    "instance_types": "types",
    "image": "images",
    "mem": "memory_bytes",
    "gpu_mem": "gpu_memory_bytes",
    "disk": "disk_bytes",
    "max_mem": "max_memory_bytes",
    "max_disk": "max_disk_bytes",
    "rebalance": "hard",
    "ban_time": "ban_s",
    "max_keep_alive": "max_keep_alive_s",
}


def _names(value: Any) -> tuple[str, ...]:
    return tuple(name for text in toml_sections.texts(value) for name in text.replace(",", " ").split())


def _types(value: Any) -> tuple[InstanceType, ...]:
    """Names, each perhaps with =PRICE; or a table of prices, or of sizes and prices."""
    if not isinstance(value, dict):
        value = {name: price or {} for name, _, price in (word.partition("=") for word in _names(value))}
    found = tuple(_type(name, given) for name, given in _undotted(value))
    if not found:
        raise UsageError("there must be at least one")
    check_count("instance types", len(found), _MOST_TYPES)
    return found


def _undotted(table: dict[str, Any]) -> list[tuple[str, Any]]:
    """TOML reads an unquoted m5.large as a table within a table."""
    found = []
    for name, given in table.items():
        if "." not in name and isinstance(given, dict) and given and given.keys().isdisjoint(_OF_A_TYPE):
            found += [(f"{name}.{size}", inner) for size, inner in given.items()]
        else:
            found.append((name, given))
    return found


def _type(name: str, given: Any) -> InstanceType:
    check_word("instance type", name)
    values = toml_sections.parse(given if isinstance(given, dict) else {"price": given}, _OF_A_TYPE, name)
    if values.keys() - {"price"} and not {"cpus", "mem"} <= values.keys():
        raise UsageError(f"{name} needs both cpus and mem", "or give only its price, and the cloud is asked")
    return InstanceType(name, **{_RENAMED.get(key, key): value for key, value in values.items()})


def _images(value: Any) -> dict[str, str]:
    images = convert(dict[str, str], value) if isinstance(value, dict) else {"": convert(str, value)}
    for image in images.values():
        check_word("image", image)
    return {parse_arch(arch): image for arch, image in images.items()}


def _one_of(first: str, second: str, value: Any) -> bool:
    """Whether it is the second."""
    if str(value).lower() not in (first, second):
        raise UsageError(f"it is {first} or {second}, not {str(value)[:40]!r}")
    return str(value).lower() == second


def _instead(hint: str, value: object) -> None:
    raise UsageError("a cloud has no such setting", hint)


def _host(value: Any) -> str:
    if not CONDOR_HOST.fullmatch(text := convert(str, value)):
        raise UsageError(f"{text[:60]!r} is not a host's name")
    return str(text)


_OF_CONDOR: dict[str, toml_sections.Parser] = {
    "collector": _host,
    "schedd": _host,
    "high_priority": partial(convert, bool),
}
PARSERS: dict[str, toml_sections.Parser] = {
    "instance_types": _types,
    "image": _images,
    "allowed_images": _names,
    "networks": partial(convert, dict[str, str]),
    **dict.fromkeys(("disk", "max_mem", "max_disk"), parse_size),
    "max_cpus": partial(whole, 0, MAX_CPUS * MAX_MACHINES),
    **dict.fromkeys(("budget", "user_budget"), parse_money),
    "rebalance": partial(_one_of, "drain", "hard"),
    "ban_after": partial(whole, 1, 1_000),
    **dict.fromkeys(("ban_time", "max_keep_alive"), parse_duration),
    "everyone": partial(_instead, "a cloud serves every user, and `shared` lets them share machines"),
    "keep_alive": partial(_instead, "it is called idle_timeout here, and max_keep_alive limits a job's own"),
    "max_price": partial(_instead, "each job asks for spot machines itself, with --max-price"),
    "demand": partial(_one_of, "rota", "htcondor"),
    **_OF_CONDOR,
}


def take(values: dict[str, Any], where: str) -> Cloud:
    """Out of a pool's parsed values."""
    if "instance_types" not in values:
        raise UsageError(f"{where} needs instance_types", 'write them like ["m5.large", "m5.4xlarge"]')
    own = {_RENAMED.get(key, key): values.pop(key) for key in values.keys() & PARSERS.keys()}
    condor = {key: own.pop(key) for key in own.keys() & _OF_CONDOR.keys()}
    from_condor, cloud = own.pop("demand", False), Cloud(**own)
    if condor and not from_condor:
        raise UsageError(f'{where} has {min(condor)}, which needs demand = "htcondor"')
    if from_condor and "collector" not in condor:
        raise UsageError(f"{where} needs collector", "it is HTCondor's central manager, as machines reach it")
    unpriced = [each.name for each in cloud.types if each.price is None]
    if unpriced and (len(unpriced) < len(cloud.types) or (cloud.budget, cloud.user_budget) != (None, None)):
        raise UsageError(
            f"{where} needs a price for {unpriced[0]}, to compare it and to keep a budget",
            f'write instance_types = {{"{unpriced[0]}" = 0.10}}, with the price of an hour',
        )
    return replace(cloud, demand=Condor(**condor) if from_condor else None)
