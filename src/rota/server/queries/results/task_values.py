"""What each task of a job was given: a command's parameters, or a call's arguments in short."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import msgpack

from rota.errors import DamagedError
from rota.inside.summaries import for_json
from rota.model.jobs.sweeps import Sweep
from rota.model.jobs.task_spec import CallTexts, Command, TaskSpec, positional_names
from rota.model.results.table import Scalar
from rota.store.store import Store

_ROW = msgpack.Decoder(list[str])


class Given(NamedTuple):
    parameters: dict[str, Scalar]
    function: str | None = None


class TaskValues:
    """It keeps the piece that it last read, so ask in the order of the tasks. What is deleted comes out empty."""

    def __init__(self, store: Store, job: int, spec: TaskSpec) -> None:
        self._payloads = store.payloads
        self._job = job
        self.sweep = Sweep(spec.program) if isinstance(spec.program, Command) else None
        self._known = range(0)
        self._rows: list[bytes] = []
        self._texts: CallTexts | None = None

    def of(self, position: int) -> Given:
        if self.sweep:
            return Given(self.sweep.parameters(position, self.row(position)))  # type: ignore[arg-type]
        if position not in self._known:
            self._known, self._texts = self._payloads.texts(self._job, position)
        return _of_call(self._texts, position - self._known.start)

    def row(self, position: int) -> list[str]:
        assert self.sweep
        index = position // self.sweep.tasks_per_row
        if index not in self._known:
            self._known, self._rows = self._payloads.rows(self._job, index)
        with contextlib.suppress(IndexError, ValueError):
            return _ROW.decode(self._rows[index - self._known.start])
        return []

    def pages_of_stored(self, total: int) -> Iterator[list[Given]]:
        """Every call, or one task of every row. A grid is not gone through, since it may be huge."""
        step = self.sweep.tasks_per_row if self.sweep else 1
        position = 0
        with contextlib.suppress(DamagedError):
            while position < total:
                self.of(position)
                stop = min(self._known.stop * step, total)
                if self._rows or self._texts:
                    yield [self.of(each) for each in range(position, stop, step)]
                position = stop


def _of_call(texts: CallTexts | None, index: int) -> Given:
    if not texts or not 0 <= index < len(texts.arguments):
        return Given({})
    arguments = texts.arguments[index]
    named = (
        arguments.items()
        if isinstance(arguments, dict)
        else zip(positional_names(texts.names), arguments, strict=False)
    )
    return Given({name: for_json(value) for name, value in named}, texts.function)
