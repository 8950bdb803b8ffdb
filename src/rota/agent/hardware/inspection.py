"""What a node tells `rota doctor` of itself."""

import os

from rota.agent.options import AgentConfig
from rota.agent.slots import accounts
from rota.host import this_node
from rota.model.version import VERSION
from rota.wire.node_requests import AccountFacts, Inspect, Inspection


def inspect(asked: Inspect, config: AgentConfig) -> Inspection:
    """This blocks, for as long as a dead mount likes."""
    switches = config.isolates and not config.options.makes_accounts
    closed = this_node.closed_to_others() if switches else None
    return Inspection(
        version=VERSION,
        accounts={name: _account(name, config) for name in asked.accounts} if switches else {},
        missing_paths=[path for path in asked.paths if not os.path.isdir(path)],
        closed_path=str(closed) if closed else None,
    )


def _account(name: str, config: AgentConfig) -> AccountFacts:
    entry = accounts.find(name)
    if not entry:
        return AccountFacts()
    is_refused = accounts.is_system(entry) and name not in config.options.allowed_accounts
    return AccountFacts(entry.pw_uid, is_refused)
