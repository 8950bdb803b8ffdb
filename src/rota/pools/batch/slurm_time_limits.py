"""The longest time that Slurm would give a job: by its partition, its QOS and its account.

A limit that is found too low would refuse work that could run, so wherever there is doubt the higher one counts.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rota.errors import RotaError
from rota.pools.batch.batch_engine import TimeLimit

Ask = Callable[[Sequence[str]], str]  # runs one of Slurm's commands, and gives what it printed


class Job(NamedTuple):
    user: str
    partitions: str | None
    account: str | None
    qos: str | None
    cluster: str | None


class _Association(NamedTuple):
    account: str
    partition: str
    default_qos: str
    allowed_qos: str
    longest: str


class _Qos(NamedTuple):
    longest: str = ""
    flags: str = ""


def of_job(ask: Ask, job: Job) -> TimeLimit:
    scontrol = ["scontrol", *([f"--clusters={job.cluster}"] if job.cluster else [])]
    config = dict(re.findall(r"^(\w+) *= (.*)$", ask([*scontrol, "show", "config"]), re.MULTILINE))
    listing = ask([*scontrol, "--all", "--oneliner", "show", "partition"])
    partitions = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in listing.splitlines()]
    if job.partitions:
        partitions = [each for each in partitions if each.get("PartitionName") in job.partitions.split(",")]
    has_plugins = (
        config.get("JobSubmitPlugins", "(null)") != "(null)"
    )  # which may choose a partition, a QOS or a time
    if not job.partitions and not has_plugins:
        partitions = [each for each in partitions if each.get("Default") == "YES"]
    accounting = _accounting(ask, job, config)
    associations, every_qos = accounting or ([], {})

    def longest_in(partition: dict[str, str]) -> float:
        own = [each for each in associations if each.partition == partition.get("PartitionName")]
        association = next(iter(own or [each for each in associations if not each.partition]), None)
        association = association or _Association("", "", "", "", "")
        allowed = association.allowed_qos.split(",")
        usual = association.default_qos or (allowed[0] if len(allowed) == 1 else "normal")
        names = [job.qos.lower()] if job.qos else allowed if has_plugins else [usual]
        of_partition = every_qos.get(partition.get("QoS", ""), _Qos())
        return max(
            _longest_s(partition, of_partition, every_qos.get(name, _Qos()), association) for name in names
        )

    longest_s = max(map(longest_in, partitions), default=math.inf)
    has_shorter_default = any(_seconds(each.get("DefaultTime", "")) < longest_s for each in partitions)
    return TimeLimit(longest_s, is_usual=bool(accounting) and not (has_shorter_default or has_plugins))


def _accounting(
    ask: Ask, job: Job, config: dict[str, str]
) -> tuple[list[_Association], dict[str, _Qos]] | None:
    """None where the site does not let its users ask."""
    if "limits" not in config.get("AccountingStorageEnforce", ""):
        return [], {}

    def show(*words: str) -> list[list[str]]:
        listing = ask(["sacctmgr", "--noheader", "--parsable2", "show", *words])
        return [line.split("|") for line in listing.splitlines()]

    own = f"user={job.user}", f"cluster={config.get('ClusterName', '')}"
    chosen = f"account={job.account}" if job.account else "onlydefaults"
    try:
        associations = show("assoc", *own, chosen, "format=account,partition,defaultqos,qos,maxwall")
        every_qos = show("qos", "format=name,maxwall,flags")
    except RotaError:
        return None
    return (
        [_Association(*row) for row in associations if len(row) == len(_Association._fields)],
        {row[0]: _Qos(*row[1:3]) for row in every_qos},
    )


def _longest_s(
    partition: dict[str, str], of_partition: _Qos, of_job: _Qos, association: _Association
) -> float:
    """Of the accounting's limits only the first that is set counts. The partition's own holds beside it."""
    in_order = (of_job, of_partition) if "OverPartQOS" in of_job.flags else (of_partition, of_job)
    by_accounting = _seconds(in_order[0].longest or in_order[1].longest or association.longest)
    if "PartitionTimeLimit" in of_job.flags:
        return by_accounting
    return min(by_accounting, _seconds(partition.get("MaxTime", "")))


def _seconds(text: str) -> float:
    """Of [days-]hours:minutes:seconds. Anything else, like UNLIMITED, is no limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    if not match:
        return math.inf
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest or math.inf
