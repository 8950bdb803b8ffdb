"""What the server needs from a source of machines. Every operation may block, and is called in a thread."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rota.model.nodes import Loan, Tolerance


@dataclass(frozen=True)
class PoolSettings:
    hosts: tuple[str, ...]
    exclude: tuple[str, ...] = ()
    max_machines: int | None = None
    cpus: int | None = None
    tolerance: Tolerance = Tolerance()


class Pool(Protocol):
    def launch(self, count: int | None, lend: Callable[[str], Loan]) -> None:
        """Start agents on this many more machines, or on all. `lend` gives a named machine its credential."""

    def list(self) -> list[str]:
        """The machines that are up or starting."""

    def terminate(self, machine: str) -> None:
        """Let the machine go. This is legal in every state, and for one that is already gone."""
