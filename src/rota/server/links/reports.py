"""Taking a stretch of a slot's journal into the core and the store, within a commit."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from rota.core.inputs.slots import (
    JournalRead,
    LargeResultsMade,
    NoteArrived,
    TasksEnded,
    TasksReturned,
    TaskStarted,
)
from rota.core.state.clock import Now
from rota.core.state.live import LiveSlot
from rota.model.files.deliveries import Delivery
from rota.model.files.snapshots import blobs_of
from rota.model.jobs.tasks import Blob, Cause, Phase
from rota.server.files.file_delivery import FileDelivery
from rota.server.files.graph_files import GraphFiles
from rota.server.links import missing_results
from rota.server.writer import Writer
from rota.wire import slots

_SKEW_S = 2  # less than this may be the time that a message spent on its way


class Reports:
    def __init__(self, writer: Writer, delivery: FileDelivery, graph_files: GraphFiles) -> None:
        self._writer = writer
        self._delivery = delivery
        self._graph_files = graph_files

    def take(self, slot: LiveSlot, message: slots.Reports, now: Now) -> bool:
        """False if the disk has no space for them."""
        writer = self._writer
        journal_bytes = message.end - message.offset
        has_space = writer.disk.take(journal_bytes)
        if not has_space and not is_stopping(slot):
            return False
        reports = message.reports
        if not has_space or slot.cut_task is not None:
            reports = missing_results.without_cancelled_output(writer, slot, reports)
        named = slots.blobs_in(message.reports)
        blob_sizes = writer.store.blobs.sizes(slot.job.record.owner, named) if named else {}
        skew_s = message.clock - now.wall
        for report in self._storable(slot, reports, named.difference(blob_sizes), message.unstored):
            if blob_sizes and isinstance(report, slots.Ended):
                self._note_large_results(slot, report, blob_sizes)
            self._apply(slot, _on_this_clock(report, skew_s) if abs(skew_s) > _SKEW_S else report)
        usage = [used for report in message.reports if type(report) is slots.Ended for used in report.usage]
        busy_s = sum(used.wall_s for used in usage)
        returned_bytes = journal_bytes + sum(blob_sizes.values())
        writer.apply(JournalRead(message.slot, message.end, len(usage), busy_s, returned_bytes))
        return True

    def _note_large_results(self, slot: LiveSlot, ended: slots.Ended, blob_sizes: Mapping[str, int]) -> None:
        values = enumerate(ended.values, ended.first)
        sizes = {task: blob_sizes[value.digest] for task, value in values if type(value) is Blob}
        self._writer.apply(LargeResultsMade(slot.record.id, sizes))

    def _keep_large_values(self, job: int, ended: slots.Ended) -> None:
        payloads = self._writer.store.payloads
        values = enumerate(ended.values, ended.first)
        blobs = {task: value.digest for task, value in values if type(value) is Blob}
        if ended.ending.cause is Cause.SUCCESS:
            payloads.keep_results(job, blobs)
        else:
            payloads.keep_blobs(job, blobs.values())

    def _storable(
        self, slot: LiveSlot, reports: list[slots.Report], missing: set[str], reasons: Mapping[str, str]
    ) -> Iterable[slots.Report]:
        """`reasons` are the agent's, for the blobs that it could not send."""
        if not missing and not slot.record.unstored:
            return reports
        why = {blob: reasons.get(blob, missing_results.NO_REASON)[:1_000] for blob in missing}
        # Lazily, since each is judged by what those before it have done to the slot.
        return (each for report in reports for each in missing_results.amend(self._writer, slot, report, why))

    def _apply(self, slot: LiveSlot, report: slots.Report) -> None:
        writer = self._writer
        store = writer.store
        key = slot.record.id
        job = slot.record.job
        match report:
            case slots.Ended(batch, first, ending, usage, values, reported):
                writer.apply(TasksEnded(key, batch, first, ending, usage, values, reported))
                self._graph_files.calls_ended(slot)
                if Blob in map(type, values):
                    self._keep_large_values(job, report)
            case slots.Wrote(batch, task, stream, data) if task in slot.batches.get(batch, ()):
                store.output.add(job, task, slot.job.tasks[task].attempts + 1, stream, data)
            case slots.Made(batch, task) if task is None or task in slot.batches.get(batch, ()):
                attempt = 0 if task is None else slot.job.tasks[task].attempts + 1
                state = Delivery.PENDING if report.returns else Delivery.INTERNAL
                store.files.add(job, task, attempt, report.entries, report.lost, state)
                store.payloads.keep_blobs(job, blobs_of(report.entries))
                self._delivery.files_came(job)
                if task is None:
                    self._graph_files.files_came(slot)
            case slots.Noted(batch, note):
                if writer.apply(NoteArrived(key, batch, note)):
                    store.notes.add(job, replace(note, node=slot.record.node))
                    store.payloads.keep_blobs(job, slots.blobs_in([report]))
            case slots.Started(batch, task, at):
                writer.apply(TaskStarted(key, batch, task, at))
            case slots.Returned(batch, first, fault):
                writer.apply(TasksReturned(key, batch, first, fault and fault[:1_000]))


def is_stopping(slot: LiveSlot) -> bool:
    """Cancelling must work on a full disk, since only a finished job can be deleted."""
    runs = (run for span in slot.batches.values() for run in slot.job.tasks.runs(span.start, span.stop))
    return any(task_state.phase is Phase.STOPPING for _, _, task_state in runs)


def _on_this_clock(report: slots.Report, skew_s: float) -> slots.Report:
    """Durations come from a monotonic clock and are right. Only moments need moving."""
    if isinstance(report, slots.Started):
        return replace(report, at=report.at - skew_s)
    if isinstance(report, slots.Ended):
        usage = [replace(used, started_at=used.started_at - skew_s) for used in report.usage]
        return replace(report, usage=usage)
    return report
