"""What a script's directives may need to know of the cluster. Each fact is asked for once, and only if needed."""

from collections.abc import Callable
from functools import cached_property

from rota.client.transport.connection import Connection
from rota.errors import NotFoundError, RefusedError, RotaError, UnreachableError, UsageError
from rota.model.jobs.job import JobPolicy
from rota.model.views import PoolView, QueueView
from rota.wire.api import Named

_PATIENCE_S = 5


def can_ask(connection: Connection) -> bool:
    """Without starting a cluster."""
    try:
        connection.request_once("GET", "/caller", Named, timeout_s=_PATIENCE_S)
    except UnreachableError:
        return False
    return True


class Lookups:
    def __init__(self, connect: Callable[[], Connection] | None = None, *, dry_run: bool = False) -> None:
        """A dry run starts no cluster. Where it finds none, the queues and the resources are None."""
        self._connect = connect
        self._dry_run = dry_run

    @cached_property
    def _connection(self) -> Connection | None:
        connection = self._connect() if self._connect else None
        return None if connection and self._dry_run and not can_ask(connection) else connection

    @cached_property
    def pools(self) -> list[PoolView]:
        return self._connection.request("GET", "/pools", list[PoolView]) if self._connection else []

    @cached_property
    def queues(self) -> list[QueueView] | None:
        return self._connection.request("GET", "/queues", list[QueueView]) if self._connection else None

    @cached_property
    def resources(self) -> dict[str, str] | None:
        if not self._connection:
            return None if self._dry_run else {}
        try:
            return self._connection.request("GET", "/settings/resources", dict[str, str])
        except UsageError:  # an older server has no such table
            return {}

    def refusal(self, policy: JobPolicy) -> RotaError | None:
        """What a submit with this policy would be answered now."""
        try:
            if self._connection:
                self._connection.request("POST", "/jobs/check", bool, body=policy)
        except (NotFoundError, RefusedError, UsageError) as error:
            return error
        return None
