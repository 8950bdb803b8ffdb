"""Inputs about the cluster as a whole: its start, its passes, its settings, its queues and its users."""

from collections.abc import Iterable

from rota.core.inputs import Input
from rota.core.state.tuning import Tuning
from rota.model.cluster.clouds import Charge
from rota.model.cluster.nodes import Node
from rota.model.cluster.pools import Machine, Pool
from rota.model.cluster.projects import Project
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import User
from rota.model.events import Event, SavedJob


class Tick(Input[list[Event]]):
    """Run one pass. Answers with the events of that pass and of every input since the last one."""


class Restore(Input[None]):
    """Fill an empty cluster with what the store kept."""

    queues: Iterable[Queue]
    users: Iterable[User]
    nodes: Iterable[Node]
    jobs: Iterable[SavedJob] = ()
    pools: Iterable[Pool] = ()
    machines: Iterable[Machine] = ()
    charges: Iterable[Charge] = ()  # of this month
    from_backup: bool = False  # so the records may be older than what the nodes run
    projects: Iterable[Project] = ()


class SetTuning(Input[None]):
    tuning: Tuning


class PutQueue(Input[None]):
    queue: Queue
    assigns_nodes: bool = False  # by its patterns, even if those are as they were


class RemoveQueue(Input[None]):
    name: str


class PutUser(Input[None]):
    user: User


class PutProject(Input[None]):
    """One that is marked as removed goes."""

    project: Project


class AddUser(Input[User]):
    """With the defaults, unless they are known already. Answers with their record."""

    name: str
