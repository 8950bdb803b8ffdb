"""What every kind of pool does. Each call blocks, for a bounded time, on a thread of the pool's own.

A kind is a module with a struct `Options`, for its settings in rota.toml, and a class `Kind(place, options)` that
is an `Engine`. Importing it needs no extra, and making one does no I/O. It keeps nothing in memory that a
restart would miss: a machine is found again by its name.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rota.errors import RefusedError
from rota.model.cluster.clouds import Blame, InstanceType, Shape
from rota.model.cluster.pools import PoolSpec, Sighting

TIMEOUT_S = 60


@dataclass(frozen=True)
class Place:
    spec: PoolSpec
    prefix: str  # starts the name of every machine of this pool and cluster, and of nothing else
    directory: Path  # exists, in the server's home, and is closed to other accounts
    rota: tuple[str, ...]  # runs this installation's `rota` on a machine that shares its disks


@dataclass(frozen=True)
class Boot:
    """The rest of an order, for a cloud, whose machines share no disk and start without rota."""

    shape: Shape
    owner: str | None  # whose jobs it runs; None means everyone's
    memory_bytes: int  # what tasks may use of its memory
    endpoints: tuple[str, ...]  # the server's, each HOST:PORT
    certificate: Path  # the server's, in PEM, perhaps with its private key
    secret: str  # the one inside the order's token, which also fetches what the machine needs


@dataclass(frozen=True)
class Order:
    name: str  # the prefix and a number: at most 63 lower-case letters, digits and dashes
    token: str  # good for one use. No other user of the engine may be able to read it
    arguments: tuple[str, ...]  # for `rota`, which then reads the token from its standard input
    boot: Boot | None = None
    # For a kind that starts allocations: further machines, each on a host of its own, in the one job with this name.
    others: tuple["Order", ...] = ()


class LaunchRefusedError(RefusedError):
    """From a cloud that can tell what it has against the order."""

    def __init__(self, message: str, blame: Blame) -> None:
        super().__init__(message)
        self.blame = blame


class PoolFullError(RefusedError):
    """The site lets this account have no more machines just now. That is no fault: one that ends makes room."""


class Engine(Protocol):
    def launch(self, order: Order) -> str | None:
        """Ask for one machine that runs the agent once, and is never restarted or queued again. It may give its id.

        RefusedError, in the engine's words, means that there is surely none. Any other RotaError leaves it open.
        """

    def list(self) -> list[Sighting]:
        """Every machine with the prefix that the engine still holds. If that is not sure, it raises."""

    def terminate(self, machine: Sighting) -> None:
        """Have it leave the listing soon, in whatever phase it is. One that has already gone is no error."""

    def last_words(self, name: str) -> str:
        """For a machine that has left the listing: the end of what it printed. Its files and secrets go."""


class BatchSystemEngine(Engine, Protocol):
    """Sites ban polling, so its listings may be some seconds old. `launch` gives the id that `terminate` needs."""

    listed_at: float  # when the listing that `list` gave last was begun

    def try_out(self) -> None:
        """Refuse settings that the site will never take, if it can say so without starting a job."""

    def learn_longest_life_s(self) -> float:
        """The longest that the site lets a machine live. Launches then ask for no more."""


class CloudEngine(Engine, Protocol):
    """Its listings may lag by minutes, so it goes on listing a machine that has gone, and says so.

    `launch` may be repeated under one name, also with another token, and then makes no second machine.
    """

    def describe(self, names: tuple[str, ...]) -> tuple[InstanceType, ...]:
        """Their sizes, without prices. One that the cloud does not have is a RefusedError."""
