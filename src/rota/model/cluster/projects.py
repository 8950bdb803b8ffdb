"""Projects: what jobs are charged to. One has members, limits and a share, as a user has."""

from msgspec import Struct

from rota.model.cluster.users import NO_LIMITS, Limits


class Project(Struct, frozen=True):
    name: str
    members: tuple[str, ...] = ()  # with none listed, anyone may charge it
    limits: Limits = NO_LIMITS  # on all its jobs together
    weight: float | None = None  # with one, its members' jobs take turns with others as one user's would
    usage: float = 0.0  # decayed CPU seconds, as of `usage_at`
    usage_at: float = 0.0
    removed: bool = False
