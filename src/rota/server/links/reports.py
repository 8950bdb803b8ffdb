"""Taking a stretch of a slot's journal into the core and the store, within a commit."""

from collections.abc import Iterable

from msgspec.structs import replace

from rota.core.inputs.slots import JournalRead, NoteArrived, TasksEnded, TasksReturned, TaskStarted
from rota.core.state.clock import Now
from rota.core.state.live import LiveSlot
from rota.model.files.deliveries import Delivery
from rota.model.files.snapshots import blobs_of
from rota.model.jobs.tasks import Blob, Phase
from rota.server.files.file_delivery import FileDelivery
from rota.server.links import missing_results
from rota.server.writer import Writer
from rota.wire import slots

_SKEW_S = 2  # less than this may be the time that a message spent on its way


class Reports:
    def __init__(self, writer: Writer, delivery: FileDelivery) -> None:
        self._writer = writer
        self._delivery = delivery

    def take(self, slot: LiveSlot, message: slots.Reports, now: Now) -> bool:
        """False if there is no room for them."""
        has_space = self._writer.disk.take(message.end - message.offset)
        if not has_space and not is_stopping(slot):
            return False
        skew_s = message.clock - now.wall
        named = slots.blobs_in(message.reports)
        for report in self._storable(slot, message, named, has_space):
            self._apply(slot, _on_this_clock(report, skew_s), now)
        self._count(slot, message, named)
        return True

    def _storable(
        self, slot: LiveSlot, message: slots.Reports, named: set[str], has_space: bool
    ) -> Iterable[slots.Report]:
        reports = message.reports
        if not has_space or slot.cut_task is not None:
            reports = missing_results.without_cancelled_output(self._writer, slot, reports)
        if not named and not slot.record.unstored:
            return reports
        blobs = self._writer.store.blobs
        owner = slot.job.record.owner
        missing = {
            blob: message.unstored.get(blob, missing_results.NO_REASON)[:1_000]
            for blob in named
            if not blobs.has(owner, blob)
        }
        return (
            amended
            for report in reports
            for amended in missing_results.amend(self._writer, slot, report, missing)
        )

    def _count(self, slot: LiveSlot, message: slots.Reports, named: set[str]) -> None:
        usage = [used for report in message.reports if type(report) is slots.Ended for used in report.usage]
        blob_bytes = self._writer.store.blobs.size(slot.job.record.owner, named) if named else 0
        returned_bytes = message.end - message.offset + blob_bytes
        busy_s = sum(used.wall_s for used in usage)
        self._writer.apply(JournalRead(message.slot, message.end, len(usage), busy_s, returned_bytes))

    def _apply(self, slot: LiveSlot, report: slots.Report, now: Now) -> None:
        writer = self._writer
        store = self._writer.store
        job = slot.job
        match report:
            case slots.Ended(batch, first, ending, usage, values):
                writer.apply(TasksEnded(slot.record.id, batch, first, ending, usage, values))
                if large := [value.digest for value in values if type(value) is Blob]:
                    store.payloads.keep_blobs(job.record.id, large)
            case slots.Wrote(batch, task, stream, data) if task in slot.batches.get(batch, ()):
                store.output.add(job.record.id, task, job.tasks[task].attempts + 1, stream, data)
            case slots.Made(batch, task) if task is None or task in slot.batches.get(batch, ()):
                attempt = 0 if task is None else job.tasks[task].attempts + 1
                state = Delivery.PENDING if report.returns else Delivery.INTERNAL
                store.files.add(job.record.id, task, attempt, report.entries, report.lost, state)
                store.payloads.keep_blobs(job.record.id, blobs_of(report.entries))
                self._delivery.files_came(job.record.id)
            case slots.Noted(batch, note) if writer.apply(NoteArrived(slot.record.id, batch, note)):
                store.notes.add(job.record.id, replace(note, node=slot.record.node))
                store.payloads.keep_blobs(job.record.id, slots.blobs_in([report]))
            case slots.Started(batch, task, at):
                writer.apply(TaskStarted(slot.record.id, batch, task, at))
            case slots.Returned(batch, first, fault):
                writer.apply(TasksReturned(slot.record.id, batch, first, fault and fault[:1_000]))


def is_stopping(slot: LiveSlot) -> bool:
    """Cancelling must work on a full disk, since only a finished job can be deleted."""
    runs = (run for span in slot.batches.values() for run in slot.job.tasks.runs(span.start, span.stop))
    return any(task_state.phase is Phase.STOPPING for _, _, task_state in runs)


def _on_this_clock(report: slots.Report, skew_s: float) -> slots.Report:
    """Durations come from a monotonic clock and are right. Only moments need moving."""
    if abs(skew_s) > _SKEW_S and isinstance(report, slots.Started):
        return replace(report, at=report.at - skew_s)
    if abs(skew_s) > _SKEW_S and isinstance(report, slots.Ended):
        return replace(
            report, usage=[replace(used, started_at=used.started_at - skew_s) for used in report.usage]
        )
    return report
