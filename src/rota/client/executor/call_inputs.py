"""The futures among a call's arguments, whose results the cluster passes to it."""

from collections.abc import Collection
from typing import Any

from rota.client.executor.futures import Future
from rota.client.executor.session import Session
from rota.client.executor.session_state import Input
from rota.errors import RefusedError
from rota.model.input_limits import MAX_INPUTS, check_count
from rota.model.jobs.tasks import TaskId


def check(session: Session, futures: Collection[Future[Any]]) -> None:
    check_count("futures in the arguments of one call", len(futures), MAX_INPUTS)
    for future in futures:
        maker = future._session
        if maker is session or not isinstance(maker, Session):
            continue
        if maker.connection.cluster_id != session.connection.cluster_id:
            is_private = maker.connection.private or session.connection.private
            each = "each `local=` is a cluster of its own; " if is_private else ""
            raise RefusedError(
                f"call {future.task} is on another cluster, so its future cannot be an argument here",
                f"{each}pass its `result()`",
            )
        if maker.owner != session.owner:
            raise RefusedError(
                f"call {future.task} belongs to {maker.owner}, so its future cannot be an argument "
                f"of {session.owner}'s calls",
                "pass its `result()`",
            )


def ended_here(futures: Collection[Future[Any]]) -> Future[Any] | None:
    """If one of them has ended in a way that the server may never hear of, a future that has ended alike."""
    for future in futures:
        if future._session is None or future.cancelled():
            alike: Future[Any] = Future()
            if future.cancelled():
                alike._set_cancelled()
            else:
                alike.set_exception(future.exception(0))
            return alike
    return None


def named(session: Session, futures: Collection[Future[Any]]) -> list[Input]:
    found = []
    for future in futures:
        maker = future._session
        assert isinstance(maker, Session)
        source = None if maker is session else maker.tell_progress_to(session)
        found.append(Input(TaskId(maker.job, future._position), source))
    return found


def claim(futures: Collection[Future[Any]], session: Session, taker: Future[Any]) -> None:
    for future in futures:
        assert isinstance(future._session, Session)
        future._session.claim(future, session, taker._position)
