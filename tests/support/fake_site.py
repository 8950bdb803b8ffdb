"""The real core and store on a fake clock, with a batch system, the server's drivers and the agents played here."""

import math

from rota.core.autoscaler import listings, machines, pools, scaling
from rota.core.nodes import membership
from rota.model.cluster.clouds import Blame
from rota.model.cluster.nodes import NodeInfo
from rota.model.cluster.pools import Phase, PoolSpec, Sighting, Stage

from support.core_model import CoreModel


class Site(CoreModel):
    """Does what the server's drivers, the engines and the agents would."""

    def __init__(self, directory):
        self.held = {}  # by the engines: each job's pool and phase
        self.launched = []
        self.sizes = []  # of the same
        self.absent = set()  # the machines whose agents do not join
        self.refusing, self.blind, self.queueing = set(), set(), set()
        self.most_jobs = math.inf  # that the site allows, of all Slurm pools together
        self.loses_replies = self.boots_nothing = False
        self.memory_bytes = 8
        self.disk_bytes = None
        super().__init__(directory)

    def pool(self, name="hpc", kind="slurm", **settings):
        pools.put(
            self.cluster,
            PoolSpec(name, kind, **{"cpus": 2, "idle_timeout_s": 20} | settings),
            in_file=True,
        )
        self.step()
        return self.cluster.pools[name]

    def tick(self, seconds=1):
        for _ in range(seconds):
            self.pass_time(1)
            scaling.decide(self.cluster, self.now)
            self.step()
            for pool in list(self.cluster.pools.values()):
                self._drive(pool)
            self._boot()
            self.close_slots()
            for pool in self.cluster.pools.values():
                assert list(pool.machines.values()) == [
                    m for m in self.store.machine_records.machines() if m.pool == pool.record.spec.name
                ]

    def failure(self, job):
        """The ending of its one failed task."""
        [(signature, _, _)] = self.store.failures.signatures(job, 2)
        [ending] = self.store.failures.with_signature(job, signature, 2).values()
        return ending

    def stages(self, name="hpc"):
        return [machine.stage.value for machine in self.cluster.pools[name].machines.values()]

    def _drive(self, pool):
        name, cluster, now = pool.record.spec.name, self.cluster, self.now
        if name in self.blind:
            pool.trouble = "cannot list its machines: the controller does not answer"
            return
        seen = {
            key: Sighting("", str(key), phase, "(Resources)")
            for key, (of, phase) in self.held.items()
            if of == name
        }
        words = {machine.id: "" for machine in listings.missing(cluster, pool, seen, now.wall)}
        listings.observe(cluster, pool, seen, words, now.wall, now)
        self.step()
        for key in seen:
            if key not in pool.machines or pool.machines[key].stage is Stage.STOPPING:
                del self.held[key]
        for machine in [first for first, *_ in pool.engine_jobs() if first.stage is Stage.PLANNED]:
            machine = machines.ask(cluster, machine, now)
            self.step()
            self.launched.append(name)
            self.sizes.append(machine.allocation_size)
            if name in self.refusing or machine.allocation_size in self.refusing:
                machines.answered(cluster, machine, "quota exceeded", now, refused=Blame.POOL)
                break
            if pool.record.spec.kind == "slurm" and self._jobs_in_slurm() >= self.most_jobs:
                machines.found_full(cluster, machine, "MaxSubmitJobs", now)
                break
            self.held[machine.id] = name, Phase.QUEUED
            machines.answered(cluster, machine, "timed out" * self.loses_replies, now, refused=None)
        self.step()

    def _jobs_in_slurm(self):
        return sum(self.cluster.pools[name].record.spec.kind == "slurm" for name, _ in self.held.values())

    def _boot(self):
        for key, (name, phase) in list(self.held.items()):
            pool = self.cluster.pools.get(name)
            machine = pool and pool.machines.get(key)
            if phase is Phase.QUEUED and name not in self.queueing:
                self.held[key] = name, Phase.RUNNING
            elif (
                phase is Phase.RUNNING
                and machine
                and machine.stage is not Stage.STOPPING
                and not self.boots_nothing
            ):
                for each in pool.together_with(machine):
                    self._join(pool, each)

    def _join(self, pool, machine):
        node = self.cluster.nodes.get(machine.name)
        if machine.name in self.absent or (node and node.connected):
            return
        info = NodeInfo(
            pool.record.spec.cpus,
            self.memory_bytes,
            "a",
            disk_bytes=self.disk_bytes,
            bookable_disk_bytes=self.disk_bytes,
        )
        grant = pools.grant(self.cluster, pool.record.spec, machine.id)
        membership.join(self.cluster, machine.name, info, grant, set(node.slots if node else ()), self.now)
        machines.joined(self.cluster, self.cluster.nodes[machine.name], self.now)
        self.step()
