"""From the options that a user gives to a checked submission. None of this needs a cluster.

Most options go straight to the field that the table names. Those that have none, or that bear on each other, are
worked out here.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from rota.client.api import pools
from rota.client.background import task_credentials
from rota.client.submit import scripts, submitter, user_settings
from rota.client.transport import own_task
from rota.errors import UsageError
from rota.model import input_limits
from rota.model.cluster import containers
from rota.model.cluster.nodes import Tolerance
from rota.model.jobs import submissions, templates
from rota.model.jobs.job import Constraints, JobPolicy
from rota.model.jobs.sweeps import Sweep
from rota.model.jobs.task_credentials import Source, TaskCredential
from rota.model.jobs.task_spec import ARRAY_AXIS, Axis, Command, Python, Script, SshHosts, TaskSpec
from rota.model.options import storing, table
from rota.model.options.keywords import CommandOptions, CredentialOptions, JobOptions
from rota.model.options.kinds import Awaited, FilePath, text_of, texts_of
from rota.model.options.table import OPTIONS
from rota.model.version import PYTHON_VERSION
from rota.net.http import Content
from rota.wire.api import Variant

if TYPE_CHECKING:
    from rota.directives.meaning import Meaning

SWEEPS = {"array", "each", "params"}
_AMONG_HOSTS = ("max_hosts", "max_load", "min_free_mem")
_FOR_OWN_NODES = ("node", "label", "arch", "pool", "on", "keep_files", *(each.name for each in table.CLOUDS))


@dataclass
class Draft:
    submission: submissions.Submission
    after: list[Awaited]
    blobs: dict[str, Content] = field(default_factory=dict)
    on: dict[str, Any] | None = None  # only a cluster knows whether it has such a pool
    credential_source: Source | None = None
    sent: bool = False  # it may have reached a server
    meaning: "Meaning | None" = None  # of its script's directives
    script_text: bytes = b""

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
        command = self.command
        prefix = []
        if script := command.script:
            interpreter = script.interpreter
            if command.batch_compat:
                interpreter = command.batch_compat.interpreter(interpreter)
            prefix = [*interpreter, script.path or "-"]
        rows = self.submission.rows
        sweep = Sweep(command)
        positions = range(min(count, self.submission.total))
        values = (sweep.placeholders(p, rows[p // sweep.tasks_per_row] if rows else []) for p in positions)
        return [prefix + templates.arguments(command, given) for given in values]


def of_command(
    command: Sequence[FilePath], options: CommandOptions, read: tuple[Script, bytes] | None = None
) -> Draft:
    """`read` is its script. This heeds no directives; `script_directives.draft` does."""
    storing.check_names(options, OPTIONS)
    values = _parsed(options)
    argv = _arguments(command)
    if "each" in values and len(SWEEPS & values.keys()) > 1:
        raise UsageError(
            "--each goes with neither --array nor --params", "it goes with --grid, as in seed=1..5"
        )
    if "array" in values and ("params" in values or values.get("grid")):
        values["grid"] = (*values.get("grid", ()), Axis(ARRAY_AXIS, numbers=values.pop("array")))
    if isinstance(ranks := values.get("ranks"), int) and 0 < ranks <= input_limits.MAX_RANKS:
        values = {"nodes": 1, "cpus": ranks} | values
    blobs: dict[str, Content] = {}
    script = stdin_blob = declared = None
    if read:
        script, text = read
        blobs[script.blob] = [text]
        declared = scripts.declared_packages(script, text)
    if "stdin" in values:
        stdin_blob, content = submitter.spool(os.fspath(values["stdin"]))
        blobs[stdin_blob] = content
    columns, rows = _sweep(values, _placeholders(argv, values))
    program = Command(argv, script, columns=tuple(columns), stdin_blob=stdin_blob)
    named_after = (script.path or "script") if script else next(iter(argv), "")
    draft = _draft(program, named_after, values, rows, declared)
    draft.blobs |= blobs
    draft.script_text = read[1] if read and read[0].interpreter else b""
    return draft


def _placeholders(argv: Sequence[str], values: Mapping[str, Any]) -> set[str]:
    """The names in braces that a sweep's columns may have to fill."""
    patterns = [values.get("stdout", ""), values.get("stderr", "")]
    in_patterns = templates.words(patterns) - set(templates.OUTPUT_WORDS)
    used = templates.words(argv) | in_patterns | templates.words(values.get("env", {}).values())
    return used - {axis.name.casefold() for axis in values.get("grid", ())}


def variant(like: Draft, command: Sequence[FilePath], *, is_named: bool) -> Variant:
    """Checked, so that a wrong one among many is found before any is sent."""
    argv = _arguments(command)
    first = like.submission
    name = first.name if is_named or like.command.script or not argv else _default_name(argv[0])
    made = Variant(os.urandom(16).hex(), name, argv)
    submissions.check(submissions.with_command(first, made.key, name, argv))
    return made


def _arguments(command: Sequence[FilePath]) -> tuple[str, ...]:
    if isinstance(command, str | bytes):
        raise UsageError("a command is a list of arguments", 'for a shell, write ["sh", "-c", "..."]')
    return tuple(map(text_of, command))


def of_calls(options: JobOptions) -> Draft:
    check_options_of_calls(options)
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
    values = _parsed(options)
    if any(awaited.each for awaited in values.get("after", ())):
        raise UsageError(
            ":each is for commands, and not for Python calls", "give a call the future that it needs"
        )
    return _draft(python, main_file or "python", values, [])


