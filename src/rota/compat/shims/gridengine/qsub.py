"""`qsub`: Grid Engine's, or PBS's for a script with #PBS lines."""

import contextlib
import os

from rota.client.api.client import Client
from rota.client.submit import scripts
from rota.client.submit.drafts import Draft
from rota.compat.shims import submitting
from rota.directives import gridengine, pbs, reading
from rota.directives.options import Said
from rota.errors import UsageError
from rota.model.jobs.dialects import Dialect, pbs_id
from rota.model.jobs.tasks import Cause, Ending
from rota.model.reasons import Held
from rota.model.text import plain
from rota.model.views import JobView

_ERROR = 100
_LOOK_S = 2


def run(words: list[str]) -> int:
    made, said = _draft(words)
    if "verify" in said:
        submitting.check(made)
        print("verification: the job is understood, and nothing was submitted")
        return 0
    client = Client()
    job = submitting.send(client, made)
    batch_compat = made.command.batch_compat
    assert batch_compat
    if batch_compat.dialect is Dialect.PBS:
        text = (
            ""
            if "quiet" in said
            else pbs_id(job.id, None).replace(".", "[]." if batch_compat.array else ".") + "\n"
        )
    else:
        key = f"{job.id}.{made.command.array}" if batch_compat.array else job.id
        noun = "job-array" if batch_compat.array else "job"
        long = f'Your {noun} {key} ("{plain(batch_compat.name)}") has been submitted'
        text = f"{key if 'terse' in said else long}\n"
    print(text, end="", flush=True)
    if not said.get("wait"):
        return 0
    statuses = _wait(client, job)
    if batch_compat.dialect is Dialect.GRID_ENGINE:
        signals = {each.task: each.signal for each in client.attempts(job)}
        for task, status in statuses.items():
            how = f"with exit code {status}."
            if number := signals.get(task):
                how = f"because of {Ending(Cause.SIGNAL, signal=number).kind}"
                statuses[task] = 1
            which = f"{job.id}.{task}" if batch_compat.array else job.id
            print(f"Job {which} exited {how}")
    return next(filter(None, statuses.values()), 0)


def name_after(said: Said, command: list[str]) -> None:
    if not command:
        raise UsageError("there is no command to run")
    said.values.setdefault("name", os.path.basename((command[0].split() or ["job"])[0]))


def _draft(words: list[str]) -> tuple[Draft, Said]:
    """The two command lines differ, and only the script, at the end of either, says which this is."""
    parsed: dict[Dialect, tuple[Said, list[str]]] = {}
    errors: dict[Dialect, UsageError] = {}
    for dialect, table in ((Dialect.GRID_ENGINE, gridengine.TABLE), (Dialect.PBS, pbs.TABLE)):
        try:
            parsed[dialect] = (typed := Said()), table.parse(words, typed)
        except UsageError as error:
            errors[dialect] = error
    if not parsed:
        raise errors[Dialect.GRID_ENGINE]
    typed, rest = parsed.get(Dialect.PBS if _in_pbs_job() else Dialect.GRID_ENGINE) or next(
        iter(parsed.values())
    )
    if typed.get("binary"):
        name_after(typed, rest)
        # As a script, so that its shell reads the profile.
        joining = (
            scripts.of_data(b'#!/bin/sh\neval "$*"\n', "-") if typed.get("through_shell", True) else None
        )
        return submitting.draft(Dialect.GRID_ENGINE, typed, rest, joining)
    read = None
    with contextlib.suppress(UsageError) if Dialect.GRID_ENGINE in errors else contextlib.nullcontext():
        read = submitting.script_of(rest)
    found = reading.dialects_in(read[1].decode(errors="replace")) if read else set()
    found -= {Dialect.SLURM}
    # Where the script does not say, a job's own qsub is meant.
    is_pbs = found == {Dialect.PBS} or (found != {Dialect.GRID_ENGINE} and _in_pbs_job())
    dialect = Dialect.PBS if is_pbs else Dialect.GRID_ENGINE
    if dialect in errors:
        raise errors[dialect]
    typed, rest = parsed[dialect]
    read = read or submitting.script_of(rest)
    return submitting.draft(dialect, typed, rest[1:], read)


def _in_pbs_job() -> bool:
    return os.environ.get("PBS_JOBID", "").endswith(".rota")


def _wait(client: Client, job: JobView) -> dict[int, int]:
    """A job in error would wait for ever."""
    while True:
        with contextlib.suppress(TimeoutError):
            client.wait(job, timeout=_LOOK_S)
            return submitting.exit_statuses(client, job)
        view = client.show(job)
        if isinstance(view.reason, Held) and view.reason.because and not view.tasks.running:
            return {each.task: _ERROR for each in client.attempts(job) if each.exit_code == _ERROR} or {1: 1}
