"""Which variables belong to the submitter, which to a job around the submitter, and which to the node."""

from collections.abc import Mapping

from rota.model.proxies import OWN_VARIABLE, VARIABLES
from rota.model.work import Work

SLOT_MARKER = "ROTA_SLOT"  # lets an agent find a dead runner's processes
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
    ),
    *(
        SLOT_MARKER,
        _FILLED_IN,
        "ROTA_TOKEN",
        "ROTA_SERVER",
        "SLURM_",
        "SLURMD_",
        "SGE_TASK_",
        "SGE_O_",
        "PBS_",
        "LSB_",
        "_CONDOR_",
    ),
)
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
    """The submitter's environment, less what an enclosing job put there."""
    dropped = {name for name in environ if name.startswith(_OF_A_JOB) and name not in _OF_A_SITE}
    dropped.update(
        n for n in environ.get(_FILLED_IN, "").split() if environ.get(n) == environ.get("ROTA_CPUS")
    )
    if copy := environ.get(OWN_VARIABLE):  # it goes with that job's slot
        dropped.update(name for names in VARIABLES.values() for name in names if environ.get(name) == copy)
    if "SGE_TASK_ID" in environ:  # elsewhere these names are anybody's
        dropped.update(_OF_A_GRID_ENGINE_JOB)
    return {name: value for name, value in environ.items() if name not in dropped}


def of_slot(work: Work, job: int, cpus: int, of_node: Mapping[str, str]) -> dict[str, str]:
    chosen = work.env | work.env_overrides
    # Several libraries fall back on OMP_NUM_THREADS; filling in theirs would override the user's value.
    filled = [] if "OMP_NUM_THREADS" in chosen else [name for name in _THREAD_COUNTS if name not in chosen]
    return {
        **work.env,
        **dict.fromkeys(filled, str(cpus)),
        **of_node,
        **work.env_overrides,
        SLOT_MARKER: of_node[SLOT_MARKER],
        _FILLED_IN: " ".join(filled),
        "ROTA_JOB": str(job),
        "ROTA_CPUS": str(cpus),
    }
