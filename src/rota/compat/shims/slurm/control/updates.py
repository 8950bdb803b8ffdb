"""`scontrol update`, of jobs, nodes and partitions. Every setting is read before anything is changed."""

from collections.abc import Callable, Mapping
from typing import Any

from rota.client.api.client import Client
from rota.compat.shims import queue_names, rows
from rota.compat.shims.rows import Choice
from rota.compat.shims.slurm import slurm_fields
from rota.directives import begin_times, slurm
from rota.directives.meaning import own_name
from rota.directives.options import amount, filled, integer, located, one_of, yes_or_no
from rota.errors import NotFoundError, UsageError
from rota.model.views import JobView

# Slurm's name of a setting, with rota's and with what reads its value.
Settings = Mapping[str, tuple[str, Callable[[str], Any]]]


def _time(text: str) -> str | None:
    seconds = 0 if text.upper() == "NONE" else slurm.parse_time(text)
    return f"{seconds}s" if seconds else None


def _time_or_change(text: str) -> str | int | None:
    """A number is seconds to add."""
    if text[:1] in ("+", "-") and text != "-1":
        return int(f"{text[0]}{slurm.parse_time(text[1:].removeprefix('='))}")
    return _time(text)


def _memory(text: str) -> str | None:
    size_bytes = 0 if text.upper() == "UNLIMITED" else slurm.parse_memory(text)
    return f"{size_bytes >> 20}M" if size_bytes else None


def _memory_of_job(text: str) -> str:
    if not (memory := _memory(text)):
        raise UsageError("all of a node's memory can be asked for only at submit")
    return memory


def _hold(text: str) -> bool:
    if amount(text):
        raise UsageError("only 0, which holds the job, can be honoured", "Nice= orders your own jobs")
    return True


def _closed(text: str) -> bool:
    if text.upper() in ("DOWN", "INACTIVE"):
        raise UsageError(
            f"{text} cannot be honoured: a queue starts the jobs that it has",
            "DRAIN refuses new jobs, and draining its nodes stops the others from starting",
        )
    return one_of("up", "drain")(text) == "drain"


_OF_A_JOB: Settings = {
    "TimeLimit": ("time", _time_or_change),
    "Partition": ("queue", filled),
    **dict.fromkeys(("JobName", "Name"), ("name", lambda text: own_name(filled(text)))),
    "Nice": ("priority", lambda text: -integer(text)),
    "Priority": ("hold", _hold),
    "ArrayTaskThrottle": ("max_running", lambda text: amount(text) or None),
    **dict.fromkeys(("StartTime", "EligibleTime"), ("begin", begin_times.of_slurm)),
    "MinMemoryNode": ("mem", _memory_of_job),
    "ReqNodeList": ("node", lambda text: text or None),
    "ExcNodeList": ("exclude", lambda text: text or None),
    "Requeue": ("rerun", lambda text: one_of("0", "1")(text) == "1"),
}
_ONLY_BEFORE_THE_START = {"queue", "mem", "node", "exclude", "begin"}
_OF_A_NODE: Settings = {
    "State": ("state", one_of("drain", "down", "resume", "undrain", "idle")),
    "Reason": ("reason", lambda text: text.strip('"')),
}
_OF_A_PARTITION: Settings = {
    "State": ("closed", _closed),
    "MaxTime": ("max_time", _time),
    "DefaultTime": ("default_time", _time),
    "DefMemPerNode": ("default_mem", _memory),
    "PriorityTier": ("priority", integer),
    "Default": ("default", yes_or_no),
}


def run(words: list[str]) -> None:
    if "=" not in words[0] and len(words) > 1:  # as in `update job 12`
        words = [f"{words[0]}={words[1]}", *words[2:]]
    given = dict(map(_setting, words))
    # A job has a partition, so the job is looked for first.
    for names, settings, update in (
        (("jobid", "job"), _OF_A_JOB, _update_jobs),
        (("nodename", "node", "nodes"), _OF_A_NODE, _update_nodes),
        (("partitionname", "partition"), _OF_A_PARTITION, _update_partition),
    ):
        if key := next((key for key in given if key.lower() in names), None):
            target = filled(given.pop(key))
            changes = _read(given, settings)
            update(Client(), target, changes)
            return
    raise UsageError("No valid entity in update command", "name a JobId=, a NodeName= or a PartitionName=")


