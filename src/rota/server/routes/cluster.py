"""Nodes, queues, and the cluster as a whole."""

from litestar import delete, get, post, websocket
from litestar.datastructures import State
from litestar.params import FromPath, FromQuery, JSONBody

from rota.core import queries
from rota.core.inputs.cluster import RemoveQueue
from rota.model import input_limits
from rota.model.views import NodeView, QueueView, UsageRow
from rota.server import shutdown
from rota.server.auth.guard import PEOPLE, USERS
from rota.server.commands import node_commands
from rota.server.net.websocket_io import Socket
from rota.server.queries import accounting, cluster_queries
from rota.server.routes.request_context import Call, Limit, Moment, Number, Wait, caller_of, service_of
from rota.wire import api
from rota.wire.joining import Enrolled, Vouch, Vouched


@get("/nodes", allows=USERS)
async def list_nodes(state: State, after: FromQuery[str] = "", limit: Limit = 5_000) -> list[NodeView]:
    """By name. For the next page, pass the last as `after`."""
    service = service_of(state)
    await service.until_agent_joined()
    return cluster_queries.node_views(service.writer, service.agents.skews_s, after, limit)


@post("/nodes", status_code=200, allows=PEOPLE, browser=True)
async def change_nodes(state: State, request: Call, data: JSONBody[api.ChangeNodes]) -> list[str]:
    """Answers with the names of the nodes that it changed."""
    service = service_of(state)
    await service.until_agent_joined()
    return await service.writer.commit(
        lambda now: node_commands.change_nodes(service.writer, caller_of(request), data)
    )


@post("/enrol", status_code=200, allows=frozenset({"join"}))
async def enrol(state: State, request: Call, data: JSONBody[api.Enrol]) -> Enrolled:
    """Answers with the node's name, and whose jobs it runs."""
    service = service_of(state)
    caller = caller_of(request)
    enrolled = await service.writer.commit(lambda now: service.auth.enrol(caller, data.name, data.secret))
    service.agents.enrolled(enrolled)
    return enrolled


@post("/vouch", status_code=200, allows=frozenset({"node"}))
async def vouch(state: State, request: Call, data: JSONBody[Vouch]) -> Vouched:
    """A login for a Unix account of the calling node."""
    return Vouched(service_of(state).auth.vouch(caller_of(request), data.user))


@websocket("/agent", allows=frozenset({"local", "node"}))
async def agent_link(
    state: State, socket: Socket, protocol: FromQuery[int], newest: FromQuery[int | None] = None
) -> None:
    await service_of(state).agents.serve(socket, caller_of(socket), protocol, newest)


@websocket("/agent/console", allows=frozenset({"local", "node"}))
async def agent_console(state: State, socket: Socket, ticket: FromQuery[str]) -> None:
    await service_of(state).consoles.serve_agent(socket, ticket)


@post("/down", status_code=200, allows=frozenset({"local"}))
async def down(state: State, data: JSONBody[api.Down]) -> api.WentDown:
    service = service_of(state)
    await service.until_agent_joined()
    return await shutdown.go_down(service, cancel=data.cancel, machines=data.machines)


@get("/queues", allows=USERS)
async def list_queues(state: State) -> list[QueueView]:
    service = service_of(state)
    await service.until_agent_joined()
    return cluster_queries.queue_views(service.writer)


@post("/queues/{name:str}", status_code=200)
async def change_queue(state: State, name: FromPath[str], data: JSONBody[api.ChangeQueue]) -> QueueView:
    writer = service_of(state).writer
    name = await writer.commit(lambda now: node_commands.change_queue(writer, name, data))
    queries.find_queue(writer.cluster, name)
    return next(view for view in cluster_queries.queue_views(writer) if view.name == name)


@delete("/queues/{name:str}", status_code=200)
async def remove_queue(state: State, name: FromPath[str]) -> None:
    writer = service_of(state).writer
    await writer.commit(lambda now: writer.apply(RemoveQueue(name)))


@get("/changes", allows=USERS)
async def follow_changes(
    state: State, cursor: FromQuery[str | None] = None, wait: Wait = 0
) -> api.ChangePage:
    """Of jobs' and nodes' states. With `wait`, answers as soon as there is one."""
    writer = service_of(state).writer
    return await writer.feed.page(writer.cluster, cursor, wait)


@post("/usage", status_code=200, allows=USERS, browser=True, only_reads=True)
async def usage(state: State, data: JSONBody[api.AskUsage]) -> list[UsageRow]:
    return await accounting.usage(service_of(state).writer, data)


@get("/history/setting", allows=USERS)
async def show_setting(state: State) -> api.Setting:
    service = service_of(state)
    await service.until_agent_joined()
    return accounting.setting(service.writer)


@get("/history/jobs", allows=USERS)
async def list_past_jobs(
    state: State, since: Moment = None, before: Number = input_limits.MAX_ID
) -> api.PastPage:
    return accounting.past_jobs(service_of(state).writer, since or 0, before)


HANDLERS = [
    list_nodes,
    change_nodes,
    enrol,
    vouch,
    agent_link,
    agent_console,
    down,
    follow_changes,
    list_queues,
    change_queue,
    remove_queue,
    usage,
    show_setting,
    list_past_jobs,
]
