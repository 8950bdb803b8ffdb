"""The options of `srun`: those of `sbatch` that apply, and its own."""

import os

from rota.directives import slurm
from rota.directives.options import OPTIONAL, Said, Table, flag, idle, refused
from rota.errors import UsageError

_TABLE = Table(
    [
        *(
            option
            for option in slurm.OPTIONS
            if option.key not in ("array", "wrap", "terse", "wait", "verify")
        ),
        flag("--pty", "terminal"),
        flag("--overlap", "overlap"),
        *idle("-u --unbuffered, --exact, -X --disable-status, -E --preserve-env", takes=0),
        *idle("-K --kill-on-bad-exit", takes=OPTIONAL),
        *idle("--cpu-bind, --cpu_bind, --mpi, -W --wait, --slurmd-debug"),
        *refused("-l --label, --multi-prog, --task-prolog, --task-epilog, --x11", "rota has nothing like it"),
        *refused("--jobid", "`rota attach` returns to an interactive job"),
    ],
    gnu=True,
    abbreviates=True,
)
# Outside a job, srun reads these where sbatch reads its own.
_VARIABLES = {
    "SLURM_ACCOUNT": "--account",
    "SLURM_QOS": "--qos",
    "SLURM_PARTITION": "--partition",
    "SLURM_TIMELIMIT": "--time",
    "SLURM_CONSTRAINT": "--constraint",
    "SLURM_GRES": "--gres",
    "SLURM_GPUS": "--gpus",
    "SLURM_MEM_PER_NODE": "--mem",
    "SLURM_MEM_PER_CPU": "--mem-per-cpu",
    "SLURM_NTASKS": "--ntasks",
}
_ALWAYS = {
    "SRUN_CPUS_PER_TASK": "--cpus-per-task",
    "SRUN_EXPORT_ENV": "--export",
    "SLURM_OVERLAP": "--overlap",
}


def parse(words: list[str], *, in_job: bool) -> tuple[Said, list[str]]:
    """Gives the command too."""
    said = Said()
    _TABLE.parse_variables(_ALWAYS if "SLURM_JOB_ID" in os.environ else _ALWAYS | _VARIABLES, said)
    if not (command := _TABLE.parse(words, said)):
        raise UsageError("there is no command to run")
    of_job = os.environ.get("SLURM_NTASKS", "1") if in_job else "1"
    tasks = said.get("tasks") or said.get("tasks_per_node") or (int(of_job) if of_job.isdecimal() else 1)
    if "tasks_per_gpu" in said and "tasks" not in said:
        tasks = said.get("tasks_per_gpu") * max(gpus(said), 1)
    if (copies := max(tasks, said.get("nodes", 1))) > 1:
        raise UsageError(
            f"this would start {copies:,} copies of the command, and rota's srun starts one",
            "add --ntasks=1, or start an MPI program with mpirun",
        )
    return said, command


def gpus(said: Said) -> int:
    """That the one task asks for."""
    return int(max(said.get(key, (None, 0))[1] for key in ("gpus", "gpus_per_node", "gpus_per_task")))