def _setting(word: str) -> tuple[str, str]:
    key, is_set, value = word.partition("=")
    if not is_set:
        raise UsageError(f"Invalid input: {word[:40]}", "write NAME=VALUE, and quote a value that has spaces")
    if not key.endswith(("+", "-")):
        return key, value
    name, sign = key[:-1], key[-1]
    if not "timelimit".startswith(name.lower()):
        raise UsageError(
            f"{key[:40]}= cannot be honoured: only TimeLimit moves by an amount", "give the new value"
        )
    return name, f"{sign}={value}"  # with its =, since a bare -1 means no limit


def _read(given: dict[str, str], settings: Settings) -> dict[str, Any]:
    known = f"there are {', '.join(settings)}"
    if not given:
        raise UsageError("No changes specified", known)
    changes = {}
    for key, text in given.items():
        meant = [name for name in settings if name.lower().startswith(key.lower())]
        meant = [name for name in meant if len(name) == len(key)] or meant  # Default, beside DefaultTime
        if len(meant) != 1:
            raise UsageError(f"Update of this parameter is not supported: {key[:40]}", known)
        option, parse = settings[meant[0]]
        try:
            changes[option] = parse(text)
        except UsageError as error:
            raise located(meant[0], error) from None
    return changes


def _update_jobs(client: Client, ids: str, changes: dict[str, Any]) -> None:
    is_held = changes.pop("hold", False)
    jobs = [_whole_job(client, choice, changes) for choice in slurm_fields.choices([ids])]
    if not jobs:
        raise UsageError(f"Invalid job id {ids[:40]}")
    for job, own in [(job, changes | _new_limit(job, changes)) for job in jobs]:
        if own:
            client.alter(job, **own)
        if is_held:
            client.hold(job)


def _whole_job(client: Client, choice: Choice, changes: dict[str, Any]) -> JobView:
    found = rows.of_jobs(client, [choice], finished=False)[0]
    if not found:
        raise NotFoundError(
            f"Invalid job id specified for job {choice.job}", "it is unknown, or has finished"
        )
    job = found[0].job
    if not rows.is_whole_job(found):
        raise UsageError("only a whole job can be changed, not some of its tasks", f"write JobId={job.id}")
    if not job.tasks.waiting and changes.keys() & _ONLY_BEFORE_THE_START:
        raise UsageError(f"Job is no longer pending execution for job {job.id}")
    return job


def _new_limit(job: JobView, changes: dict[str, Any]) -> dict[str, Any]:
    """Where the time limit is to move by some amount."""
    if not isinstance(more_s := changes.get("time"), int):
        return {}
    if not job.request.time_s:
        raise UsageError(f"job {job.id} has no time limit to add to or take from")
    if (limit_s := job.request.time_s + more_s) <= 0:
        raise UsageError(f"job {job.id} has a limit of only {slurm_fields.duration(job.request.time_s)}")
    return {"time": f"{limit_s}s"}


def _update_nodes(client: Client, names: str, changes: dict[str, Any]) -> None:
    nodes = ["*"] if names.upper() == "ALL" else slurm_fields.nodes(names)
    if "state" not in changes:
        raise UsageError("a reason goes with a drain", "add State=DRAIN")
    if changes["state"] not in ("drain", "down"):
        client.resume(nodes)
    elif not changes.get("reason"):
        raise UsageError("You must specify a reason when DOWNING or DRAINING a node", "add Reason=...")
    else:
        client.drain(nodes, now=changes["state"] == "down", reason=changes["reason"])


def _update_partition(client: Client, name: str, changes: dict[str, Any]) -> None:
    client.set_queue(queue_names.resolve([name], client.queues())[0], **changes)
