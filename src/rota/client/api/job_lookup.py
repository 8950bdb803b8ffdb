"""Listing jobs, and finding the job or task that an id or a name means."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from rota.client.api import periods
from rota.client.api.periods import Moment
from rota.client.transport.connection import Connection
from rota.errors import NotFoundError, RefusedError, UsageError
from rota.model.input_limits import MAX_ID, MAX_NAME_LENGTH, MAX_STATUSES, check_number
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import After, State
from rota.model.jobs.submissions import JOB_ID
from rota.model.jobs.task_choice import TaskChoice
from rota.model.options.kinds import Awaited, JobRef, Names
from rota.model.units import counted
from rota.model.views import (
    JobDetail,
    JobView,
    Status,
)
from rota.wire import api

_CANDIDATES = 10
_SEVERAL_TASKS = re.compile(r"(.+)\.([0-9]+[-,][0-9,:-]*)")
_TASK_DIGITS = len(str(MAX_ID))


class Target(NamedTuple):
    job: int
    task: int | None = None
    choice: TaskChoice | None = None  # in place of one task

    def __str__(self) -> str:
        tasks = self.choice.tasks if self.choice else self.task
        return str(self.job) if tasks is None else f"{self.job}.{tasks}"

    @property
    def query(self) -> dict[str, Any]:
        return asdict(self.choice) if self.choice else {}


class FindingVerbs:
    _connection: Connection

    def ls(
        self,
        *,
        unfinished: bool = False,
        name: str | None = None,
        limit: int | None = None,
        user: str | None = None,
        project: str | None = None,
        queue: str | None = None,
        state: str | Iterable[str] = (),
        since: Moment | None = None,
        until: Moment | None = None,
        ended_since: Moment | None = None,
    ) -> list[JobView]:
        """Jobs, newest first. A name is one of your own. `since` and `until` are times of submission."""
        query: dict[str, Any] = {"unfinished": unfinished, "name": name, "user": user, "queue": queue}
        query["project"] = project
        query["states"] = parse_states(state)
        query["since"], query["until"] = periods.span(since, until)
        query["ended_since"] = periods.span(ended_since, None)[0]
        return self._connection.listing(
            "/jobs", list[JobView], lambda last: query | {"before": last.id if last else None}, limit
        )

    def statuses(self, jobs: Iterable[int], *, finished: bool = True) -> dict[int, Status | None]:
        """Where the tasks of many jobs stand, or only their unfinished ones. An unknown id gives None."""
        left = sorted(set(jobs))
        first_task = 0
        found: dict[int, Status | None] = dict.fromkeys(left)
        while left:
            asked = api.AskStatus(left[:MAX_STATUSES], finished, first_task)
            page = self._connection.request("POST", "/statuses", api.StatusPage, body=asked)
            for status in page.statuses:
                earlier = found[status.job.id]
                found[status.job.id] = (
                    replace(status, tasks=earlier.tasks + status.tasks) if earlier else status
                )
            left = left[left.index(page.next[0]) if page.next else MAX_STATUSES :]
            first_task = page.next[1] if page.next else 0
        return found

    def show(self, job: JobRef) -> JobDetail:
        return self._connection.request("GET", f"/jobs/{self.resolve(job).job}", JobDetail)

    def resolve(self, job: JobRef, *, unfinished: bool = False, unique: bool = False) -> Target:
        """A name means your newest job of that name, and NAME.23 one of its tasks. `choose` also takes several.

        With `unfinished`, jobs that have finished count only if no other has the name. With `unique`, a name that
        several of the jobs that count have is refused.
        """
        text = str(job.id if isinstance(job, JobView) else job).strip()
        stem, _, number = text.rpartition(".")
        may_be_task = bool(stem) and number.isascii() and number.isdigit() and len(number) <= _TASK_DIGITS
        if not text or len(stem if may_be_task else text) > MAX_NAME_LENGTH or not text.isprintable():
            raise UsageError(f"{text[:40]!r} is neither a job id nor a name")
        if match := JOB_ID.fullmatch(text):
            target = Target(int(match[1]), None if match[2] is None else int(match[2]))
        elif found := self._named(text, unfinished, unique):  # a name may itself end like run.1
            target = Target(found.id)
        elif may_be_task and (found := self._named(stem, unfinished, unique)):
            target = Target(found.id, int(number))
        elif _SEVERAL_TASKS.fullmatch(text):
            raise UsageError(
                f"{text[:40]} names several tasks, and here it must be a job or one task",
                f"`rota results {text[:40]}` lists them",
            )
        else:
            names = f"{text} or {stem}" if may_be_task else text
            raise NotFoundError(f"you have no job named {names}", "`rota ls --all` lists the jobs")
        check_number("a job or task number", max(target.job, target.task or 0), 0, MAX_ID)
        return target

    def choose(
        self, job: JobRef, *, state: Names = (), group: int | str | None = None, **naming: bool
    ) -> Target:
        """As `resolve`, but also for tasks like 12.1,5,9-12, those in some states, or a group of failures.

        A group is given by its number in `rota show`, or by a part of its message.
        """
        numbers = None
        several = _SEVERAL_TASKS.fullmatch(job.strip()) if isinstance(job, str) else None
        if several and (len(several[0]) > MAX_NAME_LENGTH or not self.ls(name=several[0], limit=1)):
            job, numbers = several.groups()
            Numbering(numbers)
        target = self.resolve(job, **naming)
        if numbers and target.task is not None:
            raise UsageError(f"{job}.{numbers[:40]} names tasks twice", f"write {target.job}.{numbers[:40]}")
        states = tuple(map(State, parse_states(state)))
        if not (numbers or states) and group is None:
            return target
        self._connection.check_is_current()
        groups = () if group is None else _signatures(self.show(target.job), str(group))
        tasks = numbers if target.task is None else str(target.task)
        return Target(target.job, choice=TaskChoice(tasks, states, groups))

    def _named(self, name: str, unfinished: bool, unique: bool) -> JobView | None:
        found = self.ls(name=name, limit=_CANDIDATES + 1 if unique else 1, unfinished=unfinished)
        if len(found) > 1:
            candidates = [f"{view.id} ({view.state})" for view in found]
            if len(found) > _CANDIDATES:
                candidates[_CANDIDATES:] = ["..."]
            raise RefusedError(
                f"several of your jobs are named {name}: {', '.join(candidates)}", "give its id"
            )
        if unfinished and not found:
            found = self.ls(name=name, limit=1)
        return found[0] if found else None

    def _dependency(self, awaited: Awaited) -> After:
        try:
            target = self.resolve(awaited.job)
        except NotFoundError as error:
            if not re.search(r":|^[0-9]+_", str(awaited.job)):  # as Slurm has it
                raise
            raise NotFoundError(
                error.message, "write JOB, JOB.TASK, JOB:each, JOB:failure or JOB:any"
            ) from None
        return After(target.job, awaited.on, awaited.each, target.task)

    def _whole(self, job: JobRef, verb: str) -> int:
        target = self.resolve(job)
        if target.task is not None:
            raise UsageError(f"only a whole job can be {verb}, not the task {target}", f"write {target.job}")
        return target.job


def _signatures(job: JobDetail, wanted: str) -> tuple[str, ...]:
    numbered = {str(number): group for number, group in enumerate(job.failures, 1)}
    is_number = wanted.isdigit() and len(wanted) <= 2
    found = [
        group.signature
        for number, group in numbered.items()
        if (wanted == number if is_number else wanted.casefold() in group.message.casefold())
    ]
    if not found or not wanted.strip():
        hint = (
            f"`rota show {job.id}` lists its {counted(len(numbered), 'group')}"
            if numbered
            else "no task has failed"
        )
        raise NotFoundError(f"job {job.id} has no group of failures {wanted[:60]!r}", hint)
    return tuple(found)


def parse_states(given: str | Iterable[str]) -> list[str]:
    words = [
        word.strip().lower()
        for text in ([given] if isinstance(given, str) else given)
        for word in text.split(",")
    ]
    for word in words:
        if word not in set(State):
            raise UsageError(f"{word[:40]!r} is not a state", f"the states are {', '.join(State)}")
    return words
