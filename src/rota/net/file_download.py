"""Carrying files from the server to a directory. A client does this, or a node that has the directory.

Whoever lands files in a submit directory holds its lease, takes the jobs oldest first or in its turns, and sends a
receipt for each page. Without the receipt the page comes again, which changes nothing.
"""

import contextlib
import heapq
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import IO, Any, TypeVar

from rota.errors import DamagedError, RefusedError, RotaError
from rota.host.files import landing
from rota.model import os_errors
from rota.model.files.deliveries import Fetched
from rota.net import http
from rota.wire import api
from rota.wire.addresses import Address

T = TypeVar("T")
_RENEW_S, _ASK_AGAIN_S = 3, 0.1


class FileDownloader:
    def __init__(self, address: Address, job: int) -> None:
        self._address, self._job = address, job

    def destination(self) -> api.Lease:
        """Where the job's files belong. This takes no lease."""
        return self._ask_lease("", release=True)

    def deliver(self) -> Fetched:
        """Land what waits for the job's directory, of whichever job. Says what became of this job's."""
        with self.leased() as lease:
            return self._land_in_turn(lease, _stretches(lease))

    def fetch(self, task: int | None, *, overwrite: bool) -> Fetched:
        """Land all of the job's files in its directory, also those that have been there before."""
        with self.leased() as lease:
            stretches = _stretches(lease)
            own = [index for index, (job, _) in enumerate(stretches) if job == self._job]
            self._land_in_turn(lease, stretches[: max(own, default=0)])
            taken_at = dict(lease.jobs)[self._job]
            return self._land(self._job, lease.directory, {"task": task}, taken_at, overwrite=overwrite)

    def fetch_to(self, directory: str, task: int | None, *, overwrite: bool, is_owner: bool) -> Fetched:
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError as error:
            why = os_errors.explain(error) if os_errors.is_of_disk(error) else error.strerror
            raise RefusedError(f"cannot write to {directory}: {why}", landing.MAKE_ROOM) from None
        return self._land(self._job, directory, {"task": task}, None, overwrite=overwrite, is_owner=is_owner)

    def _land_in_turn(self, lease: api.Lease, stretches: list[tuple[int, int | None]]) -> Fetched:
        own = Fetched()
        taken_at = dict(lease.jobs)
        for job, last_row in stretches:
            outcome = self._land_pending(job, lease.directory, taken_at[job], last_row)
            if job == self._job:
                own.add(outcome)
        return own

    def _land_pending(self, job: int, directory: str, taken_at: float, last_row: int | None) -> Fetched:
        try:
            return self._land(job, directory, {"pending": True, "last_row": last_row}, taken_at)
        except DamagedError:
            if job == self._job:
                raise
            return Fetched()
        except RefusedError as error:
            if job == self._job:
                raise
            way_out = f"`rota fetch {job} --to DIR` and then `rota rm {job}` move them out of the way"
            raise RefusedError(f"those of job {job} come first: {error.message}; {way_out}") from None

    def _land(
        self,
        job: int,
        directory: str,
        query: Mapping[str, Any],
        taken_at: float | None,
        *,
        overwrite: bool = False,
        is_owner: bool = True,
    ) -> Fetched:
        def open_blob(blob: str) -> AbstractContextManager[IO[bytes]]:
            return http.exchange(self._address, "GET", f"/blobs/{blob}", {"job": job})

        if not os.path.isdir(directory):
            raise RefusedError(
                f"job {job} was submitted from {directory}, which is not here", "give --to DIR"
            )
        total, lost, is_home = Fetched(), set[str](), taken_at is not None
        target = landing.Target(directory, open_blob, taken_at=taken_at, overwrite=overwrite)
        cursor: int | None = 0
        with contextlib.closing(target):
            while cursor is not None:
                page = self._ask("GET", f"/jobs/{job}/files", api.FilePage, {**query, "cursor": cursor})
                if is_home:
                    target.landed = dict(page.landed)
                    if marks := target.prepare(entry for _, entries in page.files for entry in entries):
                        self._ask("POST", f"/jobs/{job}/files/receipt", bool, body=api.Receipt({}, marks))
                        page.landed.update(marks)
                repeats = set(page.repeats if is_home else page.rows)
                receipt = api.Receipt({}, elsewhere=not is_home)
                for row, (task, entries) in zip(page.rows, page.files, strict=True):
                    label = str(job) if task is None else f"{job}.{task}"
                    receipt.rows[row] = target.land(entries, label, row, is_repeat=row in repeats)
                    total.add(receipt.rows[row])
                if is_home:
                    receipt.landed.update(
                        (p, new) for p, new in target.landed.items() if new != page.landed.get(p)
                    )
                if is_owner and page.rows:
                    self._ask("POST", f"/jobs/{job}/files/receipt", bool, body=receipt)
                cursor = page.cursor
                lost.update(page.lost)
        total.skipped.extend(f"files that calls wrote: {why}" for why in sorted(lost))
        return total

    @contextlib.contextmanager
    def leased(self) -> Iterator[api.Lease]:
        def renew() -> None:
            while not done.wait(_RENEW_S):
                with contextlib.suppress(RotaError, OSError):
                    self._ask_lease(name)

        name = os.urandom(8).hex()
        while not (lease := self._ask_lease(name)).granted:
            time.sleep(_ASK_AGAIN_S)
        done = threading.Event()
        threading.Thread(target=renew, daemon=True).start()
        try:
            yield lease
        finally:
            done.set()
            with contextlib.suppress(RotaError, OSError):
                self._ask_lease(name, release=True)

    def _ask_lease(self, name: str, *, release: bool = False) -> api.Lease:
        asked = api.AskLease(name, release)
        return self._ask("POST", f"/jobs/{self._job}/files/lease", api.Lease, body=asked)

    def _ask(
        self,
        method: str,
        path: str,
        reply: type[T],
        query: Mapping[str, Any] | None = None,
        body: object = None,
    ) -> T:
        return http.request(self._address, method, path, reply, query, body)


def _stretches(lease: api.Lease) -> list[tuple[int, int | None]]:
    """Each job with the last of its rows to land, or with None for all."""
    whole = dict(lease.jobs).keys() - dict(lease.turns).keys()
    others = [(job, None) for job in sorted(whole)]
    return list(heapq.merge(others, lease.turns, key=itemgetter(0)))
