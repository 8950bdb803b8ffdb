"""Everything that the command line can do, from Python."""

import os
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, Unpack

from msgspec.structs import replace

from rota.client import changes, drafts, interrupts, logins, periods, pools, scripts, sending
from rota.client.connection import Connection
from rota.client.drafts import CommandOptions, Draft, FilePath, JobRef
from rota.client.nodes import NodeVerbs
from rota.client.notices import tell
from rota.client.periods import Moment
from rota.client.pools import PoolVerbs, Step
from rota.client.sharing import SharingVerbs
from rota.errors import DeniedError, NotFoundError, RefusedError, UsageError
from rota.model.files import Entry
from rota.model.jobs import After, State
from rota.model.limits import MAX_ID, MAX_NAME_LENGTH, check_number
from rota.model.submissions import JOB_ID
from rota.model.tasks import Stream
from rota.model.views import AttemptView, JobDetail, JobView, Outlook, OutputPiece, TaskView
from rota.wire import api

if TYPE_CHECKING:
    from rota.client.fetching import Fetched

_PAGE = 1_000
_LONG_POLL_S = 30.0


class Target(NamedTuple):
    job: int
    task: int | None = None

    def __str__(self) -> str:
        return str(self.job) if self.task is None else f"{self.job}.{self.task}"


