"""The options with which a job says what it wants of a cloud."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, TypedDict

from rota.model.cluster.clouds import PerCloud, parse_money
from rota.model.units import parse_duration, parse_size

Choices = str | Iterable[str] | Mapping[str, str]  # VALUE or CLOUD=VALUE, or values by cloud


class CloudKeywords(TypedDict, total=False):
    image: Choices | None
    instance_type: Choices | None
    network: str | None
    disk: str | None
    cloud: str | Iterable[str] | None
    max_price: float | str | None
    keep_alive: str | timedelta | None


def _words(given: Any) -> tuple[str, ...]:
    texts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(word.strip() for text in texts for word in str(text).split(",") if word.strip())


def _per_cloud(given: Any) -> PerCloud:
    if isinstance(given, Mapping):
        return tuple(sorted((str(cloud), str(value)) for cloud, value in given.items()))
    return tuple(sorted({(cloud, value) for cloud, _, value in (w.rpartition("=") for w in _words(given))}))


def _keep_alive(given: Any) -> float:
    return 0 if str(given) in ("0", "0s", "0m", "0:00:00") else parse_duration(given)


# Each option's field in a Wish, and how to read it.
FIELDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "image": ("images", _per_cloud),
    "instance_type": ("instance_types", _per_cloud),
    "network": ("network", str),
    "disk": ("disk_bytes", parse_size),
    "cloud": ("clouds", _words),
    "max_price": ("max_price", parse_money),
    "keep_alive": ("keep_alive_s", _keep_alive),
}
