"""The part of the cluster that admins set: its users, projects, queues and pools.

A change of any of these is *news*, and makes a pass due. `cluster.py` says what that means, and adds the rest.
"""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rota.core.state.clock import Now
from rota.core.state.contents import Contents
from rota.core.state.holders import LiveProject
from rota.core.state.live import LiveJob
from rota.core.state.pools import LivePool
from rota.core.state.queued import queue_groups
from rota.core.state.queued.queue_groups import QueueGroup
from rota.core.state.queued.queues import LiveQueue
from rota.core.state.tuning import Tuning
from rota.model import events
from rota.model.cluster.nodes import Node, SlotRole
from rota.model.cluster.pools import Machine, Stage
from rota.model.cluster.projects import Project
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import NO_LIMITS, Limits, User
from rota.model.jobs.job import DEFAULT_QUEUE


@dataclass(slots=True)
class Rules(Contents):
    _is_pass_due: bool = False

    # Passes

    @property
    def is_pass_due(self) -> bool:
        return self._is_pass_due

    def advance(self, now: Now) -> None:
        self.wall = now.wall
        self.steps += 1
        if self.next_pass_at is not None and self.next_pass_at <= now.monotonic:
            self._is_pass_due = True

    def begin_pass(self) -> None:
        self._is_pass_due = False
        self.next_pass_at = None

    def _note_news(self) -> None:
        self.news += 1
        self._is_pass_due = True

    # Settings, users, projects, queues and pools

    def set_tuning(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self._note_news()

    def put_user(self, record: User) -> None:
        user = self.touched_users[record.name] = self.user(record.name)
        user.record = record
        self._note_news()

    def put_project(self, record: Project, now: Now) -> None:
        """Jobs may have named it before an admin added it. Those that run count from now on."""
        project = self.projects.get(record.name)
        if project is None:
            project = self.projects[record.name] = LiveProject(record)
            for slot in self.slots.values():
                if slot.job.record.policy.project == record.name and slot.role is not SlotRole.SETUP:
                    self._charge_project(project, slot, 1, now)
        else:
            project.record = record
        self.touched_projects[record.name] = project
        if record.removed:
            del self.projects[record.name]
        self._note_news()

    def put_queue(self, record: Queue) -> None:
        self.queues.setdefault(record.name, LiveQueue(record)).record = record
        if record.removed:
            del self.queues[record.name]
        self.events.append(events.QueueChanged(record))
        self._regroup_queues()

    def queue_called(self, name: str) -> str:
        """The name of the queue that this one stands for, or else itself."""
        if name not in self.queues and name.lower() == DEFAULT_QUEUE:
            name = DEFAULT_QUEUE
        if name == DEFAULT_QUEUE or name not in self.queues:
            for queue in self.queues.values():
                if queue.record.answers_to(name):
                    return queue.record.name
        return name

    def queues_naming(self, node: Node) -> list[str]:
        """Those whose patterns match it."""
        return [
            name for name, queue in self.queues.items() if any(map(node.matches, queue.record.node_patterns))
        ]

    @property
    def queue_groups(self) -> list[QueueGroup]:
        if not self._queue_groups:
            self._queue_groups = queue_groups.find(self.queues, self.nodes.values())
        return self._queue_groups

    def group_of(self, queue: str) -> QueueGroup:
        if not self._group_of:
            self._group_of = {name: group for group in self.queue_groups for name in group.queues}
        return self._group_of[queue]

    def _regroup_queues(self) -> None:
        self._queue_groups = []
        self._group_of = {}
        self._note_news()

    def change_pool(self, pool: LivePool, **changes: Any) -> None:
        pool.record = replace(pool.record, **changes)
        if changes.keys() & {"spec", "info", "granted_s", "longest_s", "described"}:
            pool.models = {}
        self.events.append(events.PoolChanged(pool.record))
        self._note_news()

    def bar_pool(self, pool: LivePool, because: str | None) -> None:
        if pool.barred != because:
            pool.barred = because
            self._note_news()

    def put_machine(self, machine: Machine) -> None:
        """What the autoscaler has decided by itself is no news to it."""
        pool = self.pools[machine.pool]
        was = pool.machines.get(machine.id)
        if machine == was:
            return
        pool.machines[machine.id] = machine
        self.events.append(events.MachineChanged(machine))
        if machine.stage is Stage.GONE:
            del pool.machines[machine.id]
            pool.watches.pop(machine.id, None)
        if _is_news(was, machine):
            self._note_news()

    def _limits_near(self, job: LiveJob) -> list[Limits]:
        """All that may be on it, or on a job that it submits."""
        user = job.user.record
        project = self.project_of(job)
        limits = [user.limits, *user.in_queues.values(), project.record.limits if project else NO_LIMITS]
        for queue in self.queues.values():
            limits += queue.record.limits, queue.record.total
        return limits


def _is_news(was: Machine | None, machine: Machine) -> bool:
    if was is None:
        return machine.on_trial
    is_ending = machine.stage is not was.stage and machine.stage in (Stage.STOPPING, Stage.GONE)
    return is_ending or machine.expires_at != was.expires_at
