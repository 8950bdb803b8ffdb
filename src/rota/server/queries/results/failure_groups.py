"""A job's failed tasks in groups, each with the parameter values that set it apart.

Whatever is said of a group is true of all its tasks. So a group that is too large to read whole gets only its
signature.
"""

import random
from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import Job
from rota.model.jobs.task_spec import TaskSpec
from rota.model.jobs.tasks import Phase
from rota.model.results import signatures
from rota.model.results.table import Scalar
from rota.model.views import FailureGroup
from rota.server.queries.results.task_values import TaskValues
from rota.store.store import Store

_MOST_GROUPS = 20
_EXAMPLES = 10
_MOST_READ = 20_000  # tasks, of all groups together
_COMPARED = 200
_CHANCE = 0.05
_MOST_SHARED = 3

_Values = dict[str, Scalar]


class _Ended(NamedTuple):
    values: _Values
    succeeded: bool


def of(store: Store, job: Job, spec: TaskSpec) -> list[FailureGroup]:
    """The largest first."""
    number = Numbering(spec.array).number
    values = TaskValues(store, job.id, spec)
    finished = cache(lambda: _sample_of_finished(store, job, values))
    groups = []
    left = _MOST_READ
    for signature, count, are_same in reversed(store.failures.signatures(job.id, _MOST_GROUPS)):
        is_whole = count <= max(left, _EXAMPLES)
        endings = store.failures.with_signature(job.id, signature, count if is_whole else _EXAMPLES)
        if not endings:  # its signature is damaged
            continue
        left -= len(endings)
        first = next(iter(endings.values()))
        label = signatures.label(signature, endings.values()) if is_whole or are_same else signature
        shared = _shared(endings.keys(), values, finished) if is_whole and count > 1 else {}
        examples = list(map(number, list(endings)[:_EXAMPLES]))
        groups.append(FailureGroup(first.cause, first.kind, count, examples, label, shared, signature))
    return groups[::-1]


def _shared(group: Collection[int], values: TaskValues, finished: Callable[[], dict[int, _Ended]]) -> _Values:
    """The values that all its tasks have, if that sets them apart from the other tasks that have ended."""
    common: _Values | None = None
    for position in group:
        own = values.of(position).parameters
        common = own if common is None else dict(item for item in common.items() if item in own.items())
        if not common:
            return {}
    assert common
    others = [task for position, task in finished().items() if position not in group]
    # A task that has the same values may have failed earlier, for another reason.
    return _telling(common, len(group), [task.values for task in others]) or _telling(
        common, len(group), [task.values for task in others if task.succeeded]
    )


def _telling(common: _Values, failed: int, others: list[_Values]) -> _Values:
    """The fewest of `common` that set the failed tasks apart from `others`."""
    chosen: _Values = {}
    alike = others
    while alike and len(chosen) < _MOST_SHARED:
        having = {item: [own for own in alike if item in own.items()] for item in common.items()}
        best = min(having, key=lambda item: len(having[item]))
        # Once chance is ruled out, a further value must leave no other task like them.
        is_needless = chosen and having[best] and _is_no_chance(failed, len(alike), len(others))
        if len(having[best]) == len(alike) or is_needless:
            break
        chosen[best[0]] = best[1]
        alike = having[best]
    return chosen if not alike or _is_no_chance(failed, len(alike), len(others)) else {}


def _is_no_chance(failed: int, alike: int, others: int) -> bool:
    return ((alike + 1) / (others + 1)) ** (failed - 1) < _CHANCE


def _sample_of_finished(store: Store, job: Job, values: TaskValues) -> dict[int, _Ended]:
    """At random, since evenly spaced tasks of a grid can all have the same value. Every request gets the same."""
    stop = job.tasks.total
    if stop > _COMPARED:  # a large job may have only begun
        stop = min(stop, max(2 * job.tasks.finished, _COMPARED))
    positions = sorted(random.Random(job.id).sample(range(stop), min(stop, _COMPARED)))
    phases = {at: store.records.runs(job.id, at, at + 1)[0][1].phase for at in positions}
    return {
        position: _Ended(values.of(position).parameters, phase is Phase.SUCCEEDED)
        for position, phase in phases.items()
        if phase in (Phase.SUCCEEDED, Phase.FAILED)
    }
