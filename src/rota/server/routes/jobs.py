"""Submitting, reading and changing jobs."""

from typing import Annotated

from litestar import get, post, websocket
from litestar.datastructures import State
from litestar.params import FromQuery, JSONBody, Parameter
from msgspec.structs import replace

from rota.core import outlook
from rota.core.state import Now
from rota.errors import UnreachableError
from rota.model import jobs, limits, submissions
from rota.model.views import JobDetail, JobView, Outlook, TaskView
from rota.server import changes, logs, views
from rota.server.auth import USERS
from rota.server.routes.requests import Call, Moment, Number, OptionalNumber, Wait, caller_of, service_of
from rota.server.service import Service
from rota.server.sockets import Socket
from rota.server.writer import clock
from rota.wire import api


def _view(service: Service, job: int) -> JobView:
    return views.job_view(service.writer, views.find(service.writer, job))


def _may_read(request: Call, job: int) -> bool:
    return caller_of(request).acts_for(views.find(service_of(request.app.state).writer, job).owner)


@post("/jobs", status_code=200, allows=USERS)
async def submit(state: State, request: Call, data: JSONBody[submissions.Submission]) -> JobView:
    service = service_of(state)
    submissions.check(data)
    await service.until_agent_joined()

    def add(now: Now) -> int:
        if service.stopping.is_set():  # or it would lie here until someone starts the cluster again
            raise UnreachableError("the server is stopping")
        return changes.submit(service.writer, caller_of(request), data, now, listening=bool(service.network))

    return _view(service, await service.writer.commit(add))


@get("/jobs", allows=USERS)
async def list_jobs(
    state: State,
    request: Call,
    name: FromQuery[str | None] = None,
    key: FromQuery[str | None] = None,
    unfinished: FromQuery[bool] = False,
    user: FromQuery[str | None] = None,
    queue: FromQuery[str | None] = None,
    states: FromQuery[list[jobs.State] | None] = None,
    since: Moment = None,
    until: Moment = None,
    before: Number = limits.MAX_ID,
    limit: Annotated[int, Parameter(ge=1, le=5_000)] = 1_000,
) -> list[JobView]:
    """Newest first. For the next page, pass the last id as `before`. A name is one of the caller's own."""
    service = service_of(state)
    writer = service.writer
    await service.until_agent_joined()
    if key is not None:
        # In a round of its own, so that it follows a submission that is already on its way.
        found = await writer.commit(
            lambda now: writer.store.payloads.job_with_key(caller_of(request).user, key)
        )
        return [_view(service, found)] if found else []
    chosen = frozenset(s for s in states or jobs.State if not (unfinished and s.finished))
    owner = caller_of(request).user if name is not None and user is None else user
    wanted = jobs.JobFilter(owner, name, queue, chosen, since or 0, float("inf") if until is None else until)
    return (
        [views.job_view(writer, job) for job in views.newest(writer, wanted, before, limit)] if chosen else []
    )


@get("/jobs/{job:int}", allows=USERS, any_job=True)
async def show_job(state: State, request: Call, job: Number, wait: Wait = 0) -> JobDetail:
    """With `wait`, answers as soon as the job has finished."""
    service = service_of(state)
    await service.until_agent_joined()
    await service.until_finished(job, wait)
    detail = views.job_detail(service.writer, views.find(service.writer, job))
    return detail if _may_read(request, job) else views.for_others(detail)


@get("/jobs/{job:int}/tasks/{task:int}", allows=USERS, any_job=True)
async def show_task(state: State, request: Call, job: Number, task: Number, wait: Wait = 0) -> TaskView:
    service = service_of(state)

    def view() -> TaskView:
        return views.task_view(service.writer, views.find(service.writer, job), task)

    await service.until(job, lambda: view().state.finished, wait)
    found = view()
    return (
        found
        if _may_read(request, job)
        else replace(found, attempts=views.attempts_for_others(found.attempts))
    )


@get("/jobs/{job:int}/attempts", allows=USERS, any_job=True)
async def list_attempts(state: State, request: Call, job: Number, cursor: Number = 0) -> api.AttemptPage:
    writer = service_of(state).writer
    page = views.attempt_page(writer, views.find(writer, job), cursor)
    return (
        page if _may_read(request, job) else replace(page, attempts=views.attempts_for_others(page.attempts))
    )


