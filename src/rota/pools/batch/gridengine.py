"""Machines that are Grid Engine jobs, through qsub, qstat, qdel and qconf."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree

from msgspec.structs import replace

from rota.errors import RefusedError, RotaError, UnreachableError
from rota.model.cluster.pools import Phase, Sighting
from rota.pools.batch.batch_engine import (
    LOG,
    PREFIX,
    TOKEN,
    BatchEngine,
    BatchOptions,
    TimeLimit,
    after_seconds,
    check_directory,
    check_options,
    finding,
    mebibytes,
    unseen,
    user_name,
)
from rota.pools.contract import Place

_RESERVED = (
    "-b",
    "-clear",
    "-cwd",
    "-e",
    "-i",
    "-j",
    "-N",
    "-o",
    "-r",
    "-S",
    "-sync",
    "-t",
    "-verify",
    "-wd",
)

_EXPANDED = re.compile(r"\$(HOME|HOSTNAME|JOB_ID|JOB_NAME|TASK_ID|USER)")  # in paths, with no way to escape


class Options(BatchOptions, frozen=True):
    engine_queue: str | None = None
    project: str | None = None
    parallel_environment: str = "smp"  # for more than one CPU. It must keep a job on one host
    memory_resource: str = "mem_free"
    gpu_resource: str = "gpu"
    directory: str | None = None  # for a machine's token and log, if machines cannot see the server's home

    def __post_init__(self) -> None:
        super().__post_init__()
        check_options(self.options, _RESERVED)
        check_directory(self.directory)


class Kind(BatchEngine):
    in_doubt = re.compile(r"commlib|\bgdi\b|unable to (contact|send)|timeout|timed out", re.IGNORECASE)
    full = re.compile(r"only \d+ jobs are allowed per (user|cluster)", re.IGNORECASE)

    def __init__(self, place: Place, options: Options) -> None:
        super().__init__(place, options, options.directory)
        self._options = options

    def _list_all(self) -> Sequence[Sighting]:
        # Only the XML has whole names. -s overrides a narrower choice in the user's .sge_qstat.
        machines = sightings(self._ask(["qstat", "-xml", "-r", "-s", "prs", "-u", user_name()]), PREFIX)
        # All of a pool that wait have asked for the same, so the first one's reason stands for the others.
        firsts: dict[str, str] = {}
        stands_for = {}
        for machine in machines:
            if machine.phase is Phase.QUEUED:
                stands_for[machine.id] = firsts.setdefault(machine.name.rpartition("-")[0], machine.id)
            elif machine.message.startswith("in error"):
                stands_for[machine.id] = machine.id
        said = self._reasons(sorted(set(stands_for.values())))
        return [
            replace(machine, message=said.get(stands_for.get(machine.id, "")) or machine.message)
            for machine in machines
        ]

    def terminate(self, machine: Sighting) -> None:
        self._ask(["qdel", machine.id], harmless="does not exist|already in deletion")

    def _reasons(self, jobs: Sequence[str]) -> dict[str, str]:
        with contextlib.suppress(RotaError):  # the listing is good without them
            if jobs:
                return reasons(self._ask(["qstat", "-j", ",".join(jobs)]))
        return {}

    def _with_hint(self, machine: Sighting) -> Sighting:
        if str(self._directory) in machine.message:
            return replace(machine, message=f"{machine.message} ({unseen(self._directory)})")
        return machine

    def _printing_end(self) -> str:
        picking = r"sed -nE 's/^hard resource_list:.*[ ,]h_rt=([^,]*).*/\1/p'"
        return after_seconds(f'{finding("qstat")}; "$qstat" -j "$JOB_ID" | {picking}')

    def _checks(self) -> Iterable[str]:
        yield from super()._checks()
        yield (
            '[ "${NHOSTS:-1}" = 1 ] || { echo "the parallel environment $PE spread this machine over $NHOSTS '
            'hosts: set parallel_environment to one whose allocation rule is \\$pe_slots"; exit 1; }'
        )

    def _time_limit(self) -> TimeLimit:
        queues = ("-q", self._options.engine_queue) if self._options.engine_queue else ()
        limits = re.findall(
            r":h_rt=(\S+)", self._ask(["qstat", "-F", "h_rt", "-s", "r", "-u", user_name(), *queues])
        )
        return TimeLimit(max(map(_seconds, limits), default=math.inf), is_usual=len(set(limits)) == 1)

    def _submission(self, name: str, folder: Path, script: str) -> tuple[Sequence[str], str]:
        cpus, options = self._place.spec.cpus, self._options
        if variable := _EXPANDED.search(str(folder)):
            raise RefusedError(
                f"Grid Engine would replace {variable[0]} in {self._directory}", "set the pool's `directory`"
            )
        resources = ",".join(self._resources())
        named = {"-q": options.engine_queue, "-A": options.account, "-P": options.project}
        return [
            # With no prefix for directives, a setup line cannot be taken for one.
            *("qsub", "-terse", "-N", name, "-r", "n", "-b", "n", "-S", "/bin/bash", "-C", ""),
            *("-wd", str(folder), "-i", TOKEN, "-o", LOG, "-j", "y"),
            *(("-pe", options.parallel_environment, str(cpus)) if cpus > 1 else ()),
            *(("-l", resources) if resources else ()),
            *options.options,
            *(word for option, value in named.items() if value for word in (option, value)),
        ], script

    def _resources(self) -> Iterable[str]:
        spec, options = self._place.spec, self._options
        if self._lifetime_s:
            yield f"h_rt={math.ceil(self._lifetime_s)}"
        if spec.memory_bytes:
            share = spec.memory_bytes / self._multiplier(options.memory_resource)
            yield f"{options.memory_resource}={mebibytes(share)}M"
        if spec.gpus:
            # Rounded down, or the shares would add up to more than a host has.
            share = math.floor(spec.gpus / self._multiplier(options.gpu_resource) * 10_000) / 10_000
            yield f"{options.gpu_resource}={share:g}"

    def _multiplier(self, resource: str) -> int:
        """How many times over Grid Engine counts a request: sites define a resource per slot or per job."""
        if self._place.spec.cpus > 1:
            for row in map(str.split, self._ask(["qconf", "-sc"]).splitlines()):
                if resource in row[:2] and row[5:6] == ["YES"]:  # its name or shortcut, and "consumable"
                    return self._place.spec.cpus
        return 1


def sightings(listing: str, prefix: str) -> list[Sighting]:
    try:
        root = ElementTree.fromstring(listing)
    except ElementTree.ParseError as error:
        raise UnreachableError(f"qstat printed XML that rota cannot read: {error}") from None
    if root.tag != "job_info":  # it reports some failures in XML, with status 0
        raise UnreachableError("qstat failed: " + " ".join("".join(root.itertext()).split()))
    jobs = (job for job in root.iter("job_list") if job.findtext("JB_name", "").startswith(prefix))
    return list({machine.id: machine for machine in map(_sighting, jobs)}.values())


def _sighting(job: ElementTree.Element) -> Sighting:
    name, number, state = (job.findtext(tag, "") for tag in ("JB_name", "JB_job_number", "state"))
    waits = "q" in state
    for ended, words in (
        ("E" in state, "in error"),
        ("d" in state, "being deleted"),
        ("R" in state, "rescheduled"),
        ("h" in state and waits, "held"),
    ):
        if ended:
            return Sighting(name, number, Phase.ENDED, f"{words} ({state})")
    if waits:
        return Sighting(name, number, Phase.QUEUED)
    return Sighting(name, number, Phase.RUNNING, ends_at=_end(job))


def _end(job: ElementTree.Element) -> float | None:
    try:
        parts = job.findtext("hard_request[@name='h_rt']", "").split(":")
        limit_s = sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
        end = datetime.fromisoformat(job.findtext("JAT_start_time", "")).timestamp() + limit_s
    except ValueError:
        return None
    return end if math.isfinite(end) else None


def reasons(details: str) -> dict[str, str]:
    """From `qstat -j`: why each job is in error, or else why it waits."""
    found = {}
    for job, text in re.findall(
        r"^job_number:\s+(\d+)$(.*?)(?=^=====|\Z)", details, re.MULTILINE | re.DOTALL
    ):
        for label in (r"error reason\s+\d+", "scheduling info"):
            if (
                said := re.search(rf"^{label}:(.*(\n\s.*)*)", text, re.MULTILINE)
            ) and "turned off" not in said[1]:
                lines = [" ".join(line.split()) for line in said[1].strip().splitlines()]
                found[job] = "; ".join(lines[-3:])  # a large cluster has a line for each host
                break
    return found


def _seconds(text: str) -> float:
    """Of [days:]hours:minutes:seconds. Anything else, like infinity, is no limit."""
    parts = text.split(":")
    if not all(map(str.isdecimal, parts)):
        return math.inf
    return sum(int(part) * unit for part, unit in zip(reversed(parts), (1, 60, 3_600, 86_400), strict=False))
