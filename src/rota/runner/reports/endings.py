"""Endings on their way into the journal. The files that calls wrote in a copy go first."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from rota.model.jobs.tasks import Cause, Ending
from rota.runner.reports.journal import Journal
from rota.runner.task_setup.task_environment import TaskEnvironment
from rota.wire.slots import Ended, Returned

if TYPE_CHECKING:
    from rota.runner.files.directory_sync import DirectorySync


class Endings:
    def __init__(self, task_env: TaskEnvironment, journal: Journal, sync: "DirectorySync | None") -> None:
        self._task_env = task_env
        self._journal = journal
        self._sync = sync
        self._held: list[Ended] = []

    def hold(self, ended: Ended) -> None:
        self._held.append(ended)

    def report(self) -> None:
        held = self._held
        self._held = []
        if self._sync and held:
            held = self._sync.send_before(held)
        for ended in held:
            self._journal.add(self._blaming_node(ended))

    def _blaming_node(self, ended: Ended) -> Ended:
        """A task whose result found no disk space runs again if the node has none for anything."""
        cause = ended.ending.cause
        if cause is Cause.NODE_LOST or (cause is Cause.FILES_LOST and self._task_env.fault()):
            fault = f"has no room in {self._task_env.spool.path}"
            self._journal.add(Returned(0, 0, f"it {fault}"))
            detail = f"{self._task_env.config.node} {fault} for the task's result or files"
            return replace(ended, ending=Ending(Cause.NODE_LOST, detail=detail))
        return ended
