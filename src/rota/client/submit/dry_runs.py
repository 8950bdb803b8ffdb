"""Refusing a draft as a submit would, without submitting it and without starting a cluster."""

from msgspec.structs import replace

from rota.client.api.client import Client
from rota.client.submit import script_directives, sending
from rota.client.submit.drafts import Draft
from rota.client.submit.lookups import can_ask
from rota.errors import UsageError


def check(client: Client, draft: Draft) -> bool:
    """False if no cluster can be asked, so that only the draft itself could be judged."""
    if not can_ask(client._connection):
        return False
    with script_directives.refusals_located(draft, client._lookups()):
        after = tuple(map(client._dependency, draft.after))
        policy = sending.policy_with_pool(client._connection, draft)
        try:
            query = {"parent": draft.submission.parent}
            client._connection.request("POST", "/jobs/check", bool, query, replace(policy, after=after))
        except UsageError:  # the policy has passed the same checks here, so it is an older server
            return False
    return True
