"""Large values. With `job`, they are those of that job's owner."""

import asyncio
import contextlib
from collections.abc import Iterator

from litestar import get, post, put
from litestar.datastructures import State
from litestar.params import FromPath
from litestar.response import Stream

from rota.errors import NO_ROOM, PASSING, DiskFullError, NotFoundError, RefusedError, UnreachableError
from rota.model import input_limits
from rota.server.auth.guard import USERS
from rota.server.links import input_results
from rota.server.ops.disk_space import Disk
from rota.server.routes.request_context import Call, OptionalNumber, caller_of, service_of, streamed
from rota.store.blobs import Upload

_STRETCH_BYTES = 2 << 20
_FOR_NODES = USERS | {"node"}


@post("/blobs/{blob:str}/renew", status_code=200, allows=_FOR_NODES)
async def renew_blob(state: State, request: Call, blob: FromPath[str], job: OptionalNumber = None) -> bool:
    """Whether the server has this blob already. If so, it keeps it for at least a day more."""
    service = service_of(state)
    return service.writer.store.blobs.renew(service.auth.blob_owner(caller_of(request), job), blob)


@put("/blobs/{blob:str}", request_max_body_size=input_limits.MAX_BLOB_BYTES, allows=_FOR_NODES)
async def put_blob(state: State, request: Call, blob: FromPath[str], job: OptionalNumber = None) -> None:
    service = service_of(state)
    blobs = service.writer.store.blobs
    disk = service.writer.disk
    path = blobs.path(service.auth.blob_owner(caller_of(request), job), blob)
    size_bytes = request.content_length or 0
    try:
        disk.check_file(blobs.directory, size_bytes)
        with _naming_faults(disk), contextlib.closing(Upload(path)) as upload:
            await _receive(request, upload)
            await asyncio.to_thread(upload.commit)
    except DiskFullError:
        if job:
            service.disk_warning.file_waits(job, size_bytes)
        raise
    if job:
        service.disk_warning.file_came(job)


@contextlib.contextmanager
def _naming_faults(disk: Disk) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise disk.refusal from None
        if error.errno in PASSING:
            raise UnreachableError(f"the server cannot open a file just now: {error.strerror}") from None
        raise RefusedError(f"the server cannot use its file: {error.strerror}") from None


async def _receive(request: Call, upload: Upload) -> None:
    """A thread hashes and writes one stretch while the next arrives."""
    parts = list[bytes]()
    size_bytes = 0
    writing = asyncio.ensure_future(asyncio.sleep(0))
    try:
        async for data in request.stream():
            parts.append(data)
            size_bytes += len(data)
            if size_bytes >= _STRETCH_BYTES:
                await writing
                writing = asyncio.ensure_future(asyncio.to_thread(upload.write, parts))
                parts = []
                size_bytes = 0
    finally:
        await writing
    upload.write(parts)


@get("/blobs/{blob:str}", allows=_FOR_NODES)
async def get_blob(state: State, request: Call, blob: FromPath[str], job: OptionalNumber = None) -> Stream:
    service = service_of(state)
    if results := input_results.as_blob(service.writer, job, blob):
        service.auth.blob_owner(caller_of(request), job)
        return Stream(results, media_type="application/octet-stream")
    path = service.writer.store.blobs.path(service.auth.blob_owner(caller_of(request), job, blob), blob)
    if not path.exists():
        raise NotFoundError(f"the server has no file {blob}")
    with _naming_faults(service.writer.disk):
        return streamed(path.open("rb"), "application/octet-stream")


HANDLERS = [renew_blob, put_blob, get_blob]
