"""`srun` inside a job. With one task on the first node it becomes the command, and otherwise it runs a step."""

import fcntl
import os
import signal
import tempfile
from functools import cache

from rota.compat.shims.main import complain
from rota.compat.shims.slurm import srun_options, step_layout
from rota.compat.shims.slurm.step_layout import Needs, Node, Share
from rota.directives import meaning, site_resources
from rota.directives.options import Said
from rota.errors import UsageError
from rota.host.steps import ranks
from rota.host.steps.ranks import Rank
from rota.host.steps.task_directory import TaskDirectory
from rota.model.cluster import gpu_variables
from rota.model.jobs import dialects, environment
from rota.model.jobs.dialects import STEP_MARKER, STEPS_FILE, Dialect, Identity, slurm_counts
from rota.model.jobs.tasks import Stream

_OUT_OF_REACH = 100  # of a script's `exec 3> file`, which would close the descriptor and so drop its locks
_ALWAYS_EXPORTED = ("SLURM", "ROTA_", "PATH", "TMPDIR", "MASTER_", *gpu_variables.NAMES)


@cache
def _resource_table() -> dict[str, str] | None:
    from rota.client.api.client import Client

    return Client()._lookups().resources


def run(words: list[str]) -> int:
    said, command = srun_options.parse(words)
    said = site_resources.with_amounts(said, site_resources.map_all(said, _resource_table), Dialect.SLURM)
    directory = TaskDirectory.of_own_task()
    if directory and directory.launch.node_rank:
        directory = None  # within a step on a member, which knows no other node
    nodes = _nodes_of_job(directory)
    if directory and directory.launch.for_steps:
        _pose_as_slurm(directory, nodes)
    steps = _open_steps()
    os.write(steps, b".")  # a byte for each step, since several may start at once
    step = os.lseek(steps, 0, os.SEEK_CUR) - 1
    nodes = step_layout.usable(said, nodes)
    needs = step_layout.needs_of(said, nodes)
    _check_memory(said, needs)
    shares = step_layout.take(said, needs, nodes, steps)
    of = _identity()
    os.environ.update(_of_step(said, needs, shares, step))
    _export(said.get("export", ["ALL"]))
    try:
        os.chdir(said.get("cwd", "."))
        tasks = _tasks(said, needs, shares, of, step)
        if len(tasks) == 1 and not tasks[0].node and not tasks[0].label:
            _become(tasks[0], command, said.get("time", 0))
    except OSError as error:
        complain("srun", f"{error.filename or command[0]}: {error.strerror}")
        return error.errno or 1
    from rota.host.steps.running import Step  # with asyncio, which a step of one task is spared

    stops = said.get("kill_on_bad_exit", True)
    failure = Step(directory, command, tasks, stops_on_failure=stops).run(said.get("time"))
    if not failure:
        return 0
    node = next(share.node for share in shares if share.node.rank == tasks[failure.rank].node)
    how = (
        f"Exited with exit code {failure.status}" if failure.status > 0 else signal.strsignal(-failure.status)
    )
    complain("srun", f"{node.names[0]}: task {failure.rank}: {how}")
    return failure.exit_code


def _nodes_of_job(directory: TaskDirectory | None) -> list[Node]:
    env = os.environ
    if directory and (len(directory.hosts) > 1 or directory.launch.for_steps):
        return [
            Node(at, (host.name, host.node), host.cpus, host.gpus) for at, host in enumerate(directory.hosts)
        ]
    gpus = len(gpu_variables.devices_of(env))
    return [Node(0, (env.get("SLURMD_NODENAME", ""),), int(env["ROTA_CPUS"]), gpus)]


def _pose_as_slurm(directory: TaskDirectory, nodes: list[Node]) -> None:
    """In a job that is no Slurm script."""
    env = os.environ
    env.update(directory.launch.for_steps)
    env["PATH"] = os.pathsep.join([env[environment.STAND_INS_DIRECTORY], *os.get_exec_path()])
    env |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), ",".join(node.names[0] for node in nodes))
    env["SLURM_JOB_NUM_NODES"] = str(len(nodes))


def _open_steps() -> int:
    directory = os.environ.get(environment.STAND_INS_DIRECTORY) or tempfile.gettempdir()
    with open(os.path.join(directory, STEPS_FILE), "ab") as file:
        return fcntl.fcntl(file, fcntl.F_DUPFD, _OUT_OF_REACH)


def _identity() -> Identity:
    env = os.environ
    task = env.get("SLURM_ARRAY_TASK_ID")
    name, user = env.get("SLURM_JOB_NAME", ""), env.get("SLURM_JOB_USER", "")
    return Identity(int(env["ROTA_JOB"]), int(task) if task else None, name, user, node="")


