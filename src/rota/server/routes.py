"""The HTTP API. A route checks its input, then asks `changes` or `views`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from litestar import Litestar, Request, Response, Router, get, post, put, websocket
from litestar.connection import ASGIConnection
from litestar.datastructures import State
from litestar.exceptions import HTTPException
from litestar.handlers import BaseRouteHandler
from litestar.params import FromPath, FromQuery, JSONBody, Parameter
from litestar.response import Stream

from rota.core.state import Now
from rota.errors import DeniedError, NotFoundError, RefusedError, RotaError, UnreachableError, UsageError
from rota.model import limits, submissions
from rota.model.units import format_size
from rota.model.views import JobDetail, JobView, NodeView, TaskView
from rota.server import changes, logs, views
from rota.server.auth import PEOPLE, USERS, Caller
from rota.server.service import Service
from rota.server.sockets import Socket
from rota.store.blobs import Upload
from rota.wire import api

log = logging.getLogger(__name__)
Number = Annotated[int, Parameter(ge=0, le=limits.MAX_ID)]
OptionalNumber = Annotated[int | None, Parameter(ge=0, le=limits.MAX_ID)]
Wait = Annotated[float, Parameter(ge=0, le=50, description="Seconds to wait for news before answering.")]
LOCAL = "rota.local"  # in a request's scope: it came through the socket of the server's own account
Connection = ASGIConnection[Any, Any, Any, Any]
Call = Request[Any, Any, Any]
_FOR_NODES = USERS | {"node"}
_STATUS = {DeniedError: 403, UsageError: 400, NotFoundError: 404, UnreachableError: 503}


def _service(state: State) -> Service:
    service: Service = state.service
    return service


def _caller(connection: Connection) -> Caller:
    caller: Caller = connection.scope["auth"]
    return caller


async def _guard(connection: Connection, handler: BaseRouteHandler) -> None:
    connection.scope["auth"] = _service(connection.app.state).auth.check(
        local=bool(connection.scope.get(LOCAL)),
        authorization=connection.headers.get("authorization", ""),
        allowed=handler.opt.get("allows", USERS),
    )


def _view(service: Service, job: int) -> JobView:
    return views.job_view(service.writer, views.find(service.writer, job))


@post("/jobs", status_code=200)
async def submit(state: State, request: Call, data: JSONBody[submissions.Submission]) -> JobView:
    service = _service(state)
    submissions.check(data)
    await service.until_agent_joined()

    def add(now: Now) -> int:
        if service.stopping.is_set():  # or it would lie here until someone starts the cluster again
            raise UnreachableError("the server is stopping")
        return changes.submit(
            service.writer, _caller(request).user, data, now, listening=bool(service.network)
        )

    return _view(service, await service.writer.commit(add))


@get("/jobs")
async def list_jobs(
    state: State,
    request: Call,
    name: FromQuery[str | None] = None,
    key: FromQuery[str | None] = None,
    unfinished: FromQuery[bool] = False,
    before: Number = limits.MAX_ID,
    limit: Annotated[int, Parameter(ge=1, le=5_000)] = 1_000,
) -> list[JobView]:
    """Newest first. For the next page, pass the last id as `before`."""
    service = _service(state)
    writer = service.writer
    await service.until_agent_joined()
    if key is not None:
        # In a round of its own, so that it follows a submission that is already on its way.
        found = await writer.commit(
            lambda now: writer.store.payloads.job_with_key(_caller(request).user, key)
        )
        jobs = [views.find(writer, found)] if found else []
    elif name is not None:
        jobs = writer.store.records.named(_caller(request).user, name, before, limit)
    elif unfinished:
        jobs = views.unfinished(writer, before, limit)
    else:
        jobs = writer.store.records.newest(before, limit)
    return [views.job_view(writer, job) for job in jobs]


@get("/jobs/{job:int}")
async def show_job(state: State, job: Number, wait: Wait = 0) -> JobDetail:
    """With `wait`, answers as soon as the job has finished."""
    service = _service(state)
    await service.until_agent_joined()
    await service.until_finished(job, wait)
    return views.job_detail(service.writer, views.find(service.writer, job))


@get("/jobs/{job:int}/tasks/{task:int}")
async def show_task(state: State, job: Number, task: Number, wait: Wait = 0) -> TaskView:
    service = _service(state)

    def view() -> TaskView:
        return views.task_view(service.writer, views.find(service.writer, job), task)

    await service.until(job, lambda: view().state.finished, wait)
    return view()


@get("/jobs/{job:int}/attempts")
async def list_attempts(state: State, job: Number, cursor: Number = 0) -> api.AttemptPage:
    writer = _service(state).writer
    return views.attempt_page(writer, views.find(writer, job), cursor)


@get("/jobs/{job:int}/output")
async def read_output(
    state: State,
    job: Number,
    task: OptionalNumber = None,
    attempt: OptionalNumber = None,
    tail: OptionalNumber = None,
    cursor: FromQuery[str | None] = None,
) -> api.OutputPage:
    writer = _service(state).writer
    record = views.find(writer, job)
    views.check_kept(writer, record)
    return logs.by_task(writer, record, task, attempt, tail, cursor)


@get("/jobs/{job:int}/output/live")
async def follow_output(
    state: State,
    job: Number,
    task: OptionalNumber = None,
    tail: OptionalNumber = None,
    cursor: FromQuery[str | None] = None,
    wait: Wait = 0,
) -> api.OutputPage:
    """With `wait`, answers as soon as there is output or the job has finished."""
    service = _service(state)
    writer = service.writer
    views.check_kept(writer, views.find(writer, job))

    def page() -> api.OutputPage:
        return logs.as_written(writer, views.find(writer, job), task, tail, cursor)

    if (found := page()).cursor != cursor:
        return found
    await service.until(job, lambda: logs.has_news(writer, job, task, found.cursor), wait)
    return page()


@post("/jobs/{job:int}/cancel", status_code=200)
async def cancel(state: State, request: Call, job: Number, data: JSONBody[api.Cancel]) -> JobView:
    service = _service(state)
    await service.writer.commit(lambda now: changes.cancel(service.writer, _caller(request).user, job, data))
    return _view(service, job)


@post("/jobs/{job:int}/retry", status_code=200)
async def retry(state: State, job: Number, data: JSONBody[api.Retry]) -> int:
    """Answers with the number of tasks that will run again."""
    writer = _service(state).writer
    return await writer.commit(lambda now: changes.retry(writer, job, data, now))


@post("/jobs/{job:int}/hold", status_code=200)
async def hold(state: State, job: Number) -> JobView:
    service = _service(state)
    await service.writer.commit(lambda now: changes.hold(service.writer, job))
    return _view(service, job)


@post("/jobs/{job:int}/release", status_code=200)
async def release(state: State, job: Number) -> JobView:
    service = _service(state)
    await service.writer.commit(lambda now: changes.release(service.writer, job))
    return _view(service, job)


@get("/nodes")
async def list_nodes(state: State) -> list[NodeView]:
    service = _service(state)
    await service.until_agent_joined()
    return views.node_views(service.writer, service.agents.skews_s)


@post("/nodes", status_code=200, allows=PEOPLE)
async def change_nodes(state: State, data: JSONBody[api.ChangeNodes]) -> list[str]:
    """Answers with the names of the nodes that it changed."""
    service = _service(state)
    await service.until_agent_joined()
    return await service.writer.commit(lambda now: changes.change_nodes(service.writer, data, now))


@post("/tokens", status_code=200, allows=PEOPLE)
async def new_token(state: State, request: Call, data: JSONBody[api.NewToken]) -> api.Token:
    return await _service(state).new_token(_caller(request).user, data)


@post("/enrol", status_code=200, allows=frozenset({"join"}))
async def enrol(state: State, request: Call, data: JSONBody[api.Enrol]) -> api.Named:
    """Answers with the node's name."""
    service = _service(state)
    caller = _caller(request)
    return api.Named(
        await service.writer.commit(lambda now: service.auth.enrol(caller, data.name, data.secret))
    )


