"""Choosing and packing the files that an attempt leaves: those that go back, and those that a retry may need."""

import glob
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from rota.errors import RotaError
from rota.host.files import archives, gathering
from rota.host.files.file_versions import WriteMode
from rota.model.files.snapshots import Entry
from rota.model.jobs import templates
from rota.model.text import listed, shown
from rota.runner.files import write_modes
from rota.runner.files.parents import STRAYS
from rota.runner.files.selection import matcher, within_limit
from rota.runner.task_setup.task_environment import Surroundings

_MAX_GATHERED_BYTES = 16 << 30


class Collected(NamedTuple):
    entries: list[Entry]
    notes: list[str]
    lost: str | None = None  # why some or all did not go back


def results(
    around: Surroundings,
    write_mode: Callable[[str], WriteMode] | None = None,
    await_room: Callable[[int], None] | None = None,
) -> Collected:
    """What was written in the copy since `prepare` or the last time, and should go back."""
    opened, place, workdir, wanted = around.opened, around.place, around.workdir, around.opened.spec.collect
    if not workdir or not around.snapshot:
        return Collected([], [])
    kept = [f"its files are kept in {place.node}:{around.cwd}"] if opened.keeps_files else []
    patterns = _patterns(around)
    if kept and not patterns:
        return Collected([], kept)
    # A snapshot without a time is from a client that knows nothing of removals.
    removals = not patterns and bool(around.snapshot.taken_at) and not around.was_swept
    try:
        strays = around.parents.rescue() if around.parents and not patterns else []
        entries, notes, left_behind = workdir.collect(
            matcher(patterns),
            around.desk.results,
            place.max_transfer_bytes,
            removals=removals,
            write_mode=write_mode or write_modes.of_command(around),
            await_room=await_room,
        )
    except (OSError, RotaError) as error:
        return Collected([], kept, f"they cannot be sent back from {place.node}: {error}")
    if left_behind:
        return Collected(entries, kept, "; ".join(notes))
    if strays:
        lost = f"it wrote {listed(list(map(shown, strays)))}, above the submit directory, so see {STRAYS}/"
        return Collected(entries, notes, f"{lost}; submit from a directory that holds all that it writes")
    if wanted and len(entries) <= len(patterns) - len(wanted):
        notes.append(f"it wrote nothing that matches --collect {' '.join(patterns[: len(wanted)])}")
    return Collected(entries, notes + kept)


def for_retry(around: Surroundings) -> Collected:
    """What a failed attempt wrote that does not go back, and that the next may need on another node."""
    if not around.opened.has_retries or around.opened.keeps_files:
        return Collected([], [])
    try:
        if not around.snapshot:
            return _gather(around)
        if around.workdir and (patterns := _patterns(around)):
            returns, limit_bytes = matcher(patterns), around.place.max_transfer_bytes
            rest = around.workdir.collect(
                lambda path: not returns(path), around.desk.results, limit_bytes, removals=False
            )
            return Collected(rest.entries, rest.notes)
    except (OSError, RotaError) as error:
        return Collected([], [f"its files cannot be kept for a retry on another node: {error}"])
    return Collected([], [])


def _patterns(around: Surroundings) -> list[str]:
    """Of the files that go back; none means all."""
    values = {word: glob.escape(value) for word, value in around.values.items()}
    wanted = [templates.fill(pattern, values) for pattern in around.opened.spec.collect]
    outputs = [path.relative_to(around.cwd) for path in around.outputs if path.is_relative_to(around.cwd)]
    escaped = [f"./{glob.escape(str(path))}" for path in outputs]
    return [*wanted, *escaped] if wanted or around.opened.keeps_files else []


def _gather(around: Surroundings) -> Collected:
    """From the submit directory itself, where the files of other tasks cannot be told from this one's."""
    changed = gathering.find(
        around.cwd, lambda _, status: gathering.changed_within(status, around.prepared_at)
    )
    found, notes = list(islice(changed, archives.MAX_FILES)), list[str]()
    limit_bytes = around.place.max_transfer_bytes or _MAX_GATHERED_BYTES
    within = set(within_limit([entry for entry, _ in found], limit_bytes, notes))
    around.desk.results.mkdir(mode=0o700, parents=True, exist_ok=True)
    packer = archives.Packer(around.desk.results, large="copy")
    return Collected(gathering.pack([pair for pair in found if pair[0] in within], packer), notes)
