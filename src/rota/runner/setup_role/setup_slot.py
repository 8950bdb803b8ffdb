"""The slot that runs a job's setup on its node, and then holds that process for other slots to fork."""

import os
from pathlib import Path

from msgspec.structs import replace

from rota.model.jobs.task_spec import Python
from rota.runner import worker
from rota.runner.calls import Calls
from rota.runner.limits.enforcement import SAMPLE_S, Limits
from rota.runner.limits.process_tree import children
from rota.runner.program import CannotStartError
from rota.runner.setup_role.state import SetupState
from rota.runner.slot.instructions import Observed
from rota.runner.slot.loop import Slot
from rota.wire import slots


class SharedCalls(Calls):
    """On a node, all of the job's calls and its setup run in one directory: that of the setup slot's staged files."""

    def _files_directory(self) -> Path:
        opened = self._task_env.opened
        config = self._task_env.config
        scratch = config.setup_scratch or config.scratch
        return Path(f"{scratch}-kept-{opened.job}" if opened.keeps_files else scratch, "files")

    def _prepare(self) -> None:
        super()._prepare()
        self._task_env.cwd = str(self.staged_files.directory)


class _SetupCalls(SharedCalls):
    def _launch(self, executable: str, env: dict[str, str], setup: worker.Setup) -> None:
        setup["anchors"] = self._task_env.config.scratch
        super()._launch(executable, env, setup)
        self.is_setting_up = True  # until it listens, even if the job has no setup function


class _SetupLimits(Limits):
    """The setup process is only measured. Its forks descend from it, but count in their own slots."""

    def _sample_interval_s(self) -> float:
        return SAMPLE_S

    def _sample(self, *, is_idle: bool) -> None:
        self._publish(used_bytes=self._used_bytes(self._tree.spawned()), is_idle=False)


class SetupSlot(Slot):
    _state_type = SetupState
    _limits_type = _SetupLimits

    def _new_calls(self, python: Python) -> Calls:
        return _SetupCalls(self._task_env, python, self._tree, self._capture)

    def _observe(self) -> Observed:
        """While a fork lives, the slot stays without an agent. The forks' keepers are this runner's children."""
        seen = super()._observe()
        if seen.alone_since is not None and len(children(os.getpid())) > 1:
            return replace(seen, alone_since=None)
        return seen

    def _stage_files(self, calls: Calls, order: slots.StageFiles) -> None:
        """The first such order starts the setup. Each later one is confirmed once its files are there."""
        calls.staged_files.update(order.use)
        if self._state.has_failed or not calls.staged_files.is_due:
            return
        try:
            if order.trouble:
                raise CannotStartError.without_files(order.trouble)
            calls.staged_files.provide()
            if self._tree.status is None and not self._tree.alive:
                calls.start_worker()
            elif not calls.is_setting_up:
                self._journal.add(calls.ready())
        except CannotStartError as error:
            if fault := self._task_env.fault(error.fault):
                self._perform(self._state.node_failed(fault))
            else:
                self._perform(self._state.setup_failed(error.ending.message))
