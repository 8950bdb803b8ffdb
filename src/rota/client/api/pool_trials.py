"""Trying a pool out with one machine, as `rota pools test` does."""

import os
import time
from collections.abc import Generator
from typing import NamedTuple

from rota.client.api.job_control import ControllingVerbs
from rota.client.api.pools import pool_path
from rota.client.api.submitting import SubmittingVerbs
from rota.errors import RefusedError
from rota.model.cluster.pools import COMING, Stage
from rota.model.views import MachineView

_LOOK_S = 0.1
_TASK_S = 60
_LAST_WORDS_S = 30
_STOP_S = 120
# The step that a machine has passed once it has reached each stage.
_STEPS = {Stage.ASKED: "list", Stage.QUEUED: "launch", Stage.BOOTING: "start", Stage.UP: "join"}


class Step(NamedTuple):
    name: str  # list, launch, start, join, run or stop
    passed: bool | None  # None while it is waited for
    message: str


class PoolTrialVerbs(SubmittingVerbs, ControllingVerbs):
    def test_pool(self, name: str) -> Generator[Step]:
        """Start one machine, run a task on it and give it back, saying how each step goes.

        The machine goes however this ends.
        """
        query = {"key": os.urandom(8).hex()}
        machine = self._connection.request("POST", f"{pool_path(name)}/machines", MachineView, query)
        try:
            for stage, step in _STEPS.items():
                machine = yield from self._await_stage(machine, stage, step)
                if not _has_reached(machine, stage):
                    yield Step(step, False, machine.failure or f"{machine.node} was stopped")
                    return
                details = {"launch": machine.engine_id or "", "join": machine.node}
                yield Step(step, True, details.get(step, ""))
            if not any(pool.spec.name == name and pool.spec.demand for pool in self.pools()):
                yield self._run_a_task(name, machine.node)
        finally:
            self._connection.request("DELETE", f"/machines/{machine.id}", type(None))
        deadline = time.monotonic() + _STOP_S
        while machine.stage is not Stage.GONE and time.monotonic() < deadline:
            machine = self._look_again(machine)
        gone = machine.stage is Stage.GONE
        yield Step("stop", gone, "" if gone else "the engine still lists it; the server's log says more")

    def _await_stage(
        self, machine: MachineView, stage: Stage, step: str
    ) -> Generator[Step, None, MachineView]:
        """Gives the machine once it has reached the stage, or has failed to."""
        said = ""
        machine = self._look_again(machine)
        while not _has_reached(machine, stage) and machine.stage in COMING:
            if machine.message != said:
                said = machine.message
                yield Step(step, None, said)
            machine = self._look_again(machine)
        if not _has_reached(machine, stage):
            deadline = time.monotonic() + _LAST_WORDS_S  # they come when it has gone
            while machine.stage is Stage.STOPPING and time.monotonic() < deadline:
                machine = self._look_again(machine)
        return machine

    def _look_again(self, machine: MachineView) -> MachineView:
        time.sleep(_LOOK_S)
        return self._connection.request("GET", f"/machines/{machine.id}", MachineView, resuming=True)

    def _run_a_task(self, pool: str, node: str) -> Step:
        import tempfile

        with tempfile.TemporaryDirectory() as empty:
            try:
                job = self.submit(
                    ["uname", "-n"], name="pool-test", cwd=empty, pool=pool, node=node, urgent=True
                )
            except RefusedError as error:
                return Step("run", False, str(error))
            try:
                done = self.wait(job, _TASK_S)
            except TimeoutError:
                return Step("run", False, self.show(job).message or "it did not end")
            finally:
                self.cancel(job)
        if done.tasks.succeeded:
            return Step("run", True, f"on {self.output(job).strip()}")
        return Step("run", False, done.failures[0].message if done.failures else done.message or done.state)


def _has_reached(machine: MachineView, stage: Stage) -> bool:
    return list(Stage).index(machine.reached) >= list(Stage).index(stage)
