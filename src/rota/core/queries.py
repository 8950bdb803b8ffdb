"""What the server and the simulator may ask the core, beside `fit` and `explain`. None of it changes anything.

Each of these lives beside code that does change the state, and which they may therefore not import.
"""

from rota.core.autoscaler.cloud.budgets import month_of
from rota.core.autoscaler.cloud.budgets import running as running_charges
from rota.core.autoscaler.cloud.budgets import spent as spent_this_month
from rota.core.autoscaler.cloud.instance_types import undescribed as undescribed_types
from rota.core.autoscaler.cloud.instance_types import usable_bytes
from rota.core.autoscaler.condor_demand import pools_of as pools_of_condor
from rota.core.autoscaler.listings import missing as missing_machines
from rota.core.autoscaler.machines import in_doubt as machines_in_doubt
from rota.core.autoscaler.machines import is_overtaken
from rota.core.autoscaler.pools import awaited as awaits_a_pool
from rota.core.autoscaler.pools import check as check_pool
from rota.core.autoscaler.pools import find as find_pool
from rota.core.autoscaler.pools import grant as pool_grant
from rota.core.autoscaler.pools import nodes_of as nodes_of_pool
from rota.core.autoscaler.pools import state as pool_state
from rota.core.jobs import admission
from rota.core.jobs.credential_expiry import any_due as has_expired_credential
from rota.core.jobs.dependencies import awaited_again
from rota.core.jobs.retries import nothing_to_retry, to_retry
from rota.core.queues_and_users import find_queue, resolve_queue
from rota.core.queues_and_users import in_use as queues_in_use
from rota.core.scheduler.runtime_estimates import remaining_s
from rota.core.step import next_deadline
from rota.core.wide.spreading import settled as with_nodes_settled

__all__ = [
    "admission",
    "awaited_again",
    "awaits_a_pool",
    "check_pool",
    "find_pool",
    "find_queue",
    "has_expired_credential",
    "is_overtaken",
    "machines_in_doubt",
    "missing_machines",
    "month_of",
    "next_deadline",
    "nodes_of_pool",
    "nothing_to_retry",
    "pool_grant",
    "pool_state",
    "pools_of_condor",
    "queues_in_use",
    "remaining_s",
    "resolve_queue",
    "running_charges",
    "spent_this_month",
    "to_retry",
    "undescribed_types",
    "usable_bytes",
    "with_nodes_settled",
]
