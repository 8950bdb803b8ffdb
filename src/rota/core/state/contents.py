"""What the cluster consists of: its records, their indexes and its deadlines. `cluster.py` changes them."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from rota.core.state.accounting import Accounting
from rota.core.state.call_graph import Call, LargeResult
from rota.core.state.clock import Backoff, Expiry
from rota.core.state.live import LiveJob, LiveNode, LiveSlot, Skip
from rota.core.state.pools import Account, LivePool
from rota.core.state.queued.queue_groups import QueueGroup
from rota.core.state.queued.queues import LiveQueue
from rota.model.cluster.clouds import Condor
from rota.model.cluster.demand import Need
from rota.model.events import Event
from rota.model.jobs.tasks import TaskId


@dataclass(slots=True)
class Contents(Accounting):
    last_job: int = 0
    last_slot: int = 0
    last_machine: int = 0
    account: str = ""  # the server's, whose jobs a pool's machines run
    wall: float = 0  # at the last step

    jobs: dict[int, LiveJob] = field(default_factory=dict)  # the unfinished, oldest first
    nodes: dict[str, LiveNode] = field(default_factory=dict)
    slots: dict[int, LiveSlot] = field(default_factory=dict)
    queues: dict[str, LiveQueue] = field(default_factory=dict)
    pools: dict[str, LivePool] = field(default_factory=dict)
    spent: dict[Account, float] = field(default_factory=dict)
    queue_demands: dict[Condor, list[Need]] = field(default_factory=dict)  # where the last look succeeded
    to_hold: dict[Condor, list[tuple[Need, str]]] = field(default_factory=dict)  # with the reason

    # Indexes.
    _queue_groups: list[QueueGroup] = field(default_factory=list)  # empty until they are asked for again
    _group_of: dict[str, QueueGroup] = field(default_factory=dict)
    needing_setup: dict[int, LiveJob] = field(default_factory=dict)
    alone: dict[int, LiveJob] = field(default_factory=dict)  # jobs that want a queue to themselves
    kept_for: dict[str, LiveJob] = field(default_factory=dict)  # by queue, the one of those whose turn it is
    spare: dict[int, LiveSlot] = field(default_factory=dict)  # those with no batch, other than setup slots
    preemptible: dict[int, LiveSlot] = field(default_factory=dict)
    overgrown: dict[int, LiveSlot] = field(default_factory=dict)  # beyond a limit on memory
    dependents: dict[int | TaskId, list[int]] = field(default_factory=dict)  # jobs, by what they run after
    descendants: dict[int, set[int]] = field(default_factory=dict)  # jobs, by each slot among their ancestors
    waiting: dict[int, LiveSlot] = field(default_factory=dict)  # those whose task awaits any job
    awaited: dict[int, set[int]] = field(default_factory=dict)  # the same, by that job
    large_results: OrderedDict[TaskId, LargeResult] = field(default_factory=OrderedDict)  # the newest

    # Deadlines. The warm slots are in deadline order, because they all wait equally long.
    backoffs: list[Backoff] = field(default_factory=list)  # a heap
    expiries: list[Expiry] = field(default_factory=list)  # a heap
    begins: list[Expiry] = field(default_factory=list)  # a heap
    next_begin_at: float | None = None
    next_window_edge: float | None = None  # when a maintenance window starts or ends, on the wall clock
    next_window_at: float | None = None  # when to look whether it has
    warm_until: dict[int, float] = field(default_factory=dict)
    silent_until: dict[str, float] = field(default_factory=dict)
    quarantined: dict[str, LiveNode] = field(default_factory=dict)
    next_pass_at: float | None = None  # when a slot that the last pass had to spare can be taken

    # Counters. A reader keeps the value that it saw last.
    news: int = 1
    node_news: int = 0  # of what may have changed a node's state
    graph_news: int = 0  # of the calls in graphs that have ended
    batches: int = 0
    steps: int = 0

    # For the next step.
    events: list[Event] = field(default_factory=list)
    touched_jobs: dict[int, LiveJob] = field(default_factory=dict)
    touched_slots: dict[int, LiveSlot] = field(default_factory=dict)
    to_look_up: deque[Call] = field(default_factory=deque)  # in the cache
    to_skip: deque[Skip] = field(default_factory=deque)
    ended_tasks: deque[tuple[LiveJob, range]] = field(default_factory=deque)  # that other jobs may wait for
