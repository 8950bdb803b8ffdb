"""Whether a cloud machine of some shape is what a task wants. `condor_startd.py` says the same to HTCondor."""

from rota.core.state.task_groups import Requirements
from rota.model.cluster.clouds import Shape, on_cloud
from rota.model.jobs.job import Constraints


def serves(shape: Shape, pool: str, needs: Requirements) -> bool:
    """Its size and its labels are checked as on any node."""
    options = needs.constraints.cloud_options
    wanted_type = on_cloud(options.instance_types, pool)
    if shape.for_gpu_jobs and not (wanted_type or needs.request.wants_gpus):
        return False
    if options.images:
        has_image = shape.image == on_cloud(options.images, pool)
    else:
        has_image = shape.stock and (shape.usual or bool(wanted_type or wanted_arch(needs.constraints)))
    if options.max_price is None or shape.max_price is None:
        has_price = options.max_price == shape.max_price
    else:
        has_price = shape.max_price <= options.max_price
    return (
        has_image
        and has_price
        and (not options.clouds or pool in options.clouds)
        and wanted_type in (None, shape.type.name)
        and options.network in (None, shape.network)
        and (options.disk_bytes or 0) <= shape.disk_bytes
        and options.vm_type == shape.vm_type
    )


def wanted_arch(constraints: Constraints) -> str | None:
    for label in constraints.labels:
        if label.startswith("arch="):
            return label.removeprefix("arch=")
    return None
