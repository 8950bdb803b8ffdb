"""Checking whom a job wants told, and having the messages sent that the store says are owed."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

from msgspec import json

from rota.core.state.clock import Now
from rota.errors import DeniedError, RotaError, UsageError
from rota.host import time_scale
from rota.host.launch import python_command
from rota.model.jobs import notifying
from rota.model.jobs.job import Job
from rota.model.jobs.notifying import NotifyOn
from rota.model.jobs.task_spec import TaskSpec
from rota.model.results import summaries
from rota.server.auth.guard import Auth
from rota.server.notifications.sender import Message
from rota.server.queries import job_details, job_queries
from rota.server.writer import Writer
from rota.store.outcomes.notifications import Notification

log = logging.getLogger(__name__)

_AT_ONCE = 50
_PAUSES_S = (5, 60, 600, 3_600)  # before each further try
_PATIENCE_S = 600  # with a sender
_REMEMBERED = 1_000


class Notifier:
    def __init__(self, writer: Writer, auth: Auth, directory: Path) -> None:
        self._writer = writer
        self._auth = auth
        self._directory = directory
        self._checked: set[str] = set()

    @property
    def is_busy(self) -> bool:
        """Whether a message is due now. One that waits for another try does not keep a personal server running."""
        return bool(self._writer.store.notifications.due(time.time(), 1))

    async def check(self, owner: str, urls: Sequence[str]) -> None:
        """At the submit, so that a mistake is not found by a message that never comes."""
        if refusal := self._why_not_allowed(owner, urls):
            allowed = ", ".join(self._writer.settings.notify_allow) or "nothing"
            hint = f"notify_allow in its rota.toml allows {allowed}; --notify none turns a default off"
            raise DeniedError(refusal, hint)
        if unknown := [url for url in urls if url not in self._checked]:
            [trouble] = await _ask_sender([Message(unknown)])
            if trouble:
                raise UsageError(trouble, "Apprise's manual has the form of each service's URL")
            if len(self._checked) >= _REMEMBERED:
                self._checked.clear()
            self._checked.update(unknown)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(time_scale.pause(1))
            try:
                while due := self._writer.store.notifications.due(time.time(), _AT_ONCE):
                    await self._send(due)
            except Exception:
                log.exception("cannot send notifications")

    async def _send(self, due: list[Notification]) -> None:
        messages = {}
        troubles: dict[Notification, str | None] = dict.fromkeys(due)
        for each in due:
            try:
                messages[each] = self._message(each)
            except RotaError as error:
                troubles[each] = error.message
        self._directory.mkdir(mode=0o700, exist_ok=True)
        troubles |= zip(messages, await _ask_sender(list(messages.values())), strict=True)
        for each in await self._writer.commit(partial(self._record, troubles)):
            self._receipts(each).unlink(missing_ok=True)

    def _record(self, troubles: dict[Notification, str | None], now: Now) -> list[Notification]:
        """Gives those that are over."""
        over = []
        for each, trouble in troubles.items():
            again_at = None
            if trouble and each.tries < len(_PAUSES_S):
                again_at = now.wall + time_scale.pause(_PAUSES_S[each.tries])
            else:
                over.append(each)
            if trouble:
                log.warning("word of job %d was not sent; `rota show %d` says why", each.job, each.job)
            self._writer.store.notifications.tried(each, trouble, again_at)
        return over

    def _message(self, owed: Notification) -> Message:
        writer = self._writer
        job = job_queries.find(writer, owed.job)
        spec = writer.store.payloads.spec(job.id)
        if refusal := self._why_not_allowed(job.owner, spec.notify):
            raise DeniedError(refusal)
        title, body = self._words(job, owed)
        return Message([*spec.notify, *self._mail_urls(spec)], title, body, str(self._receipts(owed)))

    def _words(self, job: Job, owed: Notification) -> tuple[str, str]:
        name = f"rota: job {job.id} ({job.name})"
        if owed.event == NotifyOn.BEGIN:
            return f"{name} has started", f"`rota show {job.id}` says how far it is."
        if job.ended_at != owed.at:
            return f"{name} has ended, and been retried", f"`rota show {job.id}` says how far it is."
        detail = job_details.of(self._writer, job)
        return f"{name} {job.state}", "\n".join(summaries.of_ending(detail))

    def _mail_urls(self, spec: TaskSpec) -> list[str]:
        mail = self._writer.settings.mail
        if not mail:
            return []
        parts = urlsplit(mail)
        sender = parse_qs(parts.query).get("from", [""])[0]
        domain = sender.rpartition("@")[2].rstrip(">") if "@" in sender else parts.hostname
        addresses = (address if "@" in address else f"{address}@{domain}" for address in spec.mail)
        return [f"{mail}{'&' if parts.query else '?'}to={quote(address)}" for address in addresses]

    def _why_not_allowed(self, owner: str, urls: Sequence[str]) -> str | None:
        if self._auth.is_admin(owner):
            return None
        allowed = self._writer.settings.notify_allow
        return next(filter(None, (notifying.why_not_allowed(url, allowed) for url in urls)), None)

    def _receipts(self, owed: Notification) -> Path:
        return self._directory / f"{owed.job}-{owed.event}-{owed.at!r}"


async def _ask_sender(messages: list[Message]) -> list[str | None]:
    """What went wrong with each. The URLs go through a pipe, since any account can read a command line."""
    process = await asyncio.create_subprocess_exec(
        *python_command("rota.server.notifications.sender"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,  # a traceback may show a URL
        start_new_session=True,
    )
    try:
        said, _ = await asyncio.wait_for(process.communicate(json.encode(messages)), _PATIENCE_S)
        return json.decode(said, type=list[str | None])
    except (TimeoutError, ValueError):
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        return [f"the process that runs Apprise failed, with status {await process.wait()}"] * len(messages)
