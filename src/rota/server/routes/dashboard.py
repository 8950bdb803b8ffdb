"""The dashboard's files, and signing in and out. All else that it needs is the public API."""

from functools import cache, partial
from importlib.resources import files
from pathlib import PurePath

from litestar import Response, get, post
from litestar.datastructures import State
from litestar.params import FromPath, FromQuery, JSONBody

from rota.errors import DeniedError, NotFoundError
from rota.server.auth import browser_sign_in
from rota.server.auth.guard import PEOPLE
from rota.server.routes.request_context import Call, Connection, caller_of, service_of
from rota.wire import api

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
}


def cookie_name(connection: Connection) -> str:
    """With the port, because two clusters on one host share a browser's cookies."""
    port = connection.headers.get("host", "").rpartition(":")[2]
    return f"rota-{port}" if port.isascii() and port.isdigit() else "rota"


@cache
def _files() -> dict[str, bytes]:
    root = files("rota") / "web"
    found = (file for folder in (root, root / "pages", root / "vendor") for file in folder.iterdir())
    return {
        str(file).removeprefix(str(root)): file.read_bytes()
        for file in found
        if PurePath(file.name).suffix in _TYPES
    }


def _file(name: str) -> Response[bytes]:
    if name not in _files():
        raise NotFoundError("the dashboard has no such file")
    return Response(_files()[name], media_type=_TYPES[PurePath(name).suffix], headers=_HEADERS)


@get("/", anyone=True, include_in_schema=False)
async def index() -> Response[bytes]:
    return _file("/index.html")


@get("/static/{name:path}", anyone=True, include_in_schema=False)
async def static(name: FromPath[str]) -> Response[bytes]:
    return _file(name)


@get("/login", anyone=True, include_in_schema=False)
async def sign_in(state: State, request: Call, code: FromQuery[str] = "") -> Response[bytes]:
    service = service_of(state)
    try:
        browser_sign_in.find_link(service.writer, code)  # first, so that a stranger causes no commit
        secret = await service.writer.commit(
            partial(browser_sign_in.sign_in, service.writer, service.auth, code)
        )
    except DeniedError:
        return Response(_files()["/index.html"], media_type="text/html", headers=_HEADERS, status_code=403)
    response = Response(
        b"", status_code=303, headers=_HEADERS | {"location": "/", "cache-control": "no-store"}
    )
    secure = request.scope["scheme"] == "https"
    response.set_cookie(
        cookie_name(request),
        secret,
        browser_sign_in.SESSION_S,
        secure=secure,
        httponly=True,
        samesite="strict",
    )
    return response


@post(f"{api.PREFIX}/web/links", status_code=200, allows=PEOPLE)
async def new_link(state: State, request: Call, data: JSONBody[api.NewLink]) -> api.Link:
    """A link that signs one browser in as the caller."""
    service = service_of(state)
    port = await service.open_web_port() if data.local else None
    code = await service.writer.commit(
        partial(browser_sign_in.new_link, service.writer, service.auth, caller_of(request))
    )
    return api.Link(f"/login?code={code}", port)


@post(f"{api.PREFIX}/web/logout", status_code=200, allows=PEOPLE, browser=True)
async def sign_out(state: State, request: Call) -> None:
    """For a browser. It leaves a token as it is."""
    service = service_of(state)
    caller = caller_of(request)
    if caller.browser and (token := caller.token):
        await service.writer.commit(lambda now: service.writer.store.credentials.revoke(token))
        service.auth.disconnect({token})


HANDLERS = [index, static, sign_in, new_link, sign_out]
