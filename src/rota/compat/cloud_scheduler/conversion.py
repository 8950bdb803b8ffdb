"""Cloud Scheduler's two configuration files, as pools for rota.toml.

A value that cannot be read is an error, because a cap that is dropped costs money. One that has no counterpart
gets a note.
"""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from rota.compat.cloud_scheduler import ini
from rota.compat.cloud_scheduler.ini import Section
from rota.errors import UsageError
from rota.model.cluster.clouds import CONDOR_HOST, check_word, parse_money
from rota.model.input_limits import MAX_MACHINES, MAX_POOLS, MAX_PRIORITY, check_count

FILL_IN = "FILL-IN"
Table = dict[str, Any]

_PATHS = {"amazonec2": "", "eucalyptus": "/services/Eucalyptus"}
_PORT = 8773  # of those with a path
_OPENSTACK = ("openstack", "openstacknative")  # the first went through its EC2 interface
_MOST_MINUTES = 50_000_000
_LEAST_WORKER_MB = 1_000  # so that 16,384 is not read as two workers
_SAME = {"key_name": "key_name", "placement_zone": "zone", "cacert": "ca_bundle"}
_EC2_KEYS = ("access_key_id", "secret_access_key")
_AUTH = {key: key for key in ("auth_url", "username", "password", "user_domain_name", "project_domain_name")}
_AUTH |= {"tenant_name": "project_name", "project_id": "project_id"}
_OF_A_CLOUD = (
    *_SAME,
    *_EC2_KEYS,
    *("cloud_type", "host", "port", "vm_slots", "memory", "storage", "networks", "security_group", "enabled"),
    *("priority", "vm_keep_alive", "total_cpu_cores", "boot_timeout", "regions", "secure_connection"),
)
_ONE_MACHINE = "it limits one machine, not the cloud; list no larger type in instance_types"
_WHY_NOT = {
    "cpu_cores": "it counts the cores of one worker, not of the cloud; list no larger type, and set max_cpus",
    "max_vm_mem": _ONE_MACHINE,
    "max_vm_storage": "it limits one machine's disk; max_disk limits that of all together",
    "cpu_archs": "each instance type has its architecture, and x86 jobs run on x86_64",
    "contextualization": "machines are always set up through cloud-init",
    "condor_context_file": "rota configures HTCondor on each machine itself",
    "override_vmtype": "a machine always advertises the VMType that it was booted for",
    "cloud_resource_config": "the clouds are read from the file on the command line",
    "graceful_shutdown_method": "rota always drains with condor_off -peaceful",
    "vm_idle_threshold": "a machine that suits no waiting job goes after idle_timeout",
    "ban_tracking": "rota always bans an image that keeps failing; see ban_after",
    "getclouds": "MDS discovery is not rebuilt; use a pool of the kind `command`",
    **dict.fromkeys(
        ("retire_before_lifetime", "retire_before_lifetime_factor"), "rota always retires in time"
    ),
    **dict.fromkeys(("scheduling_algorithm", "scheduling_algoritm"), "rota always uses fair share"),
}


@dataclass
class Conversion:
    pools: dict[str, Table] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def toml(self) -> str:
        return tomli_w.dumps({"pools": self.pools})

    def note(self, section: Section, text: str) -> None:
        self.notes.append(f"[{section.name}] {text}")


def convert(
    resources: Path,
    settings: Path | None = None,
    *,
    collector: str | None = None,
    instance_types: str | None = None,
    image: str | None = None,
) -> Conversion:
    result = Conversion()
    clouds = ini.read(resources)
    check_count("clouds", len(clouds), MAX_POOLS)
    if not any("cloud_type" in section.left for section in clouds):
        raise UsageError(f"{resources} has no section with a cloud_type", "name cloud_resources.conf first")
    shared, defaults = _shared(ini.read(settings), result) if settings else ({}, {})
    if collector:
        shared["collector"] = collector
    if not CONDOR_HOST.fullmatch(shared.setdefault("collector", FILL_IN)):
        raise UsageError(f"{shared['collector'][:60]!r} cannot be the collector", "write HOST or HOST:PORT")
    for section in clouds:
        names = section.name, _host_of(section)
        if (own := _cloud(section, result)) is not None:
            table = {"kind": own["kind"], "demand": "htcondor"} | shared | own
            table["instance_types"] = _types(instance_types or _default(defaults.get("types", []), names))
            if chosen := image or _default(defaults.get("images", []), names):
                check_word("image", chosen)
                table["image"] = chosen
            result.pools[_name(section, result)] = table
    result.notes += _still_to_do(result.pools)
    return result


