"""Refusing a draft as a submit would, without submitting it and without starting a cluster."""

from msgspec.structs import replace

from rota.client import jobscripts
from rota.client.client import Client
from rota.client.drafts import Draft
from rota.errors import UnreachableError
from rota.model.jobs import After
from rota.wire.api import Named

_PATIENCE_S = 5


def check(client: Client, draft: Draft) -> bool:
    """False if no cluster answers, so that only the draft itself could be judged."""
    jobscripts.check_one_node(draft)
    connection = client._connection
    try:
        connection.request_once("GET", "/caller", Named, timeout_s=_PATIENCE_S)
    except UnreachableError:
        return False
    with jobscripts.refusals_located(draft, lambda: [queue.name for queue in client.queues()]):
        after = tuple(After(client._whole(job, "waited for"), condition) for job, condition in draft.after)
        if not draft.on:  # whose pool is made by the submit, to fit the request
            connection.request("POST", "/jobs/check", bool, body=replace(draft.submission.terms, after=after))
    return True