@get("/caller", allows=_FOR_NODES)
async def name_caller(request: Call) -> api.Named:
    """The user or node that the credential stands for."""
    return api.Named(_caller(request).node or _caller(request).user)


@get("/jobs/{job:int}/files")
async def list_files(
    state: State, job: Number, task: OptionalNumber = None, cursor: Number = 0
) -> api.FilePage:
    writer = _service(state).writer
    record = views.find(writer, job)
    views.check_kept(writer, record)
    return views.file_page(writer, record, task, cursor)


@post("/down", status_code=200, allows=frozenset({"local"}))
async def down(state: State, data: JSONBody[api.Down]) -> api.WentDown:
    service = _service(state)
    await service.until_agent_joined()
    return await service.go_down(cancel=data.cancel)


@post("/blobs/{blob:str}/renew", status_code=200, allows=_FOR_NODES)
async def renew_blob(state: State, request: Call, blob: FromPath[str], job: OptionalNumber = None) -> bool:
    """Whether the server has this blob already. If so, it keeps it for at least a day more."""
    service = _service(state)
    return service.writer.store.blobs.renew(service.auth.blob_owner(_caller(request), job), blob)


@put("/blobs/{blob:str}", request_max_body_size=limits.MAX_BLOB_BYTES, allows=_FOR_NODES)
async def put_blob(state: State, request: Call, blob: FromPath[str], job: OptionalNumber = None) -> None:
    service = _service(state)
    path = service.writer.store.blobs.path(service.auth.blob_owner(_caller(request), job), blob)
    try:
        with contextlib.closing(Upload(path)) as upload:
            async for data in request.stream():
                upload.write(data)
            await asyncio.to_thread(upload.commit)
    except OSError as error:
        raise RefusedError(f"the server cannot store a file: {error.strerror}") from None


