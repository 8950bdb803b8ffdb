"""Why a job's tasks wait."""

from typing import Literal

from msgspec import Struct

from rota.model.jobs import After, Condition
from rota.model.units import counted, format_size

Resource = Literal["cpus", "memory_bytes"]


def amount(resource: Resource, count: int) -> str:
    return counted(count, "CPU") if resource == "cpus" else f"{format_size(count)} of memory"


class _Reason(Struct, frozen=True, tag_field="kind"):
    pass


class Held(_Reason, frozen=True, tag="held"):
    def __str__(self) -> str:
        return "held until `rota release`"


class Dependency(_Reason, frozen=True, tag="dependency"):
    after: After

    def __str__(self) -> str:
        verbs = {Condition.SUCCESS: "succeed", Condition.FAILURE: "fail", Condition.ANY: "end"}
        return f"waits for job {self.after.job} to {verbs[self.after.on]}"


class NoCalls(_Reason, frozen=True, tag="no_calls"):
    def __str__(self) -> str:
        return "waits for its client to submit calls"


class Backoff(_Reason, frozen=True, tag="backoff"):
    tasks: int

    def __str__(self) -> str:
        return f"pauses before it retries {counted(self.tasks, 'task')}"


class MaxRunning(_Reason, frozen=True, tag="max_running"):
    limit: int

    def __str__(self) -> str:
        return f"may run only {counted(self.limit, 'task')} at once"


class InLine(_Reason, frozen=True, tag="in_line"):
    def __str__(self) -> str:
        return "next in line on the slots that it holds"


class NoNode(_Reason, frozen=True, tag="no_node"):
    """No node that the job may use is connected."""

    farm: bool = False
    chosen: bool = False

    def __str__(self) -> str:
        if self.farm:
            return "none of its hosts is connected; if that lasts, `rota release` logs in to them again"
        if self.chosen:
            return "no node that matches --node and --label is connected"
        return "no node is connected; `rota agent` starts one"


class Unavailable(_Reason, frozen=True, tag="unavailable"):
    node: str
    why: str

    def __str__(self) -> str:
        return f"{self.node} {self.why}"


class NoRoom(_Reason, frozen=True, tag="no_room"):
    resource: Resource
    needed: int
    free: int
    node: str

    def __str__(self) -> str:
        needed, free = amount(self.resource, self.needed), amount(self.resource, max(self.free, 0))
        return f"needs {needed}; {self.node} has {free} free"


Reason = Held | Dependency | NoCalls | Backoff | MaxRunning | InLine | NoNode | Unavailable | NoRoom