@get("/jobs/{job:int}/why", allows=USERS, any_job=True)
async def why(state: State, job: Number) -> Outlook:
    service = service_of(state)
    await service.until_agent_joined()
    if live := service.writer.cluster.jobs.get(job):
        return outlook.of(service.writer.cluster, live, clock())
    return Outlook(job, views.find(service.writer, job).state)


@get("/jobs/{job:int}/output", allows=USERS)
async def read_output(
    state: State,
    job: Number,
    task: OptionalNumber = None,
    attempt: OptionalNumber = None,
    tail: OptionalNumber = None,
    cursor: FromQuery[str | None] = None,
) -> api.OutputPage:
    writer = service_of(state).writer
    record = views.find(writer, job)
    views.check_kept(writer, record)
    return logs.by_task(writer, record, task, attempt, tail, cursor)


@get("/jobs/{job:int}/output/live", allows=USERS)
async def follow_output(
    state: State,
    job: Number,
    task: OptionalNumber = None,
    tail: OptionalNumber = None,
    cursor: FromQuery[str | None] = None,
    wait: Wait = 0,
) -> api.OutputPage:
    """With `wait`, answers as soon as there is output or the job has finished."""
    service = service_of(state)
    writer = service.writer
    views.check_kept(writer, views.find(writer, job))

    def page() -> api.OutputPage:
        return logs.as_written(writer, views.find(writer, job), task, tail, cursor)

    if (found := page()).cursor != cursor:
        return found
    await service.until(job, lambda: logs.has_news(writer, job, task, found.cursor), wait)
    return page()


@post("/jobs/{job:int}/cancel", status_code=200, allows=USERS)
async def cancel(state: State, request: Call, job: Number, data: JSONBody[api.Cancel]) -> JobView:
    service = service_of(state)
    await service.writer.commit(
        lambda now: changes.cancel(service.writer, caller_of(request).user, job, data)
    )
    return _view(service, job)


@post("/jobs/{job:int}/retry", status_code=200, allows=USERS)
async def retry(state: State, job: Number, data: JSONBody[api.Retry]) -> int:
    """Answers with the number of tasks that will run again."""
    writer = service_of(state).writer
    return await writer.commit(lambda now: changes.retry(writer, job, data, now))


@post("/jobs/{job:int}/alter", status_code=200, allows=USERS)
async def alter(state: State, request: Call, job: Number, data: JSONBody[api.Alter]) -> JobView:
    service = service_of(state)
    await service.until_agent_joined()
    await service.writer.commit(lambda now: changes.alter(service.writer, caller_of(request), job, data, now))
    return _view(service, job)


@post("/jobs/{job:int}/hold", status_code=200, allows=USERS)
async def hold(state: State, job: Number) -> JobView:
    service = service_of(state)
    await service.writer.commit(lambda now: changes.hold(service.writer, job))
    return _view(service, job)


@post("/jobs/{job:int}/release", status_code=200, allows=USERS)
async def release(state: State, job: Number) -> JobView:
    service = service_of(state)
    await service.writer.commit(lambda now: changes.release(service.writer, job))
    return _view(service, job)


@get("/jobs/{job:int}/files", allows=USERS)
async def list_files(
    state: State, job: Number, task: OptionalNumber = None, cursor: Number = 0
) -> api.FilePage:
    writer = service_of(state).writer
    record = views.find(writer, job)
    views.check_kept(writer, record)
    return views.file_page(writer, record, task, cursor)


@websocket("/jobs/{job:int}/calls", allows=USERS)
async def executor_link(
    state: State,
    socket: Socket,
    protocol: FromQuery[int],
    job: Number,
    client: FromQuery[str],
    cursor: Number = 0,
) -> None:
    await service_of(state).executors.serve(socket, protocol, job, client, cursor)


HANDLERS = [
    *(submit, list_jobs, show_job, show_task, list_attempts, why, read_output, follow_output, list_files),
    *(cancel, retry, hold, release, alter, executor_link),
]
