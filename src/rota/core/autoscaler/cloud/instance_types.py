"""What a cloud could boot for a job, and whether a machine that it has booted is what a job wants."""

from fnmatch import fnmatchcase

from msgspec.structs import replace

from rota.core.autoscaler.pool_limits import Room
from rota.model.cluster.clouds import USUAL_ARCH, Cloud, CloudOptions, InstanceType, Shape, on_cloud
from rota.model.cluster.pools import Pool, PoolSpec
from rota.model.jobs.job import Constraints, JobPolicy

_FOR_THE_SYSTEM, _LEAST_FOR_THE_SYSTEM_BYTES = 0.06, 256 << 20


def undescribed(pool: Pool) -> tuple[str, ...]:
    """The types whose sizes the cloud has yet to tell."""
    types = pool.spec.cloud.types if pool.spec.cloud else ()
    return tuple(each.name for each in types if not each.cpus and each.name not in pool.described)


def types(pool: Pool) -> list[InstanceType]:
    """Those whose sizes are known."""
    given = pool.spec.cloud.types if pool.spec.cloud else ()
    return [
        t if t.cpus else replace(pool.described[t.name], price=t.price)
        for t in given
        if t.cpus or t.name in pool.described
    ]


def for_job(pool: Pool, constraints: Constraints) -> list[Shape] | str:
    """Cheapest first and of any size; or why there is none, to follow the pool's name."""
    name, cloud, cloud_options = pool.spec.name, pool.spec.cloud, constraints.cloud_options
    assert cloud
    if undescribed(pool):
        return "has yet to learn the sizes of its instance types"
    if cloud_options.clouds and name not in cloud_options.clouds:
        return f"is not one of the job's clouds, which are {', '.join(cloud_options.clouds[:10])}"
    kinds = types(pool)
    if wanted := on_cloud(cloud_options.instance_types, name):
        known, kinds = ", ".join(each.name for each in kinds[:20]), [t for t in kinds if t.name == wanted]
        if not kinds:
            return f"has no instance type {wanted}, only {known}"
    usual = _usual_arch(pool)
    arch = _arch(constraints) or (kinds[0].arch if wanted else usual)
    if not (kinds := [each for each in kinds if each.arch == arch]):
        return f"has no instance type{f' {wanted}' * bool(wanted)} for {arch}"
    stock = cloud.images.get(arch) or (cloud.images.get("") if arch == usual else None)
    image = on_cloud(cloud_options.images, name) if cloud_options.images else stock
    if not image:
        return (
            "has no image in the job's --image"
            if cloud_options.images
            else f"has no image for {arch}; give --image"
        )
    if image != stock and not _allows(cloud, image):
        return f"does not allow the image {image}"
    if cloud_options.network and cloud_options.network not in cloud.networks:
        return f"has no network {cloud_options.network}" + f", only {', '.join(cloud.networks)}" * bool(
            cloud.networks
        )
    disk_bytes = max(cloud_options.disk_bytes or 0, cloud.disk_bytes)
    rest = (
        image,
        image == stock,
        arch == usual,
        cloud_options.network,
        disk_bytes,
        cloud_options.max_price,
        cloud_options.vm_type,
    )
    has_others = any(not each.gpus and each.arch == arch for each in types(pool))
    shapes, caps = [Shape(each, *rest, has_others and each.gpus > 0) for each in kinds], Room.of(pool.spec)
    if not (allowed := [shape for shape in shapes if caps.lacks(shape) in (None, "max_machines")]):
        return f"would pass its {caps.lacks(shapes[0])} with one such machine"
    return sorted(allowed, key=lambda s: (s.price, s.type.gpus, s.type.cpus, s.type.memory_bytes))


def serves(shape: Shape, pool: str, policy: JobPolicy) -> bool:
    """Its size and its labels are checked as on any node. `condor_startd.py` says the same to HTCondor."""
    constraints, cloud_options, wanted_type = (
        policy.constraints,
        policy.constraints.cloud_options,
        on_cloud(policy.constraints.cloud_options.instance_types, pool),
    )
    if shape.for_gpu_jobs and not (wanted_type or policy.request.wants_gpus):
        return False
    if cloud_options.images:
        is_image = shape.image == on_cloud(cloud_options.images, pool)
    else:
        is_image = shape.stock and (shape.usual or bool(wanted_type or _arch(constraints)))
    if cloud_options.max_price is None or shape.max_price is None:
        has_price = cloud_options.max_price == shape.max_price
    else:
        has_price = shape.max_price <= cloud_options.max_price
    return (
        is_image
        and has_price
        and (not cloud_options.clouds or pool in cloud_options.clouds)
        and wanted_type in (None, shape.type.name)
        and cloud_options.network in (None, shape.network)
        and (cloud_options.disk_bytes or 0) <= shape.disk_bytes
        and cloud_options.vm_type == shape.vm_type
    )


def has_image(pool: Pool, shape: Shape) -> bool:
    """Whether the settings still give its image to the jobs that it serves."""
    assert pool.spec.cloud
    return (
        shape.image in pool.spec.cloud.images.values()
        if shape.stock
        else _allows(pool.spec.cloud, shape.image)
    )


def is_plain(pool: Pool, shape: Shape) -> bool:
    """Whether nothing that a job has asked for, other than an image, could keep it from booting."""
    usual = for_job(pool, Constraints(cloud_options=CloudOptions(images=(("", shape.image),))))
    return not isinstance(usual, str) and replace(shape, max_price=None, vm_type=None) == usual[0]


def usable_bytes(spec: PoolSpec, kind: InstanceType) -> int:
    """The memory that is left for tasks. +VMMem, though, is that of the whole machine."""
    kept = 0 if spec.demand else max(int(kind.memory_bytes * _FOR_THE_SYSTEM), _LEAST_FOR_THE_SYSTEM_BYTES)
    return max(kind.memory_bytes - kept, kind.memory_bytes // 2)


def _allows(cloud: Cloud, image: str) -> bool:
    return any(fnmatchcase(image, pattern) for pattern in cloud.allowed_images)


def _arch(constraints: Constraints) -> str | None:
    return next((label[5:] for label in constraints.labels if label.startswith("arch=")), None)


def _usual_arch(pool: Pool) -> str:
    """A job that names none must not land on another because that is cheaper."""
    arches = [each.arch for each in types(pool)]
    return USUAL_ARCH if USUAL_ARCH in arches else arches[0]
