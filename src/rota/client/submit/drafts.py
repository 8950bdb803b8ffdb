"""From the options that a user gives to a checked submission. None of this needs a cluster."""

import operator
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, SupportsIndex, cast

from msgspec.structs import replace

from rota.client.api import pools
from rota.client.background import task_credentials
from rota.client.submit import cloud_keywords, scripts, submitter
from rota.client.sweeps import sweep_files
from rota.client.transport import own_task
from rota.errors import UsageError
from rota.host.credential_renewal import read_unexpired
from rota.model import input_limits
from rota.model.cluster.clouds import CloudOptions, parse_arch
from rota.model.cluster.nodes import Tolerance
from rota.model.jobs import submissions, templates
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import DEFAULT_QUEUE, Condition, Constraints, JobPolicy, Resources
from rota.model.jobs.task_credentials import Source
from rota.model.jobs.task_spec import Command, Packages, Python, Script, SshHosts, TaskSpec
from rota.model.units import parse_duration, parse_gpus, parse_load, parse_size
from rota.model.version import PYTHON_VERSION
from rota.model.views import JobView
from rota.net.http import Content
from rota.wire.api import Variant

if TYPE_CHECKING:
    from rota.directives.meaning import Meaning

FilePath = str | os.PathLike[str]
JobRef = int | str | JobView  # an id, "id.task", a name, or what `submit` returned
Names = str | Iterable[str]
_CONDITIONS = {"ok": Condition.SUCCESS, "failed": Condition.FAILURE} | {c.value: c for c in Condition}


class JobOptions(cloud_keywords.CloudKeywords, task_credentials.CredentialOptions, total=False):
    """The options of every job. They mean what the command line's do."""

    name: str | None
    cpus: int
    mem: str | None
    gpus: float | None
    gpu_mem: str | None
    exclusive: bool
    alone: bool
    cpus_on: Mapping[str, int]
    queue: str | None
    priority: int
    urgent: bool
    time: str | timedelta | None
    after: JobRef | Iterable[JobRef]
    retries: int
    rerun: bool
    max_running: int | None
    nice: int
    env: Mapping[str, str]
    cwd: FilePath | None
    hold: bool
    node: Names
    label: Names
    arch: str | None
    pool: str | None
    on: pools.On | None
    hosts: Names
    exclude: Names
    max_hosts: int | None
    max_load: float | None
    min_free_mem: str | None
    per_host: int | None
    snapshot: bool | None  # None: where a node needs one
    send: FilePath | Iterable[FilePath]
    collect: Names
    keep_files: bool
    packages: Names


class CommandOptions(JobOptions, total=False):
    script: FilePath | None
    dialect: str | None  # of its directives, if not the one that it has
    array: str | range | None
    each: FilePath | Iterable[object] | None
    params: FilePath | Iterable[Mapping[str, object]] | None
    stdin: FilePath | None
    stdout: FilePath | None
    stderr: FilePath | None


@dataclass
class Draft:
    submission: submissions.Submission
    after: list[tuple[JobRef, Condition]]  # only a cluster can turn a name into an id
    blobs: dict[str, Content] = field(default_factory=dict)
    on: dict[str, Any] | None = None  # only a cluster knows whether it has such a pool
    credential_source: Source | None = None
    sent: bool = False  # it may have reached a server
    meaning: "Meaning | None" = None  # of its script's directives

    @property
    def command(self) -> Command:
        assert isinstance(self.submission.spec.program, Command)
        return self.submission.spec.program

    def change_command(self, **changes: Any) -> None:
        spec = replace(self.submission.spec, program=replace(self.command, **changes))
        self.submission = replace(self.submission, spec=spec)

    def change_policy(self, **changes: Any) -> None:
        self.submission = replace(self.submission, policy=replace(self.submission.policy, **changes))

    def first_commands(self, count: int) -> list[list[str]]:
        command, rows, prefix = self.command, self.submission.rows, []
        if script := command.script:
            interpreter = (
                command.batch_compat.interpreter(script.interpreter)
                if command.batch_compat
                else script.interpreter
            )
            prefix = [*interpreter, script.path or "-"]
        number = Numbering(command.array).number
        positions = range(min(count, self.submission.total))
        values = (templates.task_values(command, number(p), rows[p] if rows else []) for p in positions)
        return [prefix + templates.arguments(command, given) for given in values]


def of_command(
    command: Sequence[FilePath], options: CommandOptions, read: tuple[Script, bytes] | None = None
) -> Draft:
    """`read` is its script. This heeds no directives; `jobscripts.draft` does."""
    given = _given(options, CommandOptions)
    argv = _arguments(command)
    if sum(name in given for name in ("array", "each", "params")) > 1:
        raise UsageError("give only one of --array, --each and --params")
    stdout, stderr = (_text(given[name]) if name in given else None for name in ("stdout", "stderr"))
    blobs: dict[str, Content] = {}
    script = stdin_blob = None
    if read:
        script, text = read
        blobs[script.blob] = [text]
        if declared := scripts.declared_packages(script, text):
            given["packages"], given["python"] = [*declared[0], *_names(given.get("packages"))], declared[1]
    if "stdin" in given:
        stdin_blob, blobs[stdin_blob] = submitter.spool(os.fspath(given["stdin"]))
    in_patterns = templates.words([stdout or "", stderr or ""]) - set(templates.OUTPUT_WORDS)
    in_variables = templates.words(map(_text, given.get("env", {}).values()))
    columns, rows = _sweep(given, templates.words(argv) | in_patterns | in_variables)
    program = Command(argv, script, _array(given.get("array")), tuple(columns), stdin_blob, stdout, stderr)
    name = (script.path or "script") if script else argv[0] if argv else ""
    return _draft(program, name, given, rows, blobs)


