"""A job as it is sent to the server, and the checks that both sides run on it."""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import astuple, replace

from rota.errors import UsageError
from rota.model import input_limits
from rota.model.cluster.clouds import check_wish
from rota.model.cluster.nodes import parse_label
from rota.model.files.sites import MAX_DEPTH, MAX_WITNESSES, Site
from rota.model.jobs import task_credentials
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.consoles import MAX_SIDE, Terminal
from rota.model.jobs.dialects import Foreign
from rota.model.jobs.job import Request, Terms
from rota.model.jobs.node_setup import check_files
from rota.model.jobs.task_spec import Command, Work
from rota.model.jobs.tasks import parse_signal
from rota.model.jobs.templates import check_placeholders, variable_templates
from rota.model.units import MAX_BYTES, MAX_SECONDS, format_size

JOB_ID = re.compile(r"([0-9]+)(?:\.([0-9]+))?")


class Submission(Struct, frozen=True):
    key: str  # made by the client, so that a repeat creates no second job
    name: str
    work: Work
    terms: Terms = Terms()
    rows: list[list[str]] = []  # one a task, from --each or --params
    hold: bool = False
    sites: tuple[Site, ...] = ()  # of the hosts that the client will bring
    in_place_only: bool = False  # the submitter wants no snapshot
    proxy_source: str = ""  # the key under which its keeper renews the work's proxy
    parent: str = ""  # the name of the slot whose task submits it

    @property
    def total(self) -> int:
        if not isinstance(self.work.program, Command):
            return 0
        return len(self.rows) or (1 if self.work.array is None else Numbering(self.work.array).total)


def with_command(like: Submission, key: str, name: str, argv: tuple[str, ...]) -> Submission:
    if not isinstance(program := like.work.program, Command):
        raise UsageError("only a command has variants")
    return replace(like, key=key, name=name, work=replace(like.work, program=replace(program, argv=argv)))


def check(submission: Submission) -> None:
    work = submission.work
    _check_name(submission.name)
    check_terms(submission.terms)
    input_limits.check_number("the key's length", len(submission.key), 1, input_limits.MAX_NAME_LENGTH)
    input_limits.check_number("nice", work.nice, 0, 19)
    input_limits.check_number("the umask", work.umask, 0, 0o777)
    if work.evidence:
        input_limits.check_count("parents of the directory", len(work.evidence.inodes), MAX_DEPTH)
        input_limits.check_count("witnesses", len(work.evidence.witnesses), MAX_WITNESSES)
        _check_texts("a file's name", (witness.name for witness in work.evidence.witnesses))
    if work.proxy:
        task_credentials.check(work.proxy)
        task_credentials.check_key(submission.proxy_source)
    for name in (*work.env, *work.env_overrides):
        if not name or "=" in name:
            raise UsageError(f"{name!r} cannot be the name of an environment variable")
    size = _check_texts("the working directory", [work.cwd])
    size += _check_texts(
        "a pattern or package",
        [*work.send, *work.collect, *(work.packages.requirements if work.packages else ())],
    )
    for pattern in work.collect:
        if pattern.startswith("/") or ".." in pattern.split("/"):
            raise UsageError(
                f"--collect {pattern} leads outside the task's directory, so it could match nothing"
            )
    for name, value in (work.env | work.env_overrides).items():
        size += _check_texts(f"the variable {name!r}", [name, value])
    if isinstance(work.program, Command):
        size += _check_command(work.program, submission.rows)
        check_placeholders(work.program, variable_templates(work).values())
        _check_console(work.program, submission)
        if submission.terms.where.forked or submission.terms.where.chosen:
            raise UsageError("only Python calls can be forked, or have a client choose their nodes")
    else:
        check_files(work.program.files)
    if size > input_limits.MAX_WORK_BYTES:
        raise UsageError(
            f"the command and its environment take {format_size(size)}, "
            f"and the limit is {format_size(input_limits.MAX_WORK_BYTES)}",
            "pass long lists in a file, or with --each",
        )


def _check_name(name: str) -> None:
    input_limits.check_number("the length of a job's name", len(name), 1, input_limits.MAX_NAME_LENGTH)
    if JOB_ID.fullmatch(name):
        raise UsageError(f"the name {name} would be taken for a job id", "put a letter in it")
    if not name.isprintable():
        raise UsageError(f"the name {name!r} has characters that cannot be printed")


