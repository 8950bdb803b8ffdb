"""Machines that are HTCondor jobs, through condor_submit, condor_q and condor_rm.

HTCondor carries the script, the token and the log itself, so a machine need share no disk with the server.
"""

import json
import math
import re
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

import msgspec

from rota.errors import UnreachableError
from rota.model.cluster.pools import Phase, Sighting
from rota.pools.batch.batch_engine import (
    LOG,
    PREFIX,
    TOKEN,
    BatchEngine,
    BatchOptions,
    after_seconds,
    check_options,
    mebibytes,
    user_name,
    write_private,
)
from rota.pools.contract import Place

_RESERVED = (
    *("queue", "executable", "arguments", "input", "output", "initialdir", "batch_name", "jobbatchname"),
    *("max_retries", "retry_until", "on_exit_remove", "periodic_release"),
)


class Options(BatchOptions, frozen=True):
    gpu_type: str | None = None  # the GPU's DeviceName
    schedd: str | None = None  # if not this host's

    def __post_init__(self) -> None:
        super().__post_init__()
        lines = "\n".join(self.options).lower()
        check_options(re.findall(r"^\s*(?:\+|my\.)?(\w+)", lines, re.MULTILINE), _RESERVED)
        for setting in ("account", "gpu_type"):
            if "\n" in (getattr(self, setting) or ""):
                raise ValueError(f"`{setting}` must be one line")


class _Status(IntEnum):
    IDLE = 1
    REMOVED = 3
    COMPLETED = 4
    HELD = 5


class _Job(msgspec.Struct, rename="pascal"):
    cluster_id: int
    job_batch_name: str
    job_status: int
    num_job_starts: int = 0
    hold_reason: str | None = None
    remove_reason: str | None = None
    last_rej_match_reason: str | None = None
    job_current_start_date: int | None = None
    allowed_job_duration: int | str | None = None  # a string where a site has made it an expression


class Kind(BatchEngine):
    # Nothing exists before the commit. A schedd that turns the commit down gives its reason on the next line.
    in_doubt = re.compile(
        r"Failed to commit[^\n]*(?!\s*ERROR)$|Failed to connect|find address|CEDAR|SECMAN", re.M
    )
    full = re.compile(r"MAX_JOBS_(PER_OWNER|SUBMITTED)")

    def __init__(self, place: Place, options: Options) -> None:
        super().__init__(place, options, system=options.schedd)
        self._options = options
        self._schedd = ["-name", options.schedd] if options.schedd else []

    def _list_all(self) -> Sequence[Sighting]:
        ours = f'Owner == "{user_name()}" && substr(JobBatchName, 0, {len(PREFIX)}) == "{PREFIX}"'
        attributes = ",".join(_Job.__struct_encode_fields__)
        return sightings(
            self._ask(["condor_q", *self._schedd, "-constraint", ours, "-json", "-attributes", attributes])
        )

    def terminate(self, machine: Sighting) -> None:
        self._ask(["condor_rm", *self._schedd, f"{machine.id}.0"], harmless=r"Job \S+ (not found|already)")

    def _printing_end(self) -> str:
        return after_seconds("sed -n 's/^AllowedJobDuration = //p' \"$_CONDOR_JOB_AD\"")

    def _submission(self, name: str, folder: Path, script: str) -> tuple[Sequence[str], str]:
        spec, options = self._place.spec, self._options
        write_private(folder / "machine.sh", script, 0o700)
        asked = {
            "batch_name": name,
            "initialdir": folder,
            "executable": folder / "machine.sh",
            "input": TOKEN,
            "output": LOG,
            "stream_output": "true",  # or a machine that is removed would leave no last words
            "should_transfer_files": "YES",
            "transfer_output_files": '""',
            "request_cpus": spec.cpus,
            "request_memory": spec.memory_bytes and mebibytes(spec.memory_bytes),
            "request_disk": spec.disk_bytes and f"{mebibytes(spec.disk_bytes)}M",
            "request_gpus": spec.gpus,
            "require_gpus": spec.gpus
            and options.gpu_type
            and f"DeviceName == {json.dumps(options.gpu_type)}",
            "allowed_job_duration": spec.lifetime_s and math.ceil(spec.lifetime_s),
            "accounting_group": options.account,
        }
        lines = [
            *(f"{key} = {str(value).replace('$', '$(DOLLAR)')}" for key, value in asked.items() if value),
            *options.options,
            # HTCondor always queues an evicted job again. This way it matches nothing until it is removed.
            "requirements = ($(requirements:true)) && (MY.NumJobStarts ?: 0) == 0",
            "queue\n",
        ]
        return ["condor_submit", *self._schedd, "-terse", "-"], "\n".join(lines)


def sightings(listing: str) -> list[Sighting]:
    try:
        return [_sighting(job) for job in msgspec.json.decode(listing.strip() or "[]", type=list[_Job])]
    except msgspec.DecodeError as error:
        raise UnreachableError(f"condor_q printed JSON that rota cannot read: {error}") from None


def _sighting(job: _Job) -> Sighting:
    name, number = job.job_batch_name, str(job.cluster_id)
    match job.job_status:
        case _Status.IDLE if job.num_job_starts:
            return Sighting(name, number, Phase.ENDED, "evicted")
        case _Status.IDLE:
            return Sighting(name, number, Phase.QUEUED, (job.last_rej_match_reason or "").strip())
        case _Status.HELD:
            return Sighting(name, number, Phase.ENDED, f"held: {job.hold_reason}")
        case _Status.REMOVED:
            return Sighting(name, number, Phase.ENDED, f"removed {job.remove_reason or ''}".strip())
        case _Status.COMPLETED:
            return Sighting(name, number, Phase.ENDED, "completed")
    start, limit_s = job.job_current_start_date, job.allowed_job_duration
    return Sighting(
        name, number, Phase.RUNNING, ends_at=start + limit_s if start and isinstance(limit_s, int) else None
    )
