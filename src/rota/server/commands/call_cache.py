"""Answering calls from the cache.

In a job with a cache, each call stays blocked until it has been looked up here, which is once its inputs have
succeeded. Its key is the client's digest of the call together with the bytes of those inputs. A hit is another call
of the same owner with that key, which has succeeded and whose result is still kept. The new call gets that result as
its own.
"""

import asyncio
import hashlib
import logging
from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path

from rota.core.inputs.jobs import CacheAnswered, Hit, TakeLookups
from rota.core.state.clock import Now
from rota.errors import DamagedError
from rota.inside.inputs import without_salt
from rota.model.jobs.tasks import Blob, Cause, TaskId, Value
from rota.server.links import input_results
from rota.server.writer import Writer
from rota.store.outcomes.results import Outcome

log = logging.getLogger(__name__)

_AT_ONCE = 128  # each hit copies a result of up to 256K
_BLOCK_BYTES = 1 << 20


async def run(writer: Writer) -> None:
    while True:
        writer.has_lookups.clear()
        lookups = writer.apply(TakeLookups(_AT_ONCE))
        if not lookups:
            await writer.has_lookups.wait()
            continue
        keys: dict[TaskId, bytes | None] = dict.fromkeys(lookups)
        try:
            keys |= await _keys(writer, lookups)
        except Exception:
            log.exception("cannot look calls up in the cache, so they run")
        try:
            await writer.commit(partial(_answer, writer, keys))
        except Exception:  # the core has been read again, and asks again
            await asyncio.sleep(1)


async def _keys(writer: Writer, lookups: dict[TaskId, tuple[TaskId, ...]]) -> dict[TaskId, bytes]:
    keys = {}
    digests: dict[TaskId, bytes | None] = {}
    for task, inputs in lookups.items():
        job = writer.cluster.jobs.get(task.job)
        call = writer.store.cache.call(task)
        if not job or not call:
            continue
        wanted = defaultdict[int, set[int]](set)
        for each in set(inputs).difference(digests):
            wanted[each.job].add(each.position)
        for each, value in input_results.values_of(writer, job.record.owner, wanted):
            digests[each] = None if value is None else await _digest(writer, job.record.owner, value)
        if all(parts := [digests[each] or b"" for each in inputs]):
            keys[task] = hashlib.sha256(hashlib.sha256(call).digest() + b"".join(parts)).digest()
    return keys


async def _digest(writer: Writer, owner: str, value: Value) -> bytes:
    if isinstance(value, Blob):
        return await asyncio.to_thread(_digest_of_blob, writer.store.blobs.path(owner, value.digest))
    return hashlib.sha256(without_salt(value)).digest()


@lru_cache(maxsize=10_000)
def _digest_of_blob(path: Path) -> bytes:
    with path.open("rb") as file:
        digest = hashlib.sha256(without_salt(file.read(_BLOCK_BYTES)))
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.digest()


def _answer(writer: Writer, keys: dict[TaskId, bytes | None], now: Now) -> None:
    earlier = _EarlierResults(writer)
    answers = defaultdict[int, dict[int, Hit | None]](dict)
    for task, key in keys.items():
        if not (job := writer.cluster.jobs.get(task.job)):
            continue
        hit = None
        if key and writer.store.cache.call(task):  # which a retry with new code has deleted
            owner = job.record.owner
            found = (earlier.of(owner, other) for other in writer.store.cache.with_key(owner, key))
            hit = next(filter(None, found), None)
            writer.store.cache.set_key(task, key)
        if hit and isinstance(hit.value, Blob):
            writer.store.payloads.keep_blobs(task.job, [hit.value.digest])
        answers[task.job][task.position] = hit
    for job_id, hits in answers.items():
        writer.apply(CacheAnswered(job_id, hits))


class _EarlierResults:
    """A sweep that runs again asks for neighbours, which are stored together."""

    def __init__(self, writer: Writer) -> None:
        self._store = writer.store
        self._job = 0
        self._span = range(0)
        self._outcomes: dict[int, Outcome] = {}
        self._values: dict[int, Value] = {}

    def of(self, owner: str, task: TaskId) -> Hit | None:
        job, position = task.job, task.position
        try:
            if job != self._job or position not in self._span:
                self._span = range(position, position + _AT_ONCE)
                self._outcomes = self._store.results.of_span(job, self._span)
                self._values = {}
                self._job = job
            outcome = self._outcomes.get(position)
            if not outcome or outcome.ending.cause is not Cause.SUCCESS:
                return None
            if position not in self._values:
                self._values = self._store.history.results(job, range(position, self._span.stop))
        except DamagedError:
            return None
        value = self._values.get(position)
        if value is None or (isinstance(value, Blob) and not self._store.blobs.sizes(owner, [value.digest])):
            return None
        return Hit(value, outcome.reported)