def _check_memory(said: Said, needs: Needs) -> None:
    per, size = said.get("memory", ("node", 0))
    limit = os.environ.get("SLURM_MEM_PER_NODE", "")
    tasks = needs.tasks[0]
    times = {"node": 1, "cpu": tasks * needs.cpus_per_task, "gpu": needs.gpus(tasks)}[per]
    if limit.isdecimal() and size * times >> 20 > int(limit):
        raise UsageError("Memory specification can not be satisfied", f"the job has {limit}M")


def _of_step(said: Said, needs: Needs, shares: list[Share], step: int) -> dict[str, str]:
    own = {
        **dict.fromkeys((STEP_MARKER, "SLURM_STEPID"), str(step)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), str(sum(needs.tasks))),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), str(len(shares))),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), slurm_counts(needs.tasks)),
        "SLURM_STEP_NODELIST": ",".join(share.node.names[0] for share in shares),
        "SLURM_JOB_NAME": said.get("name", os.environ.get("SLURM_JOB_NAME", "")),
    }
    if "tasks_per_node" in said:
        own["SLURM_NTASKS_PER_NODE"] = str(said.get("tasks_per_node"))
    threads = environment.filled_in(os.environ)
    if said.values.keys() & {"cpus_per_task", "cpus_per_gpu"}:
        own |= dict.fromkeys(("SLURM_CPUS_PER_TASK", *threads), str(needs.cpus_per_task))
    elif needs.tasks[0] > 1:  # or each would take all of the node's CPUs
        own |= dict.fromkeys(threads, str(max(shares[0].node.cpus // needs.tasks[0], 1)))
    return own


def _export(words: list[str]) -> None:
    given = meaning.variables_of(word for word in words if word.upper() not in ("ALL", "NONE", "NIL"))
    if "ALL" not in map(str.upper, words):
        for name in [name for name in os.environ if not name.startswith(_ALWAYS_EXPORTED)]:
            del os.environ[name]
    os.environ.update(given)


def _tasks(said: Said, needs: Needs, shares: list[Share], of: Identity, step: int) -> list[Rank]:
    tasks: list[Rank] = []
    width = len(str(sum(needs.tasks) - 1))
    for node_id, share in enumerate(shares):
        numbers = range(len(tasks), len(tasks) + share.tasks)
        for local, number in enumerate(numbers):
            each = needs.gpus_per_task
            gpus = share.gpus[local * each : (local + 1) * each] if each else share.gpus
            env = {
                "SLURM_PROCID": str(number),
                "SLURM_LOCALID": str(local),
                "SLURM_NODEID": str(node_id),
                "SLURM_GTIDS": ",".join(map(str, numbers)),
                "SLURMD_NODENAME": share.node.names[0],
                **({"SLURM_GPUS_ON_NODE": str(len(share.gpus))} if gpus else {}),
                **({"PET_NODE_RANK": str(node_id)} if "PET_NNODES" in os.environ else {}),
            }
            task = Rank(
                share.node.rank,
                env,
                gpus or None,
                label=f"{number:{width}}: " if "label_lines" in said else "",
            )
            _redirect(
                said, task, of._replace(node=share.node.names[0], node_id=node_id, process=number), step
            )
            tasks.append(task)
    return tasks


def _redirect(said: Said, task: Rank, of: Identity, step: int) -> None:
    """All output comes to this node, so several tasks can share a file."""

    def path_of(pattern: str | None) -> str | None:
        if not pattern or pattern == "all":
            return None
        return os.devnull if pattern == "none" else dialects.expand(Dialect.SLURM, pattern, of, step)

    mode = said.get("open_mode") or ("append" if os.environ.get("SLURM_OPEN_MODE") == "a" else None)
    patterns = said.get("stdout"), said.get("stderr", said.get("stdout"))
    for stream, path in zip(Stream, map(path_of, patterns), strict=True):
        if path:
            task.outputs[stream] = _open_output(path, mode == "append")
    if said.get("stdin", "").isdecimal():  # the one task that gets it
        task.reads_input = int(said.get("stdin")) == of.process
    else:
        task.input_file = path_of(said.get("stdin"))
        task.reads_input = not task.input_file


@cache
def _open_output(path: str, appends: bool) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC), 0o666)


def _become(task: Rank, command: list[str], limit_s: int) -> None:
    env = os.environ
    env.update(task.env, SLURM_TASK_PID=str(os.getpid()))
    if task.gpus:
        env |= gpu_variables.for_step(env, task.gpus)
    if task.input_file:
        os.dup2(os.open(task.input_file, os.O_RDONLY), 0)
    os.dup2(task.outputs[Stream.STDOUT], 1)
    os.dup2(task.outputs[Stream.STDERR], 2)
    signal.alarm(min(limit_s, 2**31 - 1))
    ranks.execute(command)
