"""Machines that are Slurm jobs, through sbatch, squeue and scancel. It needs no accounting database.

An allocation is one job of several nodes. Its script has srun start an agent on each, from a script and a token of
that node's own in the job's closed folder.
"""

import contextlib
import math
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from rota.errors import RotaError, UnreachableError
from rota.model.cluster.pools import Phase, Sighting
from rota.pools import programs
from rota.pools.batch import slurm_time_limits
from rota.pools.batch.batch_engine import (
    LOG,
    TOKEN,
    BatchEngine,
    BatchOptions,
    check_directory,
    check_options,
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
_WAITING = ("PENDING", "CONFIGURING")  # the second while its node powers up, which is no fault of the agent
_RUNNING = ("RUNNING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED")
# Slurm keeps a job pending for these reasons until a person steps in.
_HOPELESS = re.compile(
    r"held|JobHold|DependencyNeverSatisfied|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|Partition(Config|TimeLimit)|^(QOS|Assoc)(Max\w+Per(Job|Node)|Min)",
    re.IGNORECASE,
)
# For a job of one node this means only that the partition's nodes are down just now.
_TOO_MANY_NODES = "PartitionNodeLimit"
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


_LETTERS = {
    "account": "-A",
    "constraint": "-C",
    "partition": "-p",
    "qos": "-q",
}  # of the settings that are options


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
    steering = ("SBATCH_", "SQUEUE_", "SCANCEL_", "SALLOC_", "SRUN_", "SLURM_CLUSTERS")

    def __init__(self, place: Place, options: Options) -> None:
        super().__init__(place, options, options.directory)
        self._options = options
        self._cluster = [f"--clusters={options.cluster}"] if options.cluster else []

    def list(self) -> list[Sighting]:
        return [sighting(line) for line in self._squeue()]

    def terminate(self, machine: Sighting) -> None:
        self._ask(
            ["scancel", *self._cluster, machine.id], harmless="Invalid job id specified|already complet"
        )

    def last_words(self, name: str) -> str:
        if words := super().last_words(name):
            return words  # Slurm adds to the log why it killed a job
        with contextlib.suppress(RotaError):
            for line in self._squeue("--states=all", f"--name={name}"):  # it remembers jobs for some minutes
                words = sighting(line).message
        if re.search("JobLaunchFailure|RaisedSignal:53", words):  # newer versions say the second
            words += f": {unseen(self._directory)}"
        return words

    def _squeue(self, *filters: str) -> Sequence[str]:
        # With one user named, the controller sends only that user's jobs. --all adds hidden partitions.
        argv = ["squeue", *self._cluster, "--noheader", "--all", f"--user={os.getuid()}", *filters]
        listing = self._ask([*argv, "--format=%j|%i|%T|%e|%D|%r"], SLURM_TIME_FORMAT="%s")
        return [line for line in listing.splitlines() if line.startswith(self._place.prefix)]

    def _longest_life_s(self) -> float:
        options = self._options
        chosen = map(options.chosen, ("partition", "account", "qos", "cluster"))
        return slurm_time_limits.longest_s(self._ask, slurm_time_limits.Job(user_name(), *chosen))

    def _submission_of(self, order: Order, folder: Path) -> tuple[Sequence[str], str]:
        if not order.others:
            return super()._submission_of(order, folder)
        orders = order, *order.others
        for rank, each in enumerate(orders):
            write_private(folder / f"{TOKEN}.{rank}", each.token + "\n")
            write_private(folder / f"agent.{rank}", self._script(each, _LEAVE_STEP))
        size = (f"--nodes={len(orders)}", f"--ntasks={len(orders)}", "--ntasks-per-node=1")
        argv, script = self._submission(order.name, folder, _allocation_script(folder, size))
        return [*argv, *size], script  # last, so that the pool's options cannot change it

    def _submission(self, name: str, folder: Path, script: str) -> tuple[Sequence[str], str]:
        spec, options = self._place.spec, self._options
        asked = {
            "nodes": 1,
            "ntasks": 1,
            "cpus-per-task": spec.cpus,
            "mem": spec.memory_bytes and f"{mebibytes(spec.memory_bytes)}M",
            "gres": spec.gpus and ":".join(filter(None, ["gpu", options.gpu_type, str(spec.gpus)])),
            "time": self._lifetime_s and math.ceil(self._lifetime_s / 60),
        }
        if any(word.startswith("--mem-per-") for word in options.options):
            del asked["mem"]  # some sites insist on those, and sbatch takes only one kind
        if any(word.startswith(("--gpus", "-G")) for word in options.options):
            del asked["gres"]
        return [
            *("sbatch", *self._cluster, "--parsable", "--no-requeue", f"--job-name={name}"),
            *(
                f"--chdir={folder}",
                f"--input={_literal(folder / TOKEN)}",
                f"--output={_literal(folder / LOG)}",
            ),
            *(f"--{option}={value}" for option, value in asked.items() if value),
            *options.options,
            *(f"--{setting}={value}" for setting in _LETTERS if (value := getattr(options, setting))),
        ], script


def _allocation_script(folder: Path, size: Sequence[str]) -> str:
    on_each_node = f'exec /bin/bash "$0/agent.$SLURM_PROCID" < "$0/{TOKEN}.$SLURM_PROCID"'
    command = shlex.join([*size, *_SRUN_OPTIONS, "/bin/bash", "-c", on_each_node, str(folder)])
    lines = [
        "#!/bin/bash",
        "exec 2>&1",
        f"srun={shlex.quote(programs.find('srun', os.environ))}",  # the first on the PATH may be rota's own
        '[ -x "$srun" ] || srun=srun',
        f'exec "$srun" --cpus-per-task="$SLURM_CPUS_PER_TASK" {command}',  # some versions do not inherit that
    ]
    return "\n".join([*lines, ""])


def _literal(path: Path) -> str:
    """Slurm takes a file's name for a pattern with %, unless there is a backslash in it."""
    special = "\\" if "\\" in str(path) else "%"
    return str(path).replace(special, special * 2)


def sighting(line: str) -> Sighting:
    try:
        name, job, state, end, nodes, reason = line.split("|", 5)
    except ValueError:
        raise UnreachableError(f"squeue printed a line that rota cannot read: {line!r}") from None
    reason = "" if reason == "None" else reason
    if state in _WAITING:
        is_hopeless = _HOPELESS.search(reason) or (reason == _TOO_MANY_NODES and nodes != "1")
        return Sighting(name, job, Phase.ENDED if is_hopeless else Phase.QUEUED, reason)
    if state in _RUNNING:
        return Sighting(name, job, Phase.RUNNING, ends_at=float(end) if end.isdecimal() else None)
    return Sighting(name, job, Phase.ENDED, f"{state} ({reason})" if reason else state)
