"""What calls to any cloud have in common, and reading its listing."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec.structs import replace

from rota.errors import RefusedError, UnreachableError
from rota.model.cluster.pools import Phase, Sighting
from rota.pools.contract import TIMEOUT_S
from rota.pools.threads import on_own_thread

T = TypeVar("T")
_LIVELIEST_FIRST = (Phase.RUNNING, Phase.QUEUED, Phase.ENDED)


def bounded(call: Callable[[], T]) -> T:
    """An SDK's timeouts cover neither a resolver, nor a helper for credentials, nor a trickling reply."""
    try:
        return on_own_thread(call).result(TIMEOUT_S)
    except TimeoutError:
        raise UnreachableError(f"the cloud did not answer in {TIMEOUT_S} s") from None


def existing_file(setting: str, path: str | None) -> str | None:
    if path and not os.path.exists(path := os.path.expanduser(path)):
        raise RefusedError(f"the pool's {setting}, {path}, does not exist")
    return path


def one_line(said: str | None) -> str:
    return " ".join((said or "").split())[:600]


def machines(instances: Iterable[Sighting]) -> list[Sighting]:
    """Instances that share a name are one machine, which has all their ids. The liveliest speaks for it."""
    named = defaultdict(list)
    for instance in instances:
        named[instance.name].append(instance)
    found = []
    for twins in named.values():
        left = [each for each in twins if not each.gone] or twins
        liveliest = min(left, key=lambda each: _LIVELIEST_FIRST.index(each.phase))
        found.append(replace(liveliest, id=",".join(sorted(each.id for each in left))))
    return found


def for_each_instance(machine: Sighting, call: Callable[[str], object]) -> None:
    """With its id. One that the cloud refuses does not save the others."""
    refusals = []
    for instance in machine.id.split(","):
        try:
            call(instance)
        except RefusedError as error:
            refusals.append(error)
    if refusals:
        raise RefusedError(refusals[0].message, refusals[0].hint)
