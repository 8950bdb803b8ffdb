"""Inputs about nodes: what their agents report, and what admins ask."""

from collections.abc import Collection, Mapping

from rota.core.inputs import Input
from rota.model.cluster.nodes import Drain, Grant, NodeInfo, Status
from rota.model.cluster.windows import Window
from rota.model.files.sites import Site


class NodeJoined(Input[None]):
    node: str
    info: NodeInfo
    grant: Grant
    slots: Collection[int] = ()  # that its agent holds
    outdated: bool = False  # its agent is of the previous release
    outdated_slots: Collection[int] = ()  # their runners are
    busy_gpus: Collection[str] = ()
    used_bytes: Mapping[int, int] = {}


class NodeFellSilent(Input[None]):
    node: str


class StatusReported(Input[None]):
    node: str
    status: Status


class MemoryMeasured(Input[None]):
    node: str
    used_bytes: Mapping[int, int]  # by slot


class LookStarted(Input[None]):
    """The node is finding out whether it has these submit directories, and gets none of their tasks meanwhile."""

    node: str
    keys: set[str]


class LookEnded(Input[None]):
    node: str
    keys: set[str]
    site: Site  # with what it has found
    failed: bool


class DrainNode(Input[None]):
    node: str
    how: Drain
    reason: str | None = None  # with None, that of an earlier drain stays


class SetWindows(Input[None]):
    node: str
    windows: tuple[Window, ...]


class AdjustNode(Input[None]):
    node: str
    cpus: int | None  # with 0, the agent's own number holds again
    labels: dict[str, str | None]


class MoveNode(Input[None]):
    node: str
    queues: tuple[str, ...]


class KeepForShells(Input[None]):
    node: str
    cpus: int


class RewriteNode(Input[None]):
    """Have its record stored as it is, in place of a damaged one."""

    node: str


class RemoveNode(Input[None]):
    node: str
