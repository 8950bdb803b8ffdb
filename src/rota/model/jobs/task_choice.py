"""Some of a job's tasks, as a request names them."""

from msgspec import Struct

from rota.model.jobs.job import State


class TaskChoice(Struct, frozen=True):
    """A task must meet each part that is given."""

    tasks: str | None = None  # their numbers, written as an array's
    states: tuple[State, ...] = ()
    groups: tuple[str, ...] = ()  # the signatures of failures
