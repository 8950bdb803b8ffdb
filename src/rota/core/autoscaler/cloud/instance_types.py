"""What a cloud could boot for a job: its instance types, and the shapes that they can be booted as."""

from fnmatch import fnmatchcase

from msgspec.structs import replace

from rota.core.fit import cloud_shapes
from rota.core.fit.pool_limits import Headroom
from rota.model.cluster.clouds import USUAL_ARCH, Cloud, CloudOptions, InstanceType, Shape, on_cloud
from rota.model.cluster.pools import Pool, PoolSpec
from rota.model.jobs.job import Constraints

_FOR_THE_SYSTEM = 0.06  # of a machine's memory
_LEAST_FOR_THE_SYSTEM_BYTES = 256 << 20


def undescribed(pool: Pool) -> tuple[str, ...]:
    """The types whose sizes the cloud has yet to tell."""
    types = pool.spec.cloud.types if pool.spec.cloud else ()
    return tuple(each.name for each in types if not each.cpus and each.name not in pool.described)


def types(pool: Pool) -> list[InstanceType]:
    """Those whose sizes are known."""
    found = []
    for given in pool.spec.cloud.types if pool.spec.cloud else ():
        if given.cpus:
            found.append(given)
        elif given.name in pool.described:
            found.append(replace(pool.described[given.name], price=given.price))
    return found


def for_job(pool: Pool, constraints: Constraints, disk_bytes: int | None = None) -> list[Shape] | str:
    """Cheapest first, of any size and with at least that disk; or why there is none, to follow the pool's name."""
    cloud = pool.spec.cloud
    assert cloud
    options = constraints.cloud_options
    kinds = _types_for(pool, constraints)
    if isinstance(kinds, str):
        return kinds
    if options.max_price is not None and not pool.spec.has_spot_machines:
        kinds = [kind for kind in kinds if (kind.price or 0) <= options.max_price]
        if not kinds:
            return f"has no spot machines, and no instance type at {options.max_price:g} or less"
    arch = kinds[0].arch
    is_usual = arch == _usual_arch(pool)
    stock = cloud.images.get(arch) or (cloud.images.get("") if is_usual else None)
    image = on_cloud(options.images, pool.spec.name) if options.images else stock
    if not image:
        return (
            "has no image in the job's --image"
            if options.images
            else f"has no image for {arch}; give --image"
        )
    if image != stock and not _allows(cloud, image):
        return f"does not allow the image {image}"
    if options.network and options.network not in cloud.networks:
        only = f", only {', '.join(cloud.networks)}" if cloud.networks else ""
        return f"has no network {options.network}{only}"

    has_types_without_gpus = any(not kind.gpus and kind.arch == arch for kind in types(pool))
    shapes = [
        Shape(
            kind,
            image,
            stock=image == stock,
            usual=is_usual,
            network=options.network,
            disk_bytes=max(disk_bytes or 0, options.disk_bytes or 0, cloud.disk_bytes),
            max_price=options.max_price,
            vm_type=options.vm_type,
            for_gpu_jobs=has_types_without_gpus and kind.gpus > 0,
        )
        for kind in kinds
    ]
    caps = Headroom.of(pool.spec)
    allowed = [shape for shape in shapes if caps.lacks(shape) in (None, "max_machines")]
    if not allowed:
        return f"would pass its {caps.lacks(shapes[0])} with one such machine"
    return sorted(
        allowed, key=lambda each: (each.price, each.type.gpus, each.type.cpus, each.type.memory_bytes)
    )


def has_image(pool: Pool, shape: Shape) -> bool:
    """Whether the settings still give its image to the jobs that it serves."""
    assert pool.spec.cloud
    if shape.stock:
        return shape.image in pool.spec.cloud.images.values()
    return _allows(pool.spec.cloud, shape.image)


def is_plain(pool: Pool, shape: Shape) -> bool:
    """Whether nothing that a job has asked for, other than an image, could keep it from booting."""
    usual = for_job(pool, Constraints(cloud_options=CloudOptions(images=(("", shape.image),))))
    return not isinstance(usual, str) and replace(shape, max_price=None, vm_type=None) == usual[0]


def usable_bytes(spec: PoolSpec, kind: InstanceType) -> int:
    """The memory that is left for tasks. +VMMem, though, is that of the whole machine."""
    kept = 0 if spec.demand else max(int(kind.memory_bytes * _FOR_THE_SYSTEM), _LEAST_FOR_THE_SYSTEM_BYTES)
    return max(kind.memory_bytes - kept, kind.memory_bytes // 2)


def _types_for(pool: Pool, constraints: Constraints) -> list[InstanceType] | str:
    """They are all of one architecture."""
    name = pool.spec.name
    options = constraints.cloud_options
    if undescribed(pool):
        return "has yet to learn the sizes of its instance types"
    if options.clouds and name not in options.clouds:
        return f"is not one of the job's clouds, which are {', '.join(options.clouds[:10])}"
    known = types(pool)
    wanted = on_cloud(options.instance_types, name)
    kinds = [kind for kind in known if not wanted or kind.name == wanted]
    if wanted and not kinds:
        return f"has no instance type {wanted}, only {', '.join(kind.name for kind in known[:20])}"
    arch = cloud_shapes.wanted_arch(constraints) or (kinds[0].arch if wanted else _usual_arch(pool))
    named = f" {wanted}" if wanted else ""
    return [kind for kind in kinds if kind.arch == arch] or f"has no instance type{named} for {arch}"


def _allows(cloud: Cloud, image: str) -> bool:
    return any(fnmatchcase(image, pattern) for pattern in cloud.allowed_images)


def _usual_arch(pool: Pool) -> str:
    """A job that names none must not land on another because that is cheaper."""
    arches = [each.arch for each in types(pool)]
    return USUAL_ARCH if USUAL_ARCH in arches else arches[0]
