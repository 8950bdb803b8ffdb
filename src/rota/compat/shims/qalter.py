"""`qalter`."""

from typing import cast

from rota.client.changes import AlterOptions
from rota.client.client import Client
from rota.compat.shims import gridengine_terms as terms
from rota.compat.shims import rows
from rota.directives import gridengine
from rota.directives.options import Option, Said, one_of
from rota.errors import UsageError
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
    "max_running": "task concurrency",
    **dict.fromkeys(("mem", "time", "gpus", "node", "label", "exclusive"), "hard resource list"),
}
_FIXED = {"name", "array", "after", "rerun", "cwd", "shell", "stdin", "stdout", "stderr", "joined", "avoided"}
_FIXED |= {"variables", "environment", "notify", "binary", "soft_time"}


def run(words: list[str]) -> int:
    named = _TABLE.parse(words, said := Said(), mixed=True)
    if not named or not (said.values or said.idle):
        raise UsageError("give a job, and what to change")
    if _FIXED & said.values.keys():
        raise UsageError(
            "only -p, -q, -l, -pe, -tc and -h can be changed", "delete the job, and submit it again"
        )
    client, status = Client(), 0
    for word, found in terms.named(client, named).items():
        if not found:
            print(f'denied: job "{plain(word)}" does not exist')
            status = 1
        for own in rows.by_job(found).values():
            for what in _alter(client, own[0].job, said):
                print(f"modified {what} of job {own[0].job.id}")
    return status


def _alter(client: Client, job: JobView, said: Said) -> list[str]:
    asked = gridengine.settle(said, job.name, None if "slots" in said else job.request.cpus, []).options
    changes = {name: asked[name] for name in _NAMES if name in asked and (name != "cpus" or "slots" in said)}
    if "max_running" in said:
        changes["max_running"] = said.get("max_running")
    if changes:
        client.alter(job, **cast(AlterOptions, changes))
    if "hold" in said:
        (client.hold if said.get("hold") else client.release)(job)
    return [*dict.fromkeys(_NAMES[name] for name in changes), *["hold"] * ("hold" in said)]
