"""A queue, with its waiting jobs and what the last pass left."""

from dataclasses import dataclass, field

from rota.core.state.live import LiveJob, LiveNode, SchedulingClass, SchedulingClassKey
from rota.core.state.totals import Tally
from rota.core.state.users import LiveUser
from rota.model.cluster.queues import Queue


@dataclass(slots=True, eq=False)
class Hold:
    """Room that the last pass kept for a job. With `then`, other jobs may use it if they do not delay it."""

    job: "LiveJob"
    at: float | None = None
    then: Tally | None = None  # what will still be taken when the job starts


@dataclass(slots=True, eq=False)
class LiveQueue:
    record: Queue
    scheduling_classes: dict[SchedulingClassKey, SchedulingClass] = field(default_factory=dict)
    holds: dict[LiveNode, list[Hold]] = field(default_factory=dict)
    at_limit: dict[LiveUser, tuple[LiveJob, bool]] = field(
        default_factory=dict
    )  # and whether only that on GPUs
    claimants: set[int] = field(default_factory=set)  # jobs that start once some slots have closed
