"""From sbatch's counts of nodes, tasks, CPUs and GPUs to what a task of rota's needs on each of its nodes."""

import math
import os
import re
from typing import NamedTuple

from rota.directives.meaning import Chosen, Meaning
from rota.directives.options import Said
from rota.model.jobs.job import Spread
from rota.model.options.kinds import node_patterns

_OF_TASKS = ("tasks", "tasks_per_node", "tasks_per_gpu")


class _Layout(NamedTuple):
    nodes: int
    tasks: int  # Slurm's, which are processes
    gpus: int  # on each node
    gpu_key: str  # the option that asks for them

    @property
    def tasks_per_node(self) -> int:
        return math.ceil(self.tasks / self.nodes)


def settle(found: Meaning, said: Said, chosen: Chosen) -> int | None:
    """Gives the number of processes that `mpirun` is to start. None means one for each CPU."""
    named = chosen.nodes or said.get("nodes") or _listed_nodes(said)
    layout = _layout(said, named, may_add_nodes=not chosen.nodes)
    each = layout.tasks_per_node
    cpus = max(each * said.get("cpus_per_task", 1), layout.gpus * said.get("cpus_per_gpu", 0))
    cpus = chosen.cpus or max(cpus, said.get("least_cpus", 0))
    per, size = _memory(said, layout)
    if size == 0:  # all of the node's
        found.ask("exclusive", True, "memory")
    memory_bytes = size and size * {"node": 1, "cpu": cpus, "gpu": layout.gpus}[per]
    found.ask_for(cpus, memory_bytes, said.get("time"), "memory", "tasks", "cpus_per_task", "tasks_per_node")
    found.ask_for_nodes(layout.nodes, layout.tasks, *_OF_TASKS, "nodes", "node")
    found.ask("gpus", layout.gpus or None, layout.gpu_key)
    if kind := said.get(layout.gpu_key, (None, 0))[0]:
        found.ask("label", [f"gpu={kind}"], layout.gpu_key)
    is_open = not (named or chosen.cpus or said.values.keys() & {"tasks_per_node", "least_cpus"})
    if is_open and layout.tasks > 1 and not (layout.gpu_key == "gpus_per_node" and "tasks_per_gpu" in said):
        scales_gpus = layout.gpu_key != "gpus_per_node"
        found.spread = Spread(
            layout.tasks, memory=per == "cpu" or (per == "gpu" and scales_gpus), gpus=scales_gpus
        )
    own: dict[str, object] = {"NTASKS_PER_NODE": said.get("tasks_per_node")}
    counts_tasks = not said.values.keys().isdisjoint(_OF_TASKS)
    if counts_tasks:
        own |= dict.fromkeys(("NTASKS", "NPROCS", "TASKS_PER_NODE"), layout.tasks)
    own["CPUS_PER_TASK"] = cpus // each if "cpus_per_task" in said or chosen.cpus else None
    own[f"MEM_PER_{per.upper()}"] = size >> 20 if size and per != "node" else None
    found.variables |= {f"SLURM_{name}": str(value) for name, value in own.items() if value}
    if each > 1 and "OMP_NUM_THREADS" not in os.environ:  # or each process would take all of the CPUs
        found.variables["OMP_NUM_THREADS"] = str(cpus // each)
    return layout.tasks if counts_tasks or "cpus_per_task" in said else None


def _listed_nodes(said: Said) -> int | None:
    """A job gets every node that --nodelist names, unless --nodes says how many of them it wants."""
    return len(set(node_patterns(said.get("node")))) if re.search(r"[,\[]", said.get("node", "")) else None


def _layout(said: Said, named: int | None, *, may_add_nodes: bool) -> _Layout:
    per_node = said.get("tasks_per_node")
    nodes = named or 1
    if per_node and may_add_nodes:
        nodes = max(nodes, math.ceil(said.get("tasks", 1) / per_node))
    tasks = said.get("tasks", nodes * (per_node or 1))
    nodes = min(nodes, tasks)
    key = next(filter(said.__contains__, ("gpus", "gpus_per_node", "gpus_per_task")), "gpus")
    count = said.get(key, (None, 0))[1]
    gpus = {
        "gpus": math.ceil(count / nodes),
        "gpus_per_node": count,
        "gpus_per_task": count * math.ceil(tasks / nodes),
    }[key]
    for each in ("cpus_per_gpu", "tasks_per_gpu"):
        if each in said and not gpus:
            raise said.error(each, "it counts for each GPU, and the job asks for none")
    if "tasks_per_gpu" in said and "tasks" not in said:
        tasks = nodes * gpus * said.get("tasks_per_gpu")
    return _Layout(nodes, tasks, gpus, key)


def _memory(said: Said, layout: _Layout) -> tuple[str, int | None]:
    """What it counts for, and how much."""
    per, size = said.get("memory", ("node", None))
    if per == "gpu" and not layout.gpus:
        raise said.error("memory", "--mem-per-gpu counts for each GPU, and the job asks for none")
    ways = [way for way in ("node", "cpu", "gpu") if "line" in said.places.get(f"memory_per_{way}", "")]
    if len(ways) > 1 and "line" in said.places["memory"]:
        raise said.error("memory", "only one of --mem, --mem-per-cpu and --mem-per-gpu may be given")
    return per, size