def _host_of(section: Section) -> str:
    """By which the default images and types may name the cloud."""
    given = section.left.get("auth_url") or section.left.get("host", "")
    found = re.match(r"""["']?(?:https?://)?([\w.-]*)""", given)
    return found[1] if found else ""


def _name(section: Section, result: Conversion) -> str:
    name = re.sub(r"[^\w.-]+", "-", section.name, flags=re.ASCII).strip("_.-")[:64] or "cloud"
    if name.lower() in map(str.lower, result.pools):
        raise UsageError(f"[{section.name}] and another section would both be the pool {name}", "rename one")
    if name != section.name:
        result.note(section, f"is the pool {name}, and +TargetClouds must now say that")
    return name


def _cloud(section: Section, result: Conversion) -> Table | None:
    if section.flag("enabled") is False:
        result.note(section, "is left out, because it is not enabled")
        return None
    if not (kind := section.text("cloud_type")):
        raise UsageError(f"[{section.name}] has no cloud_type")
    if kind.lower() not in (*_PATHS, *_OPENSTACK):
        result.note(
            section,
            f"is left out: of the cloud types rota speaks AmazonEC2, Eucalyptus and OpenStack, not {kind[:40]};"
            " a pool of the kind `command` can drive any cloud with three scripts",
        )
        return None
    path = _PATHS.get(kind.lower())
    table = _openstack(section, result) if path is None else _ec2(section, path, result)
    table |= {new: section.text(old) or None for old, new in _SAME.items()}
    table["security_groups"] = section.items("security_group") or None
    table |= _caps(section, result)
    if priority := section.number("priority", -MAX_PRIORITY, MAX_PRIORITY):
        table["priority"] = -priority
        result.note(section, f"priority {priority} became {-priority}, because in rota higher is preferred")
    table["idle_timeout"] = _with_unit(section.number("vm_keep_alive", 0, _MOST_MINUTES), "m")
    table["join_timeout"] = _with_unit(section.number("boot_timeout", -1), "s")
    _note_the_rest(section, result, _OF_A_CLOUD)
    return {key: value for key, value in table.items() if value is not None}


def _ec2(section: Section, path: str, result: Conversion) -> Table:
    table = {"kind": "ec2"} | _endpoint(section, path, result)
    table |= {key: section.text(key) or None for key in _EC2_KEYS}
    if (table["access_key_id"] is None) != (table["secret_access_key"] is None):
        raise UsageError(f"[{section.name}] has only one of access_key_id and secret_access_key")
    if networks := section.items("networks"):
        table["networks"] = dict.fromkeys(networks, "")
        result.note(section, "networks: give each its subnet's id; until then they are the cloud's default")
    return table


def _openstack(section: Section, result: Conversion) -> Table:
    table: Table = {"kind": "openstack", "region": _region(section, result)}
    auth = {new: value for old, new in _AUTH.items() if (value := section.text(old))}
    of_ec2 = [key for key in ("host", "port", "secure_connection", *_EC2_KEYS) if section.text(key)]
    if auth:
        table["auth"] = _keystone(section, auth, result)
    else:
        table["cloud"] = FILL_IN
    if of_ec2:
        result.note(
            section, f"{', '.join(of_ec2)}: not carried over, since rota uses OpenStack's own interface"
        )
    if of_ec2 and not auth:
        result.note(section, "images now go by their names or ids in OpenStack, not ami-..., also in +VMAMI")
    if networks := section.items("networks"):
        table |= {"network": networks[0], "networks": {name: name for name in networks}}
    return table


