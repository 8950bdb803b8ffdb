"""What admins do to projects. Each change runs inside one of the writer's rounds, and checks before it changes."""

from msgspec import UNSET
from msgspec.structs import replace

from rota.core.inputs.cluster import PutProject, PutUser
from rota.core.state.cluster import Cluster
from rota.errors import NotFoundError, RefusedError
from rota.model.cluster.projects import MAX_MEMBERS, MAX_PROJECTS, Project, check_project
from rota.model.input_limits import check_count
from rota.model.text import listed
from rota.model.units import counted
from rota.server.auth.guard import has_account
from rota.server.commands.partial_updates import patched
from rota.server.writer import Writer
from rota.wire.api import ChangeProject


def find(cluster: Cluster, name: str) -> Project:
    if name not in cluster.projects:
        known = listed(sorted(cluster.projects), most=20)
        hint = f"there is {known}" if known else "`rota projects add` makes one"
        raise NotFoundError(f"there is no project {name[:100]!r}", hint)
    return cluster.projects[name].record


def change(writer: Writer, name: str, asked: ChangeProject) -> None:
    cluster = writer.cluster
    is_damaged = writer.store.damage.has("project", name)
    if is_damaged and not asked.create:
        raise RefusedError(
            f"the record of project {name} is damaged, so its members and limits are not known",
            f"`rota projects add {name}` with all of them makes it anew",
        )
    was = Project(name) if asked.create else find(cluster, name)
    project = replace(
        patched(was, asked), members=_members(cluster, was, asked), limits=patched(was.limits, asked)
    )
    check_project(project)
    if asked.create and name in cluster.projects and not is_damaged:
        if replace(find(cluster, name), usage=0, usage_at=0) == project:  # a repeat
            return
        raise RefusedError(f"there is a project {name} already", f"`rota projects set {name}` changes it")
    check_count("projects", len(cluster.projects.keys() | {name}), MAX_PROJECTS)
    _put(writer, project)


def remove(writer: Writer, name: str) -> None:
    project = find(writer.cluster, name)
    if jobs := [job for job in writer.cluster.jobs.values() if job.record.policy.project == name]:
        raise RefusedError(
            f"project {name} has {counted(len(jobs), 'unfinished job')}",
            f"wait, or cancel them; `rota projects set {name} --ban` refuses new ones",
        )
    _put(writer, replace(project, removed=True))


def check_default(cluster: Cluster, user: str, name: str) -> None:
    if not find(cluster, name).is_open_to(user):
        raise RefusedError(
            f"{user} is not a member of project {name}",
            f"`rota projects set {name} --member {user}` adds them",
        )


def _put(writer: Writer, project: Project) -> None:
    """It ceases to be the default of those who may no longer charge it."""
    writer.apply(PutProject(project))
    writer.store.damage.mend("project", project.name)
    for user in [user.record for user in writer.cluster.users.values()]:
        if user.project == project.name and (project.removed or not project.is_open_to(user.name)):
            writer.apply(PutUser(replace(user, project=None)))


def _members(cluster: Cluster, was: Project, asked: ChangeProject) -> tuple[str, ...]:
    members = {*(was.members if asked.members is UNSET else asked.members), *asked.add_members}
    check_count("members", len(members) + len(asked.remove_members), 2 * MAX_MEMBERS)
    for name in sorted({*members, *asked.remove_members}.difference(was.members)):
        if name not in cluster.users and not has_account(name):
            raise NotFoundError(f"there is no user {name[:100]!r}", "`rota users add` makes one")
    members.difference_update(asked.remove_members)
    if asked.remove_members and not members:
        raise RefusedError(
            f"project {was.name} would list no member, and anyone may charge such a project",
            "--members lists those who may, `--members none` opens it to all, and --ban refuses every job",
        )
    return tuple(sorted(members))
