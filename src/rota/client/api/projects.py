"""What a client can learn of projects, and do to them."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from rota.client.api import change_options
from rota.client.api.change_options import LimitOptions
from rota.client.transport.connection import Connection
from rota.errors import UsageError
from rota.model.cluster.projects import check_project_name, project_name
from rota.model.cluster.users import check_user_name
from rota.model.options.kinds import names_in, texts_of
from rota.model.views import ProjectView
from rota.wire import api

_LISTS = ("members", "add_members", "remove_members")


class ProjectOptions(LimitOptions, total=False):
    members: str | Iterable[str] | None
    add_members: str | Iterable[str]
    remove_members: str | Iterable[str]
    weight: float | None


class ProjectVerbs:
    """Changing a project is for admins."""

    _connection: Connection

    def projects(self) -> list[ProjectView]:
        """Those that an admin has added. Their names are in lower case."""
        return self._connection.request("GET", "/projects", list[ProjectView])

    def add_project(self, name: str, **options: Unpack[ProjectOptions]) -> ProjectView:
        """Anyone may charge one that lists no `members`. The limits hold for all its jobs together."""
        return self._connection.request("POST", _path(name), ProjectView, body=_change(options, create=True))

    def set_project(self, name: str, **options: Unpack[ProjectOptions]) -> ProjectView:
        """None clears a limit, the weight or the list of members."""
        return self._connection.request("POST", _path(name), ProjectView, body=_change(options))

    def remove_project(self, name: str) -> None:
        """It must have no unfinished job. What its jobs have used stays on record."""
        self._connection.request("DELETE", _path(name), type(None))


def _path(given: str) -> str:
    name = project_name(given)
    check_project_name(name)
    return f"/projects/{name}"


def _change(options: Mapping[str, Any], *, create: bool = False) -> api.ChangeProject:
    others = dict(options)
    fields: dict[str, object] = {key: _users(key, others.pop(key)) for key in _LISTS if key in others}
    if change_options.says_none(others.get("weight", 1)):  # a user's would be 1
        fields["weight"] = None
        del others["weight"]
    return change_options.of_queue_or_user(api.ChangeProject, others, ProjectOptions, create=create, **fields)


def _users(option: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    texts = texts_of("none" if given is None else given)
    if option == "members" and change_options.says_none(texts):
        return ()
    names = names_in(texts)
    # An unset variable, say, must not open the project to all.
    if not names and (texts or option == "members"):
        raise UsageError("the list of members is empty", "`--members none` opens a project to everyone")
    for name in names:
        check_user_name(name)
    return names
