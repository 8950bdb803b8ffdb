"""Users, their tokens, and projects."""

from litestar import delete, get, post
from litestar.datastructures import State
from litestar.params import FromPath, JSONBody

from rota.model.cluster.projects import project_name
from rota.model.version import PROTOCOL
from rota.model.views import ProjectView, TokenView, UserView
from rota.server.auth.guard import PEOPLE, USERS
from rota.server.commands import project_commands, user_commands
from rota.server.queries import cluster_queries
from rota.server.routes.request_context import Call, caller_of, service_of
from rota.wire import api


@get("/caller", allows=USERS | {"node"})
async def name_caller(request: Call) -> api.Identity:
    """The user or node that the credential stands for."""
    caller = caller_of(request)
    sends_mail = bool(service_of(request.app.state).writer.settings.mail)
    return api.Identity(caller.node or caller.user, caller.is_admin, PROTOCOL, sends_mail)


@get("/users", allows=USERS)
async def list_users(state: State) -> list[UserView]:
    service = service_of(state)
    return cluster_queries.user_views(service.writer, service.auth)


@post("/users/{name:str}", status_code=200)
async def change_user(state: State, name: FromPath[str], data: JSONBody[api.ChangeUser]) -> UserView:
    service = service_of(state)
    revoked = await service.writer.commit(lambda now: user_commands.change(service, name, data))
    service.auth.disconnect(revoked, name if data.admin is False else None)
    return next(
        view for view in cluster_queries.user_views(service.writer, service.auth) if view.name == name
    )


@post("/tokens", status_code=200, allows=PEOPLE)
async def new_token(state: State, request: Call, data: JSONBody[api.NewToken]) -> api.Token:
    service = service_of(state)
    return await service.writer.commit(
        lambda now: user_commands.new_token(service, caller_of(request), data, now)
    )


@get("/users/{name:str}/tokens", allows=PEOPLE)
async def list_tokens(state: State, request: Call, name: FromPath[str]) -> list[TokenView]:
    return user_commands.tokens(service_of(state), caller_of(request), name)


@post("/users/{name:str}/revoke", status_code=200, allows=PEOPLE)
async def revoke(state: State, request: Call, name: FromPath[str], data: JSONBody[api.Revoke]) -> int:
    """Answers with the number of tokens."""
    service = service_of(state)
    revoked = await service.writer.commit(
        lambda now: user_commands.revoke(service, caller_of(request), name, data.tokens)
    )
    service.auth.disconnect(revoked)
    return len(revoked)


@get("/projects", allows=USERS)
async def list_projects(state: State) -> list[ProjectView]:
    return cluster_queries.project_views(service_of(state).writer)


@post("/projects/{name:str}", status_code=200)
async def change_project(state: State, name: FromPath[str], data: JSONBody[api.ChangeProject]) -> ProjectView:
    writer = service_of(state).writer
    key = project_name(name)
    await writer.commit(lambda now: project_commands.change(writer, key, data))
    project_commands.find(writer.cluster, key)
    return next(view for view in cluster_queries.project_views(writer) if view.name == key)


@delete("/projects/{name:str}", status_code=200)
async def remove_project(state: State, name: FromPath[str]) -> None:
    writer = service_of(state).writer
    await writer.commit(lambda now: project_commands.remove(writer, project_name(name)))


HANDLERS = [
    name_caller,
    list_users,
    change_user,
    new_token,
    list_tokens,
    revoke,
    list_projects,
    change_project,
    remove_project,
]
