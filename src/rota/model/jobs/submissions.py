"""A job as it is sent to the server, and the checks that both sides run on it."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import astuple, replace

from rota.errors import UsageError
from rota.model import input_limits
from rota.model.cluster import containers
from rota.model.cluster.clouds import check_cloud_options
from rota.model.cluster.nodes import parse_label
from rota.model.files.code_versions import MAX_CODE_FILES
from rota.model.files.sites import MAX_DEPTH, MAX_WITNESSES, Site
from rota.model.jobs import notifying, sweeps, task_credentials
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.consoles import MAX_SIDE, Terminal
from rota.model.jobs.dialects import BatchCompat, WarningSignal
from rota.model.jobs.job import MAX_EXIT_CODE, After, Condition, JobPolicy, Resources, exit_codes
from rota.model.jobs.node_setup import check_files
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.model.jobs.tasks import parse_signal
from rota.model.jobs.templates import check_placeholders, variable_name, variable_templates
from rota.model.units import MAX_BYTES, MAX_SECONDS, format_duration, format_size

JOB_ID = re.compile(r"([0-9]+)(?:\.([0-9]+))?")
_LAUNCHER = re.compile(r"(?:^|/)(mpirun|mpiexec|srun)(?:\.(?:openmpi|mpich|hydra))?$")


class Submission(
    Struct, frozen=True, rename={"spec": "work", "policy": "terms", "credential_source": "proxy_source"}
):
    key: str  # made by the client, so that a repeat creates no second job
    name: str
    spec: TaskSpec
    policy: JobPolicy = JobPolicy()
    rows: list[list[str]] = []  # one a task, from --each or --params
    hold: bool = False
    sites: tuple[Site, ...] = ()  # of the hosts that the client will bring
    in_place_only: bool = False  # the submitter wants no snapshot
    credential_source: str = ""  # the key under which its keeper renews the job's credential
    parent: str = ""  # the name of the slot whose task submits it

    @property
    def total(self) -> int:
        if not isinstance(self.spec.program, Command):
            return 0
        if self.spec.array is not None:
            return Numbering(self.spec.array).total
        return (len(self.rows) or 1) * math.prod(map(sweeps.size_of, self.spec.program.grid))


def with_command(like: Submission, key: str, name: str, argv: tuple[str, ...]) -> Submission:
    program = like.spec.program
    if not isinstance(program, Command):
        raise UsageError("only a command has variants")
    runs_the_same = program.script or argv[:2] == program.argv[:2]
    code = like.spec.code if runs_the_same else replace(like.spec.code, files=())
    return replace(
        like, key=key, name=name, spec=replace(like.spec, program=replace(program, argv=argv), code=code)
    )


def check(submission: Submission) -> None:
    spec = submission.spec
    check_options(submission)
    input_limits.check_number("the key's length", len(submission.key), 1, input_limits.MAX_NAME_LENGTH)
    input_limits.check_number("the umask", spec.umask, 0, 0o777)
    if spec.evidence:
        input_limits.check_count("parents of the directory", len(spec.evidence.inodes), MAX_DEPTH)
        input_limits.check_count("witnesses", len(spec.evidence.witnesses), MAX_WITNESSES)
        _check_texts("a file's name", (witness.name for witness in spec.evidence.witnesses))
    if spec.credential:
        task_credentials.check(spec.credential)
        task_credentials.check_key(submission.credential_source)
    input_limits.check_count("files of code", len(spec.code.files), MAX_CODE_FILES)
    _check_texts("a file's name", [spec.code.commit or "", *(file.path for file in spec.code.files)])
    _check_container(spec, submission.policy)
    _check_variable_names(spec.env)
    size = _check_texts("the working directory", [spec.cwd])
    size += _check_texts(
        "a pattern or package",
        [*spec.send, *spec.collect, *(spec.packages.texts if spec.packages else ())],
    )
    check_files(spec.packages.locked if spec.packages else ())
    size += _check_variables(spec.env | spec.env_overrides)
    if isinstance(spec.program, Command):
        size += _check_command(spec.program, submission.rows)
        size += _check_grid(spec.program, submission)
        check_placeholders(spec.program, variable_templates(spec).values())
        _check_console(spec.program, submission)
        _check_ranks(spec.program, submission.policy.request)
        if submission.policy.constraints.forked or submission.policy.constraints.chosen:
            raise UsageError("only Python calls can be forked, or have a client choose their nodes")
    else:
        check_files(spec.program.files)
        if submission.policy.request.nodes:
            raise UsageError("a Python call is one process, so it cannot have several nodes")
    check_preemptible(submission.policy)
    if size > input_limits.MAX_WORK_BYTES:
        raise UsageError(
            f"the command and its environment take {format_size(size)}, "
            f"and the limit is {format_size(input_limits.MAX_WORK_BYTES)}",
            "pass long lists in a file, or with --each",
        )


def check_options(submission: Submission) -> None:
    """The checks that each need one option alone, and so also serve `alter` and a single `#ROTA` line."""
    spec = submission.spec
    _check_name(submission.name)
    check_policy(submission.policy)
    input_limits.check_number("nice", spec.nice, 0, 19)
    if spec.warning_signal:
        _check_warning(spec.warning_signal)
    if spec.container is not None:
        _check_texts("the container image", [spec.container])
        containers.check_image(spec.container)
    if not 0 <= (spec.grace_s or 0) <= input_limits.MAX_GRACE_S:
        raise UsageError(
            f"the grace may be at most {format_duration(input_limits.MAX_GRACE_S)}",
            "--warn gives a task longer to save before its time limit",
        )
    if isinstance(spec.program, Command) and spec.program.ranks is not None:
        input_limits.check_number("ranks", spec.program.ranks, 1, input_limits.MAX_RANKS)
    notifying.check_urls(spec.notify)
    notifying.check_addresses(spec.mail)
    _check_variable_names(spec.env_overrides)
    size = _check_texts("a pattern", spec.collect)
    input_limits.check_count("bytes of patterns", size, input_limits.MAX_WORK_BYTES)
    for pattern in spec.collect:
        if pattern.startswith("/") or ".." in pattern.split("/"):
            raise UsageError(
                f"--collect {pattern} leads outside the task's directory, so it could match nothing"
            )


def _check_container(spec: TaskSpec, policy: JobPolicy) -> None:
    if policy.constraints.container_runtimes != containers.runtimes_for(spec.container):
        raise UsageError("the job's container runtimes are not those that its image needs")
    if spec.container and spec.packages:
        raise UsageError(
            "rota installs no packages in a container, neither from --with nor from a script's own list",
            "put them in the image; to pass a script's list over, run it like -- python script.py",
        )
    if spec.container and policy.constraints.forked:
        raise UsageError("forked calls cannot run in a container", "use rota.Executor")


def check_preemptible(policy: JobPolicy) -> None:
    if not policy.request.preemptible:
        return
    if policy.interactive or not policy.rerun:
        raise UsageError(
            "a preemptible task is stopped and run again, which this job does not allow",
            "leave out --preemptible" if policy.interactive else "leave out --preemptible or --no-rerun",
        )
    if policy.alone:
        raise UsageError("a job cannot have its queue --alone, and also be --preemptible")


def _check_ranks(command: Command, request: Resources) -> None:
    if not command.ranks:
        return
    if not request.nodes:
        raise UsageError("a job with ranks must say how many nodes it has")
    if isinstance(command.console, Terminal):
        raise UsageError("a terminal is for one process", "leave out --ranks, and start them with mpirun")
    if not command.script and (launcher := _LAUNCHER.search(command.argv[0])):
        raise UsageError(
            f"{launcher[1]} starts its own processes, and --ranks would start it many times",
            "leave out --ranks",
        )
    if command.ranks > request.cpus:
        raise UsageError(
            f"{command.ranks} ranks on a node need {command.ranks} CPUs, and the job has {request.cpus}",
            "--cpus is for each node; leave it out to get one for each rank",
        )


def _check_warning(warning: WarningSignal) -> None:
    if parse_signal(warning.signal) != warning.signal:
        raise UsageError(f"a warning needs the full name of its signal, {parse_signal(warning.signal)}")
    if not 0 <= warning.before_s <= MAX_SECONDS:
        raise UsageError("a warning must come between zero and 100 years before the time limit")


def _check_variable_names(names: Iterable[str]) -> None:
    for name in names:
        if not name or "=" in name:
            raise UsageError(f"{name!r} cannot be the name of an environment variable")


def _check_name(name: str) -> None:
    input_limits.check_number("the length of a job's name", len(name), 1, input_limits.MAX_NAME_LENGTH)
    if JOB_ID.fullmatch(name):
        raise UsageError(f"the name {name} would be taken for a job id", "put a letter in it")
    if not name.isprintable():
        raise UsageError(f"the name {name!r} has characters that cannot be printed")


def check_request(request: Resources) -> None:
    input_limits.check_number("cpus", request.cpus, 1, input_limits.MAX_CPUS)
    if request.nodes is not None:
        input_limits.check_number("nodes", request.nodes, 1, input_limits.MAX_NODES)
    for size in (request.memory_bytes, request.gpu_memory_bytes):
        if size is not None and size < 1 << 20:
            raise UsageError(f"no program runs in {size:,} bytes", "ask for at least 1M")
        input_limits.check_count("bytes", size or 0, MAX_BYTES)
    if request.disk_bytes is not None:
        input_limits.check_number("bytes of disk", request.disk_bytes, 1, MAX_BYTES)
    if request.time_s is not None and not 0 < request.time_s <= MAX_SECONDS:
        raise UsageError("the time limit must be above zero and at most 100 years")
    gpus = request.gpus
    if gpus is not None and not (0.001 <= gpus <= input_limits.MAX_GPUS and (gpus < 1 or gpus == int(gpus))):
        raise UsageError(
            f"{gpus:g} is no amount of GPUs",
            f"ask for whole GPUs, up to {input_limits.MAX_GPUS:,}, or for a part of one, like 0.25",
        )


def check_policy(policy: JobPolicy) -> None:
    check_request(policy.request)
    check_cloud_options(policy.constraints.cloud_options)
    input_limits.check_number(
        "priority", policy.priority, -input_limits.MAX_PRIORITY, input_limits.MAX_PRIORITY
    )
    input_limits.check_number("retries", policy.retries, 0, input_limits.MAX_RETRIES)
    if policy.spread:
        input_limits.check_number("the count of processes", policy.spread.parts, 1, input_limits.MAX_CPUS)
    input_limits.check_number("resume", policy.resume, 0, input_limits.MAX_RETRIES)
    check_request(Resources(memory_bytes=policy.max_memory_bytes))
    _check_exit_codes(exit_codes(policy.again_on), exit_codes(policy.hold_on))
    input_limits.check_count("dependencies", len(policy.after), input_limits.MAX_DEPENDENCIES)
    for after in policy.after:
        _check_dependency(after, policy)
    if policy.begin_at is not None and not 0 < policy.begin_at <= 2 * MAX_SECONDS:
        raise UsageError("the begin time must be between the years 1970 and 2169")
    if policy.max_running is not None:
        input_limits.check_number("max-running", policy.max_running, 1, input_limits.MAX_TASKS)
    named = len(policy.constraints.nodes) + len(policy.constraints.avoided) + len(policy.constraints.labels)
    input_limits.check_count("nodes and labels", named, input_limits.MAX_HOSTS)
    for label in policy.constraints.labels:
        parse_label(label)
    input_limits.check_count("patterns with CPUs", len(policy.constraints.cpus_on), input_limits.MAX_HOSTS)
    for pattern, cpus in policy.constraints.cpus_on:
        input_limits.check_number(
            f"the CPUs on {pattern[:100]}", cpus, -input_limits.MAX_CPUS, input_limits.MAX_CPUS
        )
    if policy.client_timeout_s is not None and not 0 < policy.client_timeout_s <= MAX_SECONDS:
        raise UsageError("the client's timeout must be above zero and at most 100 years")
    if policy.constraints.per_host is not None:
        input_limits.check_number("per-host", policy.constraints.per_host, 1, input_limits.MAX_CPUS)


def _check_dependency(after: After, policy: JobPolicy) -> None:
    input_limits.check_number("a job id", after.job, 0, input_limits.MAX_ID)
    input_limits.check_number("a task's number", after.task or 0, 0, input_limits.MAX_ID)
    if not after.each:
        return
    if after.task is not None:
        raise UsageError(
            f"{after.name} is one task, and :each is for a job", f"write {after.job}:each or {after.name}"
        )
    if after.on is Condition.FAILURE:
        raise UsageError("tasks cannot wait one by one for failures", f"write {after.job}:each:any")
    if policy.alone:
        raise UsageError(f"a job cannot run --alone, and also beside job {after.job}", "leave out :each")


def _check_exit_codes(requeuing: tuple[int, ...], holding: tuple[int, ...]) -> None:
    for codes in (requeuing, holding):
        input_limits.check_count("exit codes", len(codes), MAX_EXIT_CODE)
        for code in codes:
            input_limits.check_number("an exit code", code, 1, MAX_EXIT_CODE)
    if both := set(requeuing) & set(holding):
        raise UsageError(
            f"the exit code {min(both)} is in both --requeue-exit and --requeue-exit-hold",
            "take it out of one, or give that option as none",
        )


def _check_command(command: Command, rows: list[list[str]]) -> int:
    if not command.script and not (command.argv and command.argv[0]):
        raise UsageError("there is no command to run", "give one after --")
    if command.array is not None:
        if rows or command.grid:
            raise UsageError("beside rows or a grid, an array must be an axis of the grid")
        Numbering(command.array)
    input_limits.check_count("rows", len(rows), input_limits.MAX_ROWS)
    input_limits.check_count("columns", len(command.names), input_limits.MAX_COLUMNS)
    width = len(command.columns) or 1
    if (command.columns and not rows) or any(len(row) != width for row in rows):
        raise UsageError("every task needs one value for each column")
    _check_texts("a task's value", (value for row in rows for value in row))
    _check_texts("an output pattern", filter(None, (command.stdout, command.stderr)))
    for pattern in (command.stdout, command.stderr):
        if pattern is not None and pattern.rpartition("/")[2] in ("", ".", ".."):
            raise UsageError(f"the output pattern {pattern!r} names no file", "write it like logs/{task}.out")
    size = _check_texts("an argument", command.argv)
    return size + (_check_batch_compat(command.batch_compat) if command.batch_compat else 0)


def _check_grid(command: Command, submission: Submission) -> int:
    if not command.grid:
        return 0
    of_rows = command.columns or (sweeps.ITEM,) * bool(submission.rows)
    taken = {variable_name(name).casefold() for name in of_rows}
    for axis in command.grid:
        if not re.fullmatch(r"\w[\w.-]{0,99}", axis.name):
            raise UsageError(
                f"{axis.name[:40]!r} cannot be a name in a grid", "use letters, digits, _, . and -"
            )
        if (variable := variable_name(axis.name).casefold()) in taken:
            raise UsageError(
                f"the sweep has {axis.name} twice", "list all its values together, or rename one"
            )
        taken.add(variable)
        input_limits.check_number(
            f"the count of {axis.name}", sweeps.size_of(axis), 1, input_limits.MAX_TASKS
        )
    if submission.total > input_limits.MAX_TASKS:
        raise UsageError(f"the sweep has more tasks than the limit of {input_limits.MAX_TASKS:,}")
    if command.batch_compat and command.has_array_axis:
        raise UsageError(
            "another scheduler's script knows its tasks by the array, so that cannot go with --grid or --params",
            "give the array's numbers as a name of the grid, like --grid seed=1..5, and drop the array",
        )
    return _check_texts("a value in the grid", (value for axis in command.grid for value in axis.values))


def _check_batch_compat(batch_compat: BatchCompat) -> int:
    parse_signal(batch_compat.stop_signal)
    input_limits.check_number("the count of processes", batch_compat.processes or 1, 1, input_limits.MAX_CPUS)
    return _check_texts("a directive", (v for v in astuple(batch_compat) if isinstance(v, str)))


def _check_console(command: Command, submission: Submission) -> None:
    console = command.console
    if submission.policy.interactive != isinstance(console, Terminal):
        raise UsageError("a job is interactive if it has a terminal, and only then")
    if isinstance(console, Terminal):
        if submission.total > 1:
            raise UsageError("a terminal is for one task", "leave out --array, --grid, --each and --params")
        if command.stdin_blob or command.stdout or command.stderr:
            raise UsageError("a terminal takes the place of --stdin, --stdout and --stderr")
        input_limits.check_count("terminal modes", len(console.modes), 200)
        for side in (console.rows, console.columns):
            input_limits.check_number("a terminal's size", side, 0, MAX_SIDE)
    elif console and (submission.total > 1 or command.stdin_blob):
        raise UsageError("standard input is passed on only to a job of one task, without --stdin")


def _check_variables(variables: Mapping[str, str]) -> int:
    """Gives their size. They are looked at one by one only if they are not fine together."""
    with contextlib.suppress(UsageError):
        if variables:
            return _check_texts("the variables", ["=".join([*variables, *variables.values()])])
    return sum(_check_texts(f"the variable {name!r}", [name, value]) for name, value in variables.items())


def _check_texts(what: str, texts: Iterable[str]) -> int:
    """Refuse what no program could be started with, and give the size of the rest."""
    total = 0
    for text in texts:
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise UsageError(f"{what} is not valid UTF-8: {text[:60]!r}") from None
        if "\0" in text:
            raise UsageError(f"{what} holds a NUL character: {text[:60]!r}")
        if size > input_limits.MAX_ARGUMENT_BYTES:
            raise UsageError(
                f"{what} takes {format_size(size)}, and the limit is {format_size(input_limits.MAX_ARGUMENT_BYTES)}",
                "pass it in a file",
            )
        total += size + 1
    return total
