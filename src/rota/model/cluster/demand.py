"""What the autoscaler needs to know of a queue, whether that is rota's own or an HTCondor pool's."""

from msgspec import Struct

from rota.model.jobs.job import JobPolicy


class Need(Struct, frozen=True, rename={"policy": "terms"}):
    """Waiting work of one owner that is all alike."""

    owner: str
    policy: JobPolicy  # the request is one task's
    slots: int  # how many tasks could start now
    jobs: tuple[str, ...] = ()  # in HTCondor, their ids, like 12.0
    flaw: str | None = None  # why no machine could ever be booted for it, such as an unreadable attribute


class Load(Struct, frozen=True):
    """What runs on one machine."""

    tasks: int = 0
    cpus: int = 0
    memory_bytes: int = 0
    gpus: int = 0
    urgent: bool = False
    used: bool = False  # a task has started there at some time
    keep_alive_s: float | None = None  # the longest that its tasks ask for


class QueueDemand(Struct, frozen=True):
    """One look at an HTCondor pool. A look that fails in any part gives none."""

    needs: list[Need]
    loads: dict[str, Load]  # each machine that has joined, by its name on its cloud
