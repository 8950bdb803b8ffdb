"""Retrying a chain of jobs with their code as it is now, and saying which code will run."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from rota.client.api import change_options
from rota.client.api.job_lookup import Target
from rota.client.background import task_credentials
from rota.client.notices import tell
from rota.client.submit import scripts, sending
from rota.client.submit.lookups import Lookups
from rota.client.transport.connection import Connection
from rota.errors import RefusedError, UsageError
from rota.model.files.snapshots import Snapshot
from rota.model.jobs.dialects import BatchCompat
from rota.model.jobs.job import JobPolicy
from rota.model.jobs.task_spec import Packages, Script
from rota.model.options.table import OPTIONS
from rota.model.units import counted
from rota.model.version import PYTHON_VERSION
from rota.model.views import JobDetail
from rota.wire.retry_requests import ChainRetry, Code, Plan, Step

if TYPE_CHECKING:
    from rota.directives.meaning import Meaning

_LIMITS = {"memory_bytes": "mem", "time_s": "time"}


def retry(connection: Connection, target: Target, *, refresh: bool | None, cancelled: bool) -> dict[int, int]:
    """Gives the number of tasks that run again, for each job that has some."""
    job_id = target.job
    owner = _show(connection, job_id).owner  # of the whole chain
    old_because = "that was asked for" if refresh is False else None
    if refresh is not False and owner != connection.whoami():  # they would get whatever their paths name here
        old_because = f"only {owner} can refresh the code of job {job_id}"
        if refresh:
            raise RefusedError(old_because)
    path = f"/jobs/{job_id}/retry"
    plan = connection.request("GET", path, Plan, {"task": target.task, "cancelled": cancelled} | target.query)
    if not plan.steps:
        return {}
    code = {}
    notes = []
    for step in plan.steps:
        job = _show(connection, step.job)
        if job.id != job_id:
            notes.append(
                f"job {job.id} ({job.name}) of its chain runs {counted(step.tasks, 'task')} again too"
            )
        if not old_because:
            with _offering_old_code():
                code[job.id] = _code(connection, job, step, notes, insist=bool(refresh))
        elif step.script or job.command is None or job.snapshot_bytes is not None:
            notes.append(f"job {job.id} runs the stored copy of its code: {old_because}")
    asked = ChainRetry(os.urandom(16).hex(), target.task, cancelled, choice=target.choice, code=code)
    count = connection.request("POST", path, int, body=asked)
    notes += (f"job {key} stays cancelled: it also needs job {other}" for key, other in plan.blocked.items())
    for note in dict.fromkeys(notes):  # snapshots of one directory say the same
        tell(note)
    for step in plan.steps:
        job = _show(connection, step.job)
        task_credentials.keep_again(connection, job)
        sending.log_in_again(connection, job)
    return {step.job: step.tasks for step in plan.steps} | {job_id: count}


@contextlib.contextmanager
def _offering_old_code() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        hints = filter(None, [error.hint, "--no-refresh runs the code as it was"])
        raise UsageError(error.message, "; ".join(hints)) from None


def _show(connection: Connection, job_id: int) -> JobDetail:
    return connection.request("GET", f"/jobs/{job_id}", JobDetail)


def _code(connection: Connection, job: JobDetail, step: Step, notes: list[str], *, insist: bool) -> Code:
    """What cannot be taken anew stays as it was, or with `insist` is refused."""

    def keep(what: str, why: str) -> None:
        if insist:
            raise RefusedError(
                f"the {what} of job {job.id} cannot be refreshed: {why}", "retry without --refresh"
            )
        notes.append(f"job {job.id} runs the stored copy of its {what}: {why}")

    has_snapshot = job.snapshot_bytes is not None
    code = Code()
    taken = []
    if script := step.script:
        if not script.path or script.path.startswith(("/dev/stdin", "/dev/fd/", "/proc/")):
            keep("script", "it came from standard input")
        elif not os.path.isfile(script.path):
            keep("script", f"it is no longer at {script.path}")
        else:
            code = _script_now(connection, job, script, step.packages, notes)
            taken.append(os.path.basename(script.path) + (" (changed)" if code.script else " (unchanged)"))
    if has_snapshot and not os.path.isdir(job.cwd):
        keep("directory", f"it is no longer at {job.cwd}")
    elif has_snapshot:
        code = replace(code, snapshot=_snapshot_now(connection, job, script, notes))
        taken.append(f"a new snapshot of {job.cwd}")
    if job.command is None and any(map(os.path.isdir, job.python_path)):
        from rota.client.pickling import module_sources

        digest, data = module_sources.in_directories(job.python_path)
        connection.put_blob(digest, [data])
        code = replace(code, modules=digest)
        taken.append("your modules")
    if taken:
        rest = f", also for its {counted(job.tasks.waiting, 'waiting task')}" if job.tasks.waiting else ""
        notes.append(f"job {job.id} takes the code as it is now{rest}: {' and '.join(taken)}")
    if job.command is None:
        notes.append(
            "functions that the script itself defines stay as they were; to change those, run it again"
        )
    return code


def _snapshot_now(
    connection: Connection, job: JobDetail, script: Script | None, notes: list[str]
) -> Snapshot:
    """After the job's own files have landed, so that its tasks go on from what the directory now has."""
    from rota.client.files import fetching, snapshots

    fetching.deliver(connection, job)
    modules = job.python_path or sending.script_path(script)
    program = sys.executable if job.command is None else sending.program_of(script, job.command)
    contents = dataclasses.replace(
        snapshots.contents_for(job.cwd, job.send, modules, program, frozen=job.frozen, hosts=job.ssh_hosts),
        resumed=connection.request("GET", f"/jobs/{job.id}/files/unfinished", list[str]),
        leaves_data=job.frozen and not job.ssh_hosts,
    )
    return sending.send_snapshot(connection, job.cwd, contents, notes.append)


