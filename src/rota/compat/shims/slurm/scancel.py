"""`scancel`."""

import sys

from rota.client.api.client import Client
from rota.client.transport import own_task
from rota.compat.shims import rows
from rota.compat.shims.main import complain
from rota.compat.shims.rows import Row
from rota.compat.shims.slurm import slurm_fields
from rota.directives.options import Option, Said, Table, flag, idle, listed, refused
from rota.errors import DeniedError, UsageError
from rota.model.jobs.dialects import Reach
from rota.model.jobs.job import State
from rota.model.jobs.tasks import parse_signal

_VARIABLES = {
    f"SCANCEL_{name.upper()}": f"--{name}"
    for name in (
        "account",
        "batch",
        "full",
        "interactive",
        "name",
        "partition",
        "qos",
        "state",
        "user",
        "wckey",
    )
}
_TABLE = Table(
    [
        Option("-n --name --jobname", "names", lambda text: [text]),
        Option("-u --user", "users", slurm_fields.users),
        Option("-p --partition", "queues", listed),
        Option("-w --nodelist", "nodes", slurm_fields.nodes),
        Option("-t --state", "states", listed),
        Option("-s --signal", "signal", parse_signal),
        flag("-b --batch", "reach", Reach.SHELL),
        flag("-f --full", "reach", Reach.ALL),
        flag("-v --verbose", "verbose"),
        flag("--me", "me"),
        *(slurm_fields.ACCOUNTS, slurm_fields.QOS, slurm_fields.CLUSTERS),
        flag("-Q --quiet", "verbose", False),
        # Every request goes through the server, and there is no burst buffer to wait for.
        *idle("--ctld, -H --hurry", takes=0),
        *refused("-i --interactive, --wckey, -R --reservation, --sibling", "rota has nothing like it"),
    ],
    gnu=True,
    abbreviates=True,
)


def run(words: list[str]) -> int:
    said = Said()
    _TABLE.parse_variables(_VARIABLES, said)
    ids = _TABLE.parse(words, said, mixed=True)
    if any("." in word for word in ids):
        raise UsageError("a step cannot be cancelled alone", "name its job")
    client = Client()
    slurm_fields.resolve_partitions(client, said)
    chosen = slurm_fields.choices(ids)
    unknown = list[int]()
    is_filtered = bool(said.values.keys() & {*slurm_fields.FILTERS, "states"})
    if "me" in said or (not chosen and "users" not in said and is_filtered):
        said.put("users", [client.whoami()], "")  # a filter alone never reaches other people's jobs
    if chosen:
        found, unknown = rows.of_jobs(client, chosen, finished=False)
    elif "users" in said:
        found = rows.of_listing(client, client.ls(unfinished=True), finished=False)
    else:
        raise UsageError("No job identification provided")
    wanted = slurm_fields.states(said.get("states", ["ALL"]))
    jobs = rows.by_job(
        row for row in found if slurm_fields.state(row) in wanted and slurm_fields.passes(row, said)
    )
    status = 0
    for job in sorted(dict.fromkeys([*(choice.job for choice in chosen), *jobs]), key=own_task.is_own):
        if said.get("verbose"):
            print(f"scancel: Terminating job {job}", file=sys.stderr)
        try:
            if job in jobs:
                _act(client, jobs[job], said)
            elif said.get("verbose"):
                why = (
                    "Invalid job id specified"
                    if job in unknown
                    else "Job/step already completing or completed"
                )
                complain("scancel", f"Kill job error on job id {job}: {why}")
        except DeniedError:
            complain("scancel", f"Kill job error on job id {job}: Access/permission denied")
            status = 1
    return status


def _act(client: Client, found: list[Row], said: Said) -> None:
    if said.get("signal", "SIGKILL") == "SIGKILL":
        rows.cancel(client, found)
        return
    for row in sorted(found, key=rows.is_own):
        if row.state is State.RUNNING:
            reach = said.get("reach", Reach.STEPS if row.status.batch_compat else Reach.ALL)
            client.signal(f"{row.job.id}.{row.numbers[0][0]}", said.get("signal"), reach)
