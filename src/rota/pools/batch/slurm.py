"""Machines that are Slurm jobs, through sbatch, squeue and scancel. It needs no accounting database.

An allocation is one job of several nodes. Its script has srun start an agent on each, from a script and a token of
that node's own in the job's closed folder.
"""

import contextlib
import math
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster.pools import Sighting
from rota.model.jobs.environment import SLURM_TOKEN
from rota.pools import programs
from rota.pools.batch import slurm_states, slurm_time_limits
from rota.pools.batch.batch_engine import (
    LOG,
    PREFIX,
    TOKEN,
    BatchEngine,
    BatchOptions,
    TimeLimit,
    check_directory,
    check_options,
    finding,
    mebibytes,
    unseen,
    user_name,
    write_private,
)
from rota.pools.contract import Order, Place

_RESERVED = (
    *(
        "-a",
        "--array",
        "-D",
        "--chdir",
        "-e",
        "--error",
        "-i",
        "--input",
        "-J",
        "--job-name",
        "-M",
        "--cluster",
    ),
    *("--clusters", "-o", "--output", "--requeue", "--test-only", "-W", "--wait", "--wrap"),
)
# At MaxJobCount sbatch says this, and would go on for two minutes.
_RETRYING = r"(job queue full|temporarily unable to accept job), sleeping and retrying"
_SRUN_OPTIONS = (
    "--kill-on-bad-exit=1",  # one agent fewer makes the rest useless
    "--wait=0",
    "--input=none",
    "--export=ALL",
    "--mpi=none",
    "--cpu-bind=none",
)
# An MPI program that found these would take itself for one of the agents' ranks.
_LEAVE_STEP = (
    "unset ${!SLURM_STEP@} ${!SLURM_SRUN_@} ${!SLURM_CPU_BIND@} ${!SLURM_PMI@} ${!PMI_@} ${!PMIX_@} "
    "SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_GTIDS SLURM_TASK_PID SLURM_LAUNCH_NODE_IPADDR SLURM_MPI_TYPE"
)


# The settings that are options of sbatch too.
_LETTERS = {"account": "-A", "constraint": "-C", "partition": "-p", "qos": "-q"}

# What no wait and no other job's end can mend.
_NEVER = re.compile(
    r"invalid (partition|account|qos|feature|generic resource|license|wckey|node name)"
    r"|reservation is invalid|More processors requested|Memory specification can not|unrecognized option",
    re.IGNORECASE,
)


class Options(BatchOptions, frozen=True):
    partition: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None
    cluster: str | None = None  # at a site that has several
    directory: str | None = None  # for a machine's token and log, if machines cannot see the server's home

    def __post_init__(self) -> None:
        super().__post_init__()
        names = (word.partition("=")[0] if word.startswith("--") else word[:2] for word in self.options)
        check_options(names, _RESERVED)
        check_directory(self.directory)

    def chosen(self, setting: str) -> str | None:
        found = None
        for word, following in zip(self.options, (*self.options[1:], ""), strict=False):
            if match := re.fullmatch(rf"--{setting}(?:=(.*))?|{_LETTERS.get(setting, '(?!)')}(.*)", word):
                found = match[1] or match[2] or following
        return super().chosen(setting) or found


