"""The application: every route behind one guard, and what becomes of errors."""

import asyncio
import logging
from typing import Any, cast

from litestar import Litestar, Response, Router
from litestar.datastructures import State
from litestar.exceptions import HTTPException
from litestar.handlers import BaseRouteHandler

from rota.errors import DeniedError, NotFoundError, RotaError, UnreachableError, UsageError
from rota.model import limits
from rota.model.units import format_size
from rota.server.auth import ADMINS
from rota.server.routes import blobs, cluster, jobs, pools, users
from rota.server.routes.requests import (
    Call,
    Connection,
    service_of,
)
from rota.server.service import Service
from rota.wire import api

log = logging.getLogger(__name__)
UID = "rota.uid"  # in a request's scope: the caller's account, if its socket goes by accounts
_STATUS = {DeniedError: 403, UsageError: 400, NotFoundError: 404, UnreachableError: 503}


async def _guard(connection: Connection, handler: BaseRouteHandler) -> None:
    auth = service_of(connection.app.state).auth
    caller = connection.scope["auth"] = auth.check(
        uid=cast(int | None, connection.scope.get(UID)),
        authorization=connection.headers.get("authorization", ""),
        allowed=handler.opt.get("allows", ADMINS),
    )
    job = connection.path_params.get("job")
    if (
        job is not None
        and not handler.opt.get("any_job")
        and not caller.is_admin
        and abs(job) <= limits.MAX_ID
    ):
        auth.check_owner(caller, job)
    if task := asyncio.current_task():
        auth.connections[task] = caller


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
    handlers: list[Any] = [
        *jobs.HANDLERS,
        *blobs.HANDLERS,
        *cluster.HANDLERS,
        *pools.HANDLERS,
        *users.HANDLERS,
    ]
    return Litestar(
        [Router(api.PREFIX, route_handlers=handlers)],
        guards=[_guard],
        state=State({"service": service}),
        exception_handlers={Exception: _problem},
        request_max_body_size=limits.MAX_REQUEST_BYTES,
        openapi_config=None,
        logging_config=None,
    )
