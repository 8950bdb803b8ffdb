"""A batch system's pool, changed as a job's script or its submitter's shell asks: another account, say."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from rota.errors import UsageError
from rota.model.cluster.pools import PoolSpec, name_for
from rota.pools import kinds
from rota.pools.batch.batch_engine import BatchOptions


def changed(spec: PoolSpec, asked: Mapping[str, Any], defaults: Mapping[str, Any]) -> PoolSpec:
    """`asked` wins over the pool's settings, and those over `defaults`. Of the engine's `options` the last wins."""
    if not asked and not defaults:
        return spec
    own = kinds.options_of(spec)
    if not isinstance(own, BatchOptions):
        raise UsageError(f"pool {spec.name} is no batch system's")
    for settings in (asked, defaults):
        _check(spec, settings)
    changes = {
        name: value for name, value in defaults.items() if name != "options" and not _is_set(spec, own, name)
    }
    changes |= {
        name: value for name, value in asked.items() if name != "options" and value != own.chosen(name)
    }
    more = [] if set(asked.get("options", ())) <= set(own.options) else asked["options"]
    if (options := [*defaults.get("options", ()), *own.options, *more]) != list(own.options):
        changes["options"] = options
    return replace(spec, options=spec.options | changes)


def for_a_job(spec: PoolSpec) -> PoolSpec:
    """As a pool of its own, beside the one whose name it has. It keeps no machine for jobs that may come."""
    return replace(spec, name=name_for(spec.name, spec), on_request=True, min_machines=0)


def _is_set(spec: PoolSpec, own: BatchOptions, name: str) -> bool:
    return name in spec.options or own.chosen(name) != getattr(own, name)


def _check(spec: PoolSpec, settings: Mapping[str, Any]) -> None:
    try:
        kinds.options_of(replace(spec, options=dict(settings)))
    except msgspec.ValidationError as error:
        raise UsageError(f"what the job asks of pool {spec.name} is wrong: {error}") from None
