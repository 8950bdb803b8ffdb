"""An HTCondor pool as a cloud's demand: its waiting jobs, and the machines that rota booted for them.

Each call blocks for a bounded time. HTCondor prints nothing both for an empty answer and for none, so only a
command's status tells them apart.
"""

import contextlib
import os
import re
import secrets
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rota.errors import RefusedError, UnreachableError, UsageError
from rota.model.cluster.clouds import Condor
from rota.model.cluster.demand import Load, Need, QueueDemand
from rota.model.jobs import environment
from rota.model.jobs.job import JobPolicy
from rota.model.text import plain
from rota.model.units import MAX_SECONDS
from rota.pools import programs
from rota.pools.condor_demand import condor_jobs
from rota.pools.condor_demand.condor_jobs import Ad
from rota.pools.condor_demand.condor_startd import daemon_name

_IDLE = "JobStatus == 1"
_GIVEN = [f'unparse({name}) != ""' for name in condor_jobs.VM_ATTRIBUTES]
_DEMAND = " && ".join(
    (
        _IDLE,
        "(JobUniverse == 5 || JobUniverse == 10)",  # vanilla, with containers, and java
        f"({' || '.join([*_GIVEN, condor_jobs.NAMES_A_VM_TYPE])})",
        'regexp("^rota-[0-9a-f]+-[0-9]+$", JobBatchName) =!= true',  # a machine of the kind htcondor
    )
)
_OF_A_SLOT = ("RotaMachine", "DynamicSlot", "Activity", "JobStarts", "Cpus", "Memory", "GPUs")
_OF_ITS_JOB = ("VMKeepAlive", "VMHighPriority")
_RANGES_AT_ONCE = 400
_MOST_REASON = 1_000

JobId = tuple[int, int]


class CondorQueue:
    def __init__(self, condor: Condor) -> None:
        self._high_priority = condor.high_priority
        self._pool = ["-pool", condor.collector]
        self._schedd = [*self._pool, "-name", condor.schedd] if condor.schedd else []

    def queue_demand(self) -> QueueDemand:
        # In this order, a job that starts in between is not counted both as running and as waiting.
        loads = self._loads()
        return QueueDemand(self._needs(), loads)

    def drain(self, name: str) -> None:
        """Have the machine take no more jobs, and end once its own have.

        One that has gone is no error. One that joined seconds ago may be refused, until its master is known too.
        """
        ours = f"RotaMachine =?= {condor_jobs.quoted('the name of a machine', name)}"
        done = _run(["condor_off", *self._pool, "-peaceful", "-startd", "-name", daemon_name(name)])
        if done.returncode and _ask(["condor_status", *self._pool, "-constraint", ours, "-af", "Name"]):
            raise RefusedError(f"condor_off failed: {_complaint(done)}")

    def hold(self, jobs: Iterable[str], reason: str) -> None:
        """Those of them that are still idle."""
        ranges = _ranges(jobs)
        # The schedd pastes the reason between quotes and parses that.
        reason = plain(" ".join(reason.split())).replace('"', "'").replace("\\", "/")[:_MOST_REASON]
        for start in range(0, len(ranges), _RANGES_AT_ONCE):
            these = ["-constraint", f"{_IDLE} && ({' || '.join(ranges[start : start + _RANGES_AT_ONCE])})"]
            done = _run(["condor_hold", *self._schedd, "-reason", reason, *these])
            # Its status is the same for jobs that have gone as for jobs that are not this account's to hold.
            if _ask(["condor_q", *self._schedd, "-allusers", *these, "-limit", "1", "-af", "ClusterId"]):
                raise RefusedError(
                    f"condor_hold left jobs idle: {_complaint(done)}",
                    "the server's account must be in QUEUE_SUPER_USERS, and have submitted a job once",
                )

    def _needs(self) -> list[Need]:
        command = ["condor_q", *self._schedd, "-allusers", "-constraint", _DEMAND]
        table = _Table(("ClusterId", "ProcId", *condor_jobs.EVALUATED), condor_jobs.WRITTEN)
        alike: dict[str, list[JobId]] = defaultdict(list)
        for row in table.rows(command):
            cluster, process, rest = row.split(table.between, 2)
            alike[rest].append((int(cluster), int(process)))
        groups: dict[tuple[str, JobPolicy, str | None], list[JobId]] = defaultdict(list)
        for rest, ids in alike.items():
            ad = table.ad(rest, skipped=2)
            if not condor_jobs.is_demand(ad):
                continue
            try:
                policy, flaw = condor_jobs.policy(ad, self._high_priority), None
            except UsageError as error:
                policy, flaw = JobPolicy(), plain(str(error))
            groups[condor_jobs.owner(ad), policy, flaw] += ids
        return [
            Need(
                owner,
                policy,
                len(ids),
                tuple(f"{cluster}.{process}" for cluster, process in sorted(ids)),
                flaw,
            )
            for (owner, policy, flaw), ids in sorted(groups.items(), key=lambda group: min(group[1]))
        ]

    def _loads(self) -> dict[str, Load]:
        table, slots = _Table(_OF_A_SLOT, _OF_ITS_JOB), defaultdict(list)
        for row in table.rows(["condor_status", *self._pool, "-constraint", "isString(RotaMachine)"]):
            ad = table.ad(row)
            slots[ad["RotaMachine"].strip('"')].append(ad)
        return {name: self._load(ads) for name, ads in slots.items()}

    def _load(self, slots: list[Ad]) -> Load:
        # A claimed slot without a job is about to take one of those that still count as waiting, or to go.
        busy = [ad for ad in slots if ad["DynamicSlot"] == "true" and ad["Activity"] != '"Idle"']
        urgent, keep_alive_s = False, 0.0
        for ad in busy:  # a job may start before any look at the queue has seen its flaws
            with contextlib.suppress(UsageError):
                keep_alive_s = max(keep_alive_s, min(condor_jobs.keep_alive_s(ad) or 0, MAX_SECONDS))
            with contextlib.suppress(UsageError):
                urgent |= self._high_priority and condor_jobs.is_urgent(ad)
        return Load(
            tasks=len(busy),
            cpus=sum(condor_jobs.whole(ad, "Cpus") for ad in busy),
            memory_bytes=sum(condor_jobs.whole(ad, "Memory") for ad in busy) << 20,
            gpus=sum(condor_jobs.whole(ad, "GPUs") for ad in busy),
            urgent=urgent,
            used=bool(busy) or any(condor_jobs.whole(ad, "JobStarts") for ad in slots),
            keep_alive_s=keep_alive_s or None,
        )


