"""Submitting jobs, reading them, and the links of their clients."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated

from litestar import get, post, websocket
from litestar.datastructures import State
from litestar.params import FromQuery, JSONBody, Parameter
from msgspec.structs import replace

from rota.core.explain import concurrency
from rota.core.state.clock import Now
from rota.errors import UnreachableError, UsageError
from rota.model import input_limits
from rota.model.cluster.projects import project_name
from rota.model.jobs import job, submissions
from rota.model.views import Estimate, JobDetail, JobView, NodeWork, TaskView
from rota.server.auth.guard import USERS, Caller
from rota.server.commands import job_commands
from rota.server.links import waiting_tasks
from rota.server.net import websocket_io
from rota.server.net.websocket_io import Socket
from rota.server.queries import job_details, job_queries, logs, task_statuses
from rota.server.routes.request_context import (
    Call,
    Groups,
    Limit,
    Moment,
    Number,
    Numbers,
    OptionalNumber,
    States,
    Wait,
    Waiter,
    caller_of,
    choice_of,
    service_of,
)
from rota.server.service import Service
from rota.wire import api


def _may_read(request: Call, job: int) -> bool:
    return caller_of(request).acts_for(job_queries.find(service_of(request.app.state).writer, job).owner)


async def _wait(request: Call, job: int, waiter: str, is_over: Callable[[], object], wait_s: float) -> None:
    service = service_of(request.app.state)
    if wait_s and not is_over():
        with service.agents.waiting_tasks.during(waiter, caller_of(request).user, job):
            timeout_s = min(wait_s, waiting_tasks.LONGEST_REQUEST_S) if waiter else wait_s
            await service.until(job, is_over, timeout_s)


@post("/jobs", status_code=200, allows=USERS, request_max_body_size=input_limits.MAX_REQUEST_BYTES)
async def submit(state: State, request: Call, data: JSONBody[submissions.Submission]) -> JobView:
    return (await _submit(service_of(state), caller_of(request), [data]))[0]


@post("/jobs/variants", status_code=200, allows=USERS, request_max_body_size=input_limits.MAX_REQUEST_BYTES)
async def submit_variants(state: State, request: Call, data: JSONBody[api.Variants]) -> list[JobView]:
    """If one is refused, others may exist. Sending them again makes no second copy."""
    input_limits.check_count("jobs in one request", len(data.jobs), input_limits.MAX_VARIANTS)
    if data.like.rows:
        raise UsageError("variants cannot have rows")
    each = [submissions.with_command(data.like, job.key, job.name, job.argv) for job in data.jobs]
    return await _submit(service_of(state), caller_of(request), each)


@post("/jobs/check", status_code=200, allows=USERS, request_max_body_size=input_limits.MAX_REQUEST_BYTES)
async def check_job(
    state: State, request: Call, data: JSONBody[job.JobPolicy], parent: FromQuery[str] = ""
) -> bool:
    """True if a job with this policy would be accepted now, and otherwise its refusal. Nothing is submitted."""
    service = service_of(state)
    submissions.check_policy(data)
    await service.until_agent_joined()
    await service.until_described()
    await service.writer.commit(
        lambda now: job_commands.check(service.writer, caller_of(request), data, parent)
    )
    return True


async def _submit(service: Service, caller: Caller, asked: list[submissions.Submission]) -> list[JobView]:
    for submission in asked:
        submissions.check(submission)
    if asked and asked[0].spec.notify:
        await service.notifier.check(caller.user, asked[0].spec.notify)
    await service.until_agent_joined()
    await service.until_described()
    for submission in asked[:1]:  # variants share a directory
        await service.directories.look_before(caller.user, submission)

    def add(submission: submissions.Submission, now: Now) -> int:
        if service.stopping.is_set():  # or it would lie here until someone starts the cluster again
            raise UnreachableError("the server is stopping")
        return job_commands.submit(service.writer, caller, submission, now, listening=bool(service.tls_port))

    commits = [service.writer.commit(partial(add, submission)) for submission in asked]
    keys = [await commits[0]] if len(commits) == 1 else await asyncio.gather(*commits)
    return job_queries.job_views(service.writer, (job_queries.find(service.writer, key) for key in keys))


@get("/jobs", allows=USERS)
async def list_jobs(
    state: State,
    request: Call,
    name: FromQuery[str | None] = None,
    key: FromQuery[str | None] = None,
    unfinished: FromQuery[bool] = False,
    user: FromQuery[str | None] = None,
    queue: FromQuery[str | None] = None,
    project: FromQuery[str | None] = None,
    states: FromQuery[list[job.State] | None] = None,
    since: Moment = None,
    until: Moment = None,
    ended_since: Moment = None,
    search: Annotated[str, Parameter(max_length=input_limits.MAX_NAME_LENGTH)] = "",
    failing: FromQuery[bool] = False,
    before: Number = input_limits.MAX_ID,
    limit: Limit = 1_000,
) -> list[JobView]:
    """Newest first, after any job whose id is searched for.

    For the next page, pass the last id as `before`. A name is one of the caller's own.
    """
    service = service_of(state)
    writer = service.writer
    await service.until_agent_joined()
    if key is not None:
        # In a round of its own, so that it follows a submission that is already on its way.
        found = await writer.commit(
            lambda now: writer.store.payloads.job_with_key(caller_of(request).user, key)
        )
        return job_queries.job_views(writer, [job_queries.find(writer, found)] if found else [])
    chosen = frozenset(each for each in states or job.State if not (unfinished and each.finished))
    if not chosen:
        return []
    wanted = job.JobFilter(
        owner=caller_of(request).user if name is not None and user is None else user,
        name=name,
        queue=queue,
        project=project_name(project) if project else None,
        states=chosen,
        since=since or 0,
        until=float("inf") if until is None else until,
        ended_since=ended_since or 0,
        search=search,
        failing=failing,
    )
    return job_queries.job_views(writer, job_queries.newest(writer, wanted, before, limit))


@post("/statuses", status_code=200, allows=USERS)
async def list_statuses(state: State, request: Call, data: JSONBody[api.AskStatus]) -> api.StatusPage:
    """Where the tasks of many jobs stand, and which of the ids are unknown."""
    input_limits.check_count("jobs in one request", len(data.jobs), input_limits.MAX_STATUSES)
    for number in (*data.jobs, data.first_task):
        input_limits.check_number("a job or task number", number, 0, input_limits.MAX_ID)
    return task_statuses.page(service_of(state).writer, caller_of(request), data)


@get("/jobs/{job:int}", allows=USERS, any_job=True)
async def show_job(
    state: State, request: Call, job: Number, wait: Wait = 0, waiter: Waiter = ""
) -> JobDetail:
    """With `wait`, answers as soon as the job has finished."""
    service = service_of(state)
    await service.until_agent_joined()
    await _wait(request, job, waiter, lambda: job not in service.writer.cluster.jobs, wait)
    detail = job_details.of(service.writer, job_queries.find(service.writer, job))
    return detail if _may_read(request, job) else job_details.for_others(detail)


@get("/jobs/{job:int}/tasks/{task:int}", allows=USERS, any_job=True)
async def show_task(
    state: State, request: Call, job: Number, task: Number, wait: Wait = 0, waiter: Waiter = ""
) -> TaskView:
    service = service_of(state)

    def view() -> TaskView:
        return job_queries.task_view(service.writer, job_queries.find(service.writer, job), task)

    await _wait(request, job, waiter, lambda: view().state.finished, wait)
    found = view()
    if _may_read(request, job):
        return job_details.with_values(service.writer, job_queries.find(service.writer, job), found)
    return replace(found, attempts=job_queries.attempts_for_others(found.attempts))


@get("/jobs/{job:int}/attempts", allows=USERS, any_job=True)
async def list_attempts(state: State, request: Call, job: Number, cursor: Number = 0) -> api.AttemptPage:
    writer = service_of(state).writer
    record = job_queries.find(writer, job)
    page = job_queries.attempt_page(writer, record, cursor)
    if _may_read(request, job):
        values_of = job_details.parameters_by_number(writer, record)
        return replace(
            page, attempts=[replace(each, parameters=values_of(each.task)) for each in page.attempts]
        )
    return replace(page, attempts=job_queries.attempts_for_others(page.attempts))


@get("/jobs/{job:int}/why", allows=USERS, any_job=True)
async def why(state: State, job: Number, task: OptionalNumber = None) -> Estimate:
    service = service_of(state)
    await service.until_agent_joined()
    return job_queries.why(service.writer, job_queries.find(service.writer, job), task)


@get("/jobs/{job:int}/concurrency", allows=USERS)
async def show_concurrency(state: State, job: Number) -> int:
    """How many of its tasks could run at once, if the cluster had nothing else to do."""
    service = service_of(state)
    await service.until_agent_joined()
    writer = service.writer
    record = job_queries.find_kept(writer, job)
    return concurrency.most_at_once(writer.cluster, record, writer.store.payloads.spec(job).ssh_hosts)


@get("/jobs/{job:int}/output", allows=USERS)
async def read_output(
    state: State,
    job: Number,
    task: OptionalNumber = None,
    tasks: Numbers = None,
    states: States = None,
    groups: Groups = None,
    attempt: OptionalNumber = None,
    tail: OptionalNumber = None,
    cursor: FromQuery[str | None] = None,
) -> api.OutputPage:
    writer = service_of(state).writer
    record = job_queries.find_kept(writer, job)
    choice = choice_of(tasks, states, groups)
    return logs.by_task(writer, record, task, choice, attempt, tail, cursor)


@get("/jobs/{job:int}/output/live", allows=USERS)
async def follow_output(
    state: State,
    request: Call,
    job: Number,
    task: OptionalNumber = None,
    tail: OptionalNumber = None,
    cursor: FromQuery[str | None] = None,
    wait: Wait = 0,
    waiter: Waiter = "",
) -> api.OutputPage:
    """With `wait`, answers as soon as there is output or the job has finished."""
    service = service_of(state)
    writer = service.writer
    job_queries.find_kept(writer, job)

    def page() -> api.OutputPage:
        return logs.as_written(writer, job_queries.find(writer, job), task, tail, cursor)

    # A task that follows a stream of output waits, although none of its requests has to.
    with service.agents.waiting_tasks.during(waiter if wait else "", caller_of(request).user, job):
        found = page()
        if found.cursor != cursor:
            return found
    await _wait(request, job, waiter, lambda: logs.has_news(writer, job, task, found.cursor), wait)
    return page()


@get("/jobs/{job:int}/nodes", allows=USERS)
async def list_work(state: State, job: Number) -> list[NodeWork]:
    writer = service_of(state).writer
    notes = writer.store.notes.failures(job_queries.find(writer, job).id)
    failures = {note.node: note.text for note in notes}
    return [replace(row, failure=failures.get(row.node)) for row in writer.store.accounting.by_node(job)]


@websocket("/jobs/{job:int}/calls", allows=USERS)
async def executor_link(
    state: State,
    socket: Socket,
    protocol: FromQuery[int],
    job: Number,
    client: FromQuery[str],
    cursor: Number = 0,
    notes: Number = 0,
    waiter: Waiter = "",
) -> None:
    service = service_of(state)
    try:
        service.descriptors.check_one_may_stay(len(service.auth.connections))
    except UnreachableError as refusal:
        await websocket_io.refuse(socket, refusal)
        return
    with service.agents.waiting_tasks.during(waiter, caller_of(socket).user, job):
        await service.executors.serve(socket, protocol, job, client, cursor, notes)


@websocket("/jobs/{job:int}/console", allows=USERS, any_job=True)
async def console_link(
    state: State,
    socket: Socket,
    protocol: FromQuery[int],
    job: Number,
    client: FromQuery[str],
    piping: FromQuery[bool] = False,
    again: FromQuery[bool] = False,
    waiter: Waiter = "",
) -> None:
    """It checks the owner itself, so that a refusal can say why, and holds for admins too."""
    service = service_of(state)
    caller = caller_of(socket)
    with service.agents.waiting_tasks.during(waiter, caller.user, job):
        await service.consoles.serve_client(socket, caller, protocol, job, client, piping=piping, again=again)


HANDLERS = [
    submit_variants,
    check_job,
    list_statuses,
    console_link,
    submit,
    list_jobs,
    show_job,
    show_task,
    list_attempts,
    why,
    show_concurrency,
    read_output,
    follow_output,
    list_work,
    executor_link,
]
