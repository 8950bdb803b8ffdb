"""For whoever runs the server: its health, checkups, metrics, settings and backups."""

import asyncio
import time
from pathlib import Path
from typing import Any

from litestar import Response, get, post
from litestar.datastructures import State
from litestar.params import JSONBody

from rota.model.version import VERSION
from rota.server import settings
from rota.server.auth.guard import USERS
from rota.server.ops import databases, reloading
from rota.server.routes.request_context import Call, caller_of, service_of
from rota.wire import api
from rota.wire.checkups import AskCheckup, Checkup, ServerFacts


@get("/health", anyone=True)
async def show_health(state: State) -> Response[api.Health]:
    """503 while it cannot commit, or is stopping."""
    service = service_of(state)
    is_failing = service.writer.counters.trouble or service.writer.disk.is_full
    if service.going_down:
        status = "stopping"
    elif is_failing:
        status = "failing"
    else:
        status = "ok"
    return Response(api.Health(status, VERSION), status_code=200 if status == "ok" else 503)


@get("/metrics", allows=USERS, media_type="text/plain; version=0.0.4")
async def show_metrics(state: State) -> bytes:
    from rota.server.ops import metrics

    return metrics.render(service_of(state))


@get("/checkup", allows=USERS)
async def show_server_facts() -> ServerFacts:
    return ServerFacts(VERSION, time.time())


@post("/checkup", status_code=200, allows=USERS, only_reads=True)
async def check_cluster(state: State, request: Call, data: JSONBody[AskCheckup]) -> Checkup:
    """What is wrong with the cluster, after asking its nodes."""
    from rota.server.checkup import findings, survey

    service = service_of(state)
    caller = caller_of(request)
    await service.until_agent_joined()
    taken = await survey.take(service, caller, data.directories)
    return Checkup(findings.of_cluster(service, caller, taken))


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


@get("/settings/resources", allows=USERS)
async def show_resources(state: State) -> dict[str, str]:
    """What the resources that a site invented mean here. Clients need it to read a script that asks for one."""
    return dict(service_of(state).writer.settings.resources)


AT_THE_ROOT = [show_health, show_metrics]
HANDLERS = [show_server_facts, check_cluster, show_settings, show_resources, reload_settings, back_up]
