"""Changing jobs that have been submitted."""

from collections.abc import Callable
from functools import partial

from litestar import get, post
from litestar.datastructures import State
from litestar.params import FromQuery, JSONBody

from rota.core.state.clock import Now
from rota.errors import DeniedError
from rota.model import input_limits
from rota.model.jobs.task_credentials import check, check_key
from rota.model.jobs.tasks import parse_signal
from rota.model.views import JobView
from rota.server.auth.guard import USERS
from rota.server.commands import altering, job_commands, retry_chain, task_credentials
from rota.server.queries import job_queries
from rota.server.routes.request_context import (
    Call,
    Groups,
    Key,
    Number,
    Numbers,
    OptionalNumber,
    States,
    caller_of,
    choice_of,
    service_of,
)
from rota.server.service import Service
from rota.server.writer import Writer
from rota.wire import api, retry_requests, slots
from rota.wire.alter import Alter


def _view(service: Service, job: int) -> JobView:
    return job_queries.job_view(service.writer, job_queries.find(service.writer, job))


async def _once(writer: Writer, job: int, key: str, change: Callable[[Now], int | None]) -> int:
    return await writer.commit(lambda now: job_commands.once(writer, job, key, partial(change, now)).tasks)


@post("/jobs/{job:int}/cancel", status_code=200, allows=USERS, browser=True)
async def cancel(state: State, request: Call, job: Number, data: JSONBody[api.Cancel]) -> JobView:
    service = service_of(state)
    await service.writer.commit(
        lambda now: job_commands.cancel(service.writer, caller_of(request).user, job, data)
    )
    return _view(service, job)


@get("/jobs/{job:int}/retry", allows=USERS)
async def plan_retry(
    state: State,
    job: Number,
    task: OptionalNumber = None,
    tasks: Numbers = None,
    states: States = None,
    groups: Groups = None,
    cancelled: FromQuery[bool] = False,
) -> retry_requests.Plan:
    """Which jobs a retry would run again."""
    choice = choice_of(tasks, states, groups) if tasks or states or groups else None
    return retry_chain.plan(service_of(state).writer, job, task, choice, cancelled=cancelled)


@post("/jobs/{job:int}/retry", status_code=200, allows=USERS, browser=True)
async def retry(state: State, request: Call, job: Number, data: JSONBody[retry_requests.ChainRetry]) -> int:
    """Answers with the number of the job's own tasks that will run again."""
    caller = caller_of(request)
    service = service_of(state)
    if caller.browser and (data.script or data.snapshot or data.code):
        raise DeniedError("a browser may not replace a job's code")
    await service.until_agent_joined()
    return await service.writer.commit(lambda now: retry_chain.retry(service.writer, caller, job, data, now))


@post("/jobs/{job:int}/requeue", status_code=200, allows=USERS, browser=True)
async def requeue(state: State, job: Number, data: JSONBody[api.Requeue], key: Key = "") -> int:
    """Stops running tasks, which then wait again. Answers with their number."""
    writer = service_of(state).writer
    return await _once(
        writer, job, key, lambda now: job_commands.requeue(writer, job, data.task, data.choice)
    )


@post("/jobs/{job:int}/signal", status_code=200, allows=USERS)
async def signal(state: State, job: Number, data: JSONBody[api.Signal], key: Key = "") -> int:
    """Answers with the number of running tasks that it was sent to."""
    service = service_of(state)
    name = parse_signal(data.signal)
    count, found = await service.writer.commit(
        lambda now: job_commands.to_signal(service.writer, job, data.task, key)
    )
    for slot in found:
        service.agents.tell(slot.node, slots.Signal(slot.id, slot.running or 0, name, data.reach, key))
    return count


@post("/jobs/{job:int}/alter", status_code=200, allows=USERS)
async def alter(state: State, request: Call, job: Number, data: JSONBody[Alter], key: Key = "") -> JobView:
    service = service_of(state)
    await service.until_agent_joined()
    await _once(
        service.writer, job, key, partial(altering.alter, service.writer, caller_of(request), job, data)
    )
    return _view(service, job)


@post("/jobs/{job:int}/hold", status_code=200, allows=USERS, browser=True)
async def hold(state: State, job: Number, key: Key = "") -> JobView:
    service = service_of(state)
    await _once(service.writer, job, key, lambda now: job_commands.hold(service.writer, job))
    return _view(service, job)


@post("/jobs/{job:int}/release", status_code=200, allows=USERS, browser=True)
async def release(state: State, job: Number, key: Key = "") -> JobView:
    service = service_of(state)
    await _once(service.writer, job, key, lambda now: job_commands.release(service.writer, job, now))
    return _view(service, job)


@post("/proxies", status_code=200, allows=USERS)
async def renew(state: State, request: Call, data: JSONBody[api.Renewal]) -> int:
    """For the caller's own jobs. Answers with one that still uses this source, or else with 0."""
    writer = service_of(state).writer
    check_key(data.source)
    input_limits.check_number("a job id", data.job or 0, 0, input_limits.MAX_ID)
    if data.credential:
        check(data.credential)
    return await writer.commit(lambda now: task_credentials.renew(writer, caller_of(request).user, data, now))


HANDLERS = [cancel, plan_retry, retry, requeue, signal, alter, hold, release, renew]
