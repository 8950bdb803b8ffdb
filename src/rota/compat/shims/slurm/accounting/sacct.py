"""`sacct`. It lists jobs, and no steps."""

import math
import os
import time
from collections.abc import Callable, Mapping

from rota.client.api.client import Client
from rota.compat.shims import rows
from rota.compat.shims.rows import Row
from rota.compat.shims.slurm import slurm_fields
from rota.compat.shims.slurm.accounting import moments, tables
from rota.compat.shims.slurm.accounting.tables import Field
from rota.directives.options import Option, Said, Table, flag, idle, listed, one_of, refused
from rota.errors import UsageError
from rota.model.jobs.job import State

_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_LONG = (
    "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,"
    "AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AllocCPUS,"
    "Elapsed,State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,"
    "MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,"
    "AveDiskWrite,ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,"
    "TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,TRESUsageOutMaxNode,"
    "TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot"
)
_TABLE = Table(
    [
        Option("-j --jobs --job", "jobs", lambda text: [text], adds=True),
        Option("-o --format --fields", "fields", listed, adds=True),
        Option("-u --user --uid", "users", slurm_fields.users),
        Option("-r --partition", "queues", listed),
        Option("--name", "names", listed),
        Option("-N --nodelist", "nodes", slurm_fields.nodes),
        Option("-s --state", "states", listed),
        Option("-S --starttime", "since", moments.parse),
        Option("-E --endtime", "until", moments.parse),
        Option("--delimiter", "delimiter"),
        Option("-b --brief", "fields", lambda: ["JobID", "State", "ExitCode"], takes=0, adds=True),
        flag("-a --allusers", "everyone"),
        Option("-l --long", "fields", lambda: listed(_LONG), takes=0, adds=True),
        Option("--units", "unit", lambda text: one_of(*slurm_fields.UNITS.lower())(text).upper()),
        *tables.OPTIONS,
        flag("--array", "apart"),
        flag("--noconvert", "unconverted"),
        *(slurm_fields.ACCOUNTS, slurm_fields.QOS, slurm_fields.CLUSTERS),
        *idle("-X --allocations, -L --allclusters, --local", takes=0),  # it has no steps, and one cluster
        *refused("-D --duplicates", "it lists a task's last attempt; `rota show JOB.TASK` lists them all"),
    ],
    gnu=True,
    abbreviates=True,
)


def _fields(said: Said, leaders: Mapping[int, Row]) -> dict[str, Field[Row]]:
    unit = said.get("unit", "M" if "unconverted" in said else None)

    def peak(row: Row) -> object:
        if not (peak_bytes := row.attempt and row.attempt.peak_memory_bytes):
            return None
        if "unconverted" in said and "unit" not in said:
            return peak_bytes
        return slurm_fields.size(peak_bytes >> 10, "K", said.get("unit", "K"))

    def tres(row: Row) -> str:
        request = row.job.request
        nodes = request.node_count
        megabytes = nodes * (request.memory_bytes or 0) >> 20
        amounts = {
            "billing": row.cpus,
            "cpu": row.cpus,
            "gres/gpu": nodes * (request.gpus or 0),
            "mem": megabytes and slurm_fields.size(megabytes, "M", unit),
            "node": nodes,
        }
        return slurm_fields.tres(amounts)

    def duration(seconds: Callable[[Row], float | None]) -> Field[Row]:
        return Field(10, lambda row: slurm_fields.duration(seconds(row), full=True))

    def raw_id(row: Row) -> int:
        leader = leaders.get(row.job.id)
        return row.job.id if leader and leader.numbers == row.numbers else slurm_fields.raw_id(row)

    def held_s(row: Row) -> int:
        return slurm_fields.elapsed_s(row) * row.cpus

    fields: dict[str, Field[Row]] = {
        "JobID": Field(-12, lambda row: slurm_fields.job_id(row, alone="apart" in said)),
        "JobIDRaw": Field(-12, raw_id),
        "JobName": Field(10, lambda row: row.name),
        "User": Field(9, lambda row: row.job.owner),
        "Group": Field(9, lambda row: row.group),
        "Partition": Field(10, lambda row: row.job.queue),
        "Cluster": Field(10, lambda row: slurm_fields.CLUSTER),
        "Account": Field(10, lambda row: row.account),
        "QOS": Field(10, lambda row: row.qos),
        "State": Field(10, slurm_fields.state),
        "Reason": Field(22, slurm_fields.reason),
        "ExitCode": Field(8, slurm_fields.exit_code),
        **dict.fromkeys(("AllocCPUS", "NCPUS"), Field(10, lambda row: row.cpus)),
        "ReqCPUS": Field(10, lambda row: row.job.request.total_cpus),
        "NNodes": Field(8, lambda row: row.job.request.node_count),
        "NodeList": Field(15, lambda row: row.node or "None assigned"),
        "Submit": Field(19, lambda row: slurm_fields.moment(row.job.submitted_at)),
        "Start": Field(19, lambda row: slurm_fields.moment(slurm_fields.started_at(row))),
        "End": Field(19, lambda row: slurm_fields.moment(slurm_fields.ended_at(row))),
        "Elapsed": duration(slurm_fields.elapsed_s),
        "ElapsedRaw": Field(10, slurm_fields.elapsed_s),
        "Timelimit": duration(lambda row: row.job.request.time_s),
        "CPUTime": duration(held_s),
        "CPUTimeRAW": Field(10, held_s),
        "TotalCPU": duration(lambda row: (row.attempt and row.attempt.cpu_s) or 0),
        "ReqMem": Field(10, lambda row: slurm_fields.memory(row, unit)),
        "MaxRSS": Field(10, peak),
        "ReqTRES": Field(10, tres),
        "AllocTRES": Field(10, lambda row: tres(row) if row.attempt else None),
        "Comment": Field(14, slurm_fields.comment),
    }
    # rota does not measure the rest, and Slurm has them only for steps.
    return fields | {
        name: Field(max(len(name), 10), lambda row: None) for name in listed(_LONG) if name not in fields
    }


