"""What a launch is on any cloud: its settings, its tags, its user data, and whose fault a refusal is."""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from rota.errors import RefusedError
from rota.model.cluster.clouds import Blame, Cloud, Shape
from rota.pools.cloud import booting
from rota.pools.contract import LaunchRefusedError, Order, Place, PoolFullError

Text = Annotated[str, Meta(min_length=1)]
POOL_TAG, MACHINE_TAG, USER_TAG = "rota-pool", "rota-machine", "rota-user"
GIB = 1 << 30


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    """Each kind adds its own."""

    region: Text | None = None
    ca_bundle: Text | None = None
    security_groups: tuple[Text, ...] = ()  # names or ids
    key_name: Text | None = None
    zone: Text | None = None
    tags: dict[str, str] = {}
    files: dict[str, str] = {}  # by their paths on a machine
    setup: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for key in self.tags.keys() & {POOL_TAG, MACHINE_TAG, USER_TAG}:
            raise ValueError(f"the tag `{key}` is set by rota")
        booting.check_files(self.files)

    def check_tags(self, *, most: int, key_length: int, value_length: int) -> None:
        if len(self.tags) > most:
            raise ValueError(f"there can be at most {most} `tags`")
        for key, value in self.tags.items():
            if not 0 < len(key) <= key_length or len(value) > value_length:
                raise ValueError(
                    f"a tag has a name of 1 to {key_length} characters, and a value of at most {value_length}"
                )


def pool_label(place: Place) -> str:
    return place.prefix.rstrip("-")


def tags(place: Place, order: Order, options: Options) -> dict[str, str]:
    found = options.tags | {POOL_TAG: pool_label(place), MACHINE_TAG: order.name}
    if order.boot and order.boot.owner:
        found[USER_TAG] = order.boot.owner
    return found


def user_data(place: Place, order: Order, options: Options) -> str:
    for source in options.files.values():  # before a machine is paid for
        if not os.access(os.path.expanduser(source), os.R_OK):
            raise RefusedError(f"the server cannot read {source}, which is one of the pool's files")
    return booting.user_data(place, order, options.setup, has_files=bool(options.files))


def network_of(shape: Shape, cloud: Cloud, usual: str | None) -> str | None:
    """As the cloud knows it. With none, the cloud chooses."""
    if shape.network is None:
        return usual
    if shape.network not in cloud.networks:
        raise LaunchRefusedError(f"the pool has no network {shape.network}", Blame.SHAPE)
    return cloud.networks[shape.network]


def check_image(shape: Shape, *, unready: str | None, system: str | None) -> None:
    """`unready` is the image's state, unless that lets it boot."""
    if unready:
        raise LaunchRefusedError(f"the image {shape.image} is {unready}", Blame.IMAGE)
    if (system or "").lower() == "windows":
        raise LaunchRefusedError(f"the image {shape.image} is of Windows, not of Linux", Blame.IMAGE)


@contextlib.contextmanager
def blaming_the_pool() -> Iterator[None]:
    """For the refusals within that do not say yet what is at fault."""
    try:
        yield
    except (LaunchRefusedError, PoolFullError):
        raise
    except RefusedError as error:
        raise LaunchRefusedError(str(error), Blame.POOL) from None


def is_modest(shape: Shape, cloud: Cloud) -> bool:
    """Whether it is of the pool's least type, so that a quota with no room for it has none for any."""
    least = min(cloud.types, key=lambda each: (each.gpus, each.price or 0, each.cpus))
    return shape.type.name == least.name and shape.max_price is None
