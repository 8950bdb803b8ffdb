"""`sacctmgr`: list users, accounts, associations, the cluster and its QOS, of which there are none."""

from collections.abc import Iterable

from rota.client.api.client import Client
from rota.compat.shims.slurm import slurm_fields
from rota.compat.shims.slurm.accounting import associations, tables
from rota.compat.shims.slurm.accounting.associations import Association
from rota.compat.shims.slurm.accounting.tables import Field
from rota.directives.options import Said, Table, flag, idle, listed
from rota.errors import UsageError
from rota.model.cluster.users import Limits

_TABLE = Table(
    [
        *tables.OPTIONS,
        flag("-s --associations", "withassoc"),
        *idle("-i --immediate, -r --readonly, -Q --quiet", takes=0),  # it changes nothing
    ],
    gnu=True,
    abbreviates=True,
)


def _tres(limits: Limits) -> str:
    memory = limits.max_memory_bytes
    parts = {
        "cpu": limits.max_cpus,
        "gres/gpu": limits.max_gpus,
        "mem": None if memory is None else slurm_fields.size(memory >> 20, "M"),
    }
    return ",".join(f"{name}={value}" for name, value in parts.items() if value is not None)


def _group_tres(each: Association) -> str:
    return _tres(each.user_limits if each.user else each.group_limits)


def _unset(width: int, title: str | None = None) -> Field[Association]:
    return Field(width, lambda each: None, title)


_FIELDS: dict[str, Field[Association]] = {
    "Cluster": Field(10, lambda each: slurm_fields.CLUSTER),
    "Account": Field(10, lambda each: each.account),
    "Description": Field(20, lambda each: each.account, "Descr"),
    "Organization": Field(20, lambda each: each.account, "Org"),
    "User": Field(10, lambda each: each.user_name),
    "DefaultAccount": Field(10, lambda each: each.user and each.user.project, "Def Acct"),
    "AdminLevel": Field(
        9, lambda each: each.user and ("Administrator" if each.user.admin else "None"), "Admin"
    ),
    **dict.fromkeys(("Shares", "FairShare"), Field(9, lambda each: each.weight, "Share")),
    "GrpJobs": Field(7, lambda each: each.group_limits.max_jobs),
    "GrpTRES": Field(13, _group_tres),
    "MaxJobs": Field(7, lambda each: each.user_limits.max_jobs),
    # rota sets none of these for a project or a user.
    **dict.fromkeys(("Name", "Partition", "ParentName", "Priority"), _unset(10)),
    **dict.fromkeys(("GrpSubmit", "MaxSubmit"), _unset(9)),
    **dict.fromkeys(("GrpWall", "MaxWall"), _unset(11)),
    **dict.fromkeys(("MaxNodes", "MaxCPUs"), _unset(8)),
    **dict.fromkeys(("GrpTRESMins", "GrpTRESRunMins", "MaxTRES", "MaxTRESMins", "MaxTRESPU"), _unset(13)),
    **dict.fromkeys(("MaxJobsPU", "MaxSubmitPU"), _unset(11)),
    "MaxSubmitJobs": _unset(9, "MaxSubmit"),
    "MaxTRESPerNode": _unset(14),
    "QOS": _unset(20),
    "DefaultQOS": _unset(9, "Def QOS"),
}
_OF_AN_ASSOCIATION = "Share,GrpJobs,GrpTRES,MaxJobs"
# What can be listed, each with its usual fields and those that `withassoc` adds.
_ENTITIES = {
    "users": ("User,DefaultAccount,AdminLevel", f"Cluster,Account,Partition,{_OF_AN_ASSOCIATION}"),
    "accounts": ("Account,Description,Organization", f"Cluster,ParentName,User,{_OF_AN_ASSOCIATION}"),
    "associations": (f"Cluster,Account,User,Partition,{_OF_AN_ASSOCIATION}", ""),
    "clusters": ("Cluster", ""),
    "qos": ("Name,Priority,MaxWall", ""),
}
_CONDITIONS = ("users", "accounts", "clusters", "names", "format")


def run(words: list[str]) -> int:
    said = Said()
    verb, entity, *conditions = [*_TABLE.parse(words, said, mixed=True), "", ""]
    if not _meant(verb, ("list", "show")):
        raise UsageError(
            f"rota's sacctmgr only lists, and cannot do {verb[:40]!r}",
            "`rota projects` and `rota users` make changes",
        )
    if not (kind := _meant(entity, tuple(_ENTITIES))):
        raise UsageError(f"rota's sacctmgr cannot list {entity[:40]!r}", f"there are {', '.join(_ENTITIES)}")
    _read_conditions(filter(None, conditions), kind, said)

    usual, more = _ENTITIES[kind]
    asked = said.get("format") or listed(f"{usual},{more}" if "withassoc" in said else usual)
    fields = tables.choose(_FIELDS, asked)
    tables.show(fields, _listing(Client(), kind, said), said)
    return 0


def _meant(word: str, choices: tuple[str, ...]) -> str | None:
    """The only one that starts so."""
    found = [choice for choice in choices if choice.startswith(word.lower())]
    return found[0] if len(found) == 1 else None


def _read_conditions(words: Iterable[str], kind: str, said: Said) -> None:
    for word in words:
        key, is_set, value = word.partition("=")
        if word.lower() == "where":
            continue
        if word.lower() in ("withassoc", "withassociations"):
            said.put("withassoc", True, "")
            continue
        condition = _meant(key, _CONDITIONS) if is_set else "names"
        if condition == "names":
            condition = kind
        if condition in (None, "associations"):
            raise UsageError(
                f"Unknown condition: {word[:40]}", "there are user=, account=, cluster= and format="
            )
        said.put(condition, [*said.get(condition, []), *listed(value if is_set else word)], "")


def _listing(client: Client, kind: str, said: Said) -> list[Association]:
    projects = client.projects()  # also where it is not needed, so that a server that is down is an error
    if kind == "qos" or slurm_fields.CLUSTER not in said.get("clusters", [slurm_fields.CLUSTER]):
        return []
    if kind == "clusters":
        return [Association(None, None)]
    is_joined = kind == "associations" or "withassoc" in said
    if is_joined and not projects:
        return []

    users = associations.users_of(client, projects)
    users = [user for user in users if user.name in said.get("users", [user.name])]
    if "accounts" in said:
        wanted = {name.lower() for name in said.get("accounts")}
        projects = [project for project in projects if project.name.lower() in wanted]
    found = associations.of_projects(projects, users)
    if kind == "users" or "users" in said:
        found = [each for each in found if each.user]
    if kind == "users" and is_joined:
        return sorted(found, key=lambda each: each.user_name)
    if kind == "users":
        members = {each.user_name for each in found}
        return [Association(None, user) for user in users if "accounts" not in said or user.name in members]
    if is_joined:
        return found
    charged = {each.account for each in found}
    return [Association(project, None) for project in projects if project.name in charged]
