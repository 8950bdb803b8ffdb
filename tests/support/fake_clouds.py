"""The real core and store on a fake clock, with the clouds, the server's drivers and the agents played here.

The clouds keep their own books, so caps and budgets are checked against what exists and not against rota's records.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass

from rota.core.autoscaler import listings, machines, pools, scaling
from rota.core.autoscaler.cloud import instance_types
from rota.core.fit.pool_limits import Headroom
from rota.core.inputs.cluster import Tick
from rota.core.inputs.slots import TasksEnded
from rota.core.jobs import attempts
from rota.core.nodes import membership
from rota.core.state.clock import Now
from rota.model.cluster.clouds import CloudOptions, Shape
from rota.model.cluster.nodes import NodeInfo
from rota.model.cluster.pools import Phase, Sighting, Stage
from rota.model.jobs.job import Constraints
from rota.model.jobs.tasks import Usage
from rota.pools import kinds

from support.core_model import SUCCESS, CoreModel

TYPES = {"small": {"cpus": 1, "mem": "4G", "price": 1}, "large": {"cpus": 4, "mem": "16G", "price": 3}}
_PENDING_S, _SHUTTING_DOWN_S, _LISTED_AFTER_END_S = 10, 20, 3_600


@dataclass
class Instance:
    pool: str
    shape: Shape
    user: str
    made_at: float
    joins_at: float
    listed_from: float
    ended_at: float = math.inf
    reclaimed: bool = False
    heard_at: float | None = None  # from the server
    idle_s: float = 0

    def cost(self, wall):
        return (min(self.ended_at, wall) - self.made_at) * self.shape.price / 3_600


class FakeClouds(CoreModel):
    def __init__(self, directory, seed=0, tick_s=5):
        self.dice, self.tick_s = random.Random(seed), tick_s
        self.instances, self.listed, self.task_s, self._ends_at = {}, {}, {}, {}
        self.boot_s, self.lag_s = (30, 30), (0, 0)
        self.losing = self.flickering = self.dying = 0  # chances
        self.refusing = {}  # a blame, for a pool or for a pool and an image or a type
        self.dead_images, self.unreachable = set(), set()
        self.away_until = None
        self.refused = 0
        super().__init__(directory)

    def step(self):
        self._batches = {key: job.record.batches for key, job in self.cluster.jobs.items()}
        happened = self.apply(Tick())
        if happened:
            with self.store.database.transaction():
                self.store.records.save(happened)
        self._check_events(happened, math.inf)
        return happened

    def cloud(self, name="east", **settings):
        usual = {"kind": "ec2", "image": "stock", "instance_types": TYPES, "idle_timeout": "1m"}
        pools.put(self.cluster, kinds.parse(name, usual | settings), in_file=True)
        self.step()
        return self.cluster.pools[name]

    def job_of(self, owner, tasks=1, task_s=100, *, image=None, cloud_options=None, labels=(), **options):
        cloud_options = CloudOptions(**({"images": (("", image),)} if image else {}) | (cloud_options or {}))
        key = self.submit(
            tasks, owner=owner, constraints=Constraints(labels=labels, cloud_options=cloud_options), **options
        )
        self.task_s[key] = task_s
        return key

    def live_instances(self):
        return [each for each in self.listed.values() if each.ended_at > self.now.wall]

    def held(self):
        """How many instances each user has."""
        return Counter(each.user for each in self.live_instances())

    def spent(self, pool=None, user=None):
        chosen = (i for i in self.instances.values() if pool in (None, i.pool) and user in (None, i.user))
        return sum(each.cost(self.now.wall) for each in chosen)

    def kill_server(self, for_s=0):
        self.away_until = self.now.wall + for_s

    def reclaim(self, instance):
        instance.ended_at, instance.reclaimed = self.now.wall, True

    def run(self, seconds):
        for _ in range(math.ceil(seconds / self.tick_s)):
            self.tick()

    def run_until(self, condition, most_s=20_000):
        deadline = self.now.wall + most_s
        while not condition():
            assert self.now.wall < deadline, [str(self.reason(key)) for key in self.cluster.jobs]
            self.tick()

    def is_done(self):
        pools_are_empty = not any(pool.machines for pool in self.cluster.pools.values())
        return not self.cluster.jobs and not self.live_instances() and pools_are_empty

    def tick(self):
        self.now = Now(self.now.wall + self.tick_s, self.now.monotonic + self.tick_s)
        self._power_off()
        if self.away_until is not None:
            if self.now.wall < self.away_until:
                return
            self.away_until = None
            self.restart()
        else:
            self._play_agents()  # after a restart they are a little late
        scaling.decide(self.cluster, self.now)
        self.step()
        for pool in list(self.cluster.pools.values()):
            if self.away_until is None:
                self._drive(pool)
        self._check_caps()

    def _power_off(self):
        """As the user data and the agent's lease see to."""
        wall = self.now.wall
        for each in self.live_instances():
            spec = self.cluster.pools[each.pool].record.spec
            if each.heard_at is not None:
                each.ended_at = each.heard_at + self.cluster.tuning.lost_after_s + 30
            elif not spec.demand:
                each.ended_at = each.made_at + _PENDING_S + spec.join_timeout_s + 60
            each.ended_at = each.ended_at if each.ended_at <= wall else math.inf
        self.listed = {key: i for key, i in self.listed.items() if wall < i.ended_at + _LISTED_AFTER_END_S}

    def _play_agents(self):
        cluster, now = self.cluster, self.now
        for key, each in self.listed.items():
            node, pool = cluster.nodes.get(f"{each.pool}-{key}"), cluster.pools[each.pool]
            if each.ended_at <= now.wall:
                if node and node.connected:
                    membership.fall_silent(cluster, node, now)
            elif now.wall >= each.joins_at and not pool.record.spec.demand:
                machine = pool.machines.get(key)
                if not machine or machine.stage is Stage.STOPPING:  # its credential is revoked
                    each.ended_at = now.wall
                    continue
                if not (node and node.connected):
                    self._join(pool, machine, node)
                each.heard_at = now.wall
                each.idle_s += self.tick_s * (not machines.is_busy(cluster, machine))
        self.step()
        for slot in [slot for slot in cluster.slots.values() if slot.batches and slot.node.connected]:
            batch, span = next(iter(slot.batches.items()))
            task_s = self.task_s[slot.record.job]
            if now.wall >= self._ends_at.setdefault((slot.record.id, batch), slot.fed_at + task_s):
                report = TasksEnded(slot.record.id, batch, span.start, SUCCESS, [Usage(0, task_s)], [])
                attempts.ended(cluster, slot, report, now)
        self.step()
        for slot in [slot for slot in cluster.slots.values() if slot.record.closing and slot.node.connected]:
            if not slot.batches:
                attempts.slot_ended(cluster, slot, None, now)

    def _join(self, pool, machine, node):
        spec, kind = pool.record.spec, machine.shape.type
        info = NodeInfo(
            kind.cpus,
            instance_types.usable_bytes(spec, kind),
            "a",
            labels={"arch": kind.arch},
            disk_bytes=machine.shape.disk_bytes,
        )
        grant = pools.grant(self.cluster, spec, machine.id, machine.user)
        membership.join(self.cluster, machine.name, info, grant, set(node.slots if node else ()), self.now)
        machines.joined(self.cluster, self.cluster.nodes[machine.name], self.now)

    def _drive(self, pool):
        name, cluster, now = pool.record.spec.name, self.cluster, self.now
        if name in self.unreachable:
            pool.trouble = "cannot list its machines: the cloud does not answer"
            return
        seen = {
            key: self._sighting(key, each)
            for key, each in self.listed.items()
            if each.pool == name and now.wall >= each.listed_from and self.dice.random() >= self.flickering
        }
        words = {machine.id: "" for machine in listings.missing(cluster, pool, seen, now.wall)}
        listings.observe(cluster, pool, seen, words, now.wall, now)
        self.step()
        for key in seen:
            if key not in pool.machines or pool.machines[key].stage is Stage.STOPPING:
                self.instances[key].ended_at = min(self.instances[key].ended_at, now.wall)
        if all(self._launch(machine, again=True) for machine in machines.in_doubt(pool)):
            for machine in [machine for machine in pool.machines.values() if machine.stage is Stage.PLANNED]:
                if machines.is_overtaken(pool, machine):
                    machines.stop(cluster, machine, now)
                elif not self._launch(machines.ask(cluster, machine, now), again=False):
                    break
        if self.away_until is None:
            self.step()

    def _sighting(self, key, each):
        wall = self.now.wall
        if wall >= each.ended_at:
            gone = wall >= each.ended_at + _SHUTTING_DOWN_S
            return Sighting(
                "", f"i-{key}", Phase.ENDED, "it was shut down", gone=gone, reclaimed=each.reclaimed
            )
        return Sighting("", f"i-{key}", Phase.QUEUED if wall < each.made_at + _PENDING_S else Phase.RUNNING)

    def _launch(self, machine, *, again):
        self.step()
        dice, shape, wall = self.dice, machine.shape, self.now.wall
        dies, loses, arrives = dice.random() < self.dying, dice.random() < self.losing, dice.random() < 0.7
        subjects = machine.pool, (machine.pool, shape.image), (machine.pool, shape.type.name)
        blame = next((self.refusing[subject] for subject in subjects if subject in self.refusing), None)
        if not blame and machine.id not in self.instances and (arrives or not (dies or loses)):
            joins_at = math.inf if shape.image in self.dead_images else wall + dice.uniform(*self.boot_s)
            made = Instance(
                machine.pool, shape, machine.user, wall, joins_at, wall + dice.uniform(*self.lag_s)
            )
            self.instances[machine.id] = self.listed[machine.id] = made
        if dies:
            self.kill_server(dice.choice([0, 20, 600]))
            return False
        self.refused += bool(blame)
        message = "timed out" if loses else "the cloud says no" if blame else ""
        machines.answered(
            self.cluster, machine, message, self.now, refused=None if loses else blame, again=again
        )
        return not message

    def _check_caps(self):
        headrooms = {name: Headroom.of(pool.record.spec) for name, pool in self.cluster.pools.items()}
        for each in self.listed.values():
            if self.now.wall < each.ended_at + _SHUTTING_DOWN_S:
                assert not headrooms[each.pool].lacks(each.shape), "no cap is exceeded"
                headrooms[each.pool].take(each.shape)
