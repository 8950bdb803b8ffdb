"""What `rota doctor` asks of the server."""

from typing import Annotated

from msgspec import Meta, Struct

from rota.model.cluster.checkups import Finding
from rota.model.files.sites import Evidence


class AskCheckup(Struct, frozen=True):
    directories: Annotated[list[tuple[str, Evidence]], Meta(max_length=20)] = []  # that nodes should share


class Checkup(Struct, frozen=True):
    findings: list[Finding]


class ServerFacts(Struct, frozen=True):
    version: str
    clock: float