def _script_now(
    connection: Connection, job: JobDetail, stored: Script, packages: Packages | None, notes: list[str]
) -> Code:
    assert stored.path
    script, text = scripts.read_script(stored.path)
    if script.blob == stored.blob:
        return Code()
    connection.put_blob(script.blob, [text])
    if not (script.interpreter and stored.interpreter):  # a compiled program asks for nothing
        return Code(script)
    old_text = connection.get_blob(job.id, stored.blob)
    if not text.startswith(b"#!") and not old_text.startswith(b"#!"):
        script = replace(script, interpreter=stored.interpreter)  # the submitter's Python, not this one
    code = Code(script)
    declared = scripts.declared_packages(script, text)
    was_declared = scripts.declared_packages(stored, old_text)
    if declared and declared != was_declared:
        own = was_declared[0] if was_declared else []
        packages = packages or Packages(PYTHON_VERSION, ())
        wanted = (*declared[0], *(name for name in packages.requirements if name not in own))
        packages = replace(packages, python=declared[1] or PYTHON_VERSION, requirements=wanted)
        code = replace(code, packages=packages)
    if _comments(text) == _comments(old_text):
        return code
    return _with_directives(Lookups(lambda: connection), code, job, old_text, text, notes)


def _comments(text: bytes) -> list[bytes]:
    return [line for line in text.splitlines() if line.lstrip().startswith(b"#")]


def _with_directives(
    cluster: Lookups, code: Code, job: JobDetail, old_text: bytes, text: bytes, notes: list[str]
) -> Code:
    """Only what the edit has changed counts, so other options from the command line or `rota alter` stay."""
    from rota.client.submit import queue_choice
    from rota.directives import reading

    old = old_text.decode(errors="replace")
    new = text.decode(errors="replace")
    dialect = job.batch_compat.dialect if job.batch_compat else "rota" if reading.dialects_in(old) else None
    before, after = (reading.read(each, job.script, dialect) for each in (old, new))
    was = before.settle({}, [], lambda: cluster.resources)
    now = after.settle({}, [], lambda: cluster.resources)
    changed = _differences(was.options, now.options)
    if changed.get("queue") and "queue" not in after.own:
        choice = queue_choice.choose(changed["queue"], now.places["queue"], cluster, JobPolicy(job.request))
        changed["queue"] = choice.queue
        notes += filter(None, [choice.note])
    if was.unlimited != now.unlimited:  # as --mem=0 asks
        code = replace(code, unlimited=tuple(now.unlimited))
        for part in {*was.unlimited} ^ {*now.unlimited}:
            changed.setdefault(_LIMITS[part], None)
    asked = {name: changed[name] for name in sorted(changed) if not OPTIONS[name].fixed}
    if job.request.nodes and (now.spread or "nodes" in changed):  # these would be for other nodes than it has
        asked = {name: value for name, value in asked.items() if name not in ("cpus", "mem", "gpus")}
    if asked.get("name", "") is None:  # its line has been deleted, and a job cannot be without one
        del asked["name"]
    if job.ssh_hosts:  # then it has chosen among those
        asked.pop("exclude", None)
    if asked:
        code = replace(code, policy=change_options.of_job(asked))
        flags = ", ".join(OPTIONS[name].flag for name in asked)
        notes.append(f"job {job.id} takes the script's new request for {flags}")
    fixed = [OPTIONS[name].flag for name in sorted(changed.keys() - asked.keys())]
    fixed += _other_differences(was, now)
    if fixed:
        notes.append(
            f"job {job.id} keeps what it was submitted with for {', '.join(fixed)}; only a new job changes that"
        )
    return replace(code, variables=_differences(was.variables, now.variables)) if job.batch_compat else code


def _other_differences(was: "Meaning", now: "Meaning") -> list[str]:
    parts = {
        "its files, shell and signals": _beyond_options(was) != _beyond_options(now),
        "its GPUs": was.every_gpu != now.every_gpu,
        "its variables": was.overrides != now.overrides,
        "its dependencies": was.after_unfinished != now.after_unfinished
        or was.after_each_unfinished != now.after_each_unfinished,
    }
    return [part for part, differs in parts.items() if differs]


def _beyond_options(meaning: "Meaning") -> BatchCompat | None:
    """Without its copies of the name and of `rerun`, which follow those options."""
    return meaning.batch_compat and replace(meaning.batch_compat, name="", may_requeue=True)


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}
