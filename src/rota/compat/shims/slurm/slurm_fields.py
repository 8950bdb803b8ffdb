"""Slurm's ids, states, reasons and fields, for rota's rows."""

import contextlib
import os
import pwd
import re
import time
from collections.abc import Iterable, Mapping

from rota.client.api.client import Client
from rota.compat.shims import queue_names
from rota.compat.shims.rows import Choice, Row
from rota.directives.meaning import own_name
from rota.directives.options import Option, Said, filled, listed
from rota.errors import UsageError
from rota.model import reasons
from rota.model.jobs import dialects
from rota.model.jobs.dialects import SLURM_TASKS
from rota.model.jobs.job import After, State
from rota.model.jobs.tasks import Cause
from rota.model.options.kinds import node_patterns
from rota.model.text import plain
from rota.model.views import JobView

CLUSTER = "rota"
REMEMBERED_S = 300  # for which `squeue` lists a finished job
UNITS = "KMGTP"
CODES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "OUT_OF_MEMORY": "OOM",
    "NODE_FAIL": "NF",
    # No job of rota's is in any of these, but tools ask for them.
    "BOOT_FAIL": "BF",
    "CONFIGURING": "CF",
    "DEADLINE": "DL",
    "PREEMPTED": "PR",
    "RESV_DEL_HOLD": "RD",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REQUEUED": "RQ",
    "RESIZING": "RS",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
    "SUSPENDED": "S",
}
FINAL = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"}
_STATES = {State.RUNNING: "RUNNING", State.SUCCEEDED: "COMPLETED", State.CANCELLED: "CANCELLED"}
_FAILURES = {
    Cause.TIME_LIMIT: "TIMEOUT",
    Cause.OUT_OF_MEMORY: "OUT_OF_MEMORY",
    Cause.NODE_LOST: "NODE_FAIL",
    Cause.PREEMPTED: "PREEMPTED",
}
_REASONS: dict[type, str] = {
    reasons.Held: "JobHeldUser",
    reasons.Dependency: "Dependency",
    reasons.AwaitsTask: "Dependency",
    reasons.BeginTime: "BeginTime",
    reasons.Backoff: "BeginTime",
    reasons.MaxRunning: "JobArrayTaskLimit",
    reasons.OverLimit: "AssociationResourceLimit",
    reasons.BehindOwn: "Priority",
    reasons.BehindOther: "Priority",
    reasons.Unavailable: "ReqNodeNotAvail",
    reasons.Reserved: "Priority",
    reasons.NoNode: "ReqNodeNotAvail",
}
_ID = re.compile(
    r"([0-9]{1,24})(?:_(?:([0-9]{1,9})|\[([0-9,:-]+)(?:%[0-9]+)?\]|\*))?(?:\.(?:batch|extern|[0-9]+))?"
)


def _clusters(text: str) -> bool:
    if other := set(listed(text)) - {CLUSTER, "all"}:
        raise UsageError(f"{min(other)[:40]} cannot be honoured: this command reaches only the cluster rota")
    return True


def users(text: str) -> list[str]:
    """Names, or numeric ids."""
    return list(map(_user, listed(text)))


def _user(word: str) -> str:
    with contextlib.suppress(KeyError, OverflowError):
        return pwd.getpwuid(int(word)).pw_name if re.fullmatch("[0-9]{1,10}", word) else word
    return word


def nodes(text: str) -> list[str]:
    return list(node_patterns(filled(text)))


def _folded(text: str) -> list[str]:
    return listed(text.lower())


CLUSTERS = Option("-M --clusters --cluster", "clusters", _clusters)
ACCOUNTS = Option("-A --account --accounts", "accounts", _folded)
QOS = Option("-q --qos", "qos", _folded)
FILTERS = ("users", "queues", "names", "nodes", "accounts", "qos")


def choices(texts: Iterable[str]) -> list[Choice]:
    """From lists like 12,13_4,14_[1-3,7]."""
    found = []
    for word in (word for text in texts for word in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text)):
        if not (match := _ID.fullmatch(word)):
            raise UsageError(f"Invalid job id {word[:40]}")
        job = int(match[1])
        array = match[2] or match[3]
        if job >= SLURM_TASKS:
            job, array = job // SLURM_TASKS, str(job % SLURM_TASKS)
        found.append(Choice.of(job, array))
    return found


def states(texts: Iterable[str]) -> set[str]:
    names = {code: name for name, code in CODES.items()} | {name: name for name in CODES}
    words = {text.upper() for text in texts}
    if unknown := words - {"ALL", *names}:
        raise UsageError(f"Invalid job state specified: {min(unknown)[:40]}")
    return set(CODES) if "ALL" in words else {names[word] for word in words}


def state(row: Row) -> str:
    if row.state is State.FAILED:
        return _FAILURES.get((row.attempt and row.attempt.cause) or Cause.EXIT_CODE, "FAILED")
    return "COMPLETING" if row.stopping else _STATES.get(row.state, "PENDING")


