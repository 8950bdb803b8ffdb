"""Lists of hosts, from patterns, files and commands. Nothing that comes out can be read as an ssh option."""

import os
import subprocess
from collections.abc import Iterable, Iterator

from rota.errors import UsageError
from rota.model.cluster.host_patterns import BRACKETS, HINT, distinct, targets_in
from rota.model.input_limits import MAX_HOSTS

MAX_LIST_BYTES = 4 << 20


def resolve(sources: Iterable[str], exclude: Iterable[str] = ()) -> list[str]:
    """A source is a pattern, `@FILE`, a path with a slash in it, or `!COMMAND`."""
    listed = distinct(target for source in sources for target in _read(source))
    if not listed:
        raise UsageError("the list of hosts is empty", HINT)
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


def _read(source: str) -> list[str]:
    if source.startswith("!"):
        where = f"the output of {source[1:]!r}"
        data = _output_of(source[1:])
    elif source.startswith("@") or "/" in BRACKETS.sub("", source):
        where = source.removeprefix("@")
        try:
            with open(os.path.expanduser(where), "rb") as file:
                data = file.read(MAX_LIST_BYTES + 1)
        except OSError as error:
            raise UsageError(f"cannot read the host file {where}: {error.strerror}", HINT) from None
    else:
        return distinct(targets_in(source))
    if len(data) > MAX_LIST_BYTES:
        raise UsageError(f"{where} is too long for a list of hosts", f"the limit is {MAX_HOSTS:,} hosts")
    return distinct(_lines(data, where))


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
            targets = distinct(targets_in(line.partition("#")[0]))
            if count := next(filter(str.isdigit, targets[1:]), None):  # as in a machine file: ws01 4
                raise UsageError(
                    f"{count} is a number, not a host", "list hosts only; --per-host limits their tasks"
                )
            yield from targets
        except UsageError as error:
            raise UsageError(f"{where}, line {number}: {error.message}", error.hint) from None
