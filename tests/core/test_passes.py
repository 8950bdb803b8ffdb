"""A pass of placement follows from changes to the state, and a stream of batches is none."""

from unittest.mock import patch

from rota.core.inputs.jobs import AddCalls
from rota.core.scheduler import placement

from support.core_model import CoreModel


def test_batches_that_stream_through_warm_slots_cause_no_pass(tmp_path):
    core = CoreModel(tmp_path)
    core.join(cpus=1)
    job = core.submit(None)
    core.apply(AddCalls(job, "client", 0, 10_000, 0))
    core.step()
    [slot] = core.slots(job)
    with patch.object(placement, "place", wraps=placement.place) as place:
        for _ in range(20):
            core.pass_time(1)
            core.end(slot, count=99, wall_s=0.01)
        assert core.job(job).tasks.succeeded > 100 and not place.called
        core.submit(owner="bob")
        assert place.called
