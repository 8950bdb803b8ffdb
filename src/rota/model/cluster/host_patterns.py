"""Patterns of hosts and nodes, like `me@ws[01-40],big`. Nothing that comes out can be read as an ssh option."""

import math
import re
from collections.abc import Iterable, Iterator

from rota.errors import UsageError
from rota.model.input_limits import MAX_HOSTS

_MAX_PATTERN_LENGTH = 100_000
_MAX_TARGET_LENGTH = 320

HINT = "write hosts like ws01,ws02 or 'ws[01-40]' or me@ws01, or give @FILE or '!COMMAND'"
_TARGET = re.compile(r"(?:\w[\w.@-]*@)?(?:\w[\w.-]*|[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*)", re.ASCII)
_WORD = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18})(?:/([1-9][0-9]{0,17}))?)?\s*")


def expand(pattern: str) -> list[str]:
    """The hosts of a pattern like `me@ws[01-40],big`, in the order written, each once."""
    if targets := distinct(targets_in(pattern)):
        return targets
    raise UsageError("the list of hosts is empty", HINT)


def check_target(target: str) -> str:
    if len(target) > _MAX_TARGET_LENGTH or not _TARGET.fullmatch(target):
        has_port = re.fullmatch(r"[^:]+:[0-9]+", target)
        hint = "give the host a Port in ~/.ssh/config" if has_port else HINT
        raise UsageError(f"{target[:60]!r} is not a host name", hint)
    return target


def distinct(targets: Iterable[str]) -> list[str]:
    seen: dict[str, None] = {}
    for count, target in enumerate(targets):
        seen[target] = None
        if len(seen) > MAX_HOSTS or count > 10 * MAX_HOSTS:
            raise UsageError(f"too many hosts: the limit is {MAX_HOSTS:,}", "list fewer")
    return list(seen)


def targets_in(text: str) -> Iterator[str]:
    for word in _WORD.findall(text):
        yield from map(check_target, _expand_word(word) if "[" in word else [word])


def _expand_word(word: str) -> list[str]:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    shown = repr(word[:60])
    if len(word) > _MAX_PATTERN_LENGTH or not _TARGET.fullmatch(BRACKETS.sub("0", word)):
        raise UsageError(f"{shown} is not a host pattern", HINT)
    # Counted first, because NodeSet would build every member of a range.
    if math.prod(_count(ranges, shown) for ranges in BRACKETS.findall(word)) > MAX_HOSTS:
        raise UsageError(f"too many hosts in {shown}: the limit is {MAX_HOSTS:,}", "list fewer")
    user, at, pattern = word.rpartition("@")
    try:
        return [user + at + name for name in NodeSet(pattern, resolver=RESOLVER_NOGROUP)]
    except NodeSetException as error:
        raise UsageError(f"{shown} is not a host pattern: {str(error)[:100]}", HINT) from None


def _count(ranges: str, shown: str) -> int:
    count = 0
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"{shown} has a bad range, {part[:40]!r}", "write ranges like [1-9,12,20-40/2]")
        count += (int(match[2] or match[1]) - int(match[1])) // int(match[3] or 1) + 1
    return count
