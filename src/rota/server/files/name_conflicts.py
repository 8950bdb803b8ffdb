"""Finding files that tasks in copies wrote under one name, each unaware of the other's.

In place the second would have built on the first, or taken the next free name, or written over it. Nothing
says which, and a job that runs after them would compute on only one. Versions that are alike clash too, as the
same line or the same step of a count does, unless both are known to depend on no other.
"""

import asyncio
import hashlib
from functools import partial
from typing import NamedTuple

from rota.model.files.deliveries import Delivery
from rota.model.files.snapshots import Basis, Entry, Stamp
from rota.model.jobs.job import Job
from rota.server.files import layers
from rota.server.files.lineage import Source
from rota.server.writer import Writer

_CHUNK_BYTES = 1 << 20


class _Version(NamedTuple):
    maker: tuple[int, int]  # a job and its task
    entry: Entry


# By absolute path and by the version that it was made from, the first file that was.
_Made = dict[str, dict[Stamp | None, _Version]]


async def find(writer: Writer, job: Job, earlier: list[Source]) -> str | None:
    """Why the job should be held. All users can read that, so it names no file."""
    made: _Made = {}
    for source in earlier:
        if layers.has_rows_for(source.job, job) and await _has_clash(writer, source, made):
            return (
                f"a task of job {source.job.id} wrote a file without seeing another version of it, "
                "so the result may differ from a run in place; `rota show` names the file"
            )
        await asyncio.sleep(0)
    return None


async def _has_clash(writer: Writer, source: Source, made: _Made) -> bool:
    job = source.job
    files = writer.store.files
    directory = writer.store.payloads.spec(job.id).cwd
    ran_in_place = job.had_directory and not job.policy.constraints.frozen
    outcome = files.outcome(job.id)
    displaced = {path for path, _ in outcome.renamed}.union(outcome.identical)
    written_over = {path for path, _ in outcome.kept}
    for row in list(source.rows(writer)):
        # Nothing tells one worker's rows from another's.
        maker = job.id, -row.id if row.task is None else row.task
        for entry in row.entries:
            path = f"{directory}/{entry.path}"
            if not entry.is_file:
                made.pop(path, None)
            if not entry.is_file or row.state is Delivery.INTERNAL:
                continue
            # A task in place leaves no list of its files, and its version keeps the name.
            if entry.path in displaced and (entry.append or ran_in_place):
                return True
            # In place it would have built on that one, which may be an ignored file from an earlier run.
            if entry.path in written_over and entry.basis is Basis.FORMER:
                return True
            if not entry.size_bytes:
                continue
            first = made.setdefault(path, {}).setdefault(entry.was, _Version(maker, entry))
            if first.maker != maker and await _do_clash(writer, job.owner, first.entry, entry):
                return True
    return False


async def _do_clash(writer: Writer, owner: str, first: Entry, second: Entry) -> bool:
    bases = {first.basis, second.basis}
    is_repeat = partial(are_same, writer, owner, first, second)
    if first.append and second.append:
        if bases != {Basis.FORMER}:
            return False
        first_lines = first.append.maybe_header or [first.append.head]
        if not second.append.at and second.append.is_doubtful_after(first_lines):
            return True
        return await asyncio.to_thread(is_repeat)  # lines that may be added only if they are missing
    return bases != {Basis.NOTHING} or not await asyncio.to_thread(is_repeat)


def are_same(writer: Writer, owner: str, first: Entry, second: Entry) -> bool:
    def digest(entry: Entry) -> bytes:
        hashed = hashlib.sha256()
        for part in entry.content():
            with writer.store.blobs.path(owner, part.blob).open("rb") as blob:
                blob.seek(part.offset)
                for start in range(0, part.size_bytes, _CHUNK_BYTES):
                    hashed.update(blob.read(min(_CHUNK_BYTES, part.size_bytes - start)))
        return hashed.digest()

    if first.size_bytes != second.size_bytes:
        return False
    return first.content() == second.content() or digest(first) == digest(second)
