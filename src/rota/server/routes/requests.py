"""What every route takes from a request."""

from typing import Annotated, Any

from litestar import Request
from litestar.connection import ASGIConnection
from litestar.datastructures import State
from litestar.params import Parameter

from rota.model import limits
from rota.server.auth import Caller
from rota.server.service import Service

Number = Annotated[int, Parameter(ge=0, le=limits.MAX_ID)]
OptionalNumber = Annotated[int | None, Parameter(ge=0, le=limits.MAX_ID)]
Wait = Annotated[float, Parameter(ge=0, le=50, description="Seconds to wait for news before answering.")]
Moment = Annotated[float | None, Parameter(ge=0, le=1e12, description="Seconds since the epoch.")]
Connection = ASGIConnection[Any, Any, Any, Any]
Call = Request[Any, Any, Any]


def service_of(state: State) -> Service:
    service: Service = state.service
    return service


def caller_of(connection: Connection) -> Caller:
    caller: Caller = connection.scope["auth"]
    return caller
