"""The real core on a fake clock, committing to a real store, with its invariants checked at every step."""

from collections import Counter

from msgspec.structs import replace

from rota.core.apply import apply
from rota.core.explain import start_estimate, wait_reasons
from rota.core.fit import capacity, limit_checks
from rota.core.inputs.cluster import AddUser, PutProject, PutQueue, PutUser, Restore, Tick
from rota.core.inputs.jobs import ReviveJob, SubmitJob
from rota.core.inputs.nodes import MemoryMeasured, NodeFellSilent, NodeJoined
from rota.core.inputs.slots import NoteArrived, SlotEnded, TasksEnded, WaitsChanged
from rota.core.jobs import admission
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.model import events, reasons
from rota.model.cluster.nodes import WHOLE, Gpu, Grant, NodeInfo, SlotRole
from rota.model.cluster.projects import Project
from rota.model.cluster.queues import Queue
from rota.model.cluster.users import Limits
from rota.model.jobs.job import JobPolicy, Resources
from rota.model.jobs.node_setup import Note, NoteKind
from rota.model.jobs.tasks import FINAL, ON_SLOT, Cause, Ending, Usage
from rota.store.db.sqlite import Sqlite
from rota.store.store import Store

from support.effort import EFFORT

SUCCESS = Ending(Cause.SUCCESS)
FAILURE = Ending(Cause.EXIT_CODE, exit_code=1)


def seeds(quick, thorough):
    """A few for `make test`, and for a longer search `thorough` for each unit of EFFORT."""
    return range(quick if EFFORT == 1 else thorough * EFFORT)


