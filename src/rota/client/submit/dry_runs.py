"""Refusing a draft as a submit would, without submitting it and without starting a cluster."""

from msgspec.structs import replace

from rota.client.api.client import Client
from rota.client.submit import script_directives, sending
from rota.client.submit.drafts import Draft
from rota.errors import UnreachableError, UsageError
from rota.wire.api import Named

_PATIENCE_S = 5


def can_ask(client: Client) -> bool:
    try:
        client._connection.request_once("GET", "/caller", Named, timeout_s=_PATIENCE_S)
    except UnreachableError:
        return False
    return True


def check(client: Client, draft: Draft) -> bool:
    """False if no cluster can be asked, so that only the draft itself could be judged."""
    if not can_ask(client):
        return False
    with script_directives.refusals_located(draft, lambda: [queue.name for queue in client.queues()]):
        after = tuple(map(client._dependency, draft.after))
        policy = sending.policy_with_pool(client._connection, draft)
        try:
            client._connection.request("POST", "/jobs/check", bool, body=replace(policy, after=after))
        except UsageError:  # the policy has passed the same checks here, so it is an older server
            return False
    return True
