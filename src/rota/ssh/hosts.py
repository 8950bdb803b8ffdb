"""Lists of hosts, from patterns, files and commands. Nothing that comes out can be read as an ssh option."""

import math
import os
import re
import subprocess
from collections.abc import Iterable, Iterator

from rota.errors import UsageError

MAX_HOSTS = 10_000
MAX_LIST_BYTES = 4 << 20
_MAX_PATTERN_LENGTH = 100_000
_MAX_TARGET_LENGTH = 320

_HINT = "write hosts like ws01,ws02 or 'ws[01-40]' or me@ws01, or give @FILE or '!COMMAND'"
_TARGET = re.compile(r"(?:\w[\w.@-]*@)?(?:\w[\w.-]*|[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*)", re.ASCII)
_WORD = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18})(?:/([1-9][0-9]{0,17}))?)?\s*")


def expand(pattern: str) -> list[str]:
    """The hosts of a pattern like `me@ws[01-40],big`, in the order written, each once."""
    if targets := _distinct(_targets(pattern)):
        return targets
    raise UsageError("the list of hosts is empty", _HINT)


def resolve(sources: Iterable[str], exclude: Iterable[str] = ()) -> list[str]:
    """A source is a pattern, `@FILE`, a path with a slash in it, or `!COMMAND`."""
    listed = _distinct(target for source in sources for target in _read(source))
    if not listed:
        raise UsageError("the list of hosts is empty", _HINT)
    excluded = {host_name(target).lower() for source in exclude for target in _read(source)}
    if targets := [target for target in listed if host_name(target).lower() not in excluded]:
        return targets
    raise UsageError("every host is excluded", "list more hosts, or exclude fewer")


def host_name(target: str) -> str:
    return target.rpartition("@")[2]


def fold(names: Iterable[str]) -> str:
    """The shortest pattern for these hosts."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    names = list(names)
    try:
        return str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP))
    except NodeSetException:  # a name with a number too long to be an index
        return ",".join(names)


def check_target(target: str) -> str:
    if len(target) > _MAX_TARGET_LENGTH or not _TARGET.fullmatch(target):
        has_port = re.fullmatch(r"[^:]+:[0-9]+", target)
        hint = "give the host a Port in ~/.ssh/config" if has_port else _HINT
        raise UsageError(f"{target[:60]!r} is not a host name", hint)
    return target


def _distinct(targets: Iterable[str]) -> list[str]:
    seen: dict[str, None] = {}
    for count, target in enumerate(targets):
        seen[target] = None
        if len(seen) > MAX_HOSTS or count > 10 * MAX_HOSTS:
            raise UsageError(f"too many hosts: the limit is {MAX_HOSTS:,}", "list fewer")
    return list(seen)


def _read(source: str) -> list[str]:
    if source.startswith("!"):
        where = f"the output of {source[1:]!r}"
        data = _output_of(source[1:])
    elif source.startswith("@") or "/" in _BRACKETS.sub("", source):
        where = source.removeprefix("@")
        try:
            with open(os.path.expanduser(where), "rb") as file:
                data = file.read(MAX_LIST_BYTES + 1)
        except OSError as error:
            raise UsageError(f"cannot read the host file {where}: {error.strerror}", _HINT) from None
    else:
        return _distinct(_targets(source))
    if len(data) > MAX_LIST_BYTES:
        raise UsageError(f"{where} is too long for a list of hosts", f"the limit is {MAX_HOSTS:,} hosts")
    return _distinct(_lines(data, where))


def _output_of(command: str) -> bytes:
    with subprocess.Popen(command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout
        data: bytes = process.stdout.read(MAX_LIST_BYTES + 1)
        if len(data) > MAX_LIST_BYTES:
            process.kill()
        elif status := process.wait():
            raise UsageError(
                f"the command that lists hosts, {command!r}, exited with {status}", "try it in a shell"
            )
    return data


def _lines(data: bytes, where: str) -> Iterator[str]:
    if b"\0" in data:
        raise UsageError(f"{where} is not UTF-8 text", "save it as UTF-8, with a host on each line")
    for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), 1):
        try:
            targets = _distinct(_targets(line.partition("#")[0]))
            if count := next(filter(str.isdigit, targets[1:]), None):  # as in a machine file: ws01 4
                raise UsageError(
                    f"{count} is a number, not a host", "list hosts only; --per-host limits their tasks"
                )
            yield from targets
        except UsageError as error:
            raise UsageError(f"{where}, line {number}: {error.message}", error.hint) from None


def _targets(text: str) -> Iterator[str]:
    for word in _WORD.findall(text):
        yield from map(check_target, _expand_word(word) if "[" in word else [word])


def _expand_word(word: str) -> list[str]:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    shown = repr(word[:60])
    if len(word) > _MAX_PATTERN_LENGTH or not _TARGET.fullmatch(_BRACKETS.sub("0", word)):
        raise UsageError(f"{shown} is not a host pattern", _HINT)
    # Counted first, because NodeSet would build every member of a range.
    if math.prod(_count(ranges, shown) for ranges in _BRACKETS.findall(word)) > MAX_HOSTS:
        raise UsageError(f"too many hosts in {shown}: the limit is {MAX_HOSTS:,}", "list fewer")
    user, at, pattern = word.rpartition("@")
    try:
        return [user + at + name for name in NodeSet(pattern, resolver=RESOLVER_NOGROUP)]
    except NodeSetException as error:
        raise UsageError(f"{shown} is not a host pattern: {str(error)[:100]}", _HINT) from None


def _count(ranges: str, shown: str) -> int:
    count = 0
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"{shown} has a bad range, {part[:40]!r}", "write ranges like [1-9,12,20-40/2]")
        count += (int(match[2] or match[1]) - int(match[1])) // int(match[3] or 1) + 1
    return count
