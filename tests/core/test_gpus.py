import pytest

from rota import RefusedError
from rota.core.jobs import lifecycle
from rota.model import reasons
from rota.model.jobs.job import Constraints

from support.core_model import CoreModel

G = 1 << 30


@pytest.fixture
def core(tmp_path):
    return CoreModel(tmp_path)


def gpu_devices(core, job):
    return [slot.record.allocation.gpu_devices for slot in core.slots(job)]


def test_sixteen_tasks_of_six_tenths_start_on_sixteen_gpus_and_no_fraction_spans_two(core):
    core.join(cpus=32, gpus=[G] * 16)
    job = core.submit(17, gpus=0.6)
    assert len(set(gpu_devices(core, job))) == len(gpu_devices(core, job)) == 16
    assert core.reason(job) == reasons.NoGpus(0.6, None, 0.4, "n1")


def test_fractions_fill_one_gpu_so_that_the_others_stay_whole(core):
    core.join(cpus=8, gpus=[G] * 3)
    thirds, whole = core.submit(3, gpus=1 / 3), core.submit(gpus=2)
    assert (gpu_devices(core, thirds), gpu_devices(core, whole)) == ([("gpu0",)] * 3, [("gpu1", "gpu2")])


def test_gpu_memory_takes_its_part_of_a_gpu_or_chooses_large_whole_ones(core):
    core.join(cpus=8, gpus=[80 * G, 16 * G, 80 * G])
    assert gpu_devices(core, core.submit(gpus=1, gpu_mem=20 * G)) == [("gpu0",)]
    assert gpu_devices(core, core.submit(9, gpu_mem=30 * G)) == [("gpu2",)] * 2


def test_a_gpu_that_is_busy_outside_is_not_handed_out_and_holds_nobody_up(core):
    core.join(gpus=[G])
    node = core.cluster.nodes["n1"]
    core.cluster.set_busy_gpus(node, frozenset(["gpu0"]))
    job, plain = core.submit(gpus=1), core.submit()
    assert core.running() == [plain] and "other programs use 1" in str(core.reason(job))
    core.cluster.set_busy_gpus(node, frozenset())
    core.step()
    assert core.running() == [job, plain]


def test_a_warm_workers_gpu_goes_to_the_next_job_only_once_the_worker_is_gone(core):
    core.join(gpus=[G])
    warm = core.submit(None, gpus=1)
    lifecycle.add_calls(core.cluster, core.live(warm), "c", 0, 1, 0)
    core.step()
    core.end(*core.slots(warm))
    job = core.submit(gpus=0.1)
    assert core.slots(warm)[0].record.closing and not core.slots(job)
    core.close_slots()
    assert core.running() == [job]


def test_several_gpus_are_never_mig_instances(core):
    early = core.submit(gpus=2)
    core.join("split", cpus=8, gpus=[G], mig=3)
    assert "with 1 GPU (MIG instances do not count" in str(core.reason(early))
    with pytest.raises(RefusedError, match=r"split, has 1 GPU \(MIG instances do not count"):
        core.submit(gpus=2)
    assert gpu_devices(core, core.submit(3, gpus=1)) == [("MIG-0",), ("MIG-1",), ("MIG-2",)]
    core.join("mixed", cpus=8, gpus=[G, G], mig=2)
    assert gpu_devices(core, early) == [("gpu0", "gpu1")]
    assert "0 GPUs free (MIG instances do not count" in str(core.reason(core.submit(gpus=2)))


def test_a_job_for_every_gpu_gets_one_mig_instance(core):
    core.join(mig=3)
    assert gpu_devices(
        core, core.submit(gpus=1, constraints=Constraints(exclusive=True, every_gpu=True))
    ) == [("MIG-0",)]


def test_jobs_without_gpus_leave_gpu_nodes_for_last(core):
    core.join("gpu", cpus=8, gpus=[G]), core.join("plain")
    assert [slot.record.node for slot in core.slots(core.submit(3))] == ["plain", "plain", "gpu"]


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"gpus": 3}, "no node has 3 GPUs: the largest, n1, has 2 GPUs"),
        ({"gpu_mem": 99 * G}, "no node has 99G on a GPU: the largest, n1, has 16G"),
        ({"gpus": 2, "gpu_mem": 9 * G}, "the largest, n1, has 1 GPU"),
    ],
)
def test_more_than_any_node_has_is_refused(core, asked, said):
    core.join(gpus=[8 * G, 16 * G])
    with pytest.raises(RefusedError, match=said):
        core.submit(**asked)