@get("/blobs/{blob:str}", allows=_FOR_NODES)
async def get_blob(state: State, request: Call, blob: FromPath[str], job: OptionalNumber = None) -> Stream:
    service = _service(state)
    path = service.writer.store.blobs.path(service.auth.blob_owner(_caller(request), job, blob), blob)
    if not path.exists():
        raise NotFoundError(f"the server has no file {blob}")
    headers = {"content-length": str(path.stat().st_size)}
    return Stream(_blocks(path), media_type="application/octet-stream", headers=headers)


async def _blocks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            yield block
            await asyncio.sleep(0)


@websocket("/agent", allows=frozenset({"local", "node"}))
async def agent_link(state: State, socket: Socket, protocol: FromQuery[int]) -> None:
    await _service(state).agents.serve(socket, _caller(socket), protocol)


@websocket("/jobs/{job:int}/calls")
async def executor_link(
    state: State,
    socket: Socket,
    protocol: FromQuery[int],
    job: Number,
    client: FromQuery[str],
    cursor: Number = 0,
) -> None:
    await _service(state).executors.serve(socket, protocol, job, client, cursor)


def _problem(request: Call, error: Exception) -> Response[api.Problem]:
    if isinstance(error, RotaError):
        return Response(api.Problem.of(error), status_code=_STATUS.get(type(error), 409))
    if isinstance(error, HTTPException) and error.status_code == 413:
        most = limits.MAX_BLOB_BYTES if request.method == "PUT" else limits.MAX_REQUEST_BYTES
        return Response(api.Problem("usage", f"the request is over {format_size(most)}"), status_code=413)
    if isinstance(error, HTTPException) and error.status_code < 500:
        message = f"{error.detail}: {error.extra}" if error.extra else error.detail
        return Response(api.Problem("usage", message), status_code=error.status_code)
    log.error("%s %s failed", request.method, request.url.path, exc_info=error)
    return Response(api.Problem.of_bug(error), status_code=500)


def create_app(service: Service) -> Litestar:
    jobs = [submit, list_jobs, show_job, show_task, list_attempts, read_output, follow_output]
    changing = [cancel, retry, hold, release, down, change_nodes, new_token, enrol]
    others = [name_caller, list_files, list_nodes, renew_blob, put_blob, get_blob, agent_link, executor_link]
    return Litestar(
        [Router(api.PREFIX, route_handlers=[*jobs, *changing, *others])],
        guards=[_guard],
        state=State({"service": service}),
        exception_handlers={Exception: _problem},
        request_max_body_size=limits.MAX_REQUEST_BYTES,
        openapi_config=None,
        logging_config=None,
    )
