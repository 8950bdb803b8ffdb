"""Maintenance windows."""

from functools import partial

from litestar import get, post
from litestar.datastructures import State
from litestar.params import JSONBody

from rota.model.cluster.windows import WindowView
from rota.server.auth.guard import PEOPLE, USERS
from rota.server.commands import window_commands
from rota.server.queries import window_queries
from rota.server.routes.request_context import Call, caller_of, service_of
from rota.server.writer import clock
from rota.wire import api


@get("/windows", allows=USERS)
async def list_windows(state: State) -> list[WindowView]:
    """Those that are not over, by their starts."""
    return window_queries.views(service_of(state).writer, clock().wall)


@post("/windows", status_code=200, allows=PEOPLE)
async def add_window(state: State, request: Call, data: JSONBody[api.AddWindow]) -> WindowView:
    service = service_of(state)
    await service.until_agent_joined()
    return await service.writer.commit(partial(window_commands.add, service.writer, caller_of(request), data))


@post("/windows/cancel", status_code=200, allows=PEOPLE)
async def cancel_windows(state: State, request: Call, data: JSONBody[api.CancelWindows]) -> list[WindowView]:
    """Answers with those that it cancelled."""
    writer = service_of(state).writer
    return await writer.commit(partial(window_commands.cancel, writer, caller_of(request), data))


HANDLERS = [list_windows, add_window, cancel_windows]
