"""Who may charge which project, as Slurm's associations of an account and a user.

Until an admin adds a project there are none, and any name may be charged. Tools take an empty list to mean that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rota.client.api.client import Client
from rota.model.cluster.users import NO_LIMITS, Limits
from rota.model.views import Holding, ProjectView, UserView


class Association(NamedTuple):
    """With only one of the two, it stands for that project or that user alone."""

    project: ProjectView | None
    user: UserView | None

    @property
    def account(self) -> str:
        return self.project.name if self.project else ""

    @property
    def user_name(self) -> str:
        return self.user.name if self.user else ""

    @property
    def weight(self) -> str:
        weight = self.user.weight if self.user else self.project and self.project.weight
        return f"{weight or 1:g}"

    @property
    def group_limits(self) -> Limits:
        return self.project.limits if self.project and not self.user else NO_LIMITS

    @property
    def user_limits(self) -> Limits:
        return self.user.limits if self.user else NO_LIMITS


def users_of(client: Client, projects: Sequence[ProjectView]) -> list[UserView]:
    """Each with the project that their jobs go to. The server may not know the caller until their first job."""
    users = client.users()
    caller = client.whoami()
    if all(user.name != caller for user in users):
        users.append(UserView(caller, False, 1, NO_LIMITS, {}, Holding(0, 0, 0, 0), 0))
    return [replace(user, project=user.project or _only_project(user, projects)) for user in users]


def _only_project(user: UserView, projects: Sequence[ProjectView]) -> str | None:
    own = [project.name for project in projects if user.name in project.members]
    return own[0] if len(own) == 1 else None


def of_projects(projects: Sequence[ProjectView], users: Sequence[UserView]) -> list[Association]:
    """Each project, followed by those of the users who may charge it."""
    found = []
    for project in projects:
        found.append(Association(project, None))
        members = set(project.members)
        found += [Association(project, user) for user in users if not members or user.name in members]
    return found
