"""`squeue`."""

import sys
import time
from datetime import timedelta

from rota.client.client import Client
from rota.compat.shims import rows
from rota.compat.shims import slurm_terms as terms
from rota.compat.shims.columns import Column, Format
from rota.compat.shims.rows import Row
from rota.directives.options import Option, Said, Table, flag, idle, listed
from rota.model.jobs import State

_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_REMEMBERED = timedelta(minutes=5)  # as Slurm keeps finished jobs
_ORDER = {State.WAITING: 0, State.HELD: 1, State.RUNNING: 2}
_TABLE = Table(
    [
        Option("-j --jobs --job", "jobs", lambda text: [text], adds=True),
        Option("-u --user --users", "users", listed),
        Option("-p --partition", "queues", listed),
        Option("-n --name", "names", listed),
        Option("-w --nodelist", "nodes", listed),
        Option("-t --states --state", "states", listed),
        Option("-o --format", "format"),
        Option("-O --Format", "fields"),
        flag("-h --noheader", "bare"),
        flag("-r --array", "apart"),
        flag("-l --long", "long"),
        flag("--me", "me"),
        *idle("-a --all, --only-job-state, --noconvert, --local, --hide", takes=0),
        *idle("-M --clusters, -S --sort, -A --account, -q --qos"),
    ],
    gnu=True,
    abbreviates=True,
)


def run(words: list[str]) -> int:
    rest = _TABLE.parse(words, said := Said(), mixed=True)
    client, columns = Client(), _columns(apart="apart" in said)
    text = said.get("format", _LONG if "long" in said else _DEFAULT)
    layout = Format.of_names(columns, said.get("fields")) if "fields" in said else Format(columns, text)
    wanted = terms.states(said.get("states", ["PD", "R", "CG"]))
    finished = bool(wanted & terms.FINAL)
    if "me" in said:
        said.put("users", [client.whoami()], "")
    if chosen := terms.choices([*said.get("jobs", []), *rest]):
        found, unknown = rows.of_jobs(client, chosen, finished=finished)
        if unknown and len(chosen) == 1:
            print("slurm_load_jobs error: Invalid job id specified", file=sys.stderr)
            return 1
    else:
        user = users[0] if len(users := said.get("users", [])) == 1 else None
        jobs = client.ls(user=user, unfinished=not finished, ended_since=_REMEMBERED)
        found = rows.of_listing(client, jobs, finished=finished)
    found = [row for row in found if terms.state(row) in wanted and terms.passes(row, said.get)]
    found.sort(key=lambda row: (row.job.queue, _ORDER.get(row.state, len(_ORDER))))
    if "bare" not in said:
        print(f"{time.ctime()}\n" * ("long" in said and "format" not in said) + layout.header())
    for line in layout.lines((task for row in found for task in row.each()) if "apart" in said else found):
        print(line)
    return 0


def _place(row: Row) -> str:
    explained = terms.state(row) in ("PENDING", "FAILED", "TIMEOUT")
    return f"({terms.reason(row)})" if explained else row.node


def _time_left(row: Row) -> str:
    limit_s = row.job.request.time_s
    return terms.duration(limit_s and max(limit_s - terms.elapsed_s(row), 0))


def _columns(*, apart: bool) -> dict[str, Column[Row]]:
    return {
        "i": Column("JOBID", "JobArrayID", lambda row: terms.job_id(row, alone=apart)),
        "A": Column("JOBID", "JobID", terms.raw_id),
        "F": Column("ARRAY_JOB_ID", "ArrayJobID", lambda row: row.job.id),
        "K": Column(
            "ARRAY_TASK_ID", "ArrayTaskID", lambda row: terms.index(row) if row.status.array else "N/A"
        ),
        "j": Column("NAME", "Name", lambda row: row.name),
        "u": Column("USER", "UserName", lambda row: row.job.owner),
        "P": Column("PARTITION", "Partition", lambda row: row.job.queue),
        "t": Column("ST", "StateCompact", lambda row: terms.CODES[terms.state(row)]),
        "T": Column("STATE", "State", terms.state),
        "r": Column("REASON", "Reason", terms.reason),
        "R": Column("NODELIST(REASON)", "ReasonList", _place),
        "N": Column("NODELIST", "NodeList", lambda row: row.node),
        "B": Column("EXEC_HOST", "BatchHost", lambda row: row.node or "n/a"),
        "M": Column("TIME", "TimeUsed", lambda row: terms.duration(terms.elapsed_s(row))),
        "l": Column("TIME_LIMIT", "TimeLimit", lambda row: terms.duration(row.job.request.time_s)),
        "L": Column("TIME_LEFT", "TimeLeft", _time_left),
        "V": Column("SUBMIT_TIME", "SubmitTime", lambda row: terms.moment(row.job.submitted_at)),
        "S": Column("START_TIME", "StartTime", lambda row: terms.moment(terms.started_at(row), "N/A")),
        "e": Column("END_TIME", "EndTime", lambda row: terms.moment(terms.ended_at(row), "N/A")),
        "D": Column("NODES", "NumNodes", lambda row: 1),
        "C": Column("CPUS", "NumCPUs", lambda row: row.job.request.cpus),
        "c": Column("MIN_CPUS", "MinCPUs", lambda row: row.job.request.cpus),
        "m": Column("MIN_MEMORY", "MinMemory", terms.memory),
        "b": Column(
            "TRES_PER_NODE",
            "tres-per-node",
            lambda row: f"gres:gpu:{g}" if (g := row.job.request.gpus) else "N/A",
        ),
        "k": Column("COMMENT", "Comment", lambda row: terms.comment(row) or "(null)"),
        "E": Column("DEPENDENCY", "Dependency", terms.dependency),
        "Q": Column("PRIORITY", "PriorityLong", lambda row: row.job.priority),
        "a": Column("ACCOUNT", "Account", lambda row: "(null)"),
        "q": Column("QOS", "QOS", lambda row: "(null)"),
        "Z": Column(
            "WORK_DIR", "WorkDir", lambda row: f.submit_dir if (f := row.status.foreign) else "(null)"
        ),
    }
