"""`squeue`."""

import math
import sys
import time
from collections.abc import Callable
from datetime import timedelta

from rota.client.api.client import Client
from rota.compat.shims import rows
from rota.compat.shims.rows import Row
from rota.compat.shims.slurm import slurm_fields
from rota.compat.shims.slurm.columns import Column, Format, sort
from rota.directives.options import Option, Said, Table, flag, idle, listed
from rota.model.jobs.job import State

_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_STARTS = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_MOST_ESTIMATES = 200  # each is a request
_ORDER = {State.WAITING: 0, State.HELD: 1, State.RUNNING: 2}
_TABLE = Table(
    [
        Option("-j --jobs --job", "jobs", lambda text: [text], adds=True),
        Option("-u --user --users", "users", slurm_fields.users),
        Option("-p --partition", "queues", listed),
        Option("-n --name", "names", listed),
        Option("-w --nodelist", "nodes", slurm_fields.nodes),
        Option("-t --states --state", "states", listed),
        Option("-o --format", "format"),
        Option("-O --Format", "fields"),
        flag("-h --noheader", "bare"),
        flag("-r --array", "apart"),
        flag("-l --long", "long"),
        flag("--me", "me"),
        flag("--start", "start"),
        Option("-S --sort", "order", listed, dashed=True),
        flag("--noconvert", "unconverted"),
        *(slurm_fields.ACCOUNTS, slurm_fields.QOS, slurm_fields.CLUSTERS),
        # No queue is hidden, there is one cluster, and showing more than the state does no harm.
        *idle("-a --all, --hide, --local, --only-job-state", takes=0),
    ],
    gnu=True,
    abbreviates=True,
)
_VARIABLES = {
    f"SQUEUE_{name.upper()}": f"--{name}"
    for name in ("account", "array", "format", "partition", "qos", "sort", "states", "users")
} | {"SQUEUE_NAMES": "--name", "SQUEUE_FORMAT2": "--Format"}


def run(words: list[str]) -> int:
    typed = Said()
    rest = _TABLE.parse(words, typed, mixed=True)
    said = Said()
    _TABLE.parse_variables(_VARIABLES, said)
    for key in ("format", "fields") if typed.values.keys() & {"format", "fields", "long"} else ():
        said.values.pop(key, None)
    said.overrule(typed)
    client = Client()
    slurm_fields.resolve_partitions(client, said)
    if "start" in said:
        said.values = {"format": _STARTS, "states": ["PD"], "order": ["S"]} | said.values
    estimates: dict[int, float | None] = {}
    columns = _columns(estimates, apart="apart" in said, unit="M" if "unconverted" in said else None)
    text = said.get("format", _LONG if "long" in said else _DEFAULT)
    layout = Format.of_names(columns, said.get("fields")) if "fields" in said else Format(columns, text)
    wanted = slurm_fields.states(said.get("states", ["PD", "R", "CG"]))
    finished = bool(wanted & slurm_fields.FINAL)
    if "me" in said:
        said.put("users", [client.whoami()], "")
    if chosen := slurm_fields.choices([*said.get("jobs", []), *rest]):
        found, unknown = rows.of_jobs(client, chosen, finished=finished)
        if unknown and len(chosen) == 1:
            print("slurm_load_jobs error: Invalid job id specified", file=sys.stderr)
            return 1
    else:
        user = users[0] if len(users := said.get("users", [])) == 1 else None
        jobs = client.ls(
            user=user, unfinished=not finished, ended_since=timedelta(seconds=slurm_fields.REMEMBERED_S)
        )
        jobs = slurm_fields.with_names(jobs, said)
        found = rows.of_listing(client, jobs, finished=finished)
    found = [row for row in found if slurm_fields.state(row) in wanted and slurm_fields.passes(row, said)]
    if layout.has(columns["S"]) or "S" in (key.lstrip("+-") for key in said.get("order", [])):
        estimates |= _estimates(client, found)
    if "apart" in said and "order" in said:
        found = [task for row in found for task in row.each()]
    sort(found, columns | {"p": columns["Q"]}, said.get("order", ["P", "t"]))
    if "bare" not in said:
        print((f"{time.ctime()}\n" if "long" in said and "format" not in said else "") + layout.header())
    for line in layout.lines((task for row in found for task in row.each()) if "apart" in said else found):
        print(line)
    return 0


def _estimates(client: Client, found: list[Row]) -> dict[int, float | None]:
    """When the oldest of the jobs that wait are likely to start."""
    waiting = sorted({row.job.id for row in found if row.state is State.WAITING})
    return {job: client.why(job).estimated_start for job in waiting[:_MOST_ESTIMATES]}