def variant(like: Draft, command: Sequence[FilePath], *, is_named: bool) -> Variant:
    """Checked, so that a wrong one among many is found before any is sent."""
    argv, first = _arguments(command), like.submission
    name = first.name if is_named or like.command.script or not argv else _default_name(argv[0])
    made = Variant(os.urandom(16).hex(), name, argv)
    submissions.check(submissions.with_command(first, made.key, name, argv))
    return made


def _arguments(command: Sequence[FilePath]) -> tuple[str, ...]:
    if isinstance(command, str | bytes):
        raise UsageError("a command is a list of arguments", 'for a shell, write ["sh", "-c", "..."]')
    return tuple(map(_text, command))


def of_calls(options: JobOptions) -> Draft:
    main_file = getattr(sys.modules.get("__main__"), "__file__", None)
    main_file = os.path.abspath(main_file) if main_file and os.path.isfile(main_file) else None
    path = tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    library = os.path.dirname(os.__file__)
    own = (
        p
        for p in path
        if not p.startswith(library) and not p.endswith(("site-packages", "dist-packages", ".zip"))
    )
    python = Python(sys.executable, PYTHON_VERSION, path, main_file, tuple(own), flags=_interpreter_flags())
    return _draft(python, main_file or "python", _given(options, JobOptions), [], {})


def _interpreter_flags() -> tuple[str, ...]:
    """Those that change what code does."""
    counts = {"-O": sys.flags.optimize, "-B": sys.flags.dont_write_bytecode, "-b": sys.flags.bytes_warning}
    modes = {"-Xutf8": sys.flags.utf8_mode, "-Xdev": sys.flags.dev_mode}
    return tuple(flag for flag, count in (counts | modes).items() for _ in range(count))


def node_patterns(nodes: Names | None) -> list[str]:
    """Ranges like ws[01-40] are spelt out here, and the server matches * and ?."""
    patterns = []
    for text in _names(nodes):
        if "[" in text:
            from rota.ssh import hosts

            patterns += hosts.expand(text)
        else:
            patterns += filter(None, map(str.strip, text.split(",")))
    return patterns


def labels_of(labels: Names | None) -> tuple[str, ...]:
    return tuple(label for text in _names(labels) for label in text.split(","))


def _draft(
    program: Command | Python,
    named_after: str,
    given: dict[str, Any],
    rows: list[list[str]],
    blobs: dict[str, Content],
) -> Draft:
    request = Resources(
        cpus=given.get("cpus", 1),
        memory_bytes=parse_size(given["mem"]) if "mem" in given else None,
        gpus=parse_gpus(given.get("gpus", 0)),
        time_s=parse_duration(given["time"]) if "time" in given else None,
        gpu_memory_bytes=parse_size(given["gpu_mem"]) if "gpu_mem" in given else None,
    )
    cwd, ssh_hosts, requirements = (
        submitter.directory(given.get("cwd")),
        _ssh_hosts(given),
        _names(given.get("packages")),
    )
    constraints = Constraints(
        nodes=tuple(node_patterns(given.get("node"))),
        labels=(
            *labels_of(given.get("label")),
            *(f"arch={parse_arch(a)}" for a in _names(given.get("arch"))),
        ),
        pool=given.get("pool"),
        ssh_hosts=ssh_hosts is not None,
        cpus_on=_cpus_on(given.get("cpus_on", {})),
        per_host=given.get("per_host"),
        exclusive=bool(given.get("exclusive")),
        origin=submitter.origin(cwd),
        frozen=given.get("snapshot") is True,
        keeps_files=bool(given.get("keep_files")),
        cloud_options=CloudOptions(
            **{
                field: parse(given[name])
                for name, (field, parse) in cloud_keywords.FIELDS.items()
                if name in given
            }
        ),
    )
    rerun = bool(given.get("rerun", True))
    policy = JobPolicy(
        request,
        queue=str(given.get("queue", DEFAULT_QUEUE)),
        priority=given.get("priority", 0),
        urgent=bool(given.get("urgent")),
        retries=given.get("retries", 0),
        rerun=rerun,
        max_running=given.get("max_running"),
        constraints=constraints,
        alone=bool(given.get("alone")),
    )
    source = task_credentials.source_of(cast(task_credentials.CredentialOptions, given))
    spec = TaskSpec(
        program,
        cwd,
        submitter.variables(),
        env_overrides={_text(name): _text(value) for name, value in given.get("env", {}).items()},
        umask=submitter.umask(),
        rlimits=submitter.rlimits(),
        nice=given.get("nice", 0),
        send=_names(given.get("send")),
        collect=_names(given.get("collect")),
        packages=Packages(given.get("python") or PYTHON_VERSION, requirements)
        if requirements or "python" in given
        else None,
        ssh_hosts=ssh_hosts,
        credential=read_unexpired(source) if source else None,
    )
    for path in spec.send:
        if not os.path.exists(os.path.join(cwd, path)):
            raise UsageError(f"there is no {path} to send")
    name = str(given["name"]) if "name" in given else _default_name(named_after)
    submission = submissions.Submission(
        os.urandom(16).hex(),
        name,
        spec,
        policy,
        rows,
        bool(given.get("hold")),
        in_place_only=given.get("snapshot") is False,
        credential_source=task_credentials.key_of(source) if source else "",
        parent=own_task.slot(),
    )
    submissions.check(submission)
    after = given.get("after", ())
    if "on" in given and "pool" in given:
        raise UsageError("give only one of --on and --pool")
    on = pools.parse_on(given["on"]) if "on" in given else None
    dependencies = list(map(_dependency, [after] if isinstance(after, JobRef) else after))
    return Draft(submission, dependencies, blobs, on, source)