class Kind(BatchEngine):
    in_doubt = re.compile(
        r"timed out|Zero Bytes|Unable to contact|Communication \w+ failure|Message \w+ failure|Connection re"
        r"|Broken pipe|socket|Transport endpoint|Unexpected message|Insane message|Protocol authentication",
        re.IGNORECASE,
    )
    # Its last line is the same for these limits as for a job that is too long or too large.
    full = re.compile(rf"\b((QOS|Assoc)(Grp|Max)SubmitJob|MaxSubmitJobsPerAccount)|{_RETRYING}")
    retrying = re.compile(_RETRYING)
    credentials = (SLURM_TOKEN, "SLURM_SACK_SOCKET")
    steering = ("SBATCH_", "SQUEUE_", "SCANCEL_", "SALLOC_", "SRUN_", "SLURM_CLUSTERS")

    def __init__(self, place: Place, options: Options) -> None:
        super().__init__(place, options, options.directory, options.cluster)
        self._options = options
        self._cluster = [f"--clusters={options.cluster}"] if options.cluster else []

    def terminate(self, machine: Sighting) -> None:
        self._ask(
            ["scancel", *self._cluster, machine.id], harmless="Invalid job id specified|already complet"
        )

    def _list_all(self) -> Sequence[Sighting]:
        argv = [
            *("squeue", *self._cluster, "--noheader", f"--format={slurm_states.FORMAT}"),
            f"--user={os.getuid()}",  # with one user named, the controller sends only that user's jobs
            "--all",  # hidden partitions too
            "--states=all",  # for some minutes it remembers how a job ended
            "--sibling",  # in a federation, also the record of the cluster that runs a job
        ]
        lines = self._ask(argv, SLURM_TIME_FORMAT="%s").splitlines()
        return slurm_states.sightings(line for line in lines if re.match(rf"{PREFIX}[\w-]+-\d+\|", line))

    def _with_hint(self, machine: Sighting) -> Sighting:
        if re.search("JobLaunchFailure|RaisedSignal:53", machine.message):  # newer versions say the second
            return replace(machine, message=f"{machine.message}: {unseen(self._directory)}")
        return machine

    def _printing_end(self) -> str:
        asking = (
            f'{finding("scontrol")}; SLURM_TIME_FORMAT=%s "$scontrol" show job "$SLURM_JOB_ID"'
            r" | sed -n 's/^ *StartTime=[0-9]* EndTime=\([0-9]*\).*/\1/p'"
        )
        return f'echo "${{SLURM_JOB_END_TIME:-$({asking})}}"'  # 22.05 has no such variable

    def try_out(self) -> None:
        argv, script = self._submission(f"{PREFIX}test", Path("/"), "#!/bin/sh\n")
        with contextlib.suppress(UnreachableError):
            done = self._run([*argv, "--test-only"], script)
            if done.returncode and _NEVER.search(done.stderr):
                raise RefusedError(
                    f"Slurm refuses the job: {programs.complaint(done)}",
                    "`sinfo` lists the partitions, and `sshare -U` your accounts",
                )

    def _time_limit(self) -> TimeLimit:
        options = self._options
        chosen = map(options.chosen, ("partition", "account", "qos", "cluster"))
        return slurm_time_limits.of_job(self._ask, slurm_time_limits.Job(user_name(), *chosen))

    def _submission_of(self, order: Order, folder: Path) -> tuple[Sequence[str], str]:
        if not order.others:
            return super()._submission_of(order, folder)
        orders = order, *order.others
        for rank, each in enumerate(orders):
            write_private(folder / f"{TOKEN}.{rank}", each.token + "\n")
            write_private(folder / f"agent.{rank}", self._script(each, _LEAVE_STEP))
        size = (f"--nodes={len(orders)}", f"--ntasks={len(orders)}", "--ntasks-per-node=1")
        argv, script = self._submission(order.name, folder, _allocation_script(folder, size, self._checks()))
        return [*argv, *size], script  # last, so that the pool's options cannot change it

    def _submission(self, name: str, folder: Path, script: str) -> tuple[Sequence[str], str]:
        spec, options = self._place.spec, self._options
        gres, others = _split_gres(options.options)
        has_gpus = any(re.match(r"(gres[:/])?gpu(:|$)", each) for each in gres)
        if spec.gpus and not has_gpus and not any(word.startswith(("--gpus", "-G")) for word in others):
            gres.insert(0, ":".join(filter(None, ["gpu", options.gpu_type, str(spec.gpus)])))
        asked = {
            "nodes": 1,
            "ntasks": 1,
            "cpus-per-task": spec.cpus,
            "mem": spec.memory_bytes and f"{mebibytes(spec.memory_bytes)}M",
            "tmp": spec.disk_bytes and f"{mebibytes(spec.disk_bytes)}M",
            "gres": ",".join(gres),
            "time": self._lifetime_s and math.ceil(self._lifetime_s / 60),
        }
        if any(word.startswith("--mem-per-") for word in options.options):
            del asked["mem"]  # some sites insist on those, and sbatch takes only one kind
        return [
            *("sbatch", *self._cluster, "--parsable", "--no-requeue", f"--job-name={name}"),
            *(
                f"--chdir={folder}",
                f"--input={_literal(folder / TOKEN)}",
                f"--output={_literal(folder / LOG)}",
            ),
            *(f"--{option}={value}" for option, value in asked.items() if value),
            *others,
            *(f"--{setting}={value}" for setting in _LETTERS if (value := getattr(options, setting))),
        ], script


def _split_gres(options: Sequence[str]) -> tuple[list[str], list[str]]:
    """The resources that they ask for, and the other options. sbatch would heed only the last --gres."""
    gres, others = [], []
    words = iter(options)
    for word in words:
        name, equals, value = word.partition("=")
        if name == "--gres":
            gres += (value if equals else next(words, "")).split(",")
        else:
            others.append(word)
    return [each for each in gres if each.lower() not in ("", "none")], others


def _allocation_script(folder: Path, size: Sequence[str], first_lines: Iterable[str]) -> str:
    on_each_node = f'exec /bin/bash "$0/agent.$SLURM_PROCID" < "$0/{TOKEN}.$SLURM_PROCID"'
    command = shlex.join([*size, *_SRUN_OPTIONS, "/bin/bash", "-c", on_each_node, str(folder)])
    lines = [
        "#!/bin/bash",
        "exec 2>&1",
        *first_lines,
        finding("srun"),
        f'exec "$srun" --cpus-per-task="$SLURM_CPUS_PER_TASK" {command}',  # some versions do not inherit that
    ]
    return "\n".join([*lines, ""])


def _literal(path: Path) -> str:
    """Slurm takes a file's name for a pattern with %, unless there is a backslash in it."""
    special = "\\" if "\\" in str(path) else "%"
    return str(path).replace(special, special * 2)
