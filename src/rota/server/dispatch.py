"""The orders that one commit's events come to."""

from collections.abc import Iterable

from msgspec.structs import replace

from rota.model import events
from rota.model.files import Entry
from rota.model.nodes import Slot
from rota.model.uses import NodeUse
from rota.model.work import Command, Work
from rota.server import files
from rota.server.auth import Auth, Caller
from rota.server.proxies import PoolProxies
from rota.server.writer import Writer
from rota.wire import slots

Sent = set[tuple[int, str]]  # the jobs' blobs that a node has
_REMEMBERED_BLOBS = 10_000


class Dispatch:
    def __init__(self, writer: Writer, auth: Auth, pool_proxies: PoolProxies) -> None:
        self._writer, self._auth, self._pool_proxies = writer, auth, pool_proxies
        self._works: dict[tuple[int, str | None], Work] = {}  # by job and pool
        self._plain: set[int] = set()  # jobs whose tasks have no inputs

    def orders(self, event: events.SlotEvent, node: Caller, sent: Sent) -> list[slots.Order]:
        slot = event.slot
        match event:
            case events.BatchAssigned(_, batch, first, stop, attempt, quick):
                inputs = (
                    []
                    if slot.job in self._plain
                    else self._writer.store.payloads.inputs(slot.job, first, stop)
                )
                if not inputs:
                    self._plain.add(slot.job)
                for piece in inputs:
                    self._count(slot, piece.size_bytes, piece.blobs, sent)
                carried = self._carried(slot, node, range(first, stop)) if attempt > 1 else {}
                return [slots.Run(slot.id, batch, first, stop, attempt, quick, inputs, carried=carried)]
            case events.BatchRecalled(_, batch, kill):
                return [slots.Recall(slot.id, batch, kill)]
            case events.SlotReleased():
                return [slots.Close(slot.id)]
            case events.SlotGranted():
                opened, use = self._open(slot, node), self._writer.cluster.jobs[slot.job].uses.get(slot.node)
                self._count(
                    slot, 0, [*opened.work.blobs(in_place=opened.in_place), *(use.blobs if use else ())], sent
                )
                if use or opened.anchor is not None:
                    return [opened, slots.Furnish(slot.id, use or NodeUse(""))]
                return [opened]

    def _open(self, slot: Slot, node: Caller) -> slots.Open:
        cluster, settings = self._writer.cluster, self._writer.settings
        job, anchor = (live := cluster.jobs[slot.job]).record, live.anchors.get(slot.node)
        where, offer = job.terms.where, cluster.nodes[slot.node].record.offer
        work = self._work(job.id, node.grant.pool)
        request = replace(job.terms.request, cpus=slot.allotment.cpus or job.terms.request.cpus)
        if (
            isinstance(work.program, Command)
            and (foreign := work.program.foreign)
            and not foreign.limits_memory
        ):
            request = replace(request, memory_bytes=None)
        return slots.Open(
            slot=slot.id,
            job=job.id,
            name=job.name,
            owner=job.owner,
            request=request,
            work=work,
            many_tasks=job.tasks.total > 1,
            output_limit_bytes=settings.output_limit_bytes,
            kill_grace_s=settings.kill_grace_s,
            in_place=where.in_place(offer.site),
            shares_disk=where.origin.seen_from(offer.site),
            keeps_files=where.keeps_files and (offer.keeps_files or not where.forked),
            secret=None if node.role == "local" else self._auth.task_secret(slot.id),
            gpus=slot.allotment.cards,
            own_node=node.grant.owner == job.owner,
            anchor=(anchor.record.id if anchor else 0) if where.forked else None,
            queue=job.terms.queue,
            has_retries=job.terms.retries > 0,
        )

    def _carried(self, slot: Slot, node: Caller, span: range) -> dict[int, list[Entry]]:
        cluster = self._writer.cluster
        job, site = cluster.jobs[slot.job], cluster.nodes[slot.node].record.offer.site
        if (where := job.record.terms.where).snapshot_bytes is None:
            return {}
        work = self._work(slot.job, node.grant.pool)
        return files.carried(self._writer, job, work, span, in_place=where.in_place(site))

    def _work(self, job: int, pool: str | None) -> Work:
        if (job, pool) not in self._works:
            work = self._writer.store.payloads.work(job)
            self._works[job, pool] = replace(
                work,
                proxy=work.proxy or self._pool_proxies.current(pool),
                snapshot=work.inherited or work.snapshot,
                inherited=None,
                evidence=None,
            )
        return self._works[job, pool]

    def _count(self, slot: Slot, size_bytes: int, blobs: Iterable[str], sent: Sent) -> None:
        """A node keeps the blobs that it has been sent, so each counts once."""
        live = self._writer.cluster.slots[slot.id]
        live.sent_bytes += size_bytes
        if new := {blob for blob in blobs if (slot.job, blob) not in sent}:
            if len(sent) > _REMEMBERED_BLOBS:
                sent.clear()
            sent.update((slot.job, blob) for blob in new)
            live.sent_bytes += self._writer.store.blobs.size(live.job.record.owner, new)
