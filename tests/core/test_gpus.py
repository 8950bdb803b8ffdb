import pytest

from rota import RefusedError
from rota.core.jobs import lifecycle
from rota.model import reasons

from support.core_model import World

G = 1 << 30


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def gpu_devices(world, job):
    return [slot.record.allocation.gpu_devices for slot in world.slots(job)]


def test_sixteen_tasks_of_six_tenths_start_on_sixteen_gpus_and_no_fraction_spans_two(world):
    world.join(cpus=32, gpus=[G] * 16)
    job = world.submit(17, gpus=0.6)
    assert len(set(gpu_devices(world, job))) == len(gpu_devices(world, job)) == 16
    assert world.reason(job) == reasons.NoGpus(0.6, None, 0.4, "n1")


def test_fractions_fill_one_gpu_so_that_the_others_stay_whole(world):
    world.join(cpus=8, gpus=[G] * 3)
    thirds, whole = world.submit(3, gpus=1 / 3), world.submit(gpus=2)
    assert (gpu_devices(world, thirds), gpu_devices(world, whole)) == ([("gpu0",)] * 3, [("gpu1", "gpu2")])


def test_gpu_memory_takes_its_part_of_a_gpu_or_chooses_large_whole_ones(world):
    world.join(cpus=8, gpus=[80 * G, 16 * G, 80 * G])
    assert gpu_devices(world, world.submit(gpus=1, gpu_mem=20 * G)) == [("gpu0",)]
    assert gpu_devices(world, world.submit(9, gpu_mem=30 * G)) == [("gpu2",)] * 2


def test_a_gpu_that_is_busy_outside_is_not_handed_out_and_holds_nobody_up(world):
    world.join(gpus=[G])
    node = world.cluster.nodes["n1"]
    world.cluster.set_busy_gpus(node, frozenset(["gpu0"]))
    job, plain = world.submit(gpus=1), world.submit()
    assert world.running() == [plain] and "other programs use 1" in str(world.reason(job))
    world.cluster.set_busy_gpus(node, frozenset())
    world.step()
    assert world.running() == [job, plain]


def test_a_warm_workers_gpu_goes_to_the_next_job_only_once_the_worker_is_gone(world):
    world.join(gpus=[G])
    warm = world.submit(None, gpus=1)
    lifecycle.add_calls(world.cluster, world.live(warm), "c", 0, 1, 0)
    world.step()
    world.end(*world.slots(warm))
    job = world.submit(gpus=0.1)
    assert world.slots(warm)[0].record.closing and not world.slots(job)
    world.close_slots()
    assert world.running() == [job]


def test_jobs_without_gpus_leave_gpu_nodes_for_last(world):
    world.join("gpu", cpus=8, gpus=[G]), world.join("plain")
    assert [slot.record.node for slot in world.slots(world.submit(3))] == ["plain", "plain", "gpu"]


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"gpus": 3}, "no node has 3 GPUs: the largest, n1, has 2 GPUs"),
        ({"gpu_mem": 99 * G}, "no node has 99G on a GPU: the largest, n1, has 16G"),
        ({"gpus": 2, "gpu_mem": 9 * G}, "the largest, n1, has 1 GPU"),
    ],
)
def test_more_than_any_node_has_is_refused(world, asked, said):
    world.join(gpus=[8 * G, 16 * G])
    with pytest.raises(RefusedError, match=said):
        world.submit(**asked)
