"""Finding files that tasks in copies made under one name, each unaware of the other's.

In place the second would have appended to the first, or taken the next free name, or written over it. Nothing
says which, and a job that runs after them would compute on only one.
"""

import asyncio
import hashlib

from rota.model.deliveries import Delivery
from rota.model.files import Entry
from rota.model.jobs import Job
from rota.server.writer import Writer

_CHUNK_BYTES = 1 << 20


async def find(writer: Writer, job: Job, earlier: list[Job]) -> str | None:
    """Why the job should be held. All users can read that, so it names no file."""
    store = writer.store
    made: dict[str, tuple[tuple[int, int | None], Entry]] = {}  # by absolute path, with the task that made it
    for other in earlier:
        where = other.terms.where
        if other.owner != job.owner or where.snapshot_bytes is None:
            continue
        directory = store.payloads.work(other.id).cwd
        rows = [row for row in store.files.after(other.id) if row.state is not Delivery.INTERNAL]
        # A task in place leaves no list of its files, and its version keeps the name.
        beside = store.files.outcome(other.id).renamed if other.had_directory and not where.frozen else []
        has_met_one_in_place = {path for path, _ in beside}
        for row in rows:
            for entry in row.entries:
                path, maker = f"{directory}/{entry.path}", (other.id, row.task)
                if not entry.is_file:
                    made.pop(path, None)
                elif not entry.was and not entry.append:
                    first_maker, first = made.setdefault(path, (maker, entry))
                    is_another = first is not entry and (first_maker != maker or row.task is None)
                    if entry.path in has_met_one_in_place or (
                        is_another and not await asyncio.to_thread(_are_same, writer, job.owner, first, entry)
                    ):
                        return (
                            f"a task of job {other.id} and another each made their own file of one name, and it "
                            "would read only one; `rota show` of it lists them"
                        )
        await asyncio.sleep(0)
    return None


def _are_same(writer: Writer, owner: str, first: Entry, second: Entry) -> bool:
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
