"""The real core on a fake clock, committing to a real store, with its invariants checked at every step."""

from collections import Counter

from rota.core import attempts, lifecycle, membership, placement, recovery
from rota.core.state import Cluster, Now
from rota.core.step import step
from rota.model import events
from rota.model.jobs import Request, Terms
from rota.model.nodes import Grant, Offer
from rota.model.tasks import FINAL, ON_SLOT, Cause, Ending, Usage
from rota.store.store import Store

SUCCESS = Ending(Cause.SUCCESS)
FAILURE = Ending(Cause.EXIT_CODE, exit_code=1)


class World:
    def __init__(self, directory):
        self.store = Store(directory / "rota.db", directory / "blobs")
        self.store.database._driver.execute("PRAGMA synchronous = OFF")
        self.store.records.add_user("ada")
        self.store.records.add_queue("default")
        self.cluster = Cluster()
        self.now = Now(1e9, 0)
        self.events = []
        self.final_results = Counter()
        self.attempts = Counter()

    def step(self):
        happened = step(self.cluster, self.now)
        with self.store.database.transaction():
            self.store.records.save(happened)
        self.events += happened
        self._check_events(happened)
        self._check_state()
        return happened

    def pass_time(self, seconds):
        self.now = Now(self.now.wall + seconds, self.now.monotonic + seconds)
        return self.step()

    def restart(self):
        records = self.store.records
        self.cluster = Cluster(self.cluster.policy, *records.last_ids())
        recovery.restore(self.cluster, records.nodes(), records.unfinished(), self.now)
        self.step()

    def join(self, name="n1", cpus=2, memory_bytes=8, held=None, incarnation="a", grant=None):
        known = self.cluster.nodes.get(name)
        held = (known.slots if known else ()) if held is None else held
        membership.join(
            self.cluster, name, Offer(cpus, memory_bytes, incarnation), grant or Grant(), set(held), self.now
        )
        return self.step()

    def silence(self, name="n1"):
        membership.fall_silent(self.cluster, self.cluster.nodes[name], self.now)
        self.step()

    def finished(self, dependencies):
        return {a.job: self.job(a.job).state for a in dependencies if a.job not in self.cluster.jobs}

    def submit(self, total=1, cpus=1, memory_bytes=None, **options):
        terms = Terms(Request(cpus, memory_bytes), **options)
        placement.check_possible(self.cluster, "ada", terms)
        job = lifecycle.submit(self.cluster, "job", "ada", terms, total, self.finished(terms.after), self.now)
        self.step()
        return job.record.id

    def live(self, job):
        records = self.store.records
        return self.cluster.jobs.get(job) or recovery.revive(
            self.cluster, records.saved(self.job(job)), self.now
        )

    def job(self, job):
        return self.store.records.job(job)

    def reason(self, job):
        return placement.explain(self.cluster, self.cluster.jobs[job])

    def slots(self, job):
        return list(self.cluster.jobs[job].slots.values())

    def end(self, slot, ending=SUCCESS, count=1, wall_s=1.0):
        batch, span = next(iter(slot.batches.items()))
        usage = [Usage(0, wall_s)] * min(count, len(span))
        attempts.ended(self.cluster, slot, batch, span.start, ending, usage, [], self.now)
        return self.step()

    def close_slots(self):
        for slot in list(self.cluster.slots.values()):
            if slot.record.closing:
                attempts.slot_ended(self.cluster, slot, None, self.now)
        self.step()

    def _check_events(self, happened):
        for event in happened:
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
            requests = [slot.job.record.terms.request for slot in node.slots.values()]
            assert node.cpus_used == sum(request.cpus for request in requests) <= node.record.cpus
            assert (
                node.memory_used_bytes
                == sum(r.memory_bytes or 0 for r in requests)
                <= node.record.memory_bytes
            )
        for key, job in self.cluster.jobs.items():
            record, saved = job.record, self.store.records.saved(self.job(key))
            assert saved.job == record, "the disk has all that the core has"
            assert saved.runs == [(first, standing) for first, _, standing in job.tasks.runs()]
            assert saved.slots == [slot.record for slot in job.slots.values()]
            held = [
                (t, s.record.id, b) for s in job.slots.values() for b, span in s.batches.items() for t in span
            ]
            runs = [(range(first, stop), standing) for first, stop, standing in job.tasks.runs()]
            sent = [(t, s.slot, s.batch) for span, s in runs if s.phase in ON_SLOT for t in span]
            assert sorted(held) == sent, "a task is on at most one slot"
            assert all(self.final_results[key, t] == 1 for span, s in runs if s.phase in FINAL for t in span)
            assert record.tasks.running <= (record.terms.max_running or record.tasks.total)
            assert record.terms.rerun or len(held) == len(job.busy), "what may not be rerun is not sent ahead"
            on_nodes = Counter(slot.record.node for slot in job.slots.values())
            assert max(on_nodes.values(), default=0) <= (record.terms.where.per_host or len(job.slots))
            assert not (record.waits_for and held), "nothing starts before its dependencies"
            assert not record.tasks.waiting or self.reason(key), "every waiting job has a reason"
