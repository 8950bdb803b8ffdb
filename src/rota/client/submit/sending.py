"""Getting a draft onto the server, with whatever must go before it: hosts, a snapshot, blobs."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rota.client.api import nodes, pools
from rota.client.notices import tell
from rota.client.submit import code_versions, user_settings
from rota.client.submit.drafts import Draft
from rota.client.transport.connection import Connection
from rota.errors import DirectoryNeededError, RotaError, SnapshotNeededError, TooLargeError
from rota.host.files import evidence
from rota.model.cluster.nodes import name_matches
from rota.model.files.code_versions import CodeVersion
from rota.model.files.snapshots import Snapshot
from rota.model.input_limits import MAX_VARIANTS
from rota.model.jobs.dialects import WarningSignal
from rota.model.jobs.job import DEFAULT_QUEUE, JobPolicy
from rota.model.jobs.submissions import Submission
from rota.model.jobs.task_spec import Command, Python, Script
from rota.model.text import shown
from rota.model.views import JobDetail, JobView
from rota.wire.api import Cancel, Identity, Variant, Variants

if TYPE_CHECKING:
    from rota.client.background.job_hosts import JobHosts
    from rota.client.files.snapshots import Contents


def policy_with_pool(connection: Connection, draft: Draft) -> JobPolicy:
    """With the pool that --on leads to, which may be made now."""
    policy = draft.submission.policy
    if not draft.on:
        return policy
    pool = pools.pool_for(connection, draft.on, policy, draft.meaning.for_site if draft.meaning else {})
    queue = pool.queue if policy.queue == DEFAULT_QUEUE else policy.queue
    return replace(policy, constraints=replace(policy.constraints, pool=pool.name), queue=queue)


def send(connection: Connection, draft: Draft) -> JobView:
    submission = replace(draft.submission, policy=policy_with_pool(connection, draft))
    spec = submission.spec
    if not spec.ssh_hosts:
        # Another scheduler's script may well name the nodes of that scheduler.
        is_batch_script = isinstance(spec.program, Command) and spec.program.batch_compat
        if submission.policy.constraints.avoided and not is_batch_script:
            tell_if_nothing_excluded(connection, submission.policy.constraints.avoided)
        return _submit(connection, draft, submission)
    from rota.client.api import interrupts
    from rota.client.background import job_hosts
    from rota.client.environments import choosing

    environment = spec.ssh_hosts.environment or choosing.environment_for(draft)
    ssh_hosts = replace(spec.ssh_hosts, environment=environment)
    submission = replace(submission, spec=replace(spec, ssh_hosts=ssh_hosts))
    with job_hosts.log_in(ssh_hosts, submission.policy.request, with_uv=bool(spec.packages)) as hosts:
        if spec.container:
            from rota.client.submit import container_images

            container_images.check_hosts(hosts, spec.container)
        job = _submit(connection, draft, submission, hosts)
        try:
            if not job.state.finished:  # as it is at once after a job that has failed
                hosts.hand_over(connection, job)
        except RotaError as error:
            connection.request("POST", f"/jobs/{job.id}/cancel", JobView, body=Cancel(because=error.message))
            raise
        except KeyboardInterrupt:  # its agents may be starting, and the caller would never learn of the job
            interrupts.cancel(connection, job.id)
            raise
        return job


def send_variants(connection: Connection, like: Submission, variants: Sequence[Variant]) -> list[JobView]:
    jobs = []
    for first in range(0, len(variants), MAX_VARIANTS):
        asked = Variants(like, list(variants[first : first + MAX_VARIANTS]))
        jobs += connection.request("POST", "/jobs/variants", list[JobView], body=asked)
    return jobs


def tell_if_warned_oddly(job: JobView, warning: WarningSignal) -> None:
    """Only the server knows whether the job's queue gives it a time limit."""
    if job.request.time_s is None:
        if not job.request.preemptible:
            tell(f"job {job.id} has no time limit, so it is warned only if its node is drained or taken back")
    elif warning.before_s >= job.request.time_s:
        tell(f"job {job.id} asks for its warning before it has started, so it gets that in its first seconds")


def tell_if_no_recipient(job: JobView, submission: Submission) -> None:
    if submission.spec.notify or submission.spec.mail:
        return
    if submission.policy.notify_on != user_settings.defaults().get("notify_on"):
        tell(f"job {job.id} has no --notify or --mail, so no message is sent")


def tell_if_no_mail(connection: Connection, job: JobView) -> None:
    """It is no error, since a script that asks for mail must run anywhere."""
    if not connection.request("GET", "/caller", Identity).sends_mail:
        tell(f"this cluster has no mail set up, so none is sent for job {job.id}")


