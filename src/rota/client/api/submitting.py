"""Submitting commands and scripts."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

from rota.client.api import interrupts
from rota.client.api.pools import PoolVerbs
from rota.client.api.queues_and_users import SharingVerbs
from rota.client.api.watching import WatchingVerbs
from rota.client.background import task_credentials
from rota.client.notices import tell
from rota.client.submit import drafts, script_directives, sending
from rota.client.submit.drafts import Draft
from rota.client.submit.lookups import Lookups
from rota.errors import UsageError
from rota.model.options.keywords import CommandOptions
from rota.model.options.kinds import FilePath
from rota.model.views import (
    JobDetail,
    JobView,
)


class SubmittingVerbs(WatchingVerbs, SharingVerbs, PoolVerbs):
    def submit(self, command: Sequence[FilePath] = (), **options: Unpack[CommandOptions]) -> JobView:
        """Queue a command, or with `script=` a script and its arguments. Returns once it is on the disk.

        A script's directives count where no option is given.
        """
        draft = script_directives.draft(command, options, cluster=self._lookups())
        for note in draft.meaning.notes if draft.meaning else ():
            tell(note)
        return self._send(draft)

    def submit_many(
        self, commands: Iterable[Sequence[FilePath]], **options: Unpack[CommandOptions]
    ) -> list[JobView]:
        """A separate job for each command, all with these options, and several times as fast as `submit`."""
        if not (given := list(commands)):
            return []
        draft = script_directives.draft(given[0], options, cluster=self._lookups())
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

    def _lookups(self) -> Lookups:
        return Lookups(lambda: self._connection)

    def _send(self, draft: Draft) -> JobView:
        with script_directives.refusals_located(draft, self._lookups()):
            awaited = script_directives.awaited(
                draft, partial(self.ls, unfinished=True), self.whoami, self.show
            )
            draft.change_policy(after=(*map(self._dependency, draft.after), *awaited))
            job = sending.send(self._connection, draft)
        if draft.submission.spec.warning:
            sending.tell_if_warned_oddly(job, draft.submission.spec.warning)
        if draft.submission.policy.notify_on:
            sending.tell_if_no_recipient(job, draft.submission)
        if draft.submission.spec.mail:
            sending.tell_if_no_mail(self._connection, job)
        if draft.credential_source:
            task_credentials.keep(self._connection, draft.credential_source)
        return job
