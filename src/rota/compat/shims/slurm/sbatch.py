"""`sbatch`."""

import os
import sys

from rota.client.api.client import Client
from rota.client.submit import scripts
from rota.client.submit.drafts import Draft
from rota.compat.shims import submitting
from rota.directives import reading, slurm
from rota.directives.options import Said
from rota.errors import UsageError
from rota.model.jobs.dialects import Dialect

# What means the same beside #PBS lines.
_SHARED = {"name", "queue", "time", "hold", "after", "array", "max_running", "cwd", "rerun", "account"}
# What #PBS lines may ask for, each with the ways in which #SBATCH lines overrule it.
_CPUS = ("tasks", "tasks_per_node", "cpus_per_task", "nodes")
_OVERRULED_BY = {
    **{key: (key,) for key in ("name", "queue", "time", "hold", "after", "array", "stdout", "stderr")},
    **dict.fromkeys(("select", "nodes", "cpus"), _CPUS),
    **dict.fromkeys(("mem", "pmem"), ("memory",)),
}
_OF_THE_COMMAND = {"terse", "quiet", "wait", "verify"}


def run(words: list[str]) -> int:
    typed = Said()
    rest = slurm.TABLE.parse(words, typed)
    if "wrap" not in typed:
        read = submitting.script_of(rest)
    elif rest:
        raise UsageError("--wrap takes no script and no arguments")
    else:
        read = scripts.of_data(b"#!/bin/sh\n%b\n" % os.fsencode(typed.get("wrap")), "-")
        typed.values.setdefault("name", os.environ.get("SBATCH_JOB_NAME") or "wrap")
    made, said = submitting.draft(_dialect(read[1], typed), typed, rest[1:], read)
    _check_pbs_lines(read[1], made, said)
    if "verify" in said:
        submitting.check(made)
        print("sbatch: the script is understood, and nothing was submitted", file=sys.stderr)
        return 0
    client = Client()
    job = submitting.send(client, made)
    if "terse" in said or "quiet" not in said:
        print(job.id if "terse" in said else f"Submitted batch job {job.id}", flush=True)
    if "wait" not in said:
        return 0
    client.wait(job)
    status = client.statuses([job.id])[job.id]
    assert status
    return max(
        (each.attempt and each.attempt.exit_code) or int(each.state != "succeeded") for each in status.tasks
    )


def _check_pbs_lines(script: bytes, made: Draft, said: Said) -> None:
    """Slurm reads them under the #SBATCH lines, and rota reads one kind. They may only repeat what those say."""
    batch_compat = made.command.batch_compat
    if (
        b"#PBS" not in script
        or "ignore_pbs" in said
        or not batch_compat
        or batch_compat.dialect is Dialect.PBS
    ):
        return
    try:
        asked = reading.read(script.decode(errors="replace"), None, Dialect.PBS).said
    except UsageError:  # as for a site's own resources, which Slurm passes over too
        return
    for key, others in _OVERRULED_BY.items():
        if key in asked and not any(map(said.__contains__, others)):
            raise asked.error(
                key,
                "this #PBS line asks for what no #SBATCH line does",
                "say it with #SBATCH, or add --ignore-pbs",
            )


def _dialect(script: bytes, typed: Said) -> Dialect:
    if b"#PBS" not in script or "ignore_pbs" in typed:
        return Dialect.SLURM
    if reading.dialects_in(script.decode(errors="replace")) - {Dialect.GRID_ENGINE} != {Dialect.PBS}:
        return Dialect.SLURM
    if any(typed.get(key) for key in typed.values.keys() - _SHARED - _OF_THE_COMMAND):
        raise UsageError(
            "the script has #PBS lines, and not all of these options go with them",
            "put the options in the script, or add --ignore-pbs",
        )
    return Dialect.PBS