def _keystone(section: Section, auth: dict[str, str], result: Conversion) -> dict[str, str]:
    if not auth.get("auth_url", "").startswith(("https://", "http://")):
        raise UsageError(f"[{section.name}] needs an auth_url that starts with https:// or http://")
    url = re.sub(r"/v2\.0/?$", "/v3", auth["auth_url"])
    if url != auth["auth_url"]:
        result.note(section, "auth_url now ends in /v3, since Keystone no longer has v2.0")
    return {"user_domain_name": "Default", "project_domain_name": "Default"} | auth | {"auth_url": url}


def _region(section: Section, result: Conversion) -> str | None:
    regions = section.items("regions")
    if regions[1:]:
        result.note(section, f"regions: a pool has one, so {', '.join(regions[1:])} each need their own")
    return regions[0] if regions else None


def _endpoint(section: Section, path: str, result: Conversion) -> Table:
    host = section.text("host")
    region = _region(section, result)
    secure = section.flag("secure_connection")
    port = section.text("port")
    if port and port != str(_PORT if path else 443):
        result.note(section, "port is not carried over: it was read only for Nimbus")
    if not (match := re.fullmatch(r"(https?://)?([\w.-]+)(:[0-9]{1,5})?(/[\w./-]*)?", host, re.ASCII)):
        if host or path:
            raise UsageError(f"host in [{section.name}] is {host[:60]!r}, and not a host's name")
        return {"region": region or "us-east-1"}
    if match[2].lower().endswith((".amazonaws.com", ".amazonaws.com.cn")):
        named = re.search(r"\b[a-z]{2}(-[a-z]+)+-[0-9]+\b", match[2].lower())
        of_host = named[0] if named else "us-east-1"
        if region in (None, of_host):
            return {"endpoint_url": f"https://{match[2].lower()}", "region": of_host}
        result.note(
            section, f"host is not carried over: it is not in {region}; in +VMAMI use the pool's name"
        )
        return {"region": region}
    scheme = match[1] or ("http://" if secure is False else "https://")
    url = f"{scheme}{match[2].lower()}{match[3] or (f':{_PORT}' if path and not match[1] else '')}{match[4] or path}"
    if not match[1]:
        result.note(section, f"host became {url}; check its scheme, port and path")
    return {"endpoint_url": url, "region": region}


def _caps(section: Section, result: Conversion) -> Table:
    slots = section.numbers("vm_slots", 0, MAX_MACHINES)
    memory_mb = section.numbers("memory")
    if slots[1:]:
        result.note(
            section, f"vm_slots has a count for each network; max_machines is their sum, {sum(slots)}"
        )
    if memory_mb[1:]:
        if min(memory_mb) < _LEAST_WORKER_MB:
            raise UsageError(
                f"memory in [{section.name}] lists a worker with {min(memory_mb)} MB, which may be part of a number",
                "give the total in MB, without a thousands separator",
            )
        result.note(section, f"memory has an entry for each worker; max_mem is their sum, {sum(memory_mb)}M")
    if not slots:
        result.note(section, "has no vm_slots, so max_machines is at its default")
    cpus = section.number("total_cpu_cores", -1)
    caps = {
        "max_mem": _with_unit(sum(memory_mb), "M"),
        "max_disk": _with_unit(section.number("storage"), "G"),
    }
    return {
        "max_machines": min(sum(slots), MAX_MACHINES) if slots else None,
        "max_cpus": None if cpus == -1 else cpus,
    } | caps


def _shared(sections: list[Section], result: Conversion) -> tuple[Table, dict[str, list[str]]]:
    """What cloud_scheduler.conf says of every pool, and its default images and instance types."""
    table: Table = {}
    defaults = {}
    for section in sections:
        if section.name.lower() == "global":
            table = _global(section, result)
        elif section.name.lower() == "job":
            defaults = {
                "images": section.items("default_vmami"),
                "types": section.items("default_vminstancetype"),
            }
        _note_the_rest(section, result, ())
    return {key: value for key, value in table.items() if value is not None}, defaults


