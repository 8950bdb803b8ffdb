"""What a job's owner and the admins may know of it and of its tasks, and what is left of that for others."""

from collections.abc import Callable

from msgspec.structs import asdict, replace

from rota.model.jobs import templates
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import Job
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.model.jobs.tasks import Stream, spans_of
from rota.model.options import storing
from rota.model.results.table import Scalar
from rota.model.views import Edits, FailureGroup, JobDetail, JobView, TaskView
from rota.server.queries import job_queries
from rota.server.queries.results import failure_groups, result_table
from rota.server.queries.results.task_values import TaskValues
from rota.server.writer import Writer

_SHOWN_PATHS = 10
_MOST_EDITED = 2_000  # tasks that are read
_SHOWN_RANGES = 8


def of(writer: Writer, job: Job) -> JobDetail:
    spec = writer.store.payloads.spec(job.id)
    command = spec.program if isinstance(spec.program, Command) else None
    is_expired = writer.store.records.expired(job.id)
    view = job_queries.job_view(writer, job)
    return JobDetail(
        **asdict(view),
        undelivered_because=_undelivered_because(writer, job.id) if view.undelivered_files else None,
        private=False,
        frozen=job.policy.constraints.frozen,
        command=list(command.argv) if command else None,
        script=(command.script.path or "-") if command and command.script else None,
        cwd=spec.cwd,
        failures=failure_groups.of(writer.store, job, spec) if job.tasks.failed else [],
        results_expired=is_expired,
        snapshot_bytes=job.policy.constraints.snapshot_bytes,
        python_path=() if isinstance(spec.program, Command) else spec.program.own_path,
        send=spec.send,
        ssh_hosts=spec.ssh_hosts,
        packages=spec.packages.texts if spec.packages else None,
        credential=job.credential,
        batch_compat=command.batch_compat if command else None,
        options=storing.describe(job_queries.as_submitted(job, spec)),
        commit=spec.code.commit,
        is_dirty=spec.code.is_dirty,
        edits=_edits(writer, job, spec) if spec.code.files else None,
        cached_tasks=writer.store.results.count_cached(job.id) if job.policy.cache else 0,
        can_run=not (is_expired or writer.store.records.trimmed(job.id)),
        undelivered_paths=writer.store.files.undelivered_paths(job.id, _SHOWN_PATHS)
        if view.undelivered_files
        else [],
        notification=_notification(writer, job, spec) if job.policy.notify_on else None,
    )


def _undelivered_because(writer: Writer, job: int) -> str | None:
    blocked = writer.store.files.blockage(job)
    return f"{blocked} could not be written" if blocked else writer.undelivered_because.get(job)


def for_others(detail: JobDetail) -> JobDetail:
    """Only what is named here is shown, so a new field is private until it is added."""
    return JobDetail(
        **{name: getattr(detail, name) for name in JobView.__struct_fields__},
        private=True,
        command=None if detail.command is None else [],
        script=None,
        cwd="",
        failures=[
            FailureGroup(group.cause, group.cause, group.count, group.tasks, group.cause.words)
            for group in detail.failures
        ],
        results_expired=detail.results_expired,
        snapshot_bytes=None,
        python_path=(),
        send=(),
        ssh_hosts=None,
        packages=None,
        credential=None,
    )


def with_values(writer: Writer, job: Job, task: TaskView) -> TaskView:
    span = job_queries.span_of(writer, job, task.task)
    spec = writer.store.payloads.spec(job.id)
    values = TaskValues(writer.store, job.id, spec)
    task = replace(task, **values.of(span.start)._asdict())
    if task.state.finished and (outcome := writer.store.results.of_span(job.id, span).get(span.start)):
        reported, error = result_table.report_in(outcome.reported)
        task = replace(task, reported=reported, report_error=error, edited=outcome.ending.edited)
    command = spec.program
    if not isinstance(command, Command) or not values.sweep:
        return task
    placeholders = values.sweep.placeholders(span.start, values.row(span.start))
    attempt = task.attempts[-1].attempt if task.attempts else 1
    files = {}
    for stream in Stream:
        if pattern := getattr(command, stream):
            files[stream] = templates.output_path(pattern, placeholders, job.id, job.name, task.task, attempt)
        elif pattern := getattr(command.batch_compat, stream, None):
            files[stream] = pattern
    script = [command.script.path or "-"] if command.script else []
    files = {stream: path for stream, path in files.items() if path not in ("/dev/stdout", "/dev/stderr")}
    return replace(task, command=script + templates.arguments(command, placeholders), output_files=files)


def parameters_by_number(writer: Writer, job: Job) -> Callable[[int], dict[str, Scalar]]:
    """Only a job without an array has any, and its tasks count from 1."""
    spec = writer.store.payloads.spec_or_blank(job.id)
    values = TaskValues(writer.store, job.id, spec)
    return lambda number: values.of(number - 1).parameters if spec.array is None else {}


def _edits(writer: Writer, job: Job, spec: TaskSpec) -> Edits | None:
    count, first = writer.store.results.edited(job.id, _MOST_EDITED)
    if not count:
        return None
    numbering = Numbering(spec.array)
    spans = spans_of(each.task for each in first)
    ranges = [numbers for span in spans for numbers in numbering.ranges(span.start, span.stop)]
    parts = [
        f"{each[0]}-{each[-1]}:{each.step}".removesuffix(":1") if len(each) > 1 else str(each[0])
        for each in ranges[:_SHOWN_RANGES]
    ]
    is_cut = count > len(first) or len(ranges) > _SHOWN_RANGES
    files = sorted({path for each in first for path in each.paths})
    return Edits(files, count, ",".join(parts + ["..."] * is_cut), all(each.attempt > 1 for each in first))


def _notification(writer: Writer, job: Job, spec: TaskSpec) -> str | None:
    if spec.mail and not spec.notify and not writer.settings.mail:
        return "not sent: this cluster has no mail set up"
    last = writer.store.notifications.last(job.id)
    if not last:
        return None
    if last.trouble:
        return f"not {'yet ' * (last.due_at is not None)}sent: {last.trouble}"
    return "sent" if last.due_at is None else "being sent"
