"""The orders that one commit's events come to."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from rota.core.inputs.slots import BytesSent
from rota.model import events
from rota.model.cluster.nodes import Slot, SlotRole
from rota.model.jobs.node_setup import NodeUse
from rota.model.jobs.sweeps import Sweep
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.server.auth.guard import Auth, Caller
from rota.server.commands import dependencies
from rota.server.commands.task_credentials import PoolCredentials
from rota.server.files import task_files
from rota.server.links import input_results, wide_orders
from rota.server.writer import Writer
from rota.wire import slots

_REMEMBERED = 10_000
_LEAVING_S = 15  # before a node ends, for the files of its stopped tasks to reach the server


@dataclass
class Sent:
    """What a node has had since it connected."""

    blobs: set[tuple[int, str]] = field(default_factory=set)  # by job
    # The last row of files, by slot and by whether it was for a retry.
    rows: dict[tuple[int, bool], int] = field(default_factory=dict)


class Dispatch:
    def __init__(self, writer: Writer, auth: Auth, pool_credentials: PoolCredentials) -> None:
        self._writer = writer
        self._auth = auth
        self._pool_credentials = pool_credentials
        self._specs: dict[tuple[int, str | None], TaskSpec] = {}  # by job and pool
        self._without_inputs: set[int] = set()  # jobs

    def orders(self, event: events.SlotEvent, node: Caller, sent: Sent) -> list[slots.Order]:
        match event:
            case events.BatchAssigned():
                return [self._run(event, node, sent)]
            case events.BatchRecalled(slot, batch, kill, reason):
                return [slots.Recall(slot.id, batch, kill, reason)]
            case events.SlotReleased(slot):
                return [slots.Close(slot.id)]
            case events.SlotGranted(slot):
                return self._grant(slot, node, sent)

    def _run(self, batch: events.BatchAssigned, node: Caller, sent: Sent) -> slots.Run:
        slot = batch.slot
        inputs = []
        if slot.job not in self._without_inputs:
            wanted = self._inputs_of(slot.job, range(batch.first, batch.stop), node)
            inputs = self._writer.store.payloads.inputs(slot.job, wanted.start, wanted.stop)
        if not inputs:
            self._without_inputs.add(slot.job)
        run = slots.Run(slot.id, batch.batch, batch.first, batch.stop, batch.attempt, batch.quick, inputs)
        if slot.role is SlotRole.LEADER:
            run = replace(run, peers=wide_orders.peers(self._writer.cluster.slots[slot.id]))
        run = self._with_counterparts(self._with_results(run, slot), slot)
        for piece in run.inputs:
            self._count(slot, piece.size_bytes, piece.blobs, sent)
        if run.result_blobs:
            self._count(slot, 0, run.result_blobs, sent)
        return self._with_files(run, slot, node, sent)

    def _inputs_of(self, job: int, tasks: range, node: Caller) -> range:
        """In a grid, many tasks share a row."""
        if self._writer.cluster.jobs[job].record.calls:
            return tasks
        program = self._spec(job, node.grant.pool).program
        return Sweep(program).rows_of(tasks) if isinstance(program, Command) and program.grid else tasks

    def _with_counterparts(self, run: slots.Run, slot: Slot) -> slots.Run:
        job = self._writer.cluster.jobs[slot.job]
        if not job.pairing:
            return run
        outcomes = dependencies.outcomes_by_task(self._writer, job.record, range(run.first, run.stop))
        return replace(run, counterparts=outcomes)

    def _with_results(self, run: slots.Run, slot: Slot) -> slots.Run:
        """Those of the calls that its own take as inputs."""
        job = self._writer.cluster.jobs[slot.job]
        if not job.graph or not run.inputs:
            return run
        found = input_results.for_batch(self._writer, job, slot, run.batch, range(run.first, run.stop))
        return replace(run, results=found.packed, has_chain=found.has_chain, result_blobs=found.blobs)

    def _grant(self, slot: Slot, node: Caller, sent: Sent) -> list[slots.Order]:
        opened = self._open(slot, node)
        use = self._writer.cluster.jobs[slot.job].uses.get(slot.node)
        staged = use.blobs if use else []
        self._count(slot, 0, [*opened.spec.blobs(in_place=opened.in_place), *staged], sent)
        # Only on this order does a setup slot start its process, and a wide one say that it is ready.
        if use or opened.setup_slot is not None or opened.node_rank is not None:
            return [opened, slots.StageFiles(slot.id, use or NodeUse(""))]
        return [opened]

    def _open(self, slot: Slot, node: Caller) -> slots.Open:
        cluster = self._writer.cluster
        settings = self._writer.settings
        live = cluster.jobs[slot.job]
        job = live.record
        constraints = job.policy.constraints
        setup_slot = None
        if constraints.forked:
            holder = live.setup_slots.get(slot.node)
            setup_slot = holder.record.id if holder else 0
        record = cluster.nodes[slot.node].record
        info, lease = record.info, record.lease
        spec = self._spec(job.id, node.grant.pool)
        request = job.policy.request_after(slot.allocation.doublings)
        request = replace(request, cpus=slot.allocation.cpus or request.cpus)
        if slot.queue != job.policy.queue:
            # Its job has moved, and its task may not stay longer than is allowed here.
            most_s = self._writer.cluster.queues[slot.queue].record.max_time_s
            request = replace(request, time_s=min(filter(None, (request.time_s, most_s)), default=None))
        batch_compat = spec.program.batch_compat if isinstance(spec.program, Command) else None
        if batch_compat and not batch_compat.limits_memory:
            request = replace(request, memory_bytes=None)
        runs_once = job.tasks.total == 1 and not job.calls and not job.policy.has_retries
        opened = slots.Open(
            slot=slot.id,
            job=job.id,
            name=job.name,
            owner=job.owner,
            request=request,
            spec=spec,
            many_tasks=job.tasks.total > 1,
            output_limit_bytes=settings.output_limit_bytes,
            kill_grace_s=settings.kill_grace_s,
            in_place=self._is_in_place(slot),
            shares_disk=constraints.origin.seen_from(info.site),
            keeps_files=constraints.keeps_files and (info.keeps_files or not constraints.forked),
            secret=None if node.role == "local" else self._auth.task_secret(slot.id),
            gpus=slot.allocation.gpu_devices,
            own_node=node.grant.owner == job.owner,
            setup_slot=setup_slot,
            queue=job.policy.queue,
            project=job.policy.project,
            has_retries=job.policy.has_retries or bool(spec.warning_signal or spec.grace_s),
            submitted_at=job.submitted_at,
            booked_bytes=slot.allocation.memory_bytes,
            takes_blobs=runs_once and node.grant.job == job.id,
            outcomes=dependencies.outcomes(self._writer, job),
            resumes=bool(job.policy.resume),
            ends_in_s=self._ends_in_s(slot),
            ends_time_limit=bool(lease and lease.is_longest),
        )
        if slot.allocation.node_rank is None:
            return opened
        return wide_orders.opened(opened, slot, self._auth.task_seed(slot.allocation.leader or slot.id))

    def _is_in_place(self, slot: Slot) -> bool:
        """A task on several nodes is so on all or on none."""
        live = self._writer.cluster.slots[slot.id]
        constraints = live.job.record.policy.constraints
        return all(constraints.in_place(part.node.record.info.site) for part in live.parts)

    def _ends_in_s(self, slot: Slot) -> float | None:
        cluster = self._writer.cluster
        leases = (part.node.record.lease for part in cluster.slots[slot.id].parts)
        ends = [
            lease.ends_at - min(_LEAVING_S, lease.life_s / 10) for lease in leases if lease and lease.ends_at
        ]
        return min(ends) - cluster.wall if ends else None

    def _with_files(self, run: slots.Run, slot: Slot, node: Caller, sent: Sent) -> slots.Run:
        """A command's retry gets what it wrote before. A worker's copy gets the changes that it has not had."""
        cluster = self._writer.cluster
        is_retry = run.attempt > 1
        live = cluster.jobs[slot.job]
        job = live.record
        constraints = job.policy.constraints
        if constraints.snapshot_bytes is None or not (job.calls or is_retry or job.inherits_by_task):
            return run
        in_place = self._is_in_place(slot)
        if not job.calls:
            spec = self._spec(job.id, node.grant.pool)
            span = range(run.first, run.stop)
            return replace(run, carried=task_files.carried(self._writer, job, spec, span, in_place=in_place))
        if in_place:
            return run
        if live.graph:
            run = replace(run, in_graph=True)
        if job.upstream:  # its changes are added on their way out, with those of its inputs
            return run
        if len(sent.rows) > _REMEMBERED:
            sent.rows = {key: row for key, row in sent.rows.items() if key[0] in cluster.slots}
        after = sent.rows.get((slot.id, is_retry))
        if after is None:
            after = self._spec(job.id, node.grant.pool).fresh_after
        sent.rows[slot.id, is_retry] = self._writer.store.files.last_row(job.id)
        return replace(run, changes=task_files.changes(self._writer, job.id, after, of_workers=is_retry))

    def _spec(self, job: int, pool: str | None) -> TaskSpec:
        if (job, pool) not in self._specs:
            spec = self._writer.store.payloads.spec(job)
            self._specs[job, pool] = replace(
                spec,
                credential=spec.credential or self._pool_credentials.current(pool),
                snapshot=spec.inherited or spec.snapshot,
                inherited=None,
                evidence=None,
                notify=(),
                mail=(),
            )
        return self._specs[job, pool]

    def _count(self, slot: Slot, size_bytes: int, blobs: Iterable[str], sent: Sent) -> None:
        """A node keeps the blobs that it has been sent, so each counts once."""
        new = {blob for blob in blobs if (slot.job, blob) not in sent.blobs}
        if new:
            if len(sent.blobs) > _REMEMBERED:
                sent.blobs.clear()
            sent.blobs.update((slot.job, blob) for blob in new)
            owner = self._writer.cluster.jobs[slot.job].record.owner
            size_bytes += self._writer.store.blobs.size(owner, new)
        self._writer.apply(BytesSent(slot.id, size_bytes))