def reason(row: Row) -> str:
    if state(row) == "PENDING":
        return _REASONS.get(type(row.job.reason), "Resources")
    return {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit"}.get(state(row), "None")


def index(row: Row, *, bracketed: bool = False) -> str:
    if row.attempt or (not bracketed and len(row.numbers) == len(row.numbers[0]) == 1):
        return str(row.numbers[0][0])
    parts = (
        f"{r[0]}" + (f"-{r[-1]}" if len(r) > 1 else "") + (f":{r.step}" if len(r) > 1 and r.step > 1 else "")
        for r in row.numbers
    )
    text = ",".join(parts) + (f"%{row.job.max_running}" if row.job.max_running else "")
    return f"[{text}]" if bracketed else text


def job_id(row: Row, *, alone: bool = False) -> str:
    """`alone` says that the row was split off from its array."""
    return f"{row.job.id}_{index(row, bracketed=not alone)}" if row.status.array else str(row.job.id)


def raw_id(row: Row) -> int:
    return dialects.slurm_id(row.job.id, row.numbers[0][0] if row.status.array and row.attempt else None)


def elapsed_s(row: Row) -> int:
    return int(row.wall_s)


def duration(seconds: float | None, *, full: bool = False) -> str:
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(int(seconds), 86_400)
    hours = rest // 3_600
    minutes = rest // 60 % 60
    rest = rest % 60
    if days or full:
        return (f"{days}-" if days else "") + f"{hours:02}:{minutes:02}:{rest:02}"
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def moment(at: float | None, otherwise: str = "Unknown") -> str:
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    return (
        time.strftime(form if "%" in form else "%Y-%m-%dT%H:%M:%S", time.localtime(at)) if at else otherwise
    )


def started_at(row: Row) -> float | None:
    return row.attempt.started_at if row.attempt else None


def starts_at(row: Row) -> float | None:
    """A pending job shows its begin time there."""
    return (
        row.job.begin_at
        if isinstance(row.job.reason, reasons.BeginTime) and not row.attempt
        else started_at(row)
    )


def ended_at(row: Row) -> float | None:
    return row.attempt.ended_at if row.attempt else row.job.ended_at


def ends_at(row: Row) -> float | None:
    """Of a running task, when its limit ends it. Scripts read this to save their state in time."""
    limit_s = row.job.request.time_s
    if row.attempt and not row.attempt.ended_at and limit_s:
        return row.attempt.started_at + limit_s
    return ended_at(row)


def size(count: int, unit: str, wanted: str | None = None) -> str:
    """A count of one of UNITS in the wanted one, or else in the largest that leaves it whole."""
    if not count:
        return "0"
    power = UNITS.index(unit)
    if wanted:
        scaled = count * 1024.0 ** (power - UNITS.index(wanted))
        return f"{scaled:.{0 if scaled.is_integer() else 2}f}{wanted}"
    while not count % 1024 and power < len(UNITS) - 1:
        count //= 1024
        power += 1
    return f"{count}{UNITS[power]}"


def memory(row: Row, unit: str | None = None) -> str:
    return size((row.job.request.memory_bytes or 0) >> 20, "M", unit)


def tres(amounts: Mapping[str, object]) -> str:
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def exit_code(row: Row) -> str:
    return f"{row.attempt.exit_code or 0}:{row.attempt.signal or 0}" if row.attempt else "0:0"


def comment(row: Row) -> str:
    return plain((row.status.batch_compat and row.status.batch_compat.comment) or "")


def dependency(row: Row) -> str:
    waits = row.job.after if reason(row) == "Dependency" else ()
    return ",".join(f"{_dependency(after)}(unfulfilled)" for after in waits) or "(null)"


def _dependency(after: After) -> str:
    if after.each:
        return f"aftercorr:{after.job}_*"
    words = {"success": "afterok", "failure": "afternotok", "any": "afterany"}
    return f"{words[after.on]}:{after.name.replace('.', '_')}"


def resolve_partitions(client: Client, said: Said) -> None:
    """So that the name with which a job was submitted also finds it."""
    if "queues" in said:
        said.put("queues", queue_names.resolve(said.get("queues"), client.queues()), "")


def with_names(jobs: list[JobView], said: Said) -> list[JobView]:
    """Spares asking about the tasks of jobs that `passes` would drop, as tools look for theirs every few seconds."""
    if "names" not in said:
        return jobs
    names = set(map(own_name, said.get("names")))
    return [job for job in jobs if plain(job.name) in names]


def passes(row: Row, said: Said) -> bool:
    own = (row.job.owner, row.job.queue, row.name, row.node, row.account.lower(), row.qos)
    return all(key not in said or value in said.get(key) for key, value in zip(FILTERS, own, strict=True))