def tell_if_nothing_excluded(connection: Connection, patterns: Sequence[str]) -> None:
    """It is no error, since such a node may yet join. Call it before the change, so that it cannot fail after it."""
    names = [node.name for node in nodes.every_node(connection)]
    if names and not any(name_matches(name, pattern) for name in names for pattern in patterns):
        tell(f"--exclude {shown(patterns[0])} matches none of the nodes that `rota nodes` lists")


def log_in_again(connection: Connection, job: JobDetail) -> None:
    """Log in to an unfinished job's hosts, unless a keeper on this machine still holds them."""
    # Not for an admin, whose keys would then run someone else's job.
    if job.ssh_hosts and not job.state.finished and job.owner == connection.whoami():
        from rota.client.background import job_hosts

        if not job_hosts.is_kept(connection, job.id):
            with job_hosts.log_in(job.ssh_hosts, job.request, with_uv=job.packages is not None) as hosts:
                hosts.hand_over(connection, job)


def _submit(
    connection: Connection, draft: Draft, submission: Submission, hosts: "JobHosts | None" = None
) -> JobView:
    """In place if every node has the directory, or with a snapshot, or on those nodes that have it."""

    def post(asked: Submission) -> JobView:
        def once() -> JobView:
            draft.submission = asked  # as it went, with its pool and snapshot
            draft.sent = (
                draft.sent or not connection.home or any(map(os.path.exists, connection.address.endpoints))
            )
            return connection.request_once("POST", "/jobs", JobView, body=asked)

        if hosts:
            needs_it = asked.in_place_only or bool(asked.spec.snapshot and asked.spec.snapshot.is_partial)
            asked = replace(asked, sites=hosts.look(spec.cwd, spec.evidence) if needs_it else hosts.sites)
        return connection.persist(once, resuming=False)

    for blob, body in draft.blobs.items():
        connection.put_blob(blob, body)
    spec = replace(
        submission.spec, evidence=evidence.describe(submission.spec.cwd), code=_code_version(draft)
    )
    submission = replace(submission, spec=spec)
    frozen = submission.policy.constraints.frozen
    if not frozen:
        with contextlib.suppress(SnapshotNeededError):
            return post(submission)
    from rota.client.files import snapshots
    from rota.client.submit import container_images

    contents = snapshots.contents_for(
        spec.cwd,
        spec.send,
        *_python_of(spec.program),
        secrets=[draft.credential_source.path] if draft.credential_source else [],
        frozen=frozen,
        hosts=spec.ssh_hosts,
    )
    contents = dataclasses.replace(contents, leaves_previews=bool(submission.policy.after))

    def with_snapshot(contents: "Contents") -> Submission:
        sent = replace(spec, snapshot=send_snapshot(connection, spec.cwd, contents))
        return replace(submission, spec=container_images.with_sent_file(connection, sent))

    try:
        return post(with_snapshot(contents))
    except TooLargeError as error:
        too_large = error
    try:
        if frozen:
            return post(with_snapshot(dataclasses.replace(contents, leaves_data=True)))
        job = post(replace(submission, in_place_only=True))
    except DirectoryNeededError:
        raise too_large from None
    tell(f"job {job.id} runs only on nodes that have the directory, since {too_large.message}")
    return job


def _code_version(draft: Draft) -> CodeVersion:
    """Calls take their code along, and a snapshot holds it, so neither has files that an edit could reach."""
    spec = draft.submission.spec
    program = spec.program
    if not isinstance(program, Command) or draft.submission.policy.constraints.frozen:
        return code_versions.of(spec.cwd, (), None)
    return code_versions.of(
        spec.cwd, program.argv, (program.script.path, draft.script_text) if program.script else None
    )


def _python_of(program: Command | Python) -> tuple[Sequence[str], str | None]:
    """Where its own modules are, and the program that it starts."""
    if isinstance(program, Python):
        return program.path, program.executable
    return script_path(program.script), program_of(program.script, program.argv)


def script_path(script: Script | None) -> list[str]:
    return [os.path.dirname(script.path)] if script and script.path and script.is_python else []


def program_of(script: Script | None, argv: Sequence[str]) -> str | None:
    return next(iter(script.interpreter[-1:] if script else argv), None)


def send_snapshot(
    connection: Connection, directory: str, contents: "Contents", say: Callable[[str], None] = tell
) -> Snapshot:
    from rota.client.files import snapshots

    with contextlib.closing(snapshots.take(directory, contents)) as taken:
        for note in taken.notes:
            say(note)
        for blob, path in taken.blobs.items():
            with path.open("rb") as file:
                connection.put_blob(blob, file)
        return taken.snapshot
