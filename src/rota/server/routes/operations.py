"""For whoever runs the server: its health, metrics, settings, and the description of this API."""

import asyncio
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from litestar import Response, get, post
from litestar.datastructures import State
from litestar.params import JSONBody

from rota.model.version import VERSION
from rota.server import settings
from rota.server.auth.guard import USERS
from rota.server.ops import databases, reloading
from rota.server.routes.requests import service_of
from rota.wire import api


@get("/health", anyone=True)
async def show_health(state: State) -> Response[api.Health]:
    """503 while it cannot commit, or is stopping."""
    service = service_of(state)
    is_failing = service.writer.meters.trouble or service.writer.disk.is_full
    status = "stopping" if service.going_down else "failing" if is_failing else "ok"
    return Response(api.Health(status, VERSION), status_code=200 if status == "ok" else 503)


@get("/metrics", allows=USERS, media_type="text/plain; version=0.0.4")
async def show_metrics(state: State) -> bytes:
    from rota.server.ops import metrics

    return metrics.render(service_of(state))


@get("/settings")
async def show_settings(state: State) -> dict[str, Any]:
    """Those in force, without secrets."""
    return settings.shown(service_of(state).writer.settings)


@post("/settings/reload", status_code=200)
async def reload_settings(state: State) -> api.Reloaded:
    return await reloading.reload(service_of(state))


@post("/backup", status_code=200, allows=frozenset({"local"}))
async def back_up(state: State, data: JSONBody[api.Backup]) -> int:
    """Answers, once it is whole, with its size in bytes."""
    service = service_of(state)
    return await asyncio.to_thread(
        databases.back_up, service.home, service.writer.store.database, Path(data.path)
    )


@get("/openapi.json", anyone=True, include_in_schema=False, media_type="application/json")
async def show_description() -> bytes:
    return _description()


@cache
def _description() -> bytes:
    """From a second application, since describing the routes would slow every start."""
    from litestar.openapi import OpenAPIConfig
    from litestar.openapi.spec import Components, SecurityScheme

    from rota.server.routes.app import create_app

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


AT_THE_ROOT = [show_health, show_metrics]
HANDLERS = [show_settings, reload_settings, back_up, show_description]