def run(words: list[str]) -> int:
    if rest := _TABLE.parse(words, said := Said(), mixed=True):
        raise UsageError(f"Unknown arguments: {rest[0][:40]}", "jobs are named with -j")
    leaders: dict[int, Row] = {}
    known = _fields(said, leaders)
    asked = said.get("fields") or listed(os.environ.get("SACCT_FORMAT") or _DEFAULT)
    fields = tables.choose(
        known, (each for text in asked for each in (known if text.upper() == "ALL" else [text]))
    )
    found = _chosen(Client(), said)
    if "jobs" not in said:
        leaders |= {job: min(own, key=_precedence) for job, own in rows.by_job(found).items()}
    tables.show(fields, (task for row in found for task in row.each()) if "apart" in said else found, said)
    return 0


def _precedence(row: Row) -> tuple[bool, bool, bool]:
    """On Slurm one task has its array's own id, and Snakemake takes its state for that of all.

    So that is one that waits or runs for as long as any does, and then one that did not succeed.
    """
    return row.state.finished, bool(row.attempt), row.state is State.SUCCEEDED


def _chosen(client: Client, said: Said) -> list[Row]:
    slurm_fields.resolve_partitions(client, said)
    wanted = slurm_fields.states(said.get("states", ["ALL"]))
    since = said.get("since", None if "jobs" in said else moments.parse("today"))
    if "jobs" in said:
        found = rows.of_jobs(client, slurm_fields.choices(said.get("jobs")), finished=True)[0]
    else:
        user = None if "everyone" in said or "users" in said else client.whoami()
        jobs = client.ls(user=user, ended_since=since, until=said.get("until"))
        found = rows.of_listing(client, slurm_fields.with_names(jobs, said), finished=True)
    span = (
        (since.timestamp() if since else 0),
        (said.get("until").timestamp() if "until" in said else math.inf),
    )
    found = [row for row in found if slurm_fields.passes(row, said)]
    if "states" in said and said.values.keys() & {"since", "until"}:
        return [row for row in found if wanted & _states_during(row, *span)]
    return [row for row in found if slurm_fields.state(row) in wanted and _states_during(row, *span)]


def _states_during(row: Row, since: float, until: float) -> set[str]:
    """Those that it was in at some time between the two."""
    ended = slurm_fields.ended_at(row) or (time.time() if row.state.finished else math.inf)
    started = slurm_fields.started_at(row) or ended
    spans = [("PENDING", row.job.submitted_at, started), (slurm_fields.state(row), ended, ended)]
    if row.attempt:
        spans.append(("RUNNING", started, ended))
    return {state for state, first, last in spans if first < math.inf and first <= until and last >= since}
