"""Everything that the command line can do, from Python."""

import math
import os
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, Unpack

from msgspec.structs import replace

from rota.client.api import change_options, interrupts, periods, pools
from rota.client.api.nodes import NodeVerbs
from rota.client.api.operations import OperatingVerbs
from rota.client.api.periods import Moment
from rota.client.api.pools import PoolVerbs, Step
from rota.client.api.queues_and_users import SharingVerbs
from rota.client.background import task_credentials
from rota.client.notices import tell
from rota.client.submit import drafts, script_directives, sending
from rota.client.submit.drafts import CommandOptions, Draft, FilePath, JobRef
from rota.client.transport import logins, own_task
from rota.client.transport.connection import Connection
from rota.errors import NotFoundError, RefusedError, UnreachableError, UsageError
from rota.model.input_limits import MAX_ID, MAX_NAME_LENGTH, MAX_STATUSES, check_number
from rota.model.jobs.dialects import Reach
from rota.model.jobs.job import After, Condition, State
from rota.model.jobs.submissions import JOB_ID
from rota.model.jobs.tasks import Stream, parse_signal
from rota.model.reasons import Held
from rota.model.units import parse_duration
from rota.model.views import (
    AttemptView,
    Change,
    Estimate,
    JobDetail,
    JobView,
    NodeWork,
    OutputPiece,
    Status,
    TaskView,
)
from rota.net import http
from rota.wire import api

if TYPE_CHECKING:
    from rota.model.files.deliveries import Fetched

T = TypeVar("T")
_LAST_LOOK_S = 10  # past a timeout; a cluster may have to start
_LONG_POLL_S = 30.0
_CANDIDATES = 10
_TASK_DIGITS = len(str(MAX_ID))


class Target(NamedTuple):
    job: int
    task: int | None = None

    def __str__(self) -> str:
        return str(self.job) if self.task is None else f"{self.job}.{self.task}"


