"""From the queues that another scheduler's script names to the one that its job goes to here.

A script may name several, with commas between them. Grid Engine's may be patterns, or host groups like `@gpus`, which
stand for the queue of that name. The job goes to the first that would take it. If none exists, it goes to the
cluster's only queue, unless it was typed just now: that is a mistake, and not the habit of another site.
"""

import fnmatch
import re
from typing import NamedTuple

from msgspec.structs import replace

from rota.client.submit.lookups import Lookups
from rota.directives.options import listed
from rota.errors import NotFoundError
from rota.model.jobs.job import DEFAULT_QUEUE, JobPolicy
from rota.model.views import QueueView

_SHOWN = 20


class Choice(NamedTuple):
    queue: str
    note: str | None = None


def choose(asked: str, place: str, cluster: Lookups, policy: JobPolicy, *, has_pool: bool = False) -> Choice:
    """`place` is where it was asked for, and is empty for a command line. `has_pool` is for --on and --pool."""
    is_one_name = not re.search(r"[,*?\[@]", asked)
    if asked == DEFAULT_QUEUE or (is_one_name and not place) or cluster.queues is None:
        return Choice(asked)  # for the server to judge
    matches = {word: _matching(word, cluster.queues) for word in listed(asked)}
    unknown = [word for word, queues in matches.items() if not queues]
    found = list({queue.name: queue for queues in matches.values() for queue in queues}.values())
    at = f"{place}: " if place else ""
    if found and (place or not unknown):
        name = _first_to_take(found, cluster, policy)
        return Choice(name, None if is_one_name else f"{at}of {asked[:100]}, the job goes to queue {name}")
    lacking = f"there is no queue {' or '.join(repr(word[:100]) for word in unknown[:5] or [asked])}"
    if place and has_pool:
        return Choice(DEFAULT_QUEUE, f"{at}{lacking}, so the job goes to that of its pool")
    if place and len(usable := _usable(cluster.queues, cluster)) == 1:
        return Choice(usable[0].name, f"{at}{lacking}, so the job goes to {usable[0].name}, the only one")
    hint = f"the queues are {', '.join(queue.name for queue in cluster.queues[:_SHOWN])}"
    if place:
        hint += "; `rota submit --queue` overrules the script"
        hint += ", an admin can give a queue that name with `rota queues set --alias`"
        hint += ", and --on slurm or --on gridengine runs it on the site's own scheduler"
    raise NotFoundError(at + lacking, hint)


def _matching(word: str, queues: list[QueueView]) -> list[QueueView]:
    """In the script's own letter case, if there is a choice."""
    pattern = word.removeprefix("@")
    for flags in (re.NOFLAG, re.IGNORECASE):
        matches = re.compile(fnmatch.translate(pattern), flags).match
        if found := [queue for queue in queues if any(map(matches, (queue.name, *queue.aliases)))]:
            return found
    return []


def _usable(queues: list[QueueView], cluster: Lookups) -> list[QueueView]:
    """Those that are open and have nodes, or a pool to start some. If none has, all that are open."""
    opened = [queue for queue in queues if not queue.closed]
    if len(opened) < 2:
        return opened
    pools = (pool.spec for pool in cluster.pools if pool.state != "removed")
    of_pools = {spec.queue for spec in pools if not spec.on_request}
    return [queue for queue in opened if queue.nodes or queue.name in of_pools] or opened


def _first_to_take(queues: list[QueueView], cluster: Lookups, policy: JobPolicy) -> str:
    """If none would, the first, whose refusal the submit then gives."""
    names = [queue.name for queue in _usable(queues, cluster) or queues]
    if len(names) == 1:
        return names[0]
    return next((name for name in names if not cluster.refusal(replace(policy, queue=name))), names[0])
