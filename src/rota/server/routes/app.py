"""The application: every route behind one guard, what becomes of errors, and the API's description."""

import asyncio
import logging
import time
from functools import cache
from typing import Any, cast

import msgspec
from litestar import Litestar, Response, Router, get
from litestar.datastructures import State
from litestar.exceptions import HTTPException
from litestar.handlers import BaseRouteHandler
from litestar.openapi import OpenAPIConfig
from litestar.openapi.spec import Components, SecurityScheme

from rota.errors import DeniedError, NotFoundError, RotaError, UnreachableError, UsageError
from rota.model import input_limits
from rota.model.units import format_size
from rota.model.version import VERSION
from rota.server.auth.guard import ADMINS
from rota.server.routes import (
    blobs,
    boot,
    cluster,
    dashboard,
    files,
    job_control,
    jobs,
    maintenance,
    monitoring,
    operations,
    pools,
    results,
    users,
)
from rota.server.routes.request_context import Call, Connection, service_of
from rota.server.service import Service
from rota.wire import api

log = logging.getLogger(__name__)
UID = "rota.uid"  # in a request's scope: the caller's account, if its socket goes by accounts
_STATUS = {DeniedError: 403, UsageError: 400, NotFoundError: 404, UnreachableError: 503}


async def _guard(connection: Connection, handler: BaseRouteHandler) -> None:
    if handler.opt.get("anyone"):
        return
    service = service_of(connection.app.state)
    headers = connection.headers
    auth = service.auth
    if (origin := headers.get("origin")) and origin.partition("://")[2] != headers.get("host"):
        raise DeniedError("a page of another site may not use this server")
    caller = connection.scope["auth"] = auth.check(
        uid=cast(int | None, connection.scope.get(UID)),
        authorization=headers.get("authorization", ""),
        cookie=connection.cookies.get(dashboard.cookie_name(connection)) if "cookie" in headers else None,
        allowed=handler.opt.get("allows", ADMINS),
    )
    if caller.browser:
        _check_browser(connection, handler)
        service.watched_at = time.monotonic()
    if connection.scope.get("method") != "GET" and not handler.opt.get("only_reads"):
        caller.check_may_change()
    job = connection.path_params.get("job")
    is_private = not handler.opt.get("any_job") and not caller.is_admin
    if job is not None and is_private and abs(job) <= input_limits.MAX_ID:  # a larger one fails validation
        auth.check_owner(caller, job)
    if task := asyncio.current_task():
        auth.hold(task, caller)


def _check_browser(connection: Connection, handler: BaseRouteHandler) -> None:
    """A cookie goes to every port of a host, so it is worth less than a token: it starts no code of its own."""
    if connection.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise DeniedError("a page of another site may not use this server")
    if connection.scope.get("method") != "GET" and not handler.opt.get("browser"):
        raise DeniedError("a browser may not do this", "use the command line, or a token")


def _problem(request: Call, error: Exception) -> Response[api.Problem]:
    if isinstance(error, RotaError):
        return Response(api.Problem.of(error), status_code=_STATUS.get(type(error), 409))
    if isinstance(error, RecursionError):
        return Response(api.Problem("usage", "the request is nested too deeply"), status_code=400)
    if isinstance(error, HTTPException) and error.status_code == 413:
        most = int(request.route_handler.resolve_request_max_body_size() or 0)
        return Response(api.Problem("usage", f"the request is over {format_size(most)}"), status_code=413)
    if isinstance(error, HTTPException) and error.status_code < 500:
        message = f"{error.detail}: {error.extra}" if error.extra else error.detail
        return Response(api.Problem("usage", message), status_code=error.status_code)
    log.error("%s %s failed", request.method, request.url.path, exc_info=error)
    return Response(api.Problem.of_bug(error), status_code=500)


@get("/openapi.json", anyone=True, include_in_schema=False, media_type="application/json")
async def show_description() -> bytes:
    return _description()


@cache
def _description() -> bytes:
    """From a second application, since describing the routes would slow every start."""
    config = OpenAPIConfig(
        "rota",
        VERSION,
        description="An error is an object with `code`, `message` and `hint`. Times are seconds since the epoch.",
        use_handler_docstrings=True,
        render_plugins=[],
        components=Components(security_schemes={"token": SecurityScheme("http", scheme="bearer")}),
        security=[{"token": []}],
        operation_id_creator=lambda handler, method, path: handler.handler_name,
    )
    return msgspec.json.encode(create_app(None, config).openapi_schema.to_schema())


class _OwnRouter(Router):
    """Litestar copies a router in depth, so that it can be used twice. This one is not, and the copy slows a start."""

    def __deepcopy__(self, memo: object) -> "_OwnRouter":
        return self


def create_app(service: Service | None, described: OpenAPIConfig | None = None) -> Litestar:
    of_jobs = jobs, job_control, results, files, monitoring, blobs
    modules = *of_jobs, boot, cluster, maintenance, pools, users, operations
    handlers: list[Any] = [handler for module in modules for handler in module.HANDLERS]
    return Litestar(
        [
            _OwnRouter(api.PREFIX, route_handlers=[*handlers, show_description]),
            *operations.AT_THE_ROOT,
            *dashboard.HANDLERS,
        ],
        guards=[_guard],
        state=State({"service": service}),
        exception_handlers={Exception: _problem},
        request_max_body_size=input_limits.MAX_SMALL_REQUEST_BYTES,
        openapi_config=described,
        logging_config=None,
    )
