"""Success means that the result is stored. A report that names a blob which the server lacks is made a failure.

A task's files are reported before its ending. So the loss of one is noted on the slot, and fails the next ending.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from rota.core.inputs.slots import FilesLost, OutputCut
from rota.core.state.live import LiveSlot
from rota.model.cluster.nodes import Drain
from rota.model.files.snapshots import blobs_of
from rota.model.jobs.tasks import Blob, Cause, Ending, Phase, Stream
from rota.server.writer import Writer
from rota.wire import slots

NO_REASON = "it did not reach the server"
_CUT = b"\n[rota: it was cancelled while the server's disk was full, so the rest of its output is lost]\n"


def amend(
    writer: Writer, slot: LiveSlot, report: slots.Report, missing: Mapping[str, str]
) -> Iterator[slots.Report]:
    """`missing` says why each such blob is."""
    lacking = sorted(slots.blobs_in([report]) & missing.keys()) if missing else []
    why = missing[lacking[0]] if lacking else None
    if isinstance(report, slots.Ended) and (why or slot.record.unstored):
        yield from _one_by_one(slot, report, missing, slot.record.unstored)
        writer.apply(FilesLost(slot.record.id, None))
    elif not why:
        yield report
    else:
        if isinstance(report, slots.Made):
            entries = [entry for entry in report.entries if missing.keys().isdisjoint(blobs_of([entry]))]
            yield replace(report, entries=entries, lost=f"they cannot be stored: {why}")
        writer.apply(FilesLost(slot.record.id, f"its files cannot be stored: {why}"))


def without_cancelled_output(
    writer: Writer, slot: LiveSlot, reports: list[slots.Report]
) -> list[slots.Report]:
    """For a full disk. A note stands in for what is left out."""
    kept = list[slots.Report]()
    for report in reports:
        if not isinstance(report, slots.Wrote) or not _is_cancelled(slot, report.batch, report.task):
            kept.append(report)
        elif slot.cut_task != report.task:
            writer.apply(OutputCut(slot.record.id, report.task))
            kept.append(replace(report, stream=Stream.STDERR, data=_CUT))
        if isinstance(report, slots.Ended) and report.first + len(report.usage) > (slot.cut_task or 0):
            writer.apply(OutputCut(slot.record.id, None))
    return kept


def _is_cancelled(slot: LiveSlot, batch: int, task: int) -> bool:
    return task in slot.batches.get(batch, ()) and slot.job.tasks[task].phase is Phase.STOPPING


def _one_by_one(
    slot: LiveSlot, ended: slots.Ended, missing: Mapping[str, str], files_lost: str | None
) -> Iterator[slots.Ended]:
    for index, usage in enumerate(ended.usage):
        task = ended.first + index
        values = ended.values[index : index + 1]
        why = next((missing.get(value.digest) for value in values if type(value) is Blob), None)
        is_success = ended.ending.cause is Cause.SUCCESS
        if not why and not (files_lost and is_success):
            yield slots.Ended(
                ended.batch, task, ended.ending, [usage], values, ended.reported[index : index + 1]
            )
        elif _is_cancelled(slot, ended.batch, task) or slot.node.record.drain is Drain.NOW:
            yield slots.Ended(ended.batch, task, Ending(Cause.CANCELLED), [usage])
        else:
            what = "its result" if is_success else f"its {ended.ending.kind}"
            detail = f"{what} cannot be stored: {why}" if why else files_lost
            yield slots.Ended(ended.batch, task, Ending(Cause.FILES_LOST, detail=detail), [usage])