def _place(row: Row) -> str:
    explained = slurm_fields.state(row) in ("PENDING", "FAILED", "TIMEOUT")
    return f"({slurm_fields.reason(row)})" if explained else row.node


def _left_s(row: Row) -> float | None:
    limit_s = row.job.request.time_s
    return limit_s and max(limit_s - slurm_fields.elapsed_s(row), 0)


def _rank(row: Row) -> int:
    return _ORDER.get(row.state, len(_ORDER))


def _duration(title: str, name: str, seconds: Callable[[Row], float | None]) -> Column[Row]:
    return Column(
        title,
        name,
        lambda row: slurm_fields.duration(seconds(row)),
        lambda row: math.inf if (s := seconds(row)) is None else s,
    )


def _moment(title: str, name: str, at: Callable[[Row], float | None]) -> Column[Row]:
    return Column(
        title, name, lambda row: slurm_fields.moment(at(row), "N/A"), lambda row: at(row) or math.inf
    )


def _columns(estimates: dict[int, float | None], *, apart: bool, unit: str | None) -> dict[str, Column[Row]]:
    def starts_at(row: Row) -> float | None:
        estimate = estimates.get(row.job.id) if row.state is State.WAITING else None
        return estimate or slurm_fields.starts_at(row)

    return {
        "i": Column("JOBID", "JobArrayID", lambda row: slurm_fields.job_id(row, alone=apart)),
        "A": Column("JOBID", "JobID", slurm_fields.raw_id),
        "F": Column("ARRAY_JOB_ID", "ArrayJobID", lambda row: row.job.id),
        "K": Column(
            "ARRAY_TASK_ID", "ArrayTaskID", lambda row: slurm_fields.index(row) if row.status.array else "N/A"
        ),
        "j": Column("NAME", "Name", lambda row: row.name),
        "u": Column("USER", "UserName", lambda row: row.job.owner),
        "P": Column("PARTITION", "Partition", lambda row: row.job.queue),
        "t": Column("ST", "StateCompact", lambda row: slurm_fields.CODES[slurm_fields.state(row)], _rank),
        "T": Column("STATE", "State", slurm_fields.state, _rank),
        "r": Column("REASON", "Reason", slurm_fields.reason),
        "R": Column("NODELIST(REASON)", "ReasonList", _place),
        "N": Column("NODELIST", "NodeList", lambda row: row.node),
        "B": Column("EXEC_HOST", "BatchHost", lambda row: row.node or "n/a"),
        "M": _duration("TIME", "TimeUsed", slurm_fields.elapsed_s),
        "l": _duration("TIME_LIMIT", "TimeLimit", lambda row: row.job.request.time_s),
        "L": _duration("TIME_LEFT", "TimeLeft", _left_s),
        "V": _moment("SUBMIT_TIME", "SubmitTime", lambda row: row.job.submitted_at),
        "S": _moment("START_TIME", "StartTime", starts_at),
        "Y": Column("SCHEDNODES", "SchedNodes", lambda row: "(null)"),
        "e": _moment("END_TIME", "EndTime", slurm_fields.ends_at),
        "D": Column("NODES", "NumNodes", lambda row: row.job.request.node_count),
        "C": Column("CPUS", "NumCPUs", lambda row: row.cpus),
        "c": Column("MIN_CPUS", "MinCPUs", lambda row: row.job.request.cpus),
        "m": Column(
            "MIN_MEMORY",
            "MinMemory",
            lambda row: slurm_fields.memory(row, unit),
            lambda row: row.job.request.memory_bytes or 0,
        ),
        "b": Column(
            "TRES_PER_NODE",
            "tres-per-node",
            lambda row: f"gres:gpu:{g}" if (g := row.job.request.gpus) else "N/A",
        ),
        "k": Column("COMMENT", "Comment", lambda row: slurm_fields.comment(row) or "(null)"),
        "E": Column("DEPENDENCY", "Dependency", slurm_fields.dependency),
        "Q": Column("PRIORITY", "PriorityLong", lambda row: row.job.priority, lambda row: row.job.priority),
        "a": Column("ACCOUNT", "Account", lambda row: row.account or "(null)"),
        "q": Column("QOS", "QOS", lambda row: row.qos or "(null)"),
        "Z": Column(
            "WORK_DIR",
            "WorkDir",
            lambda row: (row.status.batch_compat and row.status.batch_compat.submit_dir) or "(null)",
        ),
    }
