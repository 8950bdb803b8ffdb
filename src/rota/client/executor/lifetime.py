"""How an Executor ends: when its job does, at Ctrl-C, at the program's exit, and in a forked child."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile

from rota.client.api import interrupts
from rota.client.api.client import Client
from rota.client.executor.session import Session
from rota.client.executor.values import dropped
from rota.client.notices import tell
from rota.client.transport.connection import Connection
from rota.errors import RotaError


class Lifetime:
    """It holds no Executor, which may be gone by the time that the program exits."""

    def __init__(self, session: Session, *, attached: bool) -> None:
        self.session = session
        self.waits_at_exit = not attached
        self.interrupted = False
        self._attached = attached
        _unended.add(self)

    def wait(self) -> None:
        """Close the job, and wait for its end, or only until the server has all its calls."""
        try:
            self.session.close()
            if self.waits_at_exit:
                self.session.join()
            else:
                self.session.flush()
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def interrupt(self) -> None:
        """Ctrl-C cancels a job that this program made, and leaves one that it attached to."""
        if self.interrupted:
            return
        self.interrupted = True
        job = self.session.job
        said = (
            interrupts.leave(str(job)) if self._attached else interrupts.cancel(self.session.connection, job)
        )
        self.session.abandon()
        tell(said)

    def end(self, finished: bool) -> None:
        """The session has ended. `finished` says whether the job has too."""
        job = self.session.job
        connection = self.session.connection.in_background()
        client = Client._over(connection)
        try:
            if finished and self.session.sync:
                self.session.sync.finish(connection, client.show(job))
            elif finished:
                client._bring_back(client.show(job))
        except RotaError as error:
            tell(f"the files of job {job} were not fetched: {error}")
        finally:
            if finished and connection.private:
                _save_undelivered(client, job)
            end_private_cluster(connection)
            _unended.discard(self)


_unended: set[Lifetime] = set()


def _save_undelivered(client: Client, job: int) -> None:
    """A private cluster is about to go, with all that it keeps."""
    try:
        if client.show(job).undelivered_files:
            directory = tempfile.mkdtemp(prefix="rota-files-")
            client.fetch(job, to=directory)
            tell(f"the private cluster ends here, so the files of its calls are saved in {directory}")
    except (RotaError, OSError) as error:
        tell(f"the private cluster ends here, and files that its calls wrote may be lost: {error}")


def end_private_cluster(connection: Connection) -> None:
    if connection.private and connection.home:
        with contextlib.suppress(RotaError):
            connection.go_down(cancel=True)
        shutil.rmtree(connection.home.path, ignore_errors=True)


@atexit.register
def _at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    for lifetime in list(_unended):
        if interrupted or lifetime.interrupted:
            lifetime.interrupt()
            continue
        try:
            lifetime.wait()
        except KeyboardInterrupt:
            interrupted = True
        except RotaError as error:
            tell(f"some calls of job {lifetime.session.job} were not submitted: {error}")
    if not interrupted:
        dropped.flush()


def _after_fork() -> None:
    while _unended:
        _unended.pop().session.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
