"""The core's entry point: inputs share a pass, answer for themselves, and change nothing when refused."""

import inspect
import re
from pathlib import Path

import pytest

import rota
from rota.core.apply import _HANDLERS, apply
from rota.core.inputs import Input
from rota.core.inputs.cluster import RemoveQueue, Restore, Tick
from rota.core.inputs.jobs import RequeueTasks, SubmitJob
from rota.core.inputs.nodes import NodeJoined
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.rules import Rules
from rota.errors import RefusedError
from rota.model.cluster.nodes import Grant, NodeInfo
from rota.model.events import BatchAssigned
from rota.model.jobs.job import JobPolicy, Resources

NOW = Now(1e9, 0)


@pytest.fixture
def state():
    state = Cluster()
    apply(state, Restore((), (), ()), NOW)
    apply(state, NodeJoined("n1", NodeInfo(1, 1 << 30, "a"), Grant()), NOW)
    apply(state, Tick(), NOW)
    return state


def submit(state, **options):
    return apply(state, SubmitJob("job", "ada", JobPolicy(Resources(1), **options), 1, {}), NOW)


def test_every_input_has_a_handler():
    assert set(Input.__subclasses__()) == set(_HANDLERS)


def test_inputs_share_the_next_pass_whose_events_come_out_once(state):
    first, urgent = submit(state), submit(state, urgent=True)
    assert (first, urgent) == (1, 2) and not state.slots
    events = apply(state, Tick(), NOW)
    assert [event.slot.job for event in events if isinstance(event, BatchAssigned)] == [urgent]
    assert apply(state, Tick(), NOW) == []


def test_a_refused_input_changes_nothing(state):
    job = submit(state)
    apply(state, Tick(), NOW)
    for refused in (RemoveQueue("default"), RequeueTasks(job, [range(1)])):
        with pytest.raises(RefusedError):
            apply(state, refused, NOW)
    assert apply(state, Tick(), NOW) == []


def test_the_server_and_the_simulator_call_no_method_of_the_state():
    """They all change it. import-linter holds the rest of the rule, and cannot see this."""
    members = vars(Cluster) | vars(Rules)
    methods = "|".join(name for name, value in members.items() if inspect.isfunction(value))
    change = re.compile(rf"cluster\.({methods})\(|cluster\.\w+(\[.*\])? [-+|]?= ")
    root = Path(rota.__file__).parent
    files = [*root.glob("server/**/*.py"), *root.glob("simulator/*.py")]
    assert files and not [path.name for path in files if change.search(path.read_text())]
