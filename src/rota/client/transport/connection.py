"""Requests to a cluster that may need starting, or may be restarting. Every request is safe to repeat."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import IO, Any, TypeVar

from rota.client.notices import tell
from rota.client.transport import personal_cluster
from rota.client.transport.node_login import NodeLogin
from rota.errors import NotFoundError, RefusedError, UnreachableError
from rota.host import locks, personal_server, time_scale
from rota.host.home import Home
from rota.model.jobs.environment import SLOT_MARKER
from rota.model.jobs.tasks import DIGEST
from rota.model.version import PROTOCOL, describe
from rota.net import http, silence
from rota.net.connecting import WrongServerError
from rota.wire.addresses import Address
from rota.wire.api import Down, Identity, Named, WentDown

T = TypeVar("T")
Cluster = Home | Address | NodeLogin
_PATIENCE_S = 10  # of a request that someone has just made
_LEAVING_S = 1
_RESUMING_PATIENCE_S = 600  # of one that goes on waiting for a job
_SUBMITTING = ("/jobs", "/jobs/check", "/jobs/variants")


class Connection:
    def __init__(
        self,
        cluster: Cluster,
        private: personal_cluster.Private | None = None,
        *,
        unasked: bool = False,
    ) -> None:
        self.home = cluster if isinstance(cluster, Home) else None
        self.node_login = cluster if isinstance(cluster, NodeLogin) else None
        self.private = private
        self._cluster = cluster
        self._unasked = unasked
        self._has_looked = False  # for a personal server to replace
        self._takes_jobs = False

    def in_background(self) -> "Connection":
        """For requests that nobody has just made, which must not undo `rota down`."""
        return Connection(self._cluster, self.private, unasked=True)

    @property
    def address(self) -> Address:
        return self._cluster if isinstance(self._cluster, Address) else self._cluster.address

    @property
    def _last_address(self) -> Address:
        return self.node_login.last_address if self.node_login else self.address

    @cached_property
    def cluster_id(self) -> str | None:
        """The same for any two connections to one cluster, if they were made in the same way."""
        return os.path.realpath(self.home.path) if self.home else self.address.pin

    def request(
        self,
        method: str,
        path: str,
        reply: type[T],
        query: Mapping[str, Any] | None = None,
        body: object = None,
        *,
        resuming: bool = False,
    ) -> T:
        return self.persist(lambda: self.request_once(method, path, reply, query, body), resuming=resuming)

    def request_once(
        self,
        method: str,
        path: str,
        reply: type[T],
        query: Mapping[str, Any] | None = None,
        body: object = None,
        timeout_s: float = http.TIMEOUT_S,
    ) -> T:
        if method == "POST" and path in _SUBMITTING and not self._takes_jobs:
            self._check_takes_jobs()
        try:
            return http.request(self.address, method, path, reply, query, body, timeout_s)
        except NotFoundError as error:
            if (
                self.home
                and path.startswith("/jobs/")
                and (elsewhere := personal_cluster.jobs_elsewhere(self.home))
            ):
                raise NotFoundError(error.message, "; ".join(filter(None, [error.hint, elsewhere]))) from None
            raise

    def listing(
        self,
        path: str,
        reply: type[list[T]],
        query_after: Callable[[T | None], Mapping[str, Any]],
        limit: int | None = None,
        page_size: int = 1_000,
    ) -> list[T]:
        """Page by page. `query_after` gets the last item so far."""
        found: list[T] = []
        while (wanted := page_size if limit is None else min(page_size, limit - len(found))) > 0:
            query = {**query_after(found[-1] if found else None), "limit": wanted}
            found += (page := self.request("GET", path, reply, query))
            if len(page) < wanted:
                break
        return found

    def check_is_current(self) -> None:
        """An older server would pass over a choice of tasks, and act on the whole job."""
        protocol = self.request("GET", "/caller", Identity).protocol
        if protocol < PROTOCOL:
            raise RefusedError(
                f"the server is {describe(protocol)}, and cannot choose among a job's tasks",
                "have it upgraded and restarted, which stops no task; or name the tasks one by one",
            )

    def whoami(self) -> str:
        return self.request("GET", "/caller", Named).name

    @cached_property
    def _user(self) -> str:
        return http.request(self.address, "GET", "/caller", Named).name  # which starts no server

    def put_blob(
        self, blob: str, body: http.Content, job: int | None = None, *, resuming: bool = False
    ) -> None:
        """With `job`, a blob is that of the job's owner, as an admin needs."""
        self.persist(lambda: http.put_blob(self.address, blob, body, job), resuming=resuming)

    def open_blob(self, job: int, blob: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        if self.home and DIGEST.fullmatch(blob):
            with contextlib.suppress(OSError):  # it may be another owner's, or the home another account's
                return (self.home.blobs / self._user / blob).open("rb")
        return http.exchange(self.address, "GET", f"/blobs/{blob}", {"job": job})

    def get_blob(self, job: int, blob: str) -> bytes:
        def get() -> bytes:
            with self.open_blob(job, blob) as response:
                return response.read()

        return self.persist(get, resuming=True)

    @silence.reported_to(tell)
    def persist(self, action: Callable[[], T], *, resuming: bool) -> T:
        """Repeat the action until a server answers, and start one where that is this client's to do."""
        if self.home and not self._has_looked and SLOT_MARKER not in os.environ:
            if locks.should_be_replaced(self.home.server_lock):
                personal_cluster.start(self.home, self.private)
            self._has_looked = True
        first_failure = None
        while True:
            try:
                return action()
            except UnreachableError as error:
                first_failure = first_failure or time.monotonic()
                waited_s = time.monotonic() - first_failure
                if isinstance(error, WrongServerError):
                    raise
                is_late = waited_s > (_RESUMING_PATIENCE_S if resuming else time_scale.deadline(_PATIENCE_S))
                if is_late and not (self.home and locks.is_starting(self.home.server_lock)):
                    hint = "start `rota server` again, or run `rota down` to go back to a personal cluster"
                    silence.give_up(self._last_address)
                    raise UnreachableError(error.message, hint if self.home else error.hint) from None
                if waited_s >= silence.PATIENCE_S:
                    address = self._last_address
                    silence.report(address, error.message.replace(f" at {address}", ""))
            if self.home and self._should_start(self.home, resuming or self._unasked):
                personal_cluster.start(self.home, self.private)
            else:
                time.sleep(min(0.01 + waited_s / 5, 1))

    def go_down(self, *, cancel: bool, machines: bool = False) -> WentDown | None:
        """Stop the cluster, and wait until its daemons are gone. None means that no server was running."""
        if not self.home:
            raise RefusedError(
                "a shared cluster is stopped on its own machine, by the account that runs it",
                "`rota login --forget` leaves it" if not self.node_login and self.address.secret else None,
            )
        lock = self.home.server_lock
        result = None
        holder = locks.last_holder(lock)
        # Only a server can cancel what a stopped or crashed one left running.
        if machines and holder and not (locks.is_held(lock) or holder.personal or holder.ended):
            raise RefusedError(
                "the server has crashed, and only it can destroy the machines", "start `rota server` first"
            )
        needs_server = (cancel or machines) and holder and (holder.personal or holder.ended)
        if holder and holder.ended != "down" and not needs_server:
            with personal_server.turn(self.home):  # or its agent might be starting it again just now
                if not locks.is_held(lock):
                    locks.acquire(lock, "another server", personal=True).release("down")
        if needs_server or locks.is_held(lock):
            result = self.request("POST", "/down", WentDown, body=Down(cancel, machines))
            locks.wait_until_free(lock)
        for agent_lock in self.home.agent_locks():
            # The server has told those that were connected, and they close their runners first.
            if not (result and locks.becomes_free(agent_lock, _LEAVING_S)):
                locks.ask_to_exit(agent_lock)
            locks.wait_until_free(agent_lock)
        return result

    def _check_takes_jobs(self) -> None:
        """An older server would drop the parts of a job that it does not know, and run something else."""
        holder = self.home and locks.last_holder(self.home.server_lock)
        if not holder or holder.protocol < PROTOCOL:
            protocol = self.request_once("GET", "/caller", Identity).protocol
            if protocol < PROTOCOL:
                raise RefusedError(
                    f"the server is {describe(protocol)}, and cannot take jobs from {describe(PROTOCOL)}",
                    "any rota command outside a task upgrades it"
                    if holder and holder.personal
                    else "have it upgraded and restarted, which stops no task; or install its version here",
                )
        if self.home and holder and holder.personal and not self.private:
            if not locks.is_held(self.home.server_lock):
                raise UnreachableError(f"no server answers at {self.address}")  # its successor counts
            personal_cluster.check_fit_for_jobs(self.home, holder)
        self._takes_jobs = True

    def _should_start(self, home: Home, resuming: bool) -> bool:
        lock = home.server_lock
        locks.refuse_other_host(lock, "another server")
        if locks.is_held(lock):
            return False
        holder = locks.last_holder(lock)
        if resuming and (holder is None or holder.ended == "down"):
            raise UnreachableError(
                "the cluster was stopped", "any rota command starts it again, with its jobs"
            )
        if self.private:
            return True
        if SLOT_MARKER in os.environ:
            if holder is None:
                raise UnreachableError(f"no cluster runs in {home.path}, and none is started inside a task")
            return False
        if holder and not holder.personal and (resuming or not holder.ended):
            return False  # whoever ran `rota server` is about to run it again
        personal_cluster.refuse_shared_site()
        return True
