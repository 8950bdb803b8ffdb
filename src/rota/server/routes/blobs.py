"""Large values. With `job`, they are those of that job's owner."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial

from litestar import get, post, put
from litestar.datastructures import State
from litestar.params import FromPath, JSONBody
from litestar.response import Stream

from rota.errors import (
    NO_ROOM,
    PASSING,
    DiskFullError,
    NotFoundError,
    RefusedError,
    UnreachableError,
    UsageError,
)
from rota.model import input_limits
from rota.server.auth.guard import USERS
from rota.server.links import input_results
from rota.server.ops.disk_space import Disk
from rota.server.routes.request_context import Call, OptionalNumber, caller_of, service_of, streamed
from rota.store.blobs import Upload
from rota.wire.api import LinkBlobs

_STRETCH_BYTES = 2 << 20
_SYNC_BYTES = 8 << 20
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
    owner = service.auth.blob_owner(caller_of(request), job)
    size_bytes = request.content_length or 0
    try:
        disk.check_file(blobs.directory, size_bytes)
        with _naming_faults(disk), contextlib.closing(blobs.upload(owner, blob)) as upload:
            await _receive(request, upload)
            await asyncio.to_thread(upload.commit)
    except DiskFullError:
        if job:
            service.disk_warning.file_waits(job, size_bytes)
        raise
    if job:
        service.disk_warning.file_came(job)


@post("/blobs", status_code=200, allows=frozenset({"local"}))
async def link_blobs(
    state: State, request: Call, data: JSONBody[LinkBlobs], job: OptionalNumber = None
) -> list[str]:
    """For the agent beside the server: store its files without a copy. Gives those that the server now has."""
    service = service_of(state)
    blobs = service.writer.store.blobs
    disk = service.writer.disk
    owner = service.auth.blob_owner(caller_of(request), job)
    parts = data.directory.split("/")
    if parts[0] != "nodes" or ".." in parts or "\0" in data.directory:
        raise UsageError(f"{data.directory[:200]!r} is not a node's directory")
    input_limits.check_number("the number of blobs", len(data.blobs), 0, input_limits.MAX_LINKED_BLOBS)
    known = {blob for blob in data.blobs if blobs.renew(owner, blob)}
    sources = [service.home.path / data.directory / blob for blob in set(data.blobs) - known]
    if not sources:
        return list(known)
    disk.check_file(blobs.directory, 1)  # they take no more space, but must have left the database its own
    with _naming_faults(disk):
        return [*known, *await asyncio.to_thread(blobs.link, owner, sources)]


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
    """While one stretch arrives, threads write and hash the last, and sync those before."""
    run = partial(asyncio.get_running_loop().run_in_executor, None)
    parts = list[bytes]()
    size_bytes = 0
    unsynced_bytes = 0
    writing: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))
    hashing = syncing = writing
    try:
        async for data in request.stream():
            parts.append(data)
            size_bytes += len(data)
            if size_bytes < _STRETCH_BYTES:
                continue
            await hashing
            hashing = run(upload.hash, parts)
            await writing
            writing = run(upload.write, parts)
            if unsynced_bytes >= _SYNC_BYTES and syncing.done():
                await syncing  # a failure is told only once
                syncing = run(upload.sync)
                unsynced_bytes = 0
            unsynced_bytes += size_bytes
            parts = []
            size_bytes = 0
    finally:
        await asyncio.wait([writing, hashing, syncing])  # before the file is closed
        await asyncio.gather(writing, hashing, syncing)
    upload.write(parts)
    upload.hash(parts)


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


HANDLERS = [renew_blob, put_blob, link_blobs, get_blob]