def _interpreter_flags() -> tuple[str, ...]:
    """Those that change what code does."""
    counts = {"-O": sys.flags.optimize, "-B": sys.flags.dont_write_bytecode, "-b": sys.flags.bytes_warning}
    modes = {"-Xutf8": sys.flags.utf8_mode, "-Xdev": sys.flags.dev_mode}
    return tuple(flag for flag, count in (counts | modes).items() for _ in range(count))


def check_options_of_calls(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if value is not None and name in OPTIONS and OPTIONS[name].not_for_calls:
            raise UsageError(f"{name} is for commands, and not for Python calls", OPTIONS[name].not_for_calls)
    storing.check_names(options, JobOptions.__annotations__)


def _parsed(options: Mapping[str, object]) -> dict[str, Any]:
    """None is the same as leaving an option out."""
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("hosts"):
        for name in filter(given.get, _FOR_OWN_NODES):
            raise UsageError(
                f"{OPTIONS[name].flag} is for the cluster's own nodes, and does not go with --hosts"
            )
    else:
        for name in filter(given.get, _AMONG_HOSTS):
            raise UsageError(f"{OPTIONS[name].flag} chooses among --hosts, and there are none")
    if "on" in given and "pool" in given:
        raise UsageError("give only one of --on and --pool")
    if not given.get("hosts"):
        return storing.parse(given)
    from rota.ssh import hosts

    excluded = texts_of(given.pop("exclude", ()))  # which here are hosts, and so may be listed as those are
    values = storing.parse(given)
    return values | {"hosts": hosts.resolve(values["hosts"], excluded)}


def _draft(
    program: Command | Python,
    named_after: str,
    values: dict[str, Any],
    rows: list[list[str]],
    declared: tuple[list[str], str | None] | None = None,
) -> Draft:
    """`declared` is the packages and the Python that its script asks for."""
    cwd = submitter.directory(values.get("cwd"))
    for path in values.get("send", ()):
        if not os.path.exists(os.path.join(cwd, path)):
            raise UsageError(f"there is no {path} to send")
    ssh_hosts = _ssh_hosts(values) if values.get("hosts") else None
    if "container" in values:
        from rota.client.submit import container_images

        containers.check_image(values["container"])
        values = values | {"container": container_images.locate(values["container"], cwd)}
    source = task_credentials.source_of(cast(CredentialOptions, values))
    env = submitter.variables()
    packages = None
    blobs: dict[str, Content] = {}
    if values.get("packages") or declared:
        from rota.client.environments import options

        wanted = options.read(values.get("packages", ()), declared, env | values.get("env", {}), cwd)
        packages = wanted.packages
        blobs = {blob: [content] for blob, content in wanted.blobs.items()}
        ssh_hosts = _bringing(ssh_hosts, wanted.environment, values) if wanted.environment else ssh_hosts
    spec = TaskSpec(
        program,
        cwd,
        env,
        umask=submitter.umask(),
        rlimits=submitter.rlimits(),
        packages=packages,
        ssh_hosts=ssh_hosts,
        credential=_credential(source) if source else None,
    )
    constraints = Constraints(
        ssh_hosts=ssh_hosts is not None,
        origin=submitter.origin(cwd),
        frozen=values.get("snapshot") is True,
        container_runtimes=containers.runtimes_for(values.get("container")),
    )
    submission = submissions.Submission(
        os.urandom(16).hex(),
        _default_name(named_after),
        spec,
        JobPolicy(constraints=constraints),
        rows,
        hold=values.get("hold", False),
        in_place_only=values.get("snapshot") is False,
        credential_source=task_credentials.key_of(source) if source else "",
        parent=own_task.slot(),
    )
    if not submission.parent:  # a task's own jobs are part of its job
        values = user_settings.defaults() | values
    labels = values.get("label", ()) + values.get("arch", ())
    submission = storing.store(submission, values | {"label": labels})
    submissions.check(submission)
    on = pools.parse_on(values["on"]) if "on" in values else None
    return Draft(submission, values.get("after", []), blobs, on=on, credential_source=source)


def _credential(source: Source) -> TaskCredential:
    from rota.host.credential_renewal import read_unexpired

    return read_unexpired(source)


def _bringing(ssh_hosts: SshHosts | None, environment: str, values: Mapping[str, Any]) -> SshHosts:
    if not ssh_hosts or "container" in values:
        raise UsageError(
            f"the environment {environment} can be brought only to --hosts, and into no container",
            "activate it, or give --with a requirements file or a project",
        )
    return replace(ssh_hosts, environment=environment)


def _ssh_hosts(values: Mapping[str, Any]) -> SshHosts:
    if "max_hosts" in values:
        input_limits.check_number("max-hosts", values["max_hosts"], 1, input_limits.MAX_HOSTS)
    tolerance = Tolerance(values.get("max_load"), values.get("min_free_mem"))
    return SshHosts(tuple(values["hosts"]), values.get("max_hosts"), tolerance)


def _default_name(path: str) -> str:
    name = "".join(filter(str.isprintable, os.path.basename(path)))[:100]
    return name if name and not submissions.JOB_ID.fullmatch(name) else "job"


def _sweep(given: Mapping[str, Any], used: set[str]) -> tuple[list[str], list[list[str]]]:
    source = given.get("each", given.get("params"))
    if source is None:
        return [], []
    if isinstance(source, str | os.PathLike):
        from rota.client.sweeps import sweep_files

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
