"""What an HTCondor job asks of a cloud, read from Cloud Scheduler's attributes.

rota decides in Python which machine a job fits, and that machine's startd decides again in ClassAd. If they
differed, a job would wait beside an idle machine, so each rule here has its twin in condor_startd.
"""

import math
import re
from collections.abc import Mapping

from rota.errors import UsageError
from rota.model.cluster.clouds import USUAL_ARCH, CloudOptions, PerCloud, check_word, parse_arch
from rota.model.input_limits import MAX_PRIORITY
from rota.model.jobs.job import Constraints, JobPolicy, Resources
from rota.model.jobs.submissions import check_policy

Ad = Mapping[str, str]  # each attribute as HTCondor prints it

VM_ATTRIBUTES = (
    *("VMAMI", "VMInstanceType", "VMMem", "VMCPUCores", "VMCPUArch", "VMStorage", "VMNetwork", "VMName"),
    *("VMLoc", "VMMaximumPrice", "VMKeepAlive", "VMHighPriority", "VMJobPerCore", "TargetClouds"),
)
WRITTEN = (*VM_ATTRIBUTES, "Requirements")  # evaluated, a name that lacks its quotes would silently vanish
EVALUATED = ("Owner", "JobPrio", "RequestCpus", "RequestMemory", "RequestGpus")
USUAL_MEMORY_MB = 512  # of a job without VMMem
LEAST_MEMORY_MB = 128
NAMES_A_VM_TYPE = 'regexp("(^|[ (.])VMType( |[)]|$)", unparse(Requirements), "i")'  # in ClassAd

_UNSET = ("", "undefined")
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{0,20})?(?:[eE][+-]?[0-9]{1,2})?"
_STRING = r'"((?:[^"\\]|\\.)*)"'
_NAME, _EQUALS = r"\b(?:TARGET\.)?VMType\b", r"\s*(?:=\?=|==|is)\s*"
# The last branch steps over other strings, whose text is not part of the expression.
_VM_TYPE = re.compile(rf"{_NAME}{_EQUALS}{_STRING}|{_STRING}(?:{_EQUALS}({_NAME}))?", re.I | re.S)


def is_demand(ad: Ad) -> bool:
    """Any other job is for the site's own nodes. Requirements may name VMType only to keep away from it."""
    return any(ad[name] not in _UNSET for name in VM_ATTRIBUTES) or _vm_type(ad) is not None


def quoted(what: str, text: str) -> str:
    """As a ClassAd string. Escapes differ between a command line and a configuration, so there are none."""
    if re.search(r'["\\$]', text) or not text.isprintable() or len(text) > 200:
        raise UsageError(
            f"{text[:60]!r} cannot be {what}", 'use at most 200 printable characters, without ", \\ or $'
        )
    return f'"{text}"'


def owner(ad: Ad) -> str:
    return ad["Owner"].removeprefix('"').removesuffix('"')


def policy(ad: Ad, high_priority: bool) -> JobPolicy:
    quoted("an owner", owner(ad))
    if _text(ad, "VMLoc") and not _text(ad, "VMAMI"):
        raise UsageError("+VMLoc is an image for Nimbus, which rota cannot boot", "give +VMAMI too")
    price_cents, disk_gb = _number(ad, "VMMaximumPrice"), _number(ad, "VMStorage")
    cloud_options = CloudOptions(
        images=_per_cloud(ad, "VMAMI"),
        instance_types=_per_cloud(ad, "VMInstanceType"),
        network=_text(ad, "VMNetwork") or None,
        disk_bytes=math.ceil(disk_gb) << 30 if disk_gb else None,
        clouds=tuple(dict.fromkeys(name.lower() for name in _items(ad, "TargetClouds"))),
        max_price=price_cents / 100 if price_cents else None,
        keep_alive_s=keep_alive_s(ad),
        vm_type=_vm_type(ad),
    )
    quoted("a VMType", cloud_options.vm_type or "")
    found = JobPolicy(
        _request(ad),
        constraints=Constraints(labels=_labels(ad), cloud_options=cloud_options),
        priority=max(-MAX_PRIORITY, min(whole(ad, "JobPrio"), MAX_PRIORITY)),
        urgent=high_priority and is_urgent(ad),
    )
    check_policy(found)
    return found