def _cpus_on(given: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    if not isinstance(given, Mapping):
        raise UsageError("cpus_on is a dict of patterns and CPUs", 'write it like {"gpu*": 4, "*": -1}')
    return tuple((pattern, cpus) for text, cpus in given.items() for pattern in node_patterns(text))


def _ssh_hosts(given: Mapping[str, Any]) -> SshHosts | None:
    if not given.get("hosts"):
        for name in filter(given.get, ("exclude", "max_hosts", "max_load", "min_free_mem")):
            raise UsageError(f"--{name.replace('_', '-')} chooses among --hosts, and there are none")
        return None
    for name in filter(
        given.get, ("node", "label", "arch", "pool", "on", "keep_files", *cloud_keywords.FIELDS)
    ):
        raise UsageError(
            f"--{name.replace('_', '-')} is for the cluster's own nodes, and does not go with --hosts"
        )
    from rota.ssh import hosts

    if "max_hosts" in given:
        input_limits.check_number("max-hosts", given["max_hosts"], 1, input_limits.MAX_HOSTS)
    tolerance = Tolerance(
        parse_load(given["max_load"]) if "max_load" in given else None,
        parse_size(given["min_free_mem"]) if "min_free_mem" in given else None,
    )
    targets = hosts.resolve(_names(given["hosts"]), _names(given.get("exclude")))
    return SshHosts(tuple(targets), given.get("max_hosts"), tolerance)


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _names(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, [value] if isinstance(value, str | os.PathLike) else value or ()))


def check_option_names(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)!r}; there are {', '.join(known.__annotations__)}")


def _given(options: Mapping[str, object], kind: type) -> dict[str, Any]:
    """The options that are set. numpy's integers become plain ones."""
    check_option_names(options, kind)
    set_options = {name: value for name, value in options.items() if value is not None}
    return {
        n: operator.index(v)
        if type(v).__name__.startswith(("int", "uint")) and isinstance(v, SupportsIndex)
        else v
        for n, v in set_options.items()
    }


def _dependency(after: JobRef) -> tuple[JobRef, Condition]:
    if isinstance(after, str):
        job, colon, condition = after.rpartition(":")
        if colon and condition.lower() in _CONDITIONS:
            return job, _CONDITIONS[condition.lower()]
        if job.isdigit():
            raise UsageError(
                f"{condition!r} is no way for a job to end", f"write {job}, {job}:failure or {job}:any"
            )
    return after, Condition.SUCCESS


def _default_name(path: str) -> str:
    name = "".join(filter(str.isprintable, os.path.basename(path)))[:100]
    return name if name and not submissions.JOB_ID.fullmatch(name) else "job"


def _array(array: str | range | None) -> str | None:
    if not isinstance(array, range):
        return None if array is None else str(array)
    if not array:
        raise UsageError("the array is empty, so there would be no tasks")
    return f"{array[0]}-{array[-1]}:{array.step}"


def _sweep(given: Mapping[str, Any], used: set[str]) -> tuple[list[str], list[list[str]]]:
    source = given.get("each", given.get("params"))
    if source is None:
        return [], []
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        return ([], sweep_files.read_lines(path)) if "each" in given else sweep_files.read_table(path, used)
    items = [item for item, _ in zip(source, range(input_limits.MAX_ROWS + 1), strict=False)]
    if not items:
        raise UsageError("the sweep is empty, so there would be no tasks")
    if "each" in given:
        return [], [[str(item)] for item in items]
    for number, item in enumerate(items, 1):
        if not isinstance(item, Mapping) or item.keys() != items[0].keys():
            raise UsageError(f"row {number} of params is not a mapping with the keys of the first")
    return list(map(str, items[0])), [[str(item[column]) for column in items[0]] for item in items]
