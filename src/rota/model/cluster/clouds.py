"""Clouds: what one offers, what a job may ask of it, and what a machine was booted as.

A cloud is a pool whose machines differ, cost money and belong to a user. Prices are for an hour, in whatever
currency the settings use.
"""

import math
import re
from enum import StrEnum

from msgspec import Struct

from rota.errors import UsageError
from rota.model.input_limits import MAX_POOLS, check_count
from rota.model.units import MAX_BYTES, MAX_SECONDS, format_size

USUAL_ARCH = "x86_64"
CONDOR_HOST = re.compile(r"[\w.:\[\]@?=&-]{1,300}", re.ASCII)
_ARCHES = {"amd64": USUAL_ARCH, "x64": USUAL_ARCH, "arm64": "aarch64", "x86": "i686", "i386": "i686"}
_MOST_MONEY = 1e12

PerCloud = tuple[tuple[str, str], ...]  # a pool and its value; the pool "" stands for all others


class InstanceType(Struct, frozen=True):
    name: str
    cpus: int = 0  # 0 until the cloud has been asked
    memory_bytes: int = 0
    gpus: int = 0
    gpu_memory_bytes: int | None = None
    arch: str = USUAL_ARCH
    price: float | None = None


class Condor(Struct, frozen=True):
    """An HTCondor pool whose jobs are a cloud's demand, in place of rota's own."""

    collector: str  # HOST or HOST:PORT, as machines reach it
    schedd: str | None = None  # if not this host's
    high_priority: bool = False  # whether +VMHighPriority counts


class Cloud(Struct, frozen=True):
    """The settings that decisions depend on. Those for reaching the cloud are its kind's options."""

    types: tuple[InstanceType, ...]
    images: dict[str, str] = {}  # by architecture; "" is that of most jobs
    allowed_images: tuple[str, ...] = ("*",)
    networks: dict[str, str] = {}  # the names that jobs use, and the subnet of each
    disk_bytes: int = 0
    max_cpus: int | None = None
    max_memory_bytes: int | None = None
    max_disk_bytes: int | None = None
    budget: float | None = None
    user_budget: float | None = None
    hard: bool = False  # rebalancing requeues running tasks
    max_keep_alive_s: float = 3_600
    ban_after: int = 3
    ban_s: float = 3_600
    demand: Condor | None = None


class CloudOptions(Struct, frozen=True, omit_defaults=True):
    """What a job asks of a cloud. Its architecture is a label, as on any node."""

    images: PerCloud = ()
    instance_types: PerCloud = ()
    network: str | None = None
    disk_bytes: int | None = None  # of the whole machine, as an HTCondor job asks for it
    clouds: tuple[str, ...] = ()
    max_price: float | None = None  # it wants a spot machine
    keep_alive_s: float | None = None
    vm_type: str | None = None  # of an HTCondor job

    @property
    def needs_a_cloud(self) -> bool:
        """A price and a keep-alive time only say how to boot a machine, should one be needed."""
        return bool(self.images or self.instance_types or self.network or self.disk_bytes or self.clouds)


NO_CLOUD_OPTIONS = CloudOptions()


class Shape(Struct, frozen=True):
    """What one machine is booted as."""

    type: InstanceType
    image: str
    stock: bool = True  # the image is the pool's own
    usual: bool = True  # so is the architecture
    network: str | None = None
    disk_bytes: int = 0  # beyond the image's own size
    max_price: float | None = None
    vm_type: str | None = None
    for_gpu_jobs: bool = False  # it has GPUs, and the pool has cheaper types for other work

    @property
    def price(self) -> float:
        """The most that it can cost. A spot machine may well cost less."""
        return min((p for p in (self.type.price, self.max_price) if p is not None), default=0)

    def __str__(self) -> str:
        spot = self.max_price is not None and f"spot up to {self.max_price:g}"
        disk = self.disk_bytes and f"{format_size(self.disk_bytes)} of disk"
        parts = self.type.name, self.image, self.network, disk, spot
        return ", ".join(part for part in parts if part)


class Blame(StrEnum):
    """What to keep away from after a machine has failed."""

    POOL = "pool"  # a quota or a credential
    IMAGE = "image"
    SHAPE = "shape"  # no capacity for the type, too low a price, or parts that do not go together


class Ban(Struct, frozen=True):
    """An image or a shape that has failed on a cloud. It is not booted there before `until`."""

    pool: str
    blame: Blame
    subject: str
    failures: int  # in a row
    failed_at: float
    until: float
    why: str

    def is_about(self, name: str | None) -> bool:
        """An image or an instance type; None is any."""
        return name in (None, self.subject, *self.subject.split(", "))


class Charge(Struct, frozen=True):
    """A stretch of a machine's life, and who pays for it."""

    pool: str
    queue: str
    node: str
    user: str
    since: float
    until: float
    price: float

    def between(self, since: float, until: float = math.inf) -> float:
        return max(min(self.until, until) - max(self.since, since), 0) * self.price / 3_600


def on_cloud(values: PerCloud, pool: str) -> str | None:
    found = dict(values)
    return found.get(pool) or found.get("")


def parse_arch(text: str) -> str:
    """As `uname -m` spells it."""
    name = str(text).strip().lower().replace("-", "_")
    return _ARCHES.get(name, name)


def format_money(amount: float) -> str:
    return f"{amount:,.{4 if 0 < amount < 0.1 else 2}f}"


def parse_money(value: object) -> float:
    try:
        amount = float(str(value).strip().strip("$€£").replace("_", ""))
    except ValueError:
        amount = math.nan
    if not 0 <= amount <= _MOST_MONEY:
        raise UsageError(f"{str(value)[:40]!r} is no amount of money", "write it like 0.25 or 1500")
    return amount


def check_cloud_options(cloud_options: CloudOptions) -> None:
    check_count(
        "clouds",
        max(map(len, (cloud_options.images, cloud_options.instance_types, cloud_options.clouds))),
        MAX_POOLS,
    )
    for what, values in (("image", cloud_options.images), ("instance type", cloud_options.instance_types)):
        if len(dict(values)) < len(values):
            raise UsageError(f"there is more than one {what} for a cloud", "write each like CLOUD=VALUE")
        for _, value in values:
            check_word(what, value)
    if cloud_options.network is not None:
        check_word("network", cloud_options.network)
    if cloud_options.max_price is not None and not 0 < cloud_options.max_price <= _MOST_MONEY:
        raise UsageError("the highest price must be above zero", "without one, no spot machine is asked for")
    if (
        not 0 <= (cloud_options.keep_alive_s or 0) <= MAX_SECONDS
        or not 0 <= (cloud_options.disk_bytes or 0) <= MAX_BYTES
    ):
        raise UsageError("the keep-alive time or the disk is out of range")


def check_word(what: str, text: str) -> None:
    if not re.fullmatch(r"\w[\w.:/+-]{0,199}", text, re.ASCII):
        hint = "give its id, if its name has spaces" if " " in text else None
        raise UsageError(f"{text[:100]!r} cannot name a cloud's {what}", hint)