def keep_alive_s(ad: Ad) -> float | None:
    return (_number(ad, "VMKeepAlive") or 0) * 60 or None


def is_urgent(ad: Ad) -> bool:
    return _flag(ad, "VMHighPriority")


def whole(ad: Ad, name: str) -> int:
    """Of an evaluated attribute. One that depends on the machine has no value yet, and counts as 0."""
    if ad[name] in _UNSET:
        return 0
    if not re.fullmatch(f"-?{_NUMBER}", ad[name]):
        raise UsageError(f"{name} is {ad[name][:60]}, which is no number")
    return math.ceil(float(ad[name]))


def _request(ad: Ad) -> Resources:
    """VMCPUCores and VMMem describe a machine, which is one job's, or with VMJobPerCore has one on each core."""
    cores, memory_mb = max(math.ceil(_number(ad, "VMCPUCores") or 1), 1), _number(ad, "VMMem")
    sharing = cores if _flag(ad, "VMJobPerCore") else 1
    share_mb = int((memory_mb or USUAL_MEMORY_MB) / sharing)
    return Resources(
        cpus=max(whole(ad, "RequestCpus"), cores // sharing),
        memory_bytes=max(whole(ad, "RequestMemory"), share_mb, LEAST_MEMORY_MB) << 20,
        gpus=whole(ad, "RequestGpus") or None,
    )


def _labels(ad: Ad) -> tuple[str, ...]:
    if not (arch := parse_arch(_text(ad, "VMCPUArch"))):
        return ()
    check_word("architecture", arch)
    # x86 was the default. Clouds now run such programs, and such images, on 64-bit machines.
    return (f"arch={USUAL_ARCH if arch == parse_arch('x86') else arch}",)


def _vm_type(ad: Ad) -> str | None:
    names = (match[2] if match[3] else match[1] for match in _VM_TYPE.finditer(ad["Requirements"]))
    return next((name for name in names if name is not None), None)


def _per_cloud(ad: Ad, name: str) -> PerCloud:
    parts = (item.partition(":") for item in _items(ad, name))
    found = {
        (key.strip(" ").lower(), value.strip(" ")) if colon else ("", key) for key, colon, value in parts
    }
    if len(dict(found)) < len(found):
        raise UsageError(f"+{name} has more than one value for a cloud", 'write it like "HOST:ID, HOST:ID"')
    return tuple(sorted(found))


def _items(ad: Ad, name: str) -> list[str]:
    return [item.strip(" ") for item in _text(ad, name).split(",") if item.strip(" ")]


def _flag(ad: Ad, name: str) -> bool:
    text = _text(ad, name).lower()
    if text not in ("", "true", "false", "1", "0"):
        raise UsageError(f"+{name} is {ad[name][:60]}, and not true, false, 1 or 0")
    return text in ("true", "1")


def _number(ad: Ad, name: str) -> float | None:
    text = _text(ad, name)
    if text and not re.fullmatch(_NUMBER, text):
        raise UsageError(f"+{name} is {ad[name][:60]}, and not a number from 0 up, without a unit")
    return float(text) if text else None


def _text(ad: Ad, name: str) -> str:
    written = ad[name]
    if written in _UNSET:
        return ""
    if string := re.fullmatch(_STRING, written, re.S):
        return string[1].strip(" ")
    if not re.fullmatch(f"-?{_NUMBER}|true|false", written):
        raise UsageError(
            f"+{name} is the expression {written[:60]}", "give a number, or text in double quotes"
        )
    return written
