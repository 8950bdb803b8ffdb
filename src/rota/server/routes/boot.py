"""What a cloud's machine fetches before it joins, each part as a .tar.gz. See `rota.pools.cloud.booting`."""

import io
import re
import stat
import tarfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from litestar import delete, get
from litestar.datastructures import State
from litestar.params import FromPath, FromQuery
from litestar.response import Stream

from rota.core.inputs.autoscaler import StopMachine
from rota.core.state.clock import Now
from rota.errors import DeniedError, NotFoundError, RefusedError, UsageError
from rota.model.cluster.pools import Machine, PoolSpec, Stage
from rota.model.files.sites import Site
from rota.model.units import format_size
from rota.pools import kinds
from rota.pools.threads import in_thread
from rota.server.auth.guard import Caller
from rota.server.routes.request_context import Call, caller_of, service_of, streamed
from rota.server.service import Service

_JOINING = frozenset({"join"})
_OF_THE_AGENT = ("python", "library", "uv")
_MOST_FILE_BYTES = 64 << 20  # of a pool, which are packed in memory so that no key is copied to a disk
_gathering = threading.Lock()


@get("/boot/{name:str}", allows=_JOINING)
async def get_boot_part(
    state: State, request: Call, name: FromPath[str], arch: FromQuery[str] = "", glibc: FromQuery[str] = ""
) -> Stream:
    """`arch` is as `uname -m` prints it, and a machine without `glibc` has musl."""
    service = service_of(state)
    spec, machine = _booting(service, caller_of(request))
    assert spec.cloud
    if name != "files" and (spec.cloud.demand or name not in _OF_THE_AGENT):
        raise NotFoundError(f"this machine needs no {name[:40]!r}")
    if not re.fullmatch(r"\w{1,20} (\d{1,3}\.\d{1,3}(\.\d{1,9})?)?", f"{arch} {glibc}", re.ASCII):
        raise UsageError("the platform must be given like arch=x86_64&glibc=2.36")

    def pack() -> IO[bytes]:
        return _pack(kinds.options_of(spec).files) if name == "files" else _supply(name, arch, glibc)

    try:
        archive = await in_thread(pack)
    except (RefusedError, OSError) as error:
        failure = f"the server cannot send {machine.name} its {name}: {error}"

        def stop(now: Now) -> None:
            pool = service.writer.cluster.pools.get(spec.name)
            if pool and machine.id in pool.machines:
                service.writer.apply(StopMachine(spec.name, machine.id, failure))

        await service.writer.commit(stop)
        raise RefusedError(failure) from None
    return streamed(archive, "application/gzip")


@delete("/boot", allows=_JOINING)
async def end_boot(state: State, request: Call) -> None:
    """A machine that will run no agent gives up its credential."""
    service = service_of(state)
    caller = caller_of(request)
    _booting(service, caller)
    await service.writer.commit(lambda _: service.writer.store.credentials.revoke(caller.token or ""))


def _booting(service: Service, caller: Caller) -> tuple[PoolSpec, Machine]:
    pool = service.writer.cluster.pools.get(caller.grant.pool or "")
    machine = pool.machines.get(caller.grant.machine or 0) if pool and pool.record.spec.cloud else None
    if not pool or not machine or machine.stage is Stage.STOPPING:
        raise DeniedError("this is only for a cloud's machine that is starting")
    return pool.record.spec, machine


def _supply(name: str, arch: str, glibc: str) -> IO[bytes]:
    from rota.ssh import dependencies, probing

    version = tuple(map(int, glibc.split(".")[:2])) if glibc else ()
    facts = probing.Facts("", 0, 0, 0, "Linux", arch, Site(unknown=True), "gnu" if glibc else "musl", version)
    with _gathering:  # so that the first machine's thread does the work, and the rest find it done
        if name == "python":
            bundle = dependencies.interpreter(facts)[0]
        else:
            bundle = dependencies.uv(facts) if name == "uv" else dependencies.library(facts)
    return bundle.archive().open("rb")


def _pack(files: Mapping[str, str]) -> IO[bytes]:
    """Without directories, whose modes would replace those of the machine's own."""
    archive = io.BytesIO()
    left_bytes = _MOST_FILE_BYTES
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as tar:
        for top, given in files.items():
            for target, source, mode in _walk(PurePosixPath(top), Path(given).expanduser(), 0o777):
                with source.open("rb") as file:
                    content = file.read(left_bytes + 1)
                left_bytes -= len(content)
                if left_bytes < 0:
                    raise RefusedError(f"with {source} they are over {format_size(_MOST_FILE_BYTES)}")
                member = tarfile.TarInfo(str(target).lstrip("/"))
                member.size = len(content)
                member.mode = mode
                member.mtime = int(source.stat().st_mtime)
                tar.addfile(member, io.BytesIO(content))
    return archive


def _walk(target: PurePosixPath, source: Path, mask: int) -> Iterator[tuple[PurePosixPath, Path, int]]:
    """Links are followed. A file that only its directory kept private gets a private mode."""
    mode = source.stat().st_mode
    if stat.S_ISREG(mode):
        yield target, source, mode & mask
    elif stat.S_ISDIR(mode):
        if not mode & stat.S_IXGRP:
            mask &= ~stat.S_IRWXG
        if not mode & stat.S_IXOTH:
            mask &= ~stat.S_IRWXO
        for path in sorted(source.iterdir()):
            yield from _walk(target / path.name, path, mask)
    else:
        raise RefusedError(f"{source} is neither a file nor a directory")


HANDLERS = [get_boot_part, end_boot]
