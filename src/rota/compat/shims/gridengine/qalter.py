"""`qalter`."""

from typing import cast

from rota.client.api.client import Client
from rota.compat.shims import rows
from rota.compat.shims.gridengine import job_names
from rota.directives import gridengine, site_resources
from rota.directives.meaning import Chosen
from rota.directives.options import Option, Said, one_of
from rota.errors import UsageError
from rota.model.options.keywords import AlterOptions
from rota.model.text import plain
from rota.model.views import JobView

# The letter's case says whether a hold is set or lifted.
_HOLDS = {"u": True, "U": False, "n": False}
_TABLE = gridengine.table(
    Option("-h", "hold", lambda text: one_of("u", "n")(text) and _HOLDS.get(text, False))
)
_NAMES = {
    "priority": "priority",
    "queue": "hard queue list",
    "cpus": "slot range",
    "begin": "start time",
    "max_running": "task concurrency",
    **dict.fromkeys(("mem", "time", "gpus", "node", "label", "exclusive"), "hard resource list"),
}
_CHANGEABLE = {
    "priority",
    "queue",
    "node",
    "pe",
    "slots",
    "max_running",
    "hold",
    "begin",
    "time",
    "gpus",
    "gpu_type",
    "exclusive",
}
_CHANGEABLE |= gridengine.MEMORY


def run(words: list[str]) -> int:
    said = Said()
    named = _TABLE.parse(words, said, mixed=True)
    if not named or not (said.values or said.idle):
        raise UsageError("give a job, and what to change")
    if site_resources.keys_in(said):
        raise UsageError("a site's own resources cannot be changed", "`rota alter` changes what they mean")
    if said.idle or said.values.keys() - _CHANGEABLE:
        raise UsageError(
            "only -p, -q, -l, -pe, -tc, -a and -h can be changed", "delete the job, and submit it again"
        )
    client = Client()
    status = 0
    for word, found in job_names.named(client, named).items():
        if not found:
            print(f'denied: job "{plain(word)}" does not exist')
            status = 1
        for own in rows.by_job(found).values():
            if not rows.is_whole_job(own):
                raise UsageError(
                    f"only a whole job can be changed, not {word[:40]}", f"write {own[0].job.id}"
                )
            for what in _alter(client, own[0].job, said):
                print(f"modified {what} of job {own[0].job.id}")
    return status


def _alter(client: Client, job: JobView, said: Said) -> list[str]:
    is_resized = said.get("slots", job.request.total_cpus) != job.request.total_cpus
    if is_resized and job.request.nodes:
        raise UsageError("the slots of a job for MPI are settled when it is submitted", "submit it again")
    if is_resized and job.request.memory_bytes and not said.values.keys() & gridengine.MEMORY:
        raise UsageError("the job's memory may be for each slot", "give that too, as in -l h_vmem=2G")
    meaning = gridengine.settle(
        said, job.name, Chosen(None if "slots" in said else job.request.cpus, job.request.nodes), []
    )
    if meaning.unlimited:
        raise UsageError("a job's limit cannot be taken away", "give a larger one")
    asked = meaning.options
    changes = {name: asked[name] for name in _NAMES if name in asked and (name != "cpus" or "slots" in said)}
    changes |= {name: said.get(name) or None for name in ("max_running", "gpus") if name in said}
    if changes:
        client.alter(job, **cast(AlterOptions, changes))
    if "hold" in said:
        (client.hold if said.get("hold") else client.release)(job)
    return [*dict.fromkeys(_NAMES[name] for name in changes), *(["hold"] if "hold" in said else [])]
