"""What every route takes from a request."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import IO, Annotated, Any

from litestar import Request
from litestar.connection import ASGIConnection
from litestar.datastructures import State
from litestar.params import FromQuery, Parameter
from litestar.response import Stream

from rota.model import input_limits
from rota.model.jobs.job import State as JobState
from rota.model.jobs.task_choice import TaskChoice
from rota.server.auth.guard import Caller
from rota.server.service import Service

Number = Annotated[int, Parameter(ge=0, le=input_limits.MAX_ID)]
OptionalNumber = Annotated[int | None, Parameter(ge=0, le=input_limits.MAX_ID)]
Limit = Annotated[int, Parameter(ge=1, le=5_000)]
Wait = Annotated[float, Parameter(ge=0, le=50, description="Seconds to wait for news before answering.")]
Waiter = Annotated[str, Parameter(max_length=40, description="From a task, its `ROTA_SLOT_NAME`.")]
Key = Annotated[
    str, Parameter(max_length=40, description="Any unique text. A repeat with it changes nothing.")
]
Moment = Annotated[float | None, Parameter(ge=0, le=1e12, description="Seconds since the epoch.")]
Numbers = Annotated[str | None, Parameter(description="Of tasks, like 1,5,9-12.")]
States = FromQuery[list[JobState] | None]
Groups = Annotated[list[str] | None, Parameter(description="The signatures of groups of failures.")]

Connection = ASGIConnection[Any, Any, Any, Any]
Call = Request[Any, Any, Any]


def service_of(state: State) -> Service:
    service: Service = state.service
    return service


def caller_of(connection: Connection) -> Caller:
    caller: Caller = connection.scope["auth"]
    return caller


def choice_of(tasks: str | None, states: list[JobState] | None, groups: list[str] | None) -> TaskChoice:
    return TaskChoice(tasks, tuple(states or ()), tuple(groups or ()))


def streamed(file: IO[bytes], media_type: str) -> Stream:
    """The whole of a file, which it closes."""

    async def blocks() -> AsyncIterator[bytes]:
        with file:
            file.seek(0)
            while block := file.read(1 << 20):
                yield block
                await asyncio.sleep(0)

    return Stream(blocks(), media_type=media_type, headers={"content-length": str(file.seek(0, os.SEEK_END))})