class CoreModel:
    def __init__(self, directory):
        self.store = Store(Sqlite(directory / "rota.db"), directory / "blobs")
        self.store.database._driver.execute("PRAGMA synchronous = OFF")
        self.cluster = Cluster()
        self.now = Now(1e9, 0)
        self.events = []
        self.final_results = Counter()
        self.attempts = Counter()
        self._checked_at = None
        self.restart()

    def apply(self, input):
        if not isinstance(input, Tick):
            self._checked_at = None
        return apply(self.cluster, input, self.now)

    def step(self):
        last_slot = self.cluster.last_slot
        was_due = self.cluster.is_pass_due
        self._had_slots = {key: bool(job.slots) for key, job in self.cluster.jobs.items()}
        self._batches = {key: job.record.batches for key, job in self.cluster.jobs.items()}
        happened = self.apply(Tick())
        if not (happened or was_due) and self._checked_at == self.now:  # it would find the same again
            return happened
        with self.store.database.transaction():
            self.store.records.save(happened)
        self.events += happened
        self._check_events(happened, last_slot)
        self._check_state()
        self._checked_at = self.now
        return happened

    def pass_time(self, seconds):
        self.now = Now(self.now.wall + seconds, self.now.monotonic + seconds)
        return self.step()

    def restart(self):
        records = self.store.records
        last = records.last_ids()
        self.cluster = Cluster(
            self.cluster.tuning,
            last_job=last.job,
            last_slot=last.slot,
            last_machine=last.machine,
            account="ada",
        )
        stored = records.queues(), records.users(), records.nodes(), records.unfinished()
        self.apply(
            Restore(
                *stored,
                self.store.machine_records.pools(),
                self.store.machine_records.machines(),
                self.store.machine_records.charges(0),
                projects=records.projects(),
            )
        )
        self.step()

    def join(
        self,
        name="n1",
        cpus=2,
        memory_bytes=8,
        held=None,
        incarnation="a",
        grant=None,
        gpus=(),
        mig=0,
        disk_bytes=None,
    ):
        known = self.cluster.nodes.get(name)
        held = (known.slots if known else ()) if held is None else held
        gpu_devices = tuple(Gpu(f"gpu{index}", memory_bytes=size) for index, size in enumerate(gpus))
        gpu_devices += tuple(Gpu(f"MIG-{index}", memory_bytes=1) for index in range(mig))
        info = NodeInfo(cpus, memory_bytes, incarnation, gpus=gpu_devices, disk_bytes=disk_bytes)
        self.apply(NodeJoined(name, info, grant or Grant(), held))
        return self.step()

    def silence(self, name="n1"):
        self.apply(NodeFellSilent(name))
        self.step()

    def finished(self, dependencies):
        return {a.job: self.job(a.job).state for a in dependencies if a.job not in self.cluster.jobs}

    def submit(
        self,
        total=1,
        cpus=1,
        memory_bytes=None,
        owner="ada",
        gpus=None,
        time_s=None,
        gpu_mem=None,
        parent=None,
        nodes=None,
        preemptible=False,
        disk_bytes=None,
        **options,
    ):
        policy = JobPolicy(
            Resources(cpus, memory_bytes, gpus, time_s, gpu_mem, nodes, preemptible, disk_bytes), **options
        )
        admission.check_open(self.cluster, owner, policy.queue)
        policy = admission.complete(self.cluster, owner, policy)
        admission.check_possible(self.cluster, owner, policy)
        finished = self.finished(policy.after)
        job = self.apply(SubmitJob("job", owner, policy, total, finished, parent and parent.record.id))
        self.step()
        return job

    def wait(self, slot, *jobs):
        """The slot's task waits for these jobs from now on, or for none."""
        self.apply(WaitsChanged(slot.record.id, frozenset(jobs)))
        return self.step()

    def set_queue(self, name="default", **changes):
        known = self.cluster.queues.get(name)
        self.apply(PutQueue(replace(known.record if known else Queue(name), **changes)))
        self.step()

    def set_user(self, name, **changes):
        self.apply(PutUser(replace(self.apply(AddUser(name)), **changes)))
        self.step()

    def set_project(self, name, **changes):
        known = self.cluster.projects.get(name)
        self.apply(PutProject(replace(known.record if known else Project(name), **changes)))
        self.step()

    def why(self, job):
        return start_estimate.of(self.cluster, self.cluster.jobs[job], self.now)

    def finish(self, job, after_s=0):
        """End the job's one running task, and let its slot close."""
        self.pass_time(after_s)
        [slot] = self.slots(job)
        self.end_everywhere(slot, wall_s=self.now.wall - slot.fed_at)
        self.close_slots()

    def ready(self, *slots):
        """These leaders and members say that their attempt can begin."""
        for slot in slots:
            self.apply(NoteArrived(slot.record.id, 0, Note(NoteKind.READY, number=20_000)))
        return self.step()

    def end_everywhere(self, slot, ending=SUCCESS, **options):
        if slot.is_wide:
            self.ready(*slot.parts)
        for part in slot.parts:
            self.end(part, ending, **options)

    def stop_preempted(self):
        for slot in list(self.cluster.slots.values()):
            if slot.record.preempted_for and slot.batches and not slot.leader:
                self.end_everywhere(slot, Ending(Cause.PREEMPTED))
        self.close_slots()

    def running(self):
        return sorted(s.record.job for s in self.cluster.slots.values() if s.batches and not s.leader)

    def live(self, job):
        if job not in self.cluster.jobs:
            self.apply(ReviveJob(self.store.records.saved(self.job(job))))
        return self.cluster.jobs[job]

    def job(self, job):
        return self.store.records.job(job)

    def reason(self, job):
        return wait_reasons.first(self.cluster, self.cluster.jobs[job])

    def slots(self, job):
        return list(self.cluster.jobs[job].slots.values())

    def end(self, slot, ending=SUCCESS, count=1, wall_s=1.0):
        batch, span = next(iter(slot.batches.items()))
        usage = [Usage(0, wall_s)] * min(count, len(span))
        self.apply(TasksEnded(slot.record.id, batch, span.start, ending, usage, []))
        return self.step()

    def use(self, used_bytes, name="n1"):
        """What the agent has measured, by slot."""
        self.apply(MemoryMeasured(name, {s.record.id: n for s, n in used_bytes.items()}))
        return self.step()

    def close_slots(self):
        for slot in list(self.cluster.slots.values()):
            if slot.record.closing:
                self.apply(SlotEnded(slot.record.id))
        self.step()

    def _check_events(self, happened, last_slot):
        for event in happened:
            is_new_slot = isinstance(event, events.SlotGranted) and event.slot.id > last_slot
            if is_new_slot and event.slot.role is not SlotRole.SETUP:
                self._check_grant(event.slot)
            if isinstance(event, events.BatchAssigned) and event.batch > self._batches.get(event.slot.job, 0):
                self._check_sharing(event.slot)
            if isinstance(event, events.TasksRetried):
                self.final_results.subtract((event.job, task) for task in range(event.first, event.stop))
            if isinstance(event, events.AttemptsEnded):
                for task in ((event.job, position) for position in range(event.first, event.stop)):
                    self.final_results[task] += event.final
                    self.attempts[task] += bool(event.attempt)
                    assert self.final_results[task] <= 1, "a task has one final result"
                    assert event.attempt in (0, self.attempts[task]), "attempts are numbered without gaps"

    def _check_state(self):
        for node in self.cluster.nodes.values():
            taken = [slot.record.allocation for slot in node.slots.values()]
            cpus = [set(slot.record.cpus) for slot in node.slots.values()]
            assert node.taken.cpus == len(set().union(*cpus)) <= node.record.cpus, "a lent CPU counts once"
            disk_bytes = sum(each.disk_bytes for each in taken)
            assert node.taken.disk_bytes == disk_bytes <= (node.record.info.disk_bytes or 0)
            booked = sum(each.memory_bytes for each in taken)
            assert node.taken.memory_bytes - node.unbooked_bytes == booked <= node.record.memory_bytes
            used = sum(max(s.record.allocation.memory_bytes, s.used_bytes or 0) for s in node.slots.values())
            assert node.taken.memory_bytes == sum(s.counted.memory_bytes for s in node.slots.values()) >= used
            for alone in (own for own, each in zip(cpus, taken, strict=True) if each.exclusive):
                assert all(own <= alone for own in cpus), "only lenders and borrowers share a whole node"
            for gpu in node.record.info.gpus:
                assert sum(each.gpu_shares for each in taken if gpu.id in each.gpu_devices) <= WHOLE
        assert {user.name: user for user in self.store.records.users()} == {
            name: user.record for name, user in self.cluster.users.items()
        }
        for key, job in self.cluster.jobs.items():
            record, saved = job.record, self.store.records.saved(self.job(key))
            assert saved.job == record, "the disk has all that the core has"
            assert saved.runs == [(first, state) for first, _, state in job.tasks.runs()]
            slots = sorted(job.all_slots, key=lambda slot: slot.record.id)
            assert saved.slots == [slot.record for slot in slots]
            held = [
                (t, s.record.id, b) for s in job.slots.values() for b, span in s.batches.items() for t in span
            ]
            runs = [(range(first, stop), state) for first, stop, state in job.tasks.runs()]
            sent = [(t, s.slot, s.batch) for span, s in runs if s.phase in ON_SLOT for t in span]
            assert sorted(held) == sent, "a task is on at most one slot"
            assert all(self.final_results[key, t] == 1 for span, s in runs if s.phase in FINAL for t in span)
            assert record.tasks.running <= (record.policy.max_running or record.tasks.total)
            assert record.policy.rerun or len(held) == len(job.busy), (
                "what may not be rerun is not sent ahead"
            )
            on_nodes = Counter(slot.record.node for slot in job.slots.values())
            assert max(on_nodes.values(), default=0) <= (record.policy.constraints.per_host or len(job.slots))
            assert not (record.waits_for and held), "nothing starts before its dependencies"
            reason = self.reason(key)
            assert not record.tasks.waiting or reason, "every waiting job has a reason"
            if reason == reasons.Vacating():
                records = [slot.record for slot in self.cluster.slots.values()]
                assert any(each.closing or each.preempted_for for each in records), "no capacity lies unused"
            for slot in job.all_slots:
                assert not slot.record.preempted_for or slot.record.allocation.preemptible
            for leader in (slot for slot in job.busy.values() if slot.is_wide and slot.has_begun):
                ended = [part.node_rank for part in leader.record.parts if part.node_rank]
                holding = [part.record.allocation.node_rank for part in leader.parts]
                assert sorted(ended + holding) == list(range(record.policy.request.nodes)), (
                    "it has all its nodes"
                )
                assert len({part.node for part in leader.parts}) == len(leader.parts)
            for member in job.member_slots.values():
                assert member.record.closing or member in member.leader.members, "no member is forgotten"
            if job.can_start:
                usable = (slot for slot in job.idle.values() if slot.node.connected)
                levels = [
                    (s.record.allocation.doublings, job.groups.on(s.record.node).doublings) for s in usable
                ]
                assert all(own != wanted for own, wanted in levels), "no slot is forgotten"

    def _check_sharing(self, record):
        slots = sorted(self.cluster.nodes[record.node].slots.values(), key=lambda slot: slot.record.id)
        for cpu in record.cpus:
            holders = [slot for slot in slots if cpu in slot.record.cpus]
            for lender in [slot for slot in holders if slot.record.id < record.id][-1:]:
                assert lender.awaits and lender.batches, (
                    "a task starts on a lent CPU only while its lender waits"
                )
            for borrower in (slot for slot in holders if slot.record.id > record.id and slot.batches):
                assert borrower.fed_at == self.now.wall, "no task starts on a CPU that it has lent"

    def _check_grant(self, record):
        slot = self.cluster.slots[record.id]
        policy, user, allocation = slot.job.record.policy, slot.job.user, record.allocation
        assert policy.queue in slot.node.record.queues and not slot.node.busy_gpus & set(
            allocation.gpu_devices
        )
        assert slot.node.taken.memory_bytes <= slot.node.record.memory_bytes, "use counts as a booking does"
        assert allocation.disk_bytes == (policy.request.disk_bytes or 0)
        assert not allocation.disk_bytes or capacity.free_disk_bytes(slot.node, slot.node.taken) >= 0
        assert allocation.gpu_parts >= int((policy.request.gpus or 0) * WHOLE)
        own = [other for other in self.cluster.slots.values() if other.job.user is user]
        own = [other for other in own if other.record.id <= record.id]
        if lenders := [other for other in own if other.lends_to(slot.job)]:
            own = [other for other in own if other.batches]
        lendable = {cpu for other in lenders for cpu in other.record.cpus}
        if lenders and allocation.cpus > 1:
            lendable |= {cpu for other in own if other.awaits for cpu in other.record.cpus}
        assert set(allocation.borrowed) <= lendable, (
            "only its own lenders lend, or for a wide job its owner's"
        )
        # For such a job, tasks that wait count for their GPUs alone.
        working = {other.record.id for other in own if not (lenders and other.awaits)}
        if allocation.preemptible:
            return
        own = [other.record for other in own if not other.record.allocation.preemptible]
        in_queue = limit_checks.limits_in(user, self.cluster.queues[record.queue].record)
        others = [
            s for s in self.cluster.slots.values() if s.job.user is not user and s.record.id < record.id
        ]
        others = [
            s.record for s in others if not s.record.allocation.preemptible and (s.batches or not lenders)
        ]
        working |= {other.id for other in others if not (lenders and self.cluster.slots[other.id].awaits)}
        project = self.cluster.project_of(slot.job)
        of_project = [s for s in own + others if self.cluster.project_of(self.cluster.jobs[s.job]) is project]
        for limits, held in (
            (user.record.limits, own),
            (in_queue, [s for s in own if s.queue == record.queue]),
            (
                self.cluster.queues[record.queue].record.total,
                [s for s in own + others if s.queue == record.queue],
            ),
            (project.record.limits if project else Limits(), of_project),
        ):
            if policy.interactive and limits is self.cluster.queues[record.queue].record.total:
                continue  # it may have the room for shells besides
            if limits.max_memory_bytes:
                assert sum(s.allocation.memory_bytes for s in held) <= limits.max_memory_bytes
            newest = {cpu: s.id for s in sorted(held, key=lambda s: s.id) for cpu in s.cpus}
            cpus = [cpu for cpu, holder in newest.items() if holder in working]
            if not lenders:  # a CPU that is lent from outside these limits counts where it came from
                outside = [s.record for s in self.cluster.slots.values() if s.record not in held]
                cpus = [cpu for cpu in cpus if not any(cpu in s.cpus and s.id < newest[cpu] for s in outside)]
            assert limits.max_cpus is None or len(cpus) <= limits.max_cpus
            if allocation.gpu_devices and limits.max_gpus is not None:
                assert sum(s.allocation.gpu_parts for s in held) <= limits.max_gpus * WHOLE
            if limits.max_jobs is not None and not self._had_slots.get(record.job):
                assert len({s.job for s in held if s.id in working}) <= limits.max_jobs
