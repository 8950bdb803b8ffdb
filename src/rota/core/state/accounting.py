"""The part of the cluster that counts what slots take: on their nodes, and against their owners.

A slot is charged for what it is `counted` as, which follows the memory that it is seen to use and the CPUs that it
borrows. When that changes, the old charge is taken out and the new one is added, so no tally is ever summed again.
"""

from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from rota.core.state.clock import Now
from rota.core.state.holders import Holder, LiveProject, LiveUser
from rota.core.state.live import LiveJob, LiveNode, LiveSlot
from rota.core.state.tuning import Tuning
from rota.model.cluster.nodes import SlotRole
from rota.model.cluster.users import User


@dataclass(slots=True)
class Accounting:
    tuning: Tuning = field(default_factory=Tuning)
    users: dict[str, LiveUser] = field(default_factory=dict)
    holders: dict[str, LiveUser] = field(default_factory=dict)  # those who have slots
    touched_users: dict[str, LiveUser] = field(default_factory=dict)  # for the next step
    projects: dict[str, LiveProject] = field(default_factory=dict)  # those that an admin has added
    everyone: Holder = field(default_factory=Holder)
    touched_projects: dict[str, LiveProject] = field(default_factory=dict)

    def user(self, name: str) -> LiveUser:
        if name not in self.users:
            self.users[name] = self.touched_users[name] = LiveUser(User(name))
        return self.users[name]

    def change_user(self, user: LiveUser, **changes: Any) -> None:
        user.record = replace(user.record, **changes)
        self.touched_users[user.record.name] = user

    def project_of(self, job: LiveJob) -> LiveProject | None:
        name = job.record.policy.project
        return self.projects.get(name) if name else None

    def _trace_loans(self, node: LiveNode, now: Now | None) -> None:
        for slot in node.trace_loans():
            self._recount(slot, now)

    def _recount(self, slot: LiveSlot, now: Now | None = None) -> None:
        """`now` is needed if its cost changes."""
        counted = slot.count()
        if counted != slot.counted:
            self._charge(slot, -1, now)
            slot.counted = counted
            self._charge(slot, 1, now)

    def _charge(self, slot: LiveSlot, sign: int, now: Now | None) -> None:
        """Add the slot to the tallies of its node and its owner, or with -1 take it out."""
        record = slot.record
        slot.node.unbooked_bytes += sign * (slot.counted.memory_bytes - record.allocation.memory_bytes)
        if slot.role is SlotRole.SETUP:  # it takes nothing but the memory that it is seen to use
            slot.node.taken.memory_bytes += sign * slot.counted.memory_bytes
            return
        user = slot.job.user
        if now and now.wall != user.record.usage_at:  # their usage grows at another rate from here on
            self.change_user(user, usage=user.usage(now.wall, self.tuning.half_life_s), usage_at=now.wall)
        slot.node.taken.add(record.job, slot.counted, sign)
        user.add_slots(record.queue, record.job, slot.counted, sign)
        self.everyone.add_slots(record.queue, record.job, slot.counted, sign)
        if project := self.project_of(slot.job):
            self._charge_project(project, slot, sign, now)
        if user.held:
            self.holders[user.record.name] = user
        else:
            del self.holders[user.record.name]

    def _charge_project(self, project: LiveProject, slot: LiveSlot, sign: int, now: Now | None) -> None:
        if now:
            self._settle_usage(project, now)
        project.add_slots(slot.record.queue, slot.record.job, slot.counted, sign)

    def _settle_usage(self, project: LiveProject, now: Now) -> None:
        """Its usage grows at another rate from here on."""
        if now.wall != project.record.usage_at:
            usage = project.usage(now.wall, self.tuning.half_life_s)
            project.record = replace(project.record, usage=usage, usage_at=now.wall)
            self.touched_projects[project.record.name] = project