def _global(section: Section, result: Conversion) -> Table:
    web = re.match(r"\w+://([\w.-]+)", section.text("condor_webservice_url"))
    host = section.text("condor_host_on_vm") or (web and web[1])
    graceful = section.flag("graceful_shutdown")
    return {
        "collector": host if host and host not in ("localhost", "127.0.0.1") else None,
        "high_priority": section.flag("high_priority_job_support"),
        "join_timeout": _with_unit(section.number("condor_register_time_limit", -1, _MOST_MINUTES), "m"),
        "lifetime": _with_unit(section.number("vm_lifetime", -1, _MOST_MINUTES), "m"),
        "rebalance": None if graceful is None else "drain" if graceful else "hard",
        "ban_after": section.number("ban_min_track", 1, 1_000),
        "ban_time": _with_unit(section.number("job_ban_timeout", 0, _MOST_MINUTES), "m"),
        "files": _files(section, result) or None,
    }


def _files(section: Section, result: Conversion) -> dict[str, str]:
    pairs = [(key, section.text(key), section.text(f"{key}_on_vm")) for key in ("cert_file", "key_file")]
    for key in ("ca_root_certs", "ca_signing_policies"):
        parts = (item.partition(":") for item in section.items(key))
        pairs += [(key, source, target) for source, _, target in parts]
    files = {}
    for key, source, target in pairs:
        paths = [Path(path.strip()) for path in (target or source, source)]
        if all(path.is_absolute() and path.name and ".." not in path.parts for path in paths):
            files[str(paths[0])] = str(paths[1])
        elif source or target:
            result.note(section, f"{key} is not carried over in full: `files` takes only full paths")
    return files


def _note_the_rest(section: Section, result: Conversion, known: tuple[str, ...]) -> None:
    for key in section.left:
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
        why = f"it is unknown; was {close[0]} meant?" if close else "rota has no such setting"
        result.note(section, f"{key[:60]} is not carried over: {_WHY_NOT.get(key, why)}")


def _default(entries: list[str], names: tuple[str, str]) -> str:
    """From a list of VALUE or HOST:VALUE."""
    values = {key.strip().lower(): value.strip() for key, _, value in (e.rpartition(":") for e in entries)}
    return next((values[key] for key in (*filter(None, map(str.lower, names)), "") if key in values), "")


def _types(given: str) -> list[str] | dict[str, float]:
    entries = [word.partition("=") for word in given.replace(",", " ").split()]
    for name, _, _ in entries:
        check_word("instance type", name)
    if not any(equals for _, equals, _ in entries):
        return [name for name, _, _ in entries] or [FILL_IN]
    if not all(price for _, _, price in entries):
        raise UsageError(
            "give a price for every instance type, or for none", "like m5.large=0.10,m5.xlarge=0.19"
        )
    return {name: parse_money(price) for name, _, price in entries}


def _with_unit(number: int | None, unit: str) -> str | None:
    return f"{number}{unit}" if number and number > 0 else None


def _still_to_do(pools: dict[str, Table]) -> list[str]:
    gaps: dict[str, Callable[[Table], bool]] = {
        "fill in collector, HTCondor's central manager as machines reach it": lambda t: (
            t["collector"] == FILL_IN
        ),
        "fill in cloud, its name in the clouds.yaml that OpenStack's dashboard offers": lambda t: (
            t.get("cloud") == FILL_IN
        ),
        "fill in instance_types": lambda t: t["instance_types"] == [FILL_IN],
        "give instance types their prices, to compare clouds and for budgets": lambda t: isinstance(
            t["instance_types"], list
        ),
        "set image, or every job must give +VMAMI": lambda t: "image" not in t,
        "add to `files` the token or password with which machines join HTCondor": lambda _: True,
        "the output holds secret keys, so let only the server's account read it": lambda t: (
            "secret_access_key" in t or "auth" in t
        ),
    }
    found = {gap: [name for name, table in pools.items() if has(table)] for gap, has in gaps.items()}
    return [f"{', '.join(names)}: {gap}" for gap, names in found.items() if names]
