"""Finding what tasks wrote in the submit directory itself, for a task that is to go on elsewhere."""

import contextlib
import os
from collections.abc import Callable, Iterator

from rota.host.files import archives, exclusions
from rota.model.files.snapshots import Entry

_CLOCK_SLACK_S = 2  # a file server has its own clock


def changed_within(status: os.stat_result, since: float, until: float = float("inf")) -> bool:
    return since - _CLOCK_SLACK_S <= status.st_ctime <= until + _CLOCK_SLACK_S


def find(directory: str, is_wanted: Callable[[str, os.stat_result], bool]) -> Iterator[tuple[Entry, str]]:
    """Each with where it is. Ignore rules do not count, since results are often ignored."""
    top, home = os.path.realpath(directory), exclusions.own_home()
    pending = [("", top)]
    while pending:
        prefix, source = pending.pop()
        for item, status in listing(source):
            is_directory, is_new = item.is_dir(follow_symlinks=False), is_wanted(prefix + item.name, status)
            if not (is_new or is_directory) or item.name in exclusions.NEVER_SEARCHED:
                continue
            if exclusions.is_secret(item.path, status, home):
                continue
            if is_directory:
                if exclusions.is_installed(item.path):
                    continue
                pending.append((f"{prefix}{item.name}/", item.path))
            entry = archives.describe(prefix + item.name, item.path, status, top) if is_new else None
            if isinstance(entry, Entry):
                yield entry, item.path


def listing(directory: str) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    """Other programs may be at work here, so anything can vanish."""
    with contextlib.suppress(OSError), os.scandir(directory) as items:
        for item in items:
            try:
                status = item.stat(follow_symlinks=False)
            except OSError:
                continue
            yield item, status


def pack(found: list[tuple[Entry, str]], packer: archives.Packer) -> list[Entry]:
    for entry, source in sorted(found, key=lambda pair: pair[0].path):
        try:
            packer.add(entry, source)
        except (FileNotFoundError, PermissionError) as error:
            if error.filename != source:
                raise
    return packer.finish()