class Client(NodeVerbs, OperatingVerbs, PoolVerbs, SharingVerbs):
    """A cluster: the one in `home`, or of ROTA_TOKEN or `rota login`, or else the personal one, started when needed.

    A job is given by its id, by its name, or as the JobView that `submit` returned. A name means the newest job
    that has it. `"12.7"` and `"fit.7"` are single tasks.
    """

    def __init__(self, home: FilePath | None = None) -> None:
        self._connection = Connection(logins.locate(home))

    @classmethod
    def _over(cls, connection: Connection) -> Self:
        client = cls.__new__(cls)
        client._connection = connection
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """A client holds nothing open between requests."""

    def submit(self, command: Sequence[FilePath] = (), **options: Unpack[CommandOptions]) -> JobView:
        """Queue a command, or with `script=` a script and its arguments. Returns once it is on the disk.

        A script's directives count where no option is given.
        """
        draft = script_directives.draft(command, options)
        for note in draft.meaning.notes if draft.meaning else ():
            tell(note)
        return self._send(draft)

    def submit_many(
        self, commands: Iterable[Sequence[FilePath]], **options: Unpack[CommandOptions]
    ) -> list[JobView]:
        """A separate job for each command, all with these options, and several times as fast as `submit`."""
        if not (given := list(commands)):
            return []
        draft = script_directives.draft(given[0], options)
        if draft.submission.rows or draft.submission.spec.ssh_hosts:
            raise UsageError("`each`, `params` and `hosts` are for one job", "use `submit`")
        rest = [drafts.variant(draft, command, is_named=bool(options.get("name"))) for command in given[1:]]
        return [self._send(draft), *sending.send_variants(self._connection, draft.submission, rest)]

    def run(self, command: Sequence[FilePath] = (), **options: Unpack[CommandOptions]) -> JobDetail:
        """Submit, and wait for the end. Ctrl-C cancels the job."""
        job = self.submit(command, **options)
        try:
            finished = self.wait(job)
        except KeyboardInterrupt:
            tell(interrupts.cancel(self._connection, job.id))
            raise
        return finished

    def ls(
        self,
        *,
        unfinished: bool = False,
        name: str | None = None,
        limit: int | None = None,
        user: str | None = None,
        queue: str | None = None,
        state: str | Iterable[str] = (),
        since: Moment | None = None,
        until: Moment | None = None,
        ended_since: Moment | None = None,
    ) -> list[JobView]:
        """Jobs, newest first. A name is one of your own. `since` and `until` are times of submission."""
        query: dict[str, Any] = {"unfinished": unfinished, "name": name, "user": user, "queue": queue}
        query["states"], (query["since"], query["until"]) = _states(state), periods.span(since, until)
        query["ended_since"] = periods.span(ended_since, None)[0]
        return self._connection.listing(
            "/jobs", list[JobView], lambda last: query | {"before": last.id if last else None}, limit
        )

    def statuses(self, jobs: Iterable[int], *, finished: bool = True) -> dict[int, Status | None]:
        """Where the tasks of many jobs stand, or only their unfinished ones. An unknown id gives None."""
        left, first_task = sorted(set(jobs)), 0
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

    def why(self, job: JobRef) -> Estimate:
        """What keeps the job's tasks waiting, who is ahead, and what would start them sooner."""
        return self._connection.request("GET", f"/jobs/{self.resolve(job).job}/why", Estimate)

    def show(self, job: JobRef) -> JobDetail:
        return self._connection.request("GET", f"/jobs/{self.resolve(job).job}", JobDetail)

    def task(self, task: str) -> TaskView:
        """One task, given like "12.7", with its attempts."""
        target = self.resolve(task)
        if target.task is None:
            raise UsageError(f"{task} names a job, not a task", f"write {target.job}.TASK")
        return self._connection.request("GET", f"/jobs/{target.job}/tasks/{target.task}", TaskView)

    def attempts(self, job: JobRef) -> Iterator[AttemptView]:
        target = self.resolve(job)
        if target.task is not None:
            yield from self.task(str(target)).attempts
            return
        cursor: str | None = "0"
        while cursor:
            page = self._connection.request(
                "GET", f"/jobs/{target.job}/attempts", api.AttemptPage, {"cursor": cursor}
            )
            yield from page.attempts
            cursor = page.cursor

    def work(self, job: JobRef) -> list[NodeWork]:
        """The tasks, time and bytes of each node that the job has used, and any failure of its setup there."""
        return self._connection.request("GET", f"/jobs/{self.resolve(job).job}/nodes", list[NodeWork])

    def events(self, timeout: float | None = None) -> Iterator[Change]:
        """Each new state of a job or a node, from now on. Raises TimeoutError after `timeout` seconds without one."""
        start = self._connection.request("GET", "/changes", api.ChangePage).cursor

        def stream(cursor: str) -> Iterator[Change]:
            heard_at = time.monotonic()
            while (left_s := heard_at + (math.inf if timeout is None else timeout) - time.monotonic()) > 0:
                query = {"cursor": cursor, "wait": min(left_s, _LONG_POLL_S)}
                page = self._connection.request("GET", "/changes", api.ChangePage, query, resuming=True)
                yield from page.changes
                cursor, heard_at = page.cursor, time.monotonic() if page.changes else heard_at
            raise TimeoutError(f"no job or node has changed for {timeout} s")

        return stream(start)

    def logs(
        self, job: JobRef, *, follow: bool = False, attempt: int | None = None, tail: int | None = None
    ) -> Iterator[OutputPiece]:
        """Each task's latest attempt in turn or, with `follow`, every attempt's output as it is written."""
        for page in self._output_pages(self.resolve(job), follow=follow, attempt=attempt, tail=tail):
            yield from page.pieces

    def output(self, job: JobRef, stream: str = "stdout") -> str:
        """One stream of `logs`, as text."""
        if stream not in set(Stream):
            raise UsageError(f"the stream is stdout or stderr, not {stream!r}")
        return b"".join(piece.data for piece in self.logs(job) if piece.stream == stream).decode(
            errors="replace"
        )

    def wait(self, job: JobRef, timeout: float | None = None) -> JobDetail:
        """Wait until the job, or the one task, has finished and its files are here.

        Raises TimeoutError if it has not finished after `timeout` seconds.
        """
        return self._bring_back(self._until_finished(self.resolve(job), timeout))

    def _until_finished(self, target: Target, timeout: float | None = None) -> JobDetail:
        resuming = has_told = False
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            # The first request does not wait, so that only a new wait may start a stopped cluster.
            wait_s = min(max(deadline - time.monotonic(), 0), _LONG_POLL_S) if resuming else 0
            query = {"wait": wait_s, "waiter": own_task.slot() or None}
            view = self._connection.persist(
                partial(self._look_at, target, query, deadline), resuming=resuming
            )
            if view.state.finished:
                return view if isinstance(view, JobDetail) else self.show(target.job)
            reason = view.reason if isinstance(view, JobDetail) else None
            if isinstance(reason, Held) and reason.because and not has_told:  # by rota, so nobody may know
                tell(f"job {target} is {reason}")
                has_told = True
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{target} is still {view.state}")
            resuming = True

    def _look_at(self, target: Target, query: dict[str, Any], deadline: float) -> JobDetail | TaskView:
        ask, path = self._connection.request_once, f"/jobs/{target.job}"
        timeout_s = min(max(deadline - time.monotonic(), 0) + _LAST_LOOK_S, http.TIMEOUT_S)
        try:
            if target.task is None:
                return ask("GET", path, JobDetail, query, timeout_s=timeout_s)
            return ask("GET", f"{path}/tasks/{target.task}", TaskView, query, timeout_s=timeout_s)
        except UnreachableError as error:
            if time.monotonic() >= deadline + _LAST_LOOK_S:
                raise TimeoutError(f"nothing is known of {target}: {error.message}") from None
            raise

    def cancel(self, job: JobRef) -> JobView:
        """Cancel a job or one task. It has finished once its processes are gone; `wait` waits for that."""
        target = self.resolve(job, unfinished=True, unique=True)
        return self._connection.request(
            "POST", f"/jobs/{target.job}/cancel", JobView, body=api.Cancel(target.task)
        )

    def retry(self, job: JobRef, *, refresh: bool | None = None, cancelled: bool = False) -> int:
        """Run failed tasks again, with the rest of their job's chain, and give the number of this job's.

        The script and the snapshot are taken as they are now, where they can be. `refresh=False` keeps the stored
        ones, and `refresh=True` is refused if one cannot be taken.
        """
        target = self.resolve(job)
        return self._retry(target, refresh, cancelled).get(target.job, 0)

    def requeue(self, job: JobRef) -> int:
        """Stop the running tasks, and give their number. They wait again, and spend no retry."""
        target = self.resolve(job)
        return self._once(target.job, "requeue", int, api.Requeue(target.task))

    def signal(self, job: JobRef, signal: str | int, reach: Reach = Reach.ALL) -> int:
        """Signal the processes of the running tasks, and give the number of those tasks."""
        target = self.resolve(job)
        asked = api.Signal(parse_signal(str(signal)), target.task, reach)
        return self._once(target.job, "signal", int, asked)

    def alter(self, job: JobRef, **options: Unpack[change_options.AlterOptions]) -> JobView:
        """Change what the job's waiting tasks ask for. None clears a value."""
        asked = change_options.request(api.Alter, options, change_options.AlterOptions)
        return self._once(self._whole(job, "altered"), "alter", JobView, asked)

    def hold(self, job: JobRef) -> JobView:
        """Start no more of the job's tasks. Those that run go on."""
        return self._once(self._whole(job, "held"), "hold", JobView)

    def release(self, job: JobRef) -> JobView:
        """Let a held job go on. A job whose SSH hosts are no longer connected logs in to them again."""
        view = self._once(self._whole(job, "released"), "release", JobView)
        task_credentials.keep_again(self._connection, detail := self.show(view))
        sending.borrow_again(self._connection, detail)
        return view

    def renew(self, job: JobRef, **options: Unpack[task_credentials.CredentialOptions]) -> JobDetail:
        """Send the job's credential again, renewed if it is due, and restart its keeper. Options replace the job's."""
        drafts.check_option_names(options, task_credentials.CredentialOptions)
        task_credentials.renew(self._connection, self.show(key := self._whole(job, "renewed")), options)
        return self.show(key)

    def fetch(self, job: JobRef, to: FilePath | None = None, *, overwrite: bool = False) -> "Fetched":
        """Get what tasks wrote in snapshots, into `to` or else the submit directory.

        Where a local file differs, one of the two is put beside the other, unless `overwrite` is given.
        """
        from rota.client.files import fetching

        target = self.resolve(job)
        return fetching.fetch(self._connection, self.show(target.job), target.task, to, overwrite=overwrite)

    def rm(self, job: JobRef) -> api.Removed:
        """Delete the output, results and files that the server keeps of a finished job."""
        key = self._whole(str(self.resolve(job, unique=True)), "deleted")
        return self._connection.request("POST", f"/jobs/{key}/remove", api.Removed, {"wait": 45})

    def _kept_since(self, age: str) -> list[int]:
        """Your jobs that ended longer ago than this, and of which something is kept."""
        before = time.time() - parse_duration(age)
        return self._connection.request("GET", "/jobs/kept", list[int], {"ended_before": max(before, 0)})

    def test_pool(self, name: str) -> Generator[Step]:
        """Start one machine, run a task on it and give it back, saying how each step goes."""
        return pools.trial(self, name)

    def down(self, *, cancel: bool = False, machines: bool = False) -> api.WentDown | None:
        """Stop the server and its agents; None if none ran. Unless cancelled, jobs go on at the next start.

        With `machines`, every pool's machines are destroyed, and `undestroyed` lists those that could not be.
        """
        return self._connection.go_down(cancel=cancel, machines=machines)

    def resolve(self, job: JobRef, *, unfinished: bool = False, unique: bool = False) -> Target:
        """A name means your newest job of that name, and NAME.23 one of its tasks.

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
        else:
            names = f"{text} or {stem}" if may_be_task else text
            raise NotFoundError(f"you have no job named {names}", "`rota ls --all` lists the jobs")
        check_number("a job or task number", max(target.job, target.task or 0), 0, MAX_ID)
        return target

    def _named(self, name: str, unfinished: bool, unique: bool) -> JobView | None:
        found = self.ls(name=name, limit=_CANDIDATES + 1 if unique else 1, unfinished=unfinished)
        if len(found) > 1:
            candidates = [f"{view.id} ({view.state})" for view in found]
            candidates[_CANDIDATES:] = ["..."] * (len(found) > _CANDIDATES)
            raise RefusedError(
                f"several of your jobs are named {name}: {', '.join(candidates)}", "give its id"
            )
        if unfinished and not found:
            found = self.ls(name=name, limit=1)
        return found[0] if found else None

    def _retry(self, target: Target, refresh: bool | None, cancelled: bool) -> dict[int, int]:
        from rota.client.api import retry_chain

        return retry_chain.retry(self._connection, *target, refresh=refresh, cancelled=cancelled)

    def _once(self, job: int, verb: str, reply: type[T], body: object = None) -> T:
        """With a key, so that it acts once however often it has to be sent."""
        return self._connection.request(
            "POST", f"/jobs/{job}/{verb}", reply, {"key": os.urandom(8).hex()}, body
        )

    def _whole(self, job: JobRef, verb: str) -> int:
        target = self.resolve(job)
        if target.task is not None:
            raise UsageError(f"only a whole job can be {verb}, not the task {target}", f"write {target.job}")
        return target.job

    def _send(self, draft: Draft) -> JobView:
        script_directives.check_one_node(draft)
        with script_directives.refusals_located(draft, lambda: [queue.name for queue in self.queues()]):
            after = [After(self._whole(job, "waited for"), condition) for job, condition in draft.after]
            awaited = script_directives.awaited(draft, partial(self.ls, unfinished=True), self.whoami)
            draft.change_policy(after=(*after, *(After(job, Condition.ANY) for job in awaited)))
            job = sending.send(self._connection, draft)
        if draft.credential_source:
            task_credentials.keep(self._connection, draft.credential_source)
        return job

    def _bring_back(self, job: JobDetail) -> JobDetail:
        """Gives the job as it is afterwards."""
        if not _may_have_files(job):
            return job
        from rota.client.files import fetching

        return fetching.bring_back(self._connection, job)

    def _file_notes(self, job: JobDetail) -> list[str]:
        if job.private or not _may_have_files(job):
            return []
        from rota.client.files import fetching

        return fetching.report(self._connection, job)

    def _output_pages(
        self, target: Target, *, follow: bool, wait_s: float = _LONG_POLL_S, **choice: int | None
    ) -> Iterator[api.OutputPage]:
        if follow and choice.get("attempt") is not None:
            raise UsageError("following shows every attempt, so none can be chosen")
        query: dict[str, Any] = {"task": target.task, "wait": wait_s if follow else None, **choice}
        query["waiter"] = (follow and own_task.slot()) or None
        path = f"/jobs/{target.job}/output" + "/live" * follow
        while True:
            page = self._connection.request("GET", path, api.OutputPage, query, resuming="cursor" in query)
            yield page
            if page.cursor is None:
                return
            query["cursor"] = page.cursor


def _states(given: str | Iterable[str]) -> list[str]:
    words = [
        word.strip().lower()
        for text in ([given] if isinstance(given, str) else given)
        for word in text.split(",")
    ]
    for word in words:
        if word not in set(State):
            raise UsageError(f"{word[:40]!r} is not a state", f"the states are {', '.join(State)}")
    return words


def _may_have_files(job: JobDetail) -> bool:
    """Of its own or from earlier jobs, that were written in a copy."""
    return job.snapshot_bytes is not None or bool(job.after)