class Client(NodeVerbs, PoolVerbs, SharingVerbs):
    """A cluster: the one in `home`, or of ROTA_TOKEN or `rota login`, or else the personal one, started when needed.

    A job is given by its id, by its name, or as the JobView that `submit` returned. `"12.7"` is one task.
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
        """Queue a command, or with `script=` a script and its arguments. Returns once it is on the disk."""
        return self._send(drafts.of_command(command, options))

    def run(self, command: Sequence[FilePath] = (), **options: Unpack[CommandOptions]) -> JobDetail:
        """Submit, wait for the end, and fetch. Ctrl-C cancels the job."""
        job = self.submit(command, **options)
        try:
            finished = self.wait(job)
        except KeyboardInterrupt:
            tell(interrupts.cancel(self._connection, job.id))
            raise
        self._bring_back(finished)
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
    ) -> list[JobView]:
        """Jobs, newest first. A name is one of your own, and the times are those of submission."""
        query: dict[str, Any] = {"unfinished": unfinished, "name": name, "user": user, "queue": queue}
        query["states"], (query["since"], query["until"]) = _states(state), periods.span(since, until)
        found: list[JobView] = []
        while (wanted := _PAGE if limit is None else min(_PAGE, limit - len(found))) > 0:
            query |= {"limit": wanted, "before": found[-1].id if found else None}
            found += (page := self._connection.request("GET", "/jobs", list[JobView], query))
            if len(page) < wanted:
                break
        return found

    def why(self, job: JobRef) -> Outlook:
        """What keeps the job's tasks waiting, who is ahead, and what would start them sooner."""
        return self._connection.request("GET", f"/jobs/{self.resolve(job).job}/why", Outlook)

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
        """Wait until the job, or the one task, has finished. Raises TimeoutError after `timeout` seconds."""
        target, resuming = self.resolve(job), False
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            # The first request does not wait, so that only a new wait may start a stopped cluster.
            query = {"wait": min(max(deadline - time.monotonic(), 0), _LONG_POLL_S) if resuming else 0}
            view: JobDetail | TaskView
            if target.task is None:
                view = self._connection.request(
                    "GET", f"/jobs/{target.job}", JobDetail, query, resuming=resuming
                )
            else:
                path = f"/jobs/{target.job}/tasks/{target.task}"
                view = self._connection.request("GET", path, TaskView, query, resuming=resuming)
            if view.state.finished:
                return view if isinstance(view, JobDetail) else self.show(target.job)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{target} is still {view.state}")
            resuming = True

    def cancel(self, job: JobRef) -> JobView:
        """Cancel a job or one task. It has finished once its processes are gone; `wait` waits for that."""
        target = self.resolve(job)
        return self._connection.request(
            "POST", f"/jobs/{target.job}/cancel", JobView, body=api.Cancel(target.task)
        )

    def retry(self, job: JobRef, *, refresh: bool = False, cancelled: bool = False) -> int:
        """Run failed tasks again, and give their number. `refresh` takes the script and code as they are now."""
        target, connection = self.resolve(job), self._connection
        detail, script, snapshot = self.show(target.job), None, None
        if refresh and detail.owner != self.whoami():  # it would hand them whatever their paths name here
            raise RefusedError(f"only {detail.owner} can refresh the code of job {detail.id}")
        if refresh and (path := detail.script):
            if path == "-" or not os.path.exists(path):
                gone = "came from standard input" if path == "-" else f"is no longer at {path}"
                raise RefusedError(f"the script of job {target.job} {gone}", "retry without --refresh")
            script, data = scripts.read_script(path)
            connection.put_blob(script.blob, [data])
        if refresh and detail.snapshot_bytes is not None:
            modules = detail.python_path or sending.script_path(script)
            snapshot = sending.send_snapshot(connection, detail.cwd, detail.send, modules)
        asked = api.Retry(os.urandom(16).hex(), target.task, cancelled, refresh, script, snapshot)
        count = connection.request("POST", f"/jobs/{target.job}/retry", int, body=asked)
        sending.borrow_again(connection, self.show(target.job))
        return count

    def alter(self, job: JobRef, **options: Unpack[changes.AlterOptions]) -> JobView:
        """Change what the job's waiting tasks ask for. None clears a value."""
        asked = changes.request(api.Alter, options, changes.AlterOptions)
        return self._connection.request(
            "POST", f"/jobs/{self._whole(job, 'altered')}/alter", JobView, body=asked
        )

    def hold(self, job: JobRef) -> JobView:
        """Start no more of the job's tasks. Those that run go on."""
        return self._connection.request("POST", f"/jobs/{self._whole(job, 'held')}/hold", JobView)

    def release(self, job: JobRef) -> JobView:
        """Let a held job go on. A job whose SSH hosts are no longer connected logs in to them again."""
        view = self._connection.request("POST", f"/jobs/{self._whole(job, 'released')}/release", JobView)
        sending.borrow_again(self._connection, self.show(view))
        return view

    def fetch(self, job: JobRef, to: FilePath | None = None, *, overwrite: bool = False) -> "Fetched":
        """Bring back what finished tasks wrote in snapshots, into `to` or else the submit directory.

        A local file that differs is kept, and the task's is put beside it, unless `overwrite` is given.
        """
        from rota.client import fetching

        target, connection = self.resolve(job), self._connection
        detail = self.show(target.job)
        if detail.private:
            raise DeniedError(
                f"job {detail.id} belongs to {detail.owner}", "only its owner and admins may read it"
            )
        if to is None and detail.owner != self.whoami():  # its owner chose that directory
            raise RefusedError(f"job {detail.id} belongs to {detail.owner}", "give --to DIR")
        directory = Path(detail.cwd if to is None else to)
        if to is None and not directory.is_dir():
            raise RefusedError(
                f"job {target.job} was submitted from {directory}, which is not here", "give --to DIR"
            )

        lost: set[str] = set()

        def entries() -> Iterator[tuple[str, Entry]]:
            cursor: int | None = 0
            while cursor is not None:
                query = {"task": target.task, "cursor": cursor}
                page = connection.request("GET", f"/jobs/{target.job}/files", api.FilePage, query)
                yield from (
                    (str(Target(target.job, task)), entry) for task, made in page.files for entry in made
                )
                cursor = page.cursor
                lost.update(page.lost)

        def place() -> "Fetched":
            return fetching.place(
                entries(), directory, partial(connection.open_blob, target.job), overwrite=overwrite
            )

        directory.mkdir(parents=True, exist_ok=True)
        fetched = connection.persist(place, resuming=False)
        fetched.skipped.extend(f"files that calls wrote: {why}" for why in sorted(lost))
        return fetched

    def test_pool(self, name: str) -> Generator[Step]:
        """Start one machine, run a task on it and give it back, saying how each step goes."""
        return pools.trial(self, name)

    def down(self, *, cancel: bool = False) -> api.WentDown | None:
        """Stop the server and its agents; None if none ran. Unless cancelled, jobs go on at the next start."""
        return self._connection.go_down(cancel=cancel)

    def resolve(self, job: JobRef) -> Target:
        text = str(job.id if isinstance(job, JobView) else job).strip()
        if not text or len(text) > MAX_NAME_LENGTH or not text.isprintable():
            raise UsageError(f"{text[:40]!r} is neither a job id nor a name")
        if match := JOB_ID.fullmatch(text):
            target = Target(int(match[1]), None if match[2] is None else int(match[2]))
            check_number("a job or task number", max(target.job, target.task or 0), 0, MAX_ID)
            return target
        found = self.ls(name=text, limit=11)
        if not found:
            raise NotFoundError(f"you have no job named {text}", "`rota ls --all` lists the jobs")
        if len(found) > 1:
            candidates = ", ".join(f"{view.id} ({view.state})" for view in found[:10]) + ", ..." * (
                len(found) > 10
            )
            raise RefusedError(f"several of your jobs are named {text}: {candidates}", "give its id")
        return Target(found[0].id)

    def _whole(self, job: JobRef, verb: str) -> int:
        target = self.resolve(job)
        if target.task is not None:
            raise UsageError(f"only a whole job can be {verb}, not the task {target}", f"write {target.job}")
        return target.job

    def _send(self, draft: Draft) -> JobView:
        submission = draft.submission
        after = tuple(After(self._whole(job, "waited for"), condition) for job, condition in draft.after)
        draft.submission = replace(submission, terms=replace(submission.terms, after=after))
        return sending.send(self._connection, draft)

    def _bring_back(self, job: JobDetail) -> None:
        if job.snapshot_bytes is not None:
            fetched = self.fetch(job)
            for note in fetched.notes() + [fetched.summary()] * bool(fetched.written):
                tell(note)

    def _output_pages(
        self, target: Target, *, follow: bool, wait_s: float = _LONG_POLL_S, **choice: int | None
    ) -> Iterator[api.OutputPage]:
        if follow and choice.get("attempt") is not None:
            raise UsageError("following shows every attempt, so none can be chosen")
        query: dict[str, Any] = {"task": target.task, "wait": wait_s if follow else None, **choice}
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
