"""Large values. With `job`, they are those of that job's owner."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from litestar import get, post, put
from litestar.datastructures import State
from litestar.params import FromPath
from litestar.response import Stream

from rota.errors import NotFoundError, RefusedError
from rota.model import limits
from rota.server.auth import USERS
from rota.server.routes.requests import (
    Call,
    OptionalNumber,
    caller_of,
    service_of,
)
from rota.store.blobs import Upload

_FOR_NODES = USERS | {"node"}


@post("/blobs/{blob:str}/renew", status_code=200, allows=_FOR_NODES)
async def renew_blob(state: State, request: Call, blob: FromPath[str], job: OptionalNumber = None) -> bool:
    """Whether the server has this blob already. If so, it keeps it for at least a day more."""
    service = service_of(state)
    return service.writer.store.blobs.renew(service.auth.blob_owner(caller_of(request), job), blob)


@put("/blobs/{blob:str}", request_max_body_size=limits.MAX_BLOB_BYTES, allows=_FOR_NODES)
async def put_blob(state: State, request: Call, blob: FromPath[str], job: OptionalNumber = None) -> None:
    service = service_of(state)
    path = service.writer.store.blobs.path(service.auth.blob_owner(caller_of(request), job), blob)
    try:
        with contextlib.closing(Upload(path)) as upload:
            async for data in request.stream():
                upload.write(data)
            await asyncio.to_thread(upload.commit)
    except OSError as error:
        raise RefusedError(f"the server cannot store a file: {error.strerror}") from None


@get("/blobs/{blob:str}", allows=_FOR_NODES)
async def get_blob(state: State, request: Call, blob: FromPath[str], job: OptionalNumber = None) -> Stream:
    service = service_of(state)
    path = service.writer.store.blobs.path(service.auth.blob_owner(caller_of(request), job, blob), blob)
    if not path.exists():
        raise NotFoundError(f"the server has no file {blob}")
    headers = {"content-length": str(path.stat().st_size)}
    return Stream(_blocks(path), media_type="application/octet-stream", headers=headers)


async def _blocks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            yield block
            await asyncio.sleep(0)


HANDLERS = [renew_blob, put_blob, get_blob]
