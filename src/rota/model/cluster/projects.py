"""Projects: what jobs are charged to. One has members, limits and a share, as a user has."""

import re

from msgspec import Struct

from rota.errors import UsageError
from rota.model.cluster.users import NO_LIMITS, Limits, User, check_limits, check_user
from rota.model.input_limits import check_count

MAX_PROJECTS = 10_000
MAX_MEMBERS = 10_000


class Project(Struct, frozen=True):
    name: str
    members: tuple[str, ...] = ()  # with none listed, anyone may charge it
    limits: Limits = NO_LIMITS  # on all its jobs together
    weight: float | None = None  # with one, its members' jobs take turns with others as one user's would
    usage: float = 0.0  # decayed CPU seconds, as of `usage_at`
    usage_at: float = 0.0
    removed: bool = False

    def is_open_to(self, user: str) -> bool:
        return not self.members or user in self.members


def project_name(given: str) -> str:
    """As it is stored and shown: in lower case, as Slurm has its accounts."""
    return given.strip().lower()


def check_project_name(name: str) -> None:
    """Of one that an admin adds. Sites have such as tg-cis250123, def-ada_gpu, abc@v100 and lcls:default."""
    if name == "none":
        raise UsageError("'none' cannot name a project", "that word stands for no project")
    if not re.fullmatch(r"\w[\w.@:+-]{0,99}", name, re.ASCII):
        raise UsageError(
            f"{name[:100]!r} cannot name a project", "use at most 100 letters, digits and any of _ - . @ : +"
        )


def check_project(project: Project) -> None:
    check_project_name(project.name)
    check_count("members", len(project.members), MAX_MEMBERS)
    check_limits(project.limits)
    if project.weight is not None:
        check_user(User(project.name, weight=project.weight))
