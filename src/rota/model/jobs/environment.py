"""Which variables belong to the submitter, which to a job around the submitter, and which to the node."""

import os
from collections.abc import Mapping
from itertools import islice

from rota.model.jobs.dialects import Dialect
from rota.model.jobs.job import State
from rota.model.jobs.task_credentials import OWN_VARIABLE, VARIABLES
from rota.model.jobs.task_spec import TaskSpec

SLOT_MARKER = "ROTA_SLOT"  # lets an agent find a dead runner's processes
SLOT_NAME = "ROTA_SLOT_NAME"  # tells the server which task a request comes from
RESULT = "ROTA_RESULT"  # the file in which a command reports
DEADLINE = "ROTA_DEADLINE"
MACHINE_ENDS_AT = "ROTA_MACHINE_ENDS_AT"  # a batch job's script tells its agent, as a Unix time
SLURM_TOKEN = "SLURM_JWT"  # whoever has it can act as the user on that Slurm
BROUGHT = "ROTA_BROUGHT"  # of an agent on a job's SSH host: where the submitter's Python environment is there
NODES_DIRECTORY = "ROTA_NODES_DIRECTORY"  # set in a task with --nodes: its hosts, its key and its stand-ins
FOR_NODES = "ROTA_FOR_NODES"  # names the variables that rota has set for that
BEFORE_SETUP = "ROTA_BEFORE_SETUP"  # for the agent on a pool's machine: the state of its shell, packed
AFTER_SETUP = "ROTA_AFTER_SETUP"
TEMPORARY = ("TMPDIR", "TMP", "TEMP")
STAND_INS_DIRECTORY = "ROTA_STAND_INS"  # set in a task of another scheduler's script
# There these send that scheduler's real commands to a cluster that does not exist.
DEAD_ENDS = {
    Dialect.SLURM: {"SLURM_CLUSTERS": "rota"},
    Dialect.GRID_ENGINE: {"SGE_CELL": "this-job-runs-on-rota"},
    Dialect.PBS: dict.fromkeys(("PBS_DEFAULT", "PBS_SERVER"), "this-job-runs-on-rota.invalid"),
}
SITE_PREFIX = "ROTA_SITE_"  # before the name of one of those, for the value that it had
_THREAD_COUNTS = (
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_MOST_OUTCOMES = 2_000
_FILLED_IN = "ROTA_FILLED_IN"  # names the thread counts that rota chose, so a nested job chooses again
_OF_A_JOB = (
    *(
        "ROTA_JOB",
        "ROTA_TASK",
        "ROTA_ATTEMPT",
        "ROTA_CPUS",
        "ROTA_GPUS",
        "ROTA_NODE",
        "ROTA_ITEM",
        "ROTA_PARAM_",
        "ROTA_AFTER",
    ),
    *(
        SLOT_MARKER,
        _FILLED_IN,
        "ROTA_TOKEN",
        "ROTA_SERVER",
        "SLURMD_",
        "SGE_TASK_",
        "SGE_O_",
        "LSB_",
        "_CONDOR_",
    ),
)
# Each with the variable that shows such a job. Outside one, a variable with that prefix is the user's own.
_OF_A_BATCH_JOB = {"SLURM_": "SLURM_JOB_ID", "PBS_": "PBS_JOBID"}
_OF_A_GRID_ENGINE_JOB = ("JOB_ID", "JOB_NAME", "JOB_SCRIPT", "NSLOTS", "NHOSTS", "QUEUE", "PE", "PE_HOSTFILE")
_OF_A_SITE = (
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_CLUSTERS",
    "PBS_SERVER",
    "PBS_DEFAULT",
    "PBS_CONF_FILE",
)


def of_submitter(environ: Mapping[str, str]) -> dict[str, str]:
    """The submitter's environment, less what an enclosing job put there, and less a token for Slurm."""
    environ = without_stand_ins(environ)
    prefixes = (*_OF_A_JOB, *(prefix for prefix, sign in _OF_A_BATCH_JOB.items() if sign in environ))
    dropped = {name for name in environ if name.startswith(prefixes) and name not in _OF_A_SITE}
    dropped.update(filled_in(environ), [RESULT, DEADLINE, SLURM_TOKEN])
    if directory := environ.get(NODES_DIRECTORY):
        dropped.update(environ.get(FOR_NODES, "").split(), [NODES_DIRECTORY, FOR_NODES])
        _take_off_path(environ, os.path.join(directory, "bin"))
    if copy := environ.get(OWN_VARIABLE):  # it goes with that job's slot
        dropped.update(name for names in VARIABLES.values() for name in names if environ.get(name) == copy)
    if slot := environ.get(SLOT_MARKER):  # whose temporary directory goes with it
        temporary = {value for name in TEMPORARY if slot in (value := environ.get(name, ""))}
        dropped.update(name for name, value in environ.items() if value in temporary)
    if "SGE_TASK_ID" in environ:  # elsewhere these names are anybody's
        dropped.update(_OF_A_GRID_ENGINE_JOB)
    return {name: value for name, value in environ.items() if name not in dropped}


def filled_in(environ: Mapping[str, str]) -> list[str]:
    """The thread counts that rota chose, and that the task has not changed."""
    names = environ.get(_FILLED_IN, "").split()
    return [name for name in names if environ.get(name) == environ.get("ROTA_CPUS")]


def with_stand_ins(dialect: Dialect, directory: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that lead a task to the stand-ins in that directory, and away from the real commands."""
    put_aside = {SITE_PREFIX + name: environ[name] for name in DEAD_ENDS[dialect] if name in environ}
    path = os.pathsep.join([directory, environ.get("PATH", os.defpath)])
    return {STAND_INS_DIRECTORY: directory, "PATH": path} | DEAD_ENDS[dialect] | put_aside


def without_stand_ins(environ: Mapping[str, str]) -> dict[str, str]:
    """Undoes `with_stand_ins`, for a job or a cluster that the task starts."""
    own = dict(environ)
    if not (directory := own.pop(STAND_INS_DIRECTORY, None)):
        return own
    _take_off_path(own, directory)
    for name, nowhere in (item for each in DEAD_ENDS.values() for item in each.items()):
        earlier = own.pop(SITE_PREFIX + name, None)
        if own.get(name) == nowhere:
            del own[name]
            own |= {name: earlier} if earlier else {}
    return own


def _take_off_path(environ: dict[str, str], directory: str) -> None:
    if "PATH" in environ:
        environ["PATH"] = os.pathsep.join(
            part for part in environ["PATH"].split(os.pathsep) if part != directory
        )


def slot_name(slot: int, submitted_at: float) -> str:
    """With its job's time, because a task may also talk to another cluster, whose slots have the same ids."""
    return f"{slot}-{int(submitted_at * 1e6)}"


def of_outcomes(outcomes: Mapping[str, State]) -> dict[str, str]:
    """How the jobs that a task runs after have ended: the worst, and each of the first that a variable can hold."""
    if not outcomes:
        return {}
    states = set(outcomes.values())
    worst = next((state for state in (State.FAILED, State.CANCELLED) if state in states), min(states))
    each = " ".join(f"{name}={state}" for name, state in islice(outcomes.items(), _MOST_OUTCOMES))
    return {"ROTA_AFTER_STATE": worst.value, "ROTA_AFTER": each}


def of_slot(spec: TaskSpec, job: int, cpus: int, of_node: Mapping[str, str]) -> dict[str, str]:
    chosen = spec.env | spec.env_overrides
    # Several libraries fall back on OMP_NUM_THREADS; filling in theirs would override the user's value.
    filled = [] if "OMP_NUM_THREADS" in chosen else [name for name in _THREAD_COUNTS if name not in chosen]
    return {
        **spec.env,
        **dict.fromkeys(filled, str(cpus)),
        **of_node,
        **spec.env_overrides,
        SLOT_MARKER: of_node[SLOT_MARKER],
        _FILLED_IN: " ".join(filled),
        "ROTA_JOB": str(job),
        "ROTA_CPUS": str(cpus),
    }
