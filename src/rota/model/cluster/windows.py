"""Maintenance windows: times at which a node is to run no task."""

from msgspec import Struct

from rota.model.units import format_roughly


class Window(Struct, frozen=True):
    starts_at: float
    ends_at: float
    reason: str | None = None

    def covers(self, wall: float) -> bool:
        return self.starts_at <= wall < self.ends_at

    def describe(self, wall: float) -> str:
        """By delays, which hold in every reader's time zone."""
        if wall < self.starts_at:
            length = format_roughly(self.ends_at - self.starts_at)
            when = f"due for {length} of maintenance in {format_roughly(self.starts_at - wall)}"
        else:
            when = f"in maintenance for another {format_roughly(self.ends_at - wall)}"
        return f"{when} ({self.reason})" if self.reason else when


class Overrun(Struct, frozen=True):
    """A running task that may not have ended when a window starts."""

    job: int
    task: int
    owner: str
    node: str
    stops_at: float | None  # by its time limit


class WindowView(Struct, frozen=True):
    starts_at: float
    ends_at: float
    reason: str | None
    nodes: list[str]
    overruns: list[Overrun]  # the first few
    overrun_count: int
