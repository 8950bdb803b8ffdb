import inspect
import textwrap

import pytest

from rota.agent.state import AgentState
from rota.core.jobs import call_inputs
from rota.server.links.agents import Agents
from rota.server.links.reports import Reports

from simulation.checker import BrokenPromiseError
from simulation.run import simulate
from support.effort import EFFORT


@pytest.mark.parametrize("first", range(0, 30 * EFFORT, 30))
def test_all_promises_hold_through_faults(first):
    assert all(simulate(seed) for seed in range(first, first + 30))


def test_a_seed_gives_the_same_history_again():
    assert simulate(3) == simulate(3) != simulate(4)


@pytest.mark.parametrize(
    ("owner", "method", "fence", "gap"),
    [
        (Agents, "_take_reports", "slot and message.offset == slot.record.received <= message.end", "slot"),
        (Agents, "_join", "link.number < self._newest.get(name, 0)", "False"),
        (AgentState, "_welcome", "instructions.append(Discard(slot))", "self._held[slot] = held"),
        (Reports, "take", "named.difference(blob_sizes)", "set()"),
        (call_inputs, "did_not_succeed", "if _is_current(cluster, call):", "if False:"),
        (call_inputs, "succeeded", "if not call.unmet:", "if False:"),
    ],
    ids=[
        "a repeated report is believed",
        "a late hello is believed",
        "a lost node keeps its slots",
        "a result need not be stored",
        "a failure is not passed on",
        "a call is never freed",
    ],
)
@pytest.mark.slow
def test_the_checker_notices_when_a_fence_is_removed(monkeypatch, owner, method, fence, gap):
    source, made = textwrap.dedent(inspect.getsource(getattr(owner, method))), {}
    assert source.count(fence) == 1
    exec(source.replace(fence, gap), vars(inspect.getmodule(owner)), made)
    monkeypatch.setattr(owner, method, made[method])
    with pytest.raises(BrokenPromiseError):
        for seed in range(600):  # some gaps show in one history of a hundred
            simulate(seed)
