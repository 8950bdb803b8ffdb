"""Changing a job that has been submitted."""

import os
import time
from typing import TypeVar, Unpack

from rota.client.api import change_options
from rota.client.api.job_lookup import FindingVerbs, Target
from rota.client.background import task_credentials
from rota.client.submit import sending
from rota.model.jobs.dialects import Reach
from rota.model.jobs.tasks import parse_signal
from rota.model.options import storing
from rota.model.options.keywords import AlterOptions, CredentialOptions
from rota.model.options.kinds import JobRef, Names
from rota.model.units import parse_duration
from rota.model.views import (
    JobDetail,
    JobView,
)
from rota.wire import api

T = TypeVar("T")

_NEVER = 1e12


class ControllingVerbs(FindingVerbs):
    def cancel(self, job: JobRef, *, state: Names = ()) -> JobView:
        """Cancel a job or some of its tasks. It has finished once its processes are gone; `wait` waits for that."""
        return self._cancel(self.choose(job, state=state, unfinished=True, unique=True))

    def retry(
        self,
        job: JobRef,
        *,
        refresh: bool | None = None,
        cancelled: bool = False,
        group: int | str | None = None,
    ) -> int:
        """Run failed tasks again, with the rest of their job's chain, and give the number of this job's.

        The script and the snapshot are taken as they are now, where they can be. `refresh=False` keeps the stored
        ones, and `refresh=True` is refused if one cannot be taken.
        """
        target = self.choose(job, group=group)
        return self._retry(target, refresh, cancelled).get(target.job, 0)

    def requeue(self, job: JobRef) -> int:
        """Stop the running tasks, and give their number. They wait again, and spend no retry."""
        target = self.choose(job)
        return self._once(target.job, "requeue", int, api.Requeue(target.task, target.choice))

    def signal(self, job: JobRef, signal: str | int, reach: Reach = Reach.ALL) -> int:
        """Signal the processes of the running tasks, and give the number of those tasks."""
        target = self.resolve(job)
        asked = api.Signal(parse_signal(str(signal)), target.task, reach)
        return self._once(target.job, "signal", int, asked)

    def alter(self, job: JobRef, **options: Unpack[AlterOptions]) -> JobView:
        """Change what the job's waiting tasks ask for. None gives an option its default again."""
        asked = change_options.of_job(options)
        job_id = self._whole(job, "altered")
        values = asked.values()
        if values.get("exclude"):
            sending.tell_if_nothing_excluded(self._connection, values["exclude"])
        view = self._once(job_id, "alter", JobView, asked)
        if values.get("warn"):
            sending.tell_if_warned_oddly(view, values["warn"])
        return view

    def hold(self, job: JobRef) -> JobView:
        """Start no more of the job's tasks. Those that run go on."""
        return self._once(self._whole(job, "held"), "hold", JobView)

    def release(self, job: JobRef) -> JobView:
        """Let a held job go on. A job whose SSH hosts are no longer connected logs in to them again."""
        view = self._once(self._whole(job, "released"), "release", JobView)
        detail = self.show(view)
        task_credentials.keep_again(self._connection, detail)
        sending.log_in_again(self._connection, detail)
        return view

    def renew(self, job: JobRef, **options: Unpack[CredentialOptions]) -> JobDetail:
        """Send the job's credential again, renewed if it is due, and restart its keeper. Options replace the job's."""
        storing.check_names(options, CredentialOptions.__annotations__)
        key = self._whole(job, "renewed")
        task_credentials.renew(self._connection, self.show(key), options)
        return self.show(key)

    def rm(self, job: JobRef) -> api.Removed:
        """Delete the output, results and files that the server keeps of a finished job."""
        key = self._whole(str(self.resolve(job, unique=True)), "deleted")
        return self._connection.request("POST", f"/jobs/{key}/remove", api.Removed, {"wait": 45})

    def _kept_since(self, age: str | None, user: str | None = None) -> list[int]:
        """Your jobs, or that user's, that ended longer ago than this, and of which something is kept."""
        before = _NEVER if age is None else time.time() - parse_duration(age)
        return self._connection.request(
            "GET", "/jobs/kept", list[int], {"ended_before": max(before, 0), "user": user}
        )

    def _cancel(self, target: Target) -> JobView:
        asked = api.Cancel(target.task, choice=target.choice)
        return self._connection.request("POST", f"/jobs/{target.job}/cancel", JobView, body=asked)

    def _retry(self, target: Target, refresh: bool | None, cancelled: bool) -> dict[int, int]:
        from rota.client.submit import retry_chain

        return retry_chain.retry(self._connection, target, refresh=refresh, cancelled=cancelled)

    def _once(self, job: int, verb: str, reply: type[T], body: object = None) -> T:
        """With a key, so that it acts once however often it has to be sent."""
        return self._connection.request(
            "POST", f"/jobs/{job}/{verb}", reply, {"key": os.urandom(8).hex()}, body
        )
