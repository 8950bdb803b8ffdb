"""From the options that a user gives to a checked submission. None of this needs a cluster."""

import hashlib
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import IO, Any, TypedDict

from rota.client import scripts, sweeps
from rota.errors import UsageError
from rota.model import environment, limits, submissions, templates
from rota.model.arrays import Numbering
from rota.model.jobs import Condition, Request, Terms
from rota.model.units import format_size, parse_duration, parse_size
from rota.model.views import JobView
from rota.model.work import Command, Python, Work
from rota.wire.http import Content

FilePath = str | os.PathLike[str]
JobRef = int | str | JobView  # an id, "id.task", a name, or what `submit` returned
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
_CONDITIONS = {"ok": Condition.SUCCESS, "failed": Condition.FAILURE} | {c.value: c for c in Condition}


class JobOptions(TypedDict, total=False):
    """The options of every job. They mean what the command line's do."""

    name: str | None
    cpus: int
    mem: str | None
    time: str | timedelta | None
    after: JobRef | Iterable[JobRef]
    retries: int
    rerun: bool
    max_running: int | None
    nice: int
    env: Mapping[str, str]
    cwd: FilePath | None
    hold: bool


class CommandOptions(JobOptions, total=False):
    script: FilePath | None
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
    sent: bool = False  # it may have reached a server

    def first_commands(self, count: int) -> list[list[str]]:
        command, rows = self.submission.work.program, self.submission.rows
        assert isinstance(command, Command)
        prefix = [*command.script.interpreter, command.script.path or "-"] if command.script else []
        number = Numbering(command.array).number
        positions = range(min(count, self.submission.total))
        values = (templates.task_values(command, number(p), rows[p] if rows else []) for p in positions)
        return [prefix + [templates.fill(argument, given) for argument in command.argv] for given in values]


def of_command(command: Sequence[FilePath], options: CommandOptions) -> Draft:
    _check_names(options, CommandOptions)
    if isinstance(command, str | bytes):
        raise UsageError("a command is a list of arguments", 'for a shell, write ["sh", "-c", "..."]')
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if sum(name in given for name in ("array", "each", "params")) > 1:
        raise UsageError("give only one of --array, --each and --params")
    if len(readers := [n for n in ("script", "each", "params", "stdin") if given.get(n) == "-"]) > 1:
        raise UsageError(f"standard input cannot hold both the {readers[0]} and --{readers[1]}")
    argv = tuple(map(str, command))
    stdout, stderr = (str(given[name]) if name in given else None for name in ("stdout", "stderr"))
    blobs: dict[str, Content] = {}
    script = stdin_blob = None
    if "script" in given:
        script, text = scripts.read_script(os.fspath(given["script"]))
        blobs[script.blob] = [text]
    if "stdin" in given:
        stdin_blob, blobs[stdin_blob] = _spool(os.fspath(given["stdin"]))
    columns, rows = _sweep(given, templates.words([*argv, stdout or "", stderr or ""]))
    program = Command(argv, script, _array(given.get("array")), tuple(columns), stdin_blob, stdout, stderr)
    name = (script.path or "script") if script else argv[0] if argv else ""
    return _draft(program, name, options, rows, blobs)


def of_calls(options: JobOptions) -> Draft:
    _check_names(options, JobOptions)
    main_file = getattr(sys.modules.get("__main__"), "__file__", None)
    main_file = os.path.abspath(main_file) if main_file and os.path.isfile(main_file) else None
    path = tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    python = Python(sys.executable, PYTHON_VERSION, path, main_file)
    return _draft(python, main_file or "python", options, [], {})


def _draft(
    program: Command | Python,
    named_after: str,
    options: JobOptions,
    rows: list[list[str]],
    blobs: dict[str, Content],
) -> Draft:
    mem, time = options.get("mem"), options.get("time")
    if isinstance(time, timedelta):
        time = f"{time.total_seconds():f}s"
    request = Request(
        cpus=options.get("cpus", 1),
        memory_bytes=None if mem is None else parse_size(mem),
        time_s=None if time is None else parse_duration(time),
    )
    terms = Terms(
        request,
        retries=options.get("retries", 0),
        rerun=bool(options.get("rerun", True)),
        max_running=options.get("max_running"),
    )
    overrides = {str(name): str(value) for name, value in options.get("env", {}).items()}
    work = Work(
        program, _directory(options.get("cwd")), _environment(), overrides, _umask(), options.get("nice", 0)
    )
    name = _default_name(named_after) if options.get("name") is None else str(options["name"])
    submission = submissions.Submission(
        os.urandom(16).hex(), name, work, terms, rows, bool(options.get("hold"))
    )
    submissions.check(submission)
    after = options.get("after", ())
    return Draft(submission, list(map(_dependency, [after] if isinstance(after, JobRef) else after)), blobs)


def _check_names(options: Mapping[str, object], kind: type) -> None:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)!r}; there are {', '.join(kind.__annotations__)}")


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
        return ([], sweeps.read_lines(path)) if "each" in given else sweeps.read_table(path, used)
    items = [item for item, _ in zip(source, range(limits.MAX_ROWS + 1), strict=False)]
    if not items:
        raise UsageError("the sweep is empty, so there would be no tasks")
    if "each" in given:
        return [], [[str(item)] for item in items]
    for number, item in enumerate(items, 1):
        if not isinstance(item, Mapping) or item.keys() != items[0].keys():
            raise UsageError(f"row {number} of params is not a mapping with the keys of the first")
    return list(map(str, items[0])), [[str(item[column]) for column in items[0]] for item in items]


def _spool(path: str) -> tuple[str, IO[bytes]]:
    """A copy, because the file may be a pipe, and must not change between hashing and sending."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - the draft keeps it until it is sent
    digest, size = hashlib.sha256(), 0
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            while max(size, os.fstat(file.fileno()).st_size) <= limits.MAX_BLOB_BYTES:
                if not (block := file.read(1 << 20)):
                    return digest.hexdigest(), copy
                digest.update(block)
                size += copy.write(block)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    raise UsageError(f"{path} is larger than the limit of {format_size(limits.MAX_BLOB_BYTES)}")


def _directory(cwd: FilePath | None) -> str:
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise UsageError("the current directory has been deleted", "change to one that exists") from None
    if cwd is not None and not os.path.isdir(cwd):
        raise UsageError(f"there is no directory {cwd}")
    return here if cwd is None else os.path.abspath(cwd)


def _environment() -> dict[str, str]:
    kept = {}
    for name, value in environment.of_submitter(os.environ).items():
        if re.search("[\udc80-\udcff]", name + value):
            warnings.warn(f"the variable {name!r} is not valid UTF-8, so tasks will not see it", stacklevel=6)
        elif name:
            kept[name] = value
    return kept


def _umask() -> int:
    umask = os.umask(0o077)  # it can only be read by setting it; for that instant, err on the safe side
    os.umask(umask)
    return umask
