"""The command with which an admin tests a node, again and again. One that hangs or cannot be run has failed."""

import asyncio
import logging
import os
from subprocess import PIPE, STDOUT

from rota.host import launch, time_scale
from rota.model.input_limits import MAX_REASON_LENGTH
from rota.model.text import plain
from rota.model.units import format_duration

log = logging.getLogger(__name__)
_EVERY_S = 60
_WHILE_FAILING_S = 10
_LIMIT_S = 30
_KEPT_BYTES = 4_096  # of the end of its output


class HealthCheck:
    def __init__(self, command: str, node: str, limit_s: float = _LIMIT_S) -> None:
        self._command = command
        self._node = node
        self._limit_s = time_scale.deadline(limit_s)
        self._trouble: str | None = None
        self._has_run = asyncio.Event()

    def start(self) -> None:
        self._repeating = asyncio.create_task(self._repeat())

    def stop(self) -> None:
        self._repeating.cancel()

    async def trouble(self) -> str | None:
        """What the last run found. It waits for the first."""
        await self._has_run.wait()
        return self._trouble

    async def _repeat(self) -> None:
        while True:
            await self.run()
            await asyncio.sleep(time_scale.pause(_WHILE_FAILING_S if self._trouble else _EVERY_S))

    async def run(self) -> None:
        """Returns when its processes are gone, so checks that hang on a dead mount do not pile up."""
        try:
            keeper = await asyncio.create_subprocess_exec(
                *launch.python_command("rota.agent.hardware.check_keeper", self._command),
                stdin=PIPE,
                stdout=PIPE,
                stderr=STDOUT,
                env=os.environ | {"ROTA_NODE": self._node},
                start_new_session=True,
            )
        except OSError as error:
            self._conclude(f"cannot be run: {error.strerror}")
            return
        assert keeper.stdin and keeper.stdout
        output = bytearray()
        try:
            async with asyncio.timeout(self._limit_s):
                while data := await keeper.stdout.read(1 << 16):
                    output[:] = (output + data)[-_KEPT_BYTES:]
                status = await keeper.wait()
            self._conclude(f"failed with status {status}{_last_words(output)}" if status else None)
        except TimeoutError:
            self._conclude(f"did not end within {format_duration(self._limit_s)}{_last_words(output)}")
        finally:
            keeper.stdin.close()
        while await keeper.stdout.read(1 << 16):
            pass
        await keeper.wait()

    def _conclude(self, failure: str | None) -> None:
        trouble = failure and f"its health check {failure}"
        if trouble != self._trouble:
            log.warning("node=%s: %s", self._node, trouble or "its health check passes again")
        self._trouble = trouble
        self._has_run.set()


def _last_words(output: bytearray) -> str:
    said = plain(" ".join(output.decode(errors="replace").split()))
    if len(said) > MAX_REASON_LENGTH:
        said = f"...{said[-MAX_REASON_LENGTH:]}"
    return f": {said}" if said else ""