def check_request(request: Request) -> None:
    input_limits.check_number("cpus", request.cpus, 1, input_limits.MAX_CPUS)
    for size in (request.memory_bytes, request.gpu_memory_bytes):
        if size is not None and size < 1 << 20:
            raise UsageError(f"no program runs in {size:,} bytes", "ask for at least 1M")
        input_limits.check_count("bytes", size or 0, MAX_BYTES)
    if request.time_s is not None and not 0 < request.time_s <= MAX_SECONDS:
        raise UsageError("the time limit must be above zero and at most 100 years")
    gpus = request.gpus
    if gpus is not None and not (0.001 <= gpus <= input_limits.MAX_GPUS and (gpus < 1 or gpus == int(gpus))):
        raise UsageError(
            f"{gpus:g} is no amount of GPUs",
            f"ask for whole cards, up to {input_limits.MAX_GPUS:,}, or for a part of one, like 0.25",
        )


def check_terms(terms: Terms) -> None:
    check_request(terms.request)
    check_wish(terms.where.wish)
    input_limits.check_number(
        "priority", terms.priority, -input_limits.MAX_PRIORITY, input_limits.MAX_PRIORITY
    )
    input_limits.check_number("retries", terms.retries, 0, input_limits.MAX_RETRIES)
    input_limits.check_count("dependencies", len(terms.after), input_limits.MAX_DEPENDENCIES)
    for after in terms.after:
        input_limits.check_number("a job id", after.job, 0, input_limits.MAX_ID)
    if terms.max_running is not None:
        input_limits.check_number("max-running", terms.max_running, 1, input_limits.MAX_TASKS)
    named = len(terms.where.nodes) + len(terms.where.avoided) + len(terms.where.labels)
    input_limits.check_count("nodes and labels", named, input_limits.MAX_HOSTS)
    for label in terms.where.labels:
        parse_label(label)
    input_limits.check_count("patterns with CPUs", len(terms.where.cpus_on), input_limits.MAX_HOSTS)
    for pattern, cpus in terms.where.cpus_on:
        input_limits.check_number(
            f"the CPUs on {pattern[:100]}", cpus, -input_limits.MAX_CPUS, input_limits.MAX_CPUS
        )
    if terms.client_timeout_s is not None and not 0 < terms.client_timeout_s <= MAX_SECONDS:
        raise UsageError("the client's timeout must be above zero and at most 100 years")
    if terms.where.per_host is not None:
        input_limits.check_number("per-host", terms.where.per_host, 1, input_limits.MAX_CPUS)


def _check_command(command: Command, rows: list[list[str]]) -> int:
    if not command.script and not (command.argv and command.argv[0]):
        raise UsageError("there is no command to run", "give one after --")
    if command.array is not None:
        if rows:
            raise UsageError("give only one of --array, --each and --params")
        Numbering(command.array)
    input_limits.check_count("rows", len(rows), input_limits.MAX_ROWS)
    input_limits.check_count("columns", len(command.columns), input_limits.MAX_COLUMNS)
    width = len(command.columns) or 1
    if (command.columns and not rows) or any(len(row) != width for row in rows):
        raise UsageError("every task needs one value for each column")
    _check_texts("a task's value", (value for row in rows for value in row))
    _check_texts("an output pattern", filter(None, (command.stdout, command.stderr)))
    for pattern in (command.stdout, command.stderr):
        if pattern is not None and pattern.rpartition("/")[2] in ("", ".", ".."):
            raise UsageError(f"the output pattern {pattern!r} names no file", "write it like logs/{task}.out")
    size = _check_texts("an argument", command.argv)
    return size + (_check_foreign(command.foreign) if command.foreign else 0)


def _check_foreign(foreign: Foreign) -> int:
    parse_signal(foreign.stop_signal)
    if foreign.alarm:
        parse_signal(foreign.alarm.signal)
        if not 0 <= foreign.alarm.before_s <= MAX_SECONDS:
            raise UsageError("a warning must come between zero and 100 years before the time limit")
    return _check_texts("a directive", (v for v in astuple(foreign) if isinstance(v, str)))


def _check_console(command: Command, submission: Submission) -> None:
    console = command.console
    if submission.terms.interactive != isinstance(console, Terminal):
        raise UsageError("a job is interactive if it has a terminal, and only then")
    if isinstance(console, Terminal):
        if submission.total > 1:
            raise UsageError("a terminal is for one task", "leave out --array, --each and --params")
        if command.stdin_blob or command.stdout or command.stderr:
            raise UsageError("a terminal takes the place of --stdin, --stdout and --stderr")
        input_limits.check_count("terminal modes", len(console.modes), 200)
        for side in (console.rows, console.columns):
            input_limits.check_number("a terminal's size", side, 0, MAX_SIDE)
    elif console and (submission.total > 1 or command.stdin_blob):
        raise UsageError("standard input is passed on only to a job of one task, without --stdin")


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
