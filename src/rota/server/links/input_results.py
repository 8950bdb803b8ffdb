"""The results that a batch's calls take as inputs, read from the store and passed on unread.

They travel in the order that runs the batch. If that would be large, it names a blob instead, which exists only as the
answer to a request for it: the server then holds a page of them at a time.
"""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from rota.core.state.live import LiveJob
from rota.inside import inputs
from rota.model.cluster.nodes import Slot
from rota.model.jobs.tasks import Blob, Phase, TaskId, Value, spans_of
from rota.server.writer import Writer

_MOST_INLINE_BYTES = 4 << 20
_PAGE_BYTES = 1 << 20


class ForBatch(NamedTuple):
    packed: Value
    blobs: tuple[str, ...]  # that the node needs for them
    has_chain: bool  # some inputs are calls of the batch itself


def for_batch(writer: Writer, job: LiveJob, slot: Slot, batch: int, span: range) -> ForBatch:
    wanted, has_chain = _wanted(writer, job, span)
    parts = []
    size_bytes = 0
    blobs = []
    for packed, blob in _packed(writer, job.record.owner, wanted):
        size_bytes += len(packed)
        if size_bytes <= _MOST_INLINE_BYTES:
            parts.append(packed)
        if blob:
            blobs.append(blob)
    if size_bytes <= _MOST_INLINE_BYTES:
        return ForBatch(b"".join(parts), tuple(blobs), has_chain)
    name = _name(slot, batch)
    return ForBatch(Blob(name), (name, *blobs), has_chain)


def as_blob(writer: Writer, job_id: int | None, name: str) -> AsyncIterator[bytes] | None:
    """None unless that name was given to a batch which is still on its slot."""
    job = writer.cluster.jobs.get(job_id or 0)
    if not job or not job.graph:
        return None
    for slot in job.busy.values():
        for batch, span in slot.batches.items():
            if _name(slot.record, batch) == name:
                wanted, _ = _wanted(writer, job, span)
                return _pages(_packed(writer, job.record.owner, wanted))
    return None


async def _pages(results: Iterator[tuple[bytes, str | None]]) -> AsyncIterator[bytes]:
    page = bytearray()
    for packed, _ in results:
        page += packed
        if len(page) >= _PAGE_BYTES:
            yield bytes(page)
            page.clear()
            await asyncio.sleep(0)
    yield bytes(page)


def _name(slot: Slot, batch: int) -> str:
    return hashlib.sha256(f"inputs {slot.id} {slot.opened_at} {batch}".encode()).hexdigest()


def _wanted(writer: Writer, job: LiveJob, span: range) -> tuple[dict[int, set[int]], bool]:
    """By job, the inputs that have succeeded, and whether there are others."""
    assert job.graph
    wanted = defaultdict[int, set[int]](set)
    has_chain = False
    for call in filter(None, map(job.graph.calls.get, span)):
        for each in call.inputs:
            maker = writer.cluster.jobs.get(each.job) if call.unmet else None
            if maker and maker.tasks[each.position].phase is not Phase.SUCCEEDED:
                has_chain = True
            else:
                wanted[each.job].add(each.position)
    return wanted, has_chain


def _packed(writer: Writer, owner: str, wanted: dict[int, set[int]]) -> Iterator[tuple[bytes, str | None]]:
    """Each with its blob, if it is large."""
    for task, value in values_of(writer, owner, wanted):
        if type(value) is bytes:
            yield inputs.pack(task.job, task.position, inputs.PICKLE, value), None
        elif isinstance(value, Blob):
            yield inputs.pack(task.job, task.position, inputs.BLOB, value.digest.encode()), value.digest
        else:
            yield inputs.pack(task.job, task.position, inputs.DELETED), None


def values_of(
    writer: Writer, owner: str, wanted: dict[int, set[int]]
) -> Iterator[tuple[TaskId, Value | None]]:
    """None is for a result that has been deleted."""
    store = writer.store
    for job, positions in wanted.items():
        page = dict[int, Value]()
        is_kept = job in writer.cluster.jobs or not store.records.expired(job)
        for span in spans_of(positions):
            for position in span:
                if is_kept and position not in page:
                    page = store.history.results(job, range(position, span.stop))
                value = page.get(position)
                is_gone = isinstance(value, Blob) and not store.blobs.sizes(owner, [value.digest])
                yield TaskId(job, position), None if is_gone else value
