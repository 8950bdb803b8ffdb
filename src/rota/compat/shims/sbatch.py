"""`sbatch`."""

import os
import sys

from rota.client import scripts
from rota.client.client import Client
from rota.compat.shims import submitting
from rota.directives import reading, slurm
from rota.directives.options import Said
from rota.errors import UsageError
from rota.model.dialects import Dialect

# What means the same beside #PBS lines.
_SHARED = {"name", "queue", "time", "hold", "after", "array", "max_running", "cwd", "rerun", "account"}
_OF_THE_COMMAND = {"terse", "quiet", "wait", "verify"}


def run(words: list[str]) -> int:
    rest = slurm.TABLE.parse(words, typed := Said())
    if "wrap" not in typed:
        read = submitting.script_of(rest)
    elif rest:
        raise UsageError("--wrap takes no script and no arguments")
    else:
        read = scripts.of_data(b"#!/bin/sh\n%b\n" % os.fsencode(typed.get("wrap")), "-")
        typed.values.setdefault("name", os.environ.get("SBATCH_JOB_NAME") or "wrap")
    made, said = submitting.draft(_dialect(read[1], typed), typed, rest[1:], read)
    if "verify" in said:
        submitting.check(made)
        print("sbatch: the script is understood, and nothing was submitted", file=sys.stderr)
        return 0
    job = submitting.send(client := Client(), made)
    if "terse" in said or "quiet" not in said:
        print(job.id if "terse" in said else f"Submitted batch job {job.id}", flush=True)
    if "wait" not in said:
        return 0
    client._bring_back(client.wait(job))
    status = client.statuses([job.id])[job.id]
    assert status
    return max(
        (each.attempt and each.attempt.exit_code) or int(each.state != "succeeded") for each in status.tasks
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