class _Table:
    """One query's columns. -json evaluates nothing and -af escapes nothing, so random marks separate them."""

    def __init__(self, evaluated: Sequence[str], written: Sequence[str]) -> None:
        self._formats = dict.fromkeys(evaluated, "%V") | dict.fromkeys(written, "%r")
        mark = secrets.token_urlsafe(6)
        self.between, self._end = f"|{mark}", f";{mark}\n"

    def rows(self, command: Sequence[str]) -> list[str]:
        *rows, unfinished = _ask([*command, *self._arguments()]).split(self._end)
        if unfinished.strip() or any(row.count(self.between) != len(self._formats) - 1 for row in rows):
            raise UnreachableError(f"{command[0]} printed something that rota cannot read")
        return rows

    def ad(self, row: str, skipped: int = 0) -> Ad:
        return dict(zip(list(self._formats)[skipped:], row.split(self.between), strict=True))

    def _arguments(self) -> Iterator[str]:
        for number, (name, form) in enumerate(self._formats.items(), 1):
            yield from ("-format", form + (self.between if number < len(self._formats) else self._end), name)


def _ranges(jobs: Iterable[str]) -> list[str]:
    """A constraint for each run of consecutive jobs."""
    ids = set()
    for job in jobs:
        if not (match := re.fullmatch(r"([0-9]{1,10})\.([0-9]{1,10})", job)):
            raise UsageError(f"{job[:40]!r} is not the id of an HTCondor job")
        ids.add((int(match[1]), int(match[2])))
    firsts = sorted((cluster, process) for cluster, process in ids if (cluster, process - 1) not in ids)
    lasts = sorted((cluster, process) for cluster, process in ids if (cluster, process + 1) not in ids)
    return [
        f"ClusterId == {cluster} && ProcId >= {first} && ProcId <= {last}"
        for (cluster, first), (_, last) in zip(firsts, lasts, strict=True)
    ]


def _run(argv: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return programs.run(argv, env=environment.of_submitter(os.environ))


def _ask(argv: Sequence[str]) -> str:
    done = _run(argv)
    if done.returncode:
        raise UnreachableError(f"{argv[0]} failed: {_complaint(done)}")
    return done.stdout


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    """Without the page of general advice, or rota's own constraint."""
    said = re.sub(r"(?s:Extra Info.*)| matching constraint .*", "", done.stderr)
    return programs.complaint(subprocess.CompletedProcess(done.args, done.returncode, "", said))
