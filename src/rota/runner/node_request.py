"""The process that carries out one node request, as its owner. A dead mount then holds up nothing but this."""

import encodings.idna  # noqa: F401 - sockets load it late, when the account may be unable to read it
import os
import stat
import sys
import tempfile
from functools import partial
from pathlib import Path

import msgspec

from rota.errors import RotaError
from rota.host.files import archives, evidence, exclusions, gathering
from rota.host.home import Home
from rota.model.files.snapshots import LEFT_OUT, REMOVED, Entry, Snapshot, overlay, parents
from rota.net import http
from rota.net.file_download import FileDownloader
from rota.runner.limits import privileges
from rota.wire.addresses import Address
from rota.wire.node_requests import Deliver, Gather, Look, NodeRequestDone, NodeRequestOrders, Preview


def main() -> None:
    orders = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=NodeRequestOrders)
    if isinstance(orders.node_request.task, Preview):  # now, since the account may be unable to read it
        import rota.runner.files.previews  # noqa: F401
    if orders.account:
        privileges.drop(*orders.account)
    os.environ["HOME"] = orders.user_home
    try:
        done = _carry_out(orders)
    except (RotaError, OSError) as error:
        done = NodeRequestDone(
            orders.node_request.id, error.message if isinstance(error, RotaError) else str(error)
        )
    sys.stdout.buffer.write(msgspec.msgpack.encode(done))


def _carry_out(orders: NodeRequestOrders) -> NodeRequestDone:
    key = orders.node_request.id
    match orders.node_request.task:
        case Look(directories):
            return NodeRequestDone(key, reaches=[evidence.reach(*asked) for asked in directories])
        case Deliver(job):
            FileDownloader(_address(orders), job).deliver()
            return NodeRequestDone(key)
        case Gather() as task:
            return NodeRequestDone(key, gathered=_gather(_address(orders), task))
        case Preview() as task:
            from rota.runner.files import previews

            assert orders.spool
            upload = partial(_upload, _address(orders), task)
            return NodeRequestDone(key, previews=previews.send(task, orders.spool, upload))


def _address(orders: NodeRequestOrders) -> Address:
    if orders.home is None:
        return orders.address
    home = Home(Path(orders.home))
    return home.as_guest() or home.address


def _upload(address: Address, task: Preview, data: bytes) -> None:
    path = f"/jobs/{task.job}/files/transfers/{task.transfer}/content"
    with http.exchange(address, "POST", path, body=[data]) as reply:
        reply.read()


def _gather(address: Address, task: Gather) -> Snapshot:
    os.listdir(task.directory)  # if it cannot be read, that must not pass for nothing having changed
    with http.exchange(address, "GET", f"/blobs/{task.manifest}", {"job": task.job}) as reply:
        submitted = {entry.path: entry for entry in archives.decode_manifest(reply.read())}
    is_live = task.changes is not None  # calls are at work there, and their copies follow its data
    known = {entry.path: entry for entry in overlay(submitted.values(), task.changes or ())}
    appended = set(task.appended)

    def is_frozen_code(path: str) -> bool:
        return task.is_frozen and path in submitted and path.lower().endswith(exclusions.CODE)

    def is_wanted(path: str, status: os.stat_result) -> bool:
        if path in known and _is_unchanged(known[path], status):
            return False
        if is_live and exclusions.is_database_index(f"{task.directory}/{path}"):
            return False
        is_timely = path in appended or gathering.changed_within(status, task.since, task.until)
        if any(known[at].is_left_out for at in (path, *parents(path)) if at in known):
            return is_timely and not task.as_links  # or it is linked in already
        if task.only_left_out or is_frozen_code(path):
            return False
        # Nothing says who has changed a file, and a frozen job must not get its owner's edits.
        return not task.is_frozen or is_timely or is_live

    found = list(gathering.find(task.directory, is_wanted))
    gone = []
    if is_live or not (task.is_frozen or task.only_left_out):
        copied = (path for path in known if path.partition("/")[0] not in (archives.MODULES, *task.sent))
        missing = (path for path in copied if not os.path.lexists(f"{task.directory}/{path}"))
        gone = [Entry(path, REMOVED) for path in missing if not is_frozen_code(path)]
    with tempfile.TemporaryDirectory(prefix="rota-") as temporary:
        packer = archives.Packer(Path(temporary), large="copy" if is_live else "stay")
        if task.as_links:
            paths = {entry.path for entry, _ in found}
            entries = [Entry(path, LEFT_OUT) for path in sorted(paths) if paths.isdisjoint(parents(path))]
        else:
            entries = gathering.pack(found, packer)
        manifest = packer.store(archives.encode_manifest([*entries, *gone]))
        for blob, path in packer.blobs.items():
            with path.open("rb") as file:
                http.put_blob(address, blob, file, task.job)
    return Snapshot(manifest, tuple(packer.blobs), sum(entry.size_bytes for entry in entries))


def _is_unchanged(former: Entry, status: os.stat_result) -> bool:
    if stat.S_ISDIR(status.st_mode):
        return former.is_directory
    has_same_mode = former.mode == stat.S_IFMT(status.st_mode) | status.st_mode & 0o777
    return has_same_mode and former.stamp == archives.stamp_of(status)
