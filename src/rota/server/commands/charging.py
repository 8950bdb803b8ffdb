"""Which project a job is charged to, and whether its owner may charge that.

While no admin has added a project, a job may name any. After that it must name one that is open to its owner.
A member of a project is always charged to one, or leaving out --project would escape its limits.
"""

from msgspec.structs import replace

from rota.core.state.cluster import Cluster
from rota.errors import NotFoundError, RefusedError
from rota.model.cluster.projects import project_name
from rota.model.input_limits import MAX_NAME_LENGTH
from rota.model.jobs.job import Job
from rota.model.text import listed

_LISTED = 20


def chosen(cluster: Cluster, owner: str, given: str | None, parent: Job | None) -> str | None:
    """For a new job. `parent` is the job whose task submits it."""
    name = _named(given) or _inherited(cluster, parent) or _default(cluster, owner, "give --project")
    _check(cluster, owner, name)
    return name


def for_retry(cluster: Cluster, job: Job) -> Job:
    """A finished job without a project gets the one that a new job would. What it has used so far stays in none."""
    if not job.policy.project and job.id not in cluster.jobs:
        name = _default(cluster, job.owner, "submit it again with --project")
        if name:
            job = replace(job, policy=replace(job.policy, project=name), charged_after=cluster.last_slot)
    check_more_work(cluster, job)
    return job


def check_more_work(cluster: Cluster, job: Job) -> None:
    """For a retry, or an Executor's further calls. A job that has a project keeps it."""
    name = job.policy.project
    if name in cluster.projects or not job.open:  # the first project that is added ends no open Executor
        try:
            _check(cluster, job.owner, name)
        except NotFoundError:
            raise RefusedError(
                f"job {job.id} is charged to {name!r}, which is not a project of this cluster",
                "submit it again with another --project, or have an admin add that one",
            ) from None


def _named(given: str | None) -> str | None:
    name = project_name(given or "")
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise RefusedError(
            f"{name[:40]!r} cannot name a project",
            f"use at most {MAX_NAME_LENGTH} characters that can be printed",
        )
    return None if name in ("", "none") else name


def _inherited(cluster: Cluster, parent: Job | None) -> str | None:
    """Not a name from before there were projects, which would now be refused."""
    name = parent.policy.project if parent else None
    return name if name in cluster.projects or not cluster.projects else None


def _default(cluster: Cluster, owner: str, way_to_choose: str) -> str | None:
    user = cluster.users.get(owner)
    if user and user.record.project:
        return user.record.project
    own = sorted(name for name, project in cluster.projects.items() if owner in project.record.members)
    if len(own) > 1:
        raise RefusedError(
            f"the job names no project, and {owner} is a member of {listed(own, most=_LISTED)}",
            f"{way_to_choose}; an admin can set a default with `rota users set {owner} --project NAME`",
        )
    return own[0] if own else None


def _check(cluster: Cluster, owner: str, name: str | None) -> None:
    if name is None or not cluster.projects:
        return
    if name not in cluster.projects:
        raise NotFoundError(f"there is no project {name!r}", _choices(cluster, owner))
    project = cluster.projects[name].record
    if not project.is_open_to(owner):
        raise RefusedError(f"{owner} is not a member of project {name}", _choices(cluster, owner))
    if project.limits.banned:
        raise RefusedError(f"project {name} is banned from new jobs", _choices(cluster, owner))


def _choices(cluster: Cluster, owner: str) -> str:
    projects = (project.record for project in cluster.projects.values())
    names = sorted(each.name for each in projects if each.is_open_to(owner) and not each.limits.banned)
    if names:
        return f"{owner} may charge {listed(names, most=_LISTED)}"
    return f"{owner} may charge no project; an admin changes that with `rota projects set`"
