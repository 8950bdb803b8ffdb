"""The directory, files and variables that a task of another scheduler's script starts with."""

import os
from pathlib import Path

from rota.model.cluster import gpu_variables
from rota.model.jobs import dialects
from rota.model.jobs.dialects import BatchCompat, Dialect, Identity
from rota.model.jobs.task_spec import Command
from rota.model.jobs.tasks import Stream
from rota.runner.task_setup.stand_ins import StandIns
from rota.runner.task_setup.task_environment import TaskEnvironment

_SUBMIT_DIR = {
    Dialect.SLURM: "SLURM_SUBMIT_DIR",
    Dialect.GRID_ENGINE: "SGE_O_WORKDIR",
    Dialect.PBS: "PBS_O_WORKDIR",
}


class BatchStart:
    """Of one attempt. In a snapshot it starts there and not at home, so that what it writes comes back."""

    def __init__(
        self, batch_compat: BatchCompat, task_env: TaskEnvironment, number: int, attempt: int
    ) -> None:
        self._batch_compat = batch_compat
        self._task_env = task_env
        self._attempt = attempt
        opened = task_env.opened
        config = task_env.config
        index = number if batch_compat.array else None
        self._identity = Identity(
            opened.job, index, batch_compat.name, opened.owner, config.node, config.env["HOME"]
        )
        self.cwd = self._identity.home if batch_compat.at_home and not task_env.snapshot else task_env.cwd
        self.stdin = batch_compat.stdin and self._path(batch_compat.stdin, self._identity)
        self.stdout = self._output(batch_compat.stdout, "o")
        self.stderr = self._output(batch_compat.stderr, "e")
        self._cpus = batch_compat.cpus or opened.request.cpus
        script = opened.spec.program.script if isinstance(opened.spec.program, Command) else None
        interpreter = batch_compat.interpreter(script.interpreter) if script else ()
        self._stand_ins = StandIns(batch_compat.dialect, task_env, task_env.spool.path, interpreter)

    def launcher(self, words: list[str]) -> list[str]:
        """What starts the script, given its interpreter and its copy."""
        return self._stand_ins.launcher(words)

    def is_own(self, stream: Stream) -> bool:
        """Whether no other task writes to that output."""
        pattern = self._batch_compat.stdout if stream is Stream.STDOUT else self._batch_compat.stderr
        letter = "o" if stream is Stream.STDOUT else "e"
        other = self._identity._replace(task=(self._identity.task or 0) + 1)
        return self._output(pattern, letter) != self._output(pattern, letter, other)

    def variables(self, script: str | None, path: str) -> dict[str, str]:
        dialect = self._batch_compat.dialect
        if dialect is Dialect.SLURM:
            own = self._of_slurm()
        elif dialect is Dialect.GRID_ENGINE:
            own = self._of_grid_engine(script)
        else:
            own = self._of_pbs()
        own |= {_SUBMIT_DIR[dialect]: self._task_env.moved(self._batch_compat.submit_dir), "PWD": self.cwd}
        spec = self._task_env.opened.spec
        own |= self._stand_ins.provide(spec.env | spec.env_overrides | {"PATH": path})
        return {name: str(value) for name, value in own.items() if value is not None}

    def _output(self, pattern: str | None, letter: str, identity: Identity | None = None) -> str | None:
        if pattern is None:
            return None
        batch_compat = self._batch_compat
        path = self._path(pattern, identity or self._identity)
        if pattern.endswith("/") or os.path.isdir(path):
            name = dialects.default_output(
                batch_compat.dialect, letter, batch_compat.array, in_directory=True
            )
            return os.path.join(path, dialects.expand(batch_compat.dialect, name, identity or self._identity))
        return path

    def _path(self, pattern: str, identity: Identity) -> str:
        task_env = self._task_env
        dialect = self._batch_compat.dialect
        base = task_env.moved(self._batch_compat.submit_dir) if dialect is Dialect.PBS else self.cwd
        path = dialects.expand(dialect, pattern, identity)
        return task_env.moved(path) if os.path.isabs(path) else os.path.join(base, path)

    def _of_slurm(self) -> dict[str, object]:
        identity = self._identity
        opened = self._task_env.opened
        request = opened.request
        asked = opened.spec.env
        per_node = request.memory_bytes and not {"SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"} & asked.keys()
        each = asked.get("SLURM_CPUS_PER_TASK", "")
        fitting = max(self._cpus // max(int(each), 1), 1) if each.isdecimal() else self._cpus
        own: dict[str, object] = {
            **dict.fromkeys(("JOB_ID", "JOBID"), dialects.slurm_id(identity.job, identity.task)),
            **dict.fromkeys(("JOB_NODELIST", "NODELIST"), identity.node),
            **dict.fromkeys(("CPUS_ON_NODE", "JOB_CPUS_PER_NODE"), self._cpus),
            **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), 1),
            **dict.fromkeys(("PROCID", "LOCALID", "NODEID", "GTIDS"), 0),
            "TASKS_PER_NODE": asked.get("SLURM_TASKS_PER_NODE", fitting),
            "JOB_NAME": identity.name,
            "JOB_ACCOUNT": opened.project or self._batch_compat.account,
            "JOB_QOS": self._batch_compat.qos,
            "JOB_USER": identity.user,
            "JOB_UID": os.getuid(),
            "JOB_GID": os.getgid(),
            "JOB_PARTITION": asked.get("SLURM_JOB_PARTITION", opened.queue),
            "CLUSTER_NAME": "rota",
            "RESTART_COUNT": self._attempt - 1 or None,
            "MEM_PER_NODE": (request.memory_bytes or 0) >> 20 if per_node else None,
            "GPUS_ON_NODE": len(opened.gpus) or None,
            "JOB_GPUS": ",".join(gpu_variables.devices_of(self._task_env.config.env)) or None,
            "ARRAY_JOB_ID": None if identity.task is None else identity.job,
            "ARRAY_TASK_ID": identity.task,
        }
        unprefixed: dict[str, object] = {"SLURMD_NODENAME": identity.node, "ENVIRONMENT": "BATCH"}
        inherited = {} if request.disk_bytes else asked  # what it has booked is in the slot's own
        temporary = (inherited | opened.spec.env_overrides).get("TMPDIR", "")
        if os.path.isdir(temporary) and os.access(temporary, os.W_OK):  # Slurm passes the submitter's on
            unprefixed["TMPDIR"] = temporary
        return {f"SLURM_{name}": value for name, value in own.items()} | unprefixed

    def _of_grid_engine(self, script: str | None) -> dict[str, object]:
        identity = self._identity
        opened = self._task_env.opened
        hosts = f"{identity.node} {self._cpus} {opened.queue}@{identity.node} UNDEFINED\n"
        return {
            "JOB_ID": identity.job,
            **dict.fromkeys(("JOB_NAME", "REQNAME", "REQUEST"), identity.name),
            "SGE_ACCOUNT": self._batch_compat.account or "sge",
            "JOB_SCRIPT": script,
            "QUEUE": opened.queue,
            "NSLOTS": self._cpus,
            "NHOSTS": 1,
            "NQUEUES": 1,
            "RESTARTED": int(self._attempt > 1),
            "ENVIRONMENT": "BATCH",
            "SGE_TASK_ID": "undefined" if identity.task is None else identity.task,
            "SGE_CWD_PATH": self.cwd,
            "SGE_STDIN_PATH": self.stdin or os.devnull,
            "SGE_STDOUT_PATH": self.stdout,
            "SGE_STDERR_PATH": self.stdout if self._batch_compat.joined else self.stderr,
            "PE_HOSTFILE": self._keep("hosts", hosts) if "PE" in opened.spec.env else None,
        }

    def _of_pbs(self) -> dict[str, object]:
        identity = self._identity
        opened = self._task_env.opened
        cpus = self._cpus
        processes = opened.spec.env.get("PBS_NP", "")
        lines = min(int(processes), cpus) if processes.isdecimal() else cpus
        return {
            "PBS_JOBID": dialects.pbs_id(identity.job, identity.task),
            "PBS_JOBNAME": identity.name,
            "NCPUS": cpus,
            **dict.fromkeys(("PBS_QUEUE", "PBS_O_QUEUE"), opened.queue),
            **dict.fromkeys(("PBS_ARRAY_INDEX", "PBS_ARRAYID"), identity.task),
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_NUM_NODES": 1,
            "PBS_NUM_PPN": cpus,
            "PBS_ARRAY_ID": None if identity.task is None else f"{identity.job}[].rota",
            "PBS_NODEFILE": self._keep("hosts", f"{identity.node}\n" * lines),
        }

    def _keep(self, name: str, text: str) -> Path:
        path = self._task_env.spool.path / name
        if not path.exists():
            path.write_text(text)
        return path
