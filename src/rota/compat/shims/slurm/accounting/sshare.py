"""`sshare`. rota keeps one figure of usage for a user, so each of their lines has it, whatever the project."""

from rota.client.api.client import Client
from rota.compat.shims.slurm import slurm_fields
from rota.compat.shims.slurm.accounting import associations, tables
from rota.compat.shims.slurm.accounting.associations import Association
from rota.compat.shims.slurm.accounting.tables import Field
from rota.directives.options import Option, Said, Table, flag, listed
from rota.errors import UsageError

_TABLE = Table(
    [
        *tables.OPTIONS,
        Option("-o --format", "fields", listed, adds=True),
        Option("-u --users", "users", slurm_fields.users),
        flag("-a --all", "everyone"),
        flag("-U --Users", "only_users"),
        slurm_fields.ACCOUNTS,
        slurm_fields.CLUSTERS,
    ],
    gnu=True,
    abbreviates=True,
)
_DEFAULT = "Account,User,RawShares,NormShares,RawUsage,EffectvUsage,FairShare"


def _usage_s(each: Association) -> int:
    holder = each.user or each.project
    return round(holder.usage_cpu_hours * 3_600) if holder else 0


_FIELDS: dict[str, Field[Association]] = {
    "Account": Field(-20, lambda each: each.account),
    "User": Field(10, lambda each: each.user_name),
    "Cluster": Field(10, lambda each: slurm_fields.CLUSTER),
    "RawShares": Field(10, lambda each: each.weight),
    "RawUsage": Field(11, _usage_s),
    # These belong to Slurm's own way of reckoning.
    "Partition": Field(12, lambda each: None),
    "NormShares": Field(11, lambda each: None),
    "EffectvUsage": Field(13, lambda each: None),
    "FairShare": Field(10, lambda each: None),
}


def run(words: list[str]) -> int:
    if rest := _TABLE.parse(words, said := Said(), mixed=True):
        raise UsageError(f"Unknown arguments: {rest[0][:40]}", "users are named with -u")
    fields = tables.choose(_FIELDS, said.get("fields") or listed(_DEFAULT))
    client = Client()
    projects = client.projects()
    users = associations.users_of(client, projects) if projects else []
    if "accounts" in said:
        projects = [project for project in projects if project.name in said.get("accounts")]
    if users and "everyone" not in said:
        wanted = said.get("users") or [client.whoami()]
        users = [user for user in users if user.name in wanted]
    found = associations.of_projects(projects, users)
    tables.show(fields, [each for each in found if each.user or "only_users" not in said], said)
    return 0
