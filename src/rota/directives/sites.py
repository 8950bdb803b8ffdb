"""What a script asks of the site's own scheduler, when it runs there with --on.

Its account, its partition and the site's own resources are then not rota's project, queue and resources. They
become settings of the job's pool. The tables here read those options, in place of the dialect's.
"""

from collections.abc import Callable
from typing import Any

from rota.directives import gridengine, slurm
from rota.directives.meaning import Meaning
from rota.directives.options import Option, Said, Table, filled, listed
from rota.model.jobs.dialects import Dialect

# These start the keys of a `Said`.
_SETTING = "setting "
_OPTION = "option "
_QUEUE_SETTINGS = {"slurm": "partition", "gridengine": "engine_queue"}
KINDS = tuple(_QUEUE_SETTINGS)


def _setting(names: str, setting: str) -> Option:
    return Option(names, _SETTING + setting, filled)


def _as_they_are(names: str) -> list[Option]:
    """With a comma between one and the next. The last of each one's names is the long one."""

    def parser(name: str) -> Callable[[str], list[str]]:
        return lambda text: [f"{name}={filled(text)}"]

    last = {each.strip(): each.split()[-1] for each in names.split(",")}
    return [Option(each, _OPTION + name, parser(name)) for each, name in last.items()]


def _gres(text: str) -> dict[str, Any]:
    """rota counts the GPUs."""
    gpus = [item for item in listed(text) if slurm.split_gres(item)[0] in ("gpu", "none")]
    others = [item for item in listed(text) if item not in gpus]
    found = slurm.parse_gres(",".join(gpus)) if gpus else {}
    return found | {_OPTION + "--gres": [f"--gres={','.join(others)}"] if others else []}


def _resources(text: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in listed(text):
        name = item.partition("=")[0]
        if name in gridengine.RESOURCES and name not in ("h", "hostname", "gpu_type", "h_cpu", "s_cpu"):
            found |= gridengine.parse_resources(item)
        else:
            found[f"{_OPTION}-l {name}"] = ["-l", item]
    return found


_OF_SLURM = [
    _setting("-C --constraint", "constraint"),
    _setting("-M --clusters", "cluster"),
    Option("--gres", "gpus_per_node", _gres),
    *_as_they_are(
        "--reservation, --prefer, --wckey, --mcs-label, -L --licenses, --tmp, -w --nodelist, -x --exclude"
    ),
    *_as_they_are("--hint, --threads-per-core, --gres-flags, --cpu-freq, --gpu-freq, --switches, --network"),
]
_OF_GRID_ENGINE = [
    Option("-q", "queue", filled),
    Option("-l", "resources", _resources),
]
TABLES = {
    ("slurm", Dialect.SLURM): Table([*slurm.OPTIONS, *_OF_SLURM], gnu=True, abbreviates=True),
    ("gridengine", Dialect.GRID_ENGINE): gridengine.table(*_OF_GRID_ENGINE),
}


def apart(said: Said) -> Said:
    """Without the queue, which is the site's."""
    rest = Said()
    rest.overrule(said)
    rest.values.pop("queue", None)
    return rest


def settle(found: Meaning, said: Said, kind: str) -> None:
    """After the dialect has settled what is `apart`. `kind` is one of KINDS."""
    settings = {"account": said.get("account"), _QUEUE_SETTINGS[kind]: said.get("queue")}
    found.options.pop("project", None)  # the site charges for it
    if kind == "slurm":
        labels = found.options.get("label", [])
        gpu_type = next((label for label in labels if label.startswith("gpu=")), "")
        found.options["label"] = [label for label in labels if label != gpu_type]
        settings |= {"qos": said.get("qos"), "gpu_type": gpu_type.removeprefix("gpu=")}
        if said.get("queue"):
            found.variables["SLURM_JOB_PARTITION"] = said.get("queue")
        found.said.idle.pop("-q", None)
        found.said.idle.pop("--qos", None)
        if said.get("project"):
            found.said.idle["-P"] = None
    else:
        settings["project"] = said.get("project")
        if not found.options.get("nodes"):
            settings["parallel_environment"] = said.get("pe")
    options = []
    for key, value in said.values.items():
        if key.startswith(_SETTING):
            settings[key.removeprefix(_SETTING)] = value
        elif key.startswith(_OPTION):
            options += value
    found.for_site = {name: value for name, value in (settings | {"options": options}).items() if value}
