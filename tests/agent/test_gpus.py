import os
import queue
import subprocess
import sys
import threading
from pathlib import Path

import pynvml
import pytest
from agent import fake_nvml
from agent.fake_nvml import GIB, gpu
from msgspec import msgpack
from websockets.sync.server import unix_serve

from rota.agent.hardware import gpus
from rota.agent.hardware.gpus import NodeGpus
from rota.agent.options import Options
from rota.errors import UsageError
from rota.host.home import Home
from rota.model.cluster import gpu_variables
from rota.model.cluster.nodes import Gpu
from rota.model.jobs.job import Resources
from rota.model.jobs.task_spec import Command, TaskSpec
from rota.wire import slots

THREE = [gpu("GPU-aa1"), gpu("GPU-aa2"), gpu("GPU-bb")]


@pytest.fixture(autouse=True)
def all_visible(monkeypatch):
    for name in gpu_variables.NAMES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def plug(tmp_path, monkeypatch):
    """Gives the host these GPUs. Until then it has no driver."""
    fake_nvml.install(tmp_path / "gpus.json", monkeypatch.setattr)
    monkeypatch.setattr(gpus, "_AMD_DRIVER", tmp_path / "kfd")
    return lambda *gpus: fake_nvml.write(tmp_path / "gpus.json", gpus)


def offered(**options):
    return [gpu.id for gpu in NodeGpus(Options(**options)).offered]


def test_gpus_are_offered_by_uuid_up_to_the_number_and_memory_given(plug):
    plug(*THREE)
    assert NodeGpus(Options()).offered[2] == Gpu("GPU-bb", "Fake", 16 * GIB)
    assert NodeGpus(Options(gpus=1, gpu_memory_bytes=GIB)).offered == (Gpu("GPU-aa1", "Fake", GIB),)
    assert offered(gpus=0) == []
    with pytest.raises(UsageError, match="--gpus 4 is more than the 3 GPUs"):
        offered(gpus=4)


def test_gpus_are_declared_where_there_is_no_driver(plug, monkeypatch):
    assert offered() == []
    assert NodeGpus(Options(gpus=2, gpu_memory_bytes=GIB)).offered == (Gpu("0", "", GIB), Gpu("1", "", GIB))
    for options, cause in [({"gpus": -1}, "gpus must be"), ({"gpu_memory_bytes": GIB}, "no GPU was found")]:
        with pytest.raises(UsageError, match=cause):
            offered(**options)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert offered(gpus=2) == ["3", "5"]


def test_a_broken_driver_or_gpu_is_a_warning(plug, monkeypatch, caplog):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    plug(gpu("GPU-a", lost=True), gpu("GPU-b"))
    assert offered() == ["GPU-b"] and "GPU 0 is not offered" in caplog.text
    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert offered() == [] and "Driver Not Loaded" in caplog.text


@pytest.mark.parametrize(
    ("visible", "ids"),
    [
        ("", []),
        ("NoDevFiles", []),
        ("GPU-bb, GPU-aa1", ["GPU-bb", "GPU-aa1"]),
        ("GPU-b,GPU-aa,GPU-aa1", ["GPU-bb"]),
        ("2,0,-1,1", ["GPU-bb", "GPU-aa1"]),
    ],
)
def test_an_agent_offers_only_the_gpus_that_it_may_see(plug, monkeypatch, visible, ids):
    plug(*THREE)
    monkeypatch.setattr(gpus, "_ask_cuda", lambda env: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert offered() == ids


def test_a_number_means_the_gpu_that_cuda_takes_it_for(plug, monkeypatch):
    plug(*THREE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert offered() == ["GPU-bb"]


@pytest.mark.parametrize(
    ("first", "given", "shown"),
    [
        (gpu("GPU-a"), {}, {"GPU-a": "0", "GPU-b": "1", "GPU-c": "2"}),
        (gpu("GPU-a"), {"CUDA_VISIBLE_DEVICES": "0"}, {"GPU-c": "2"}),
        (gpu("GPU-a"), {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, {"GPU-a": "0"}),
        (gpu("GPU-a"), {"CUDA_VISIBLE_DEVICES": "GPU-c,GPU-b"}, {"GPU-c": "2", "GPU-b": "1"}),
        (gpu("GPU-a", denied=True), {"CUDA_VISIBLE_DEVICES": "0,1"}, {"GPU-b": "0", "GPU-c": "1"}),
        (gpu("GPU-a", lost=True), {}, {"GPU-b": "GPU-b", "GPU-c": "1"}),
        (gpu("GPU-a", parts=[]), {}, {"GPU-b": "1", "GPU-c": "2"}),
    ],
    ids=["all", "by number", "by bus", "by uuid", "device cgroup", "one is broken", "one is in mig mode"],
)
def test_a_task_gets_a_number_that_means_its_gpu(plug, monkeypatch, tmp_path, first, given, shown):
    plug(first, gpu("GPU-b"), gpu("GPU-c"))
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    node = NodeGpus(Options())
    envs = {each.id: node.variables([each.id]) for each in node.offered}
    assert {uuid: env["CUDA_VISIBLE_DEVICES"] for uuid, env in envs.items()} == shown
    for uuid, env in envs.items():
        assert fake_nvml.seen_by_cuda(tmp_path / "gpus.json", env) == [uuid]


def test_declared_gpus_keep_the_order_in_which_the_agent_was_given_them(plug, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3,5")  # as Slurm does for any make
    wanted = {"CUDA_VISIBLE_DEVICES": "5", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    assert NodeGpus(Options(gpus=2)).variables(["5"]) == wanted


def amd(lower, upper):
    above = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    return {"ROCR_VISIBLE_DEVICES": lower} | dict.fromkeys(above, upper)


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        ({}, ["0", "1"]),
        ({"ROCR_VISIBLE_DEVICES": "4,GPU-f9"}, ["4", "GPU-f9"]),
        ({"HIP_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "7"}, ["2", "3"]),
        ({"GPU_DEVICE_ORDINAL": "2,3"}, ["2", "3"]),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2,0"}, ["6", "4"]),
        (amd("1,2", "1,2"), ["1", "2"]),
    ],
)
def test_on_amd_a_task_sees_only_its_part_of_the_allocation(plug, monkeypatch, tmp_path, given, ids):
    (tmp_path / "kfd").touch()
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    node = NodeGpus(Options(gpus=2))
    assert [each.id for each in node.offered] == ids
    assert node.variables(ids) == amd(",".join(ids), "0,1")
    assert node.variables(ids[1:]) == amd(ids[1], "0")
    assert node.variables([]) == amd("", "")


def test_a_step_gets_its_part_of_a_tasks_gpus_on_either_make():
    assert gpu_variables.for_step(amd("4,6", "0,1"), [1]) == amd("6", "0") | {"SLURM_STEP_GPUS": "6"}
    nvidia = {"CUDA_VISIBLE_DEVICES": "2,3", "ROCR_VISIBLE_DEVICES": "0,1"}  # the second is the submitter's
    assert gpu_variables.for_step(nvidia, [1]) == {"CUDA_VISIBLE_DEVICES": "3", "SLURM_STEP_GPUS": "3"}


def test_a_gpu_in_mig_mode_is_offered_as_its_instances(plug, monkeypatch):
    plug(gpu("GPU-a", parts=[gpu("MIG-1"), None, gpu("MIG-2", compute={9: GIB})]), gpu("GPU-b", parts=[]))
    assert offered() == ["MIG-1", "MIG-2"] and NodeGpus(Options()).busy((), ()) == ("MIG-2",)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-2")
    assert offered() == ["MIG-2"]
    assert NodeGpus(Options()).variables(["MIG-2"])["CUDA_VISIBLE_DEVICES"] == "MIG-2"


@pytest.mark.parametrize(
    ("state", "busy"),
    [
        ({"used": 1 << 20}, False),
        ({"compute": {9: None}}, True),
        ({"graphics": {9: 5 * GIB}, "used": 5 * GIB}, False),
        ({"graphics": {9: GIB // 4}, "compute": {9: GIB // 4}, "used": GIB // 4}, False),
        ({"graphics": {9: GIB}, "compute": {9: GIB}, "used": GIB}, True),
        ({"used": GIB}, True),
        ({"used": GIB, "display": 1}, False),
        ({"lost": True}, True),
    ],
    ids=["idle", "computing", "desktop", "remote desktop", "renderer", "hidden", "hidden desktop", "lost"],
)
def test_a_free_gpu_is_busy_while_anything_computes_on_it(plug, state, busy):
    plug(gpu("GPU-a"))
    gpus = NodeGpus(Options())
    plug(gpu("GPU-a", **state))
    assert gpus.busy((), ()) == ("GPU-a",) * busy


def test_a_held_gpu_is_busy_only_with_a_proven_stranger_on_it(plug, monkeypatch):
    code = "env -i sh -c 'echo $$; exec cat'; true"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", code], env={"ROTA_SLOT": "ours", "PATH": os.defpath}, **pipes) as slot:
        pids = {"task": int(slot.stdout.readline()), "stranger": os.getpid(), "elsewhere": 1 << 23}
        plug(*(gpu(name, compute={pid: GIB}, used=9 * GIB) for name, pid in pids.items()))
        monkeypatch.setattr(gpus, "_HOST_PIDS", os.readlink("/proc/self/ns/pid"))
        assert NodeGpus(Options()).busy(pids, ["ours"]) == ("stranger",)
        monkeypatch.setattr(gpus, "_HOST_PIDS", "outside this container")
        assert NodeGpus(Options()).busy(pids, ["ours"]) == ()


def test_a_unit_keeps_a_zero(fresh):
    assert '"--gpus=0"' in fresh.rota("agent", "--gpus", "0", "--print-unit").stdout


class Conversation:
    """Stands where the server would, before a real agent."""

    def __init__(self, connection):
        self._connection = connection
        self._unread = []  # the agent sends together whatever is ready together

    def send(self, *messages):
        self._connection.send(msgpack.encode(messages))

    def expect(self, kind, wanted=lambda message: True):
        while True:
            if not self._unread:
                self._unread = msgpack.decode(self._connection.recv(timeout=60), type=list[slots.FromAgent])
            message = self._unread.pop(0)
            if isinstance(message, kind) and wanted(message):
                return message

    def open(self, slot, argv, owner="root", **more):
        env = {"PATH": os.defpath, "CUDA_VISIBLE_DEVICES": "7", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
        work = TaskSpec(Command(tuple(argv)), "/", env=env)
        request = Resources(gpus=more.pop("share", None))
        opened = slots.Open(slot, 1, "job", owner, request, work, False, 1 << 20, 1, own_node=True, **more)
        self.send(opened, slots.Run(slot, 1, 0, 1, 1, False, []))

    def output(self, slot):
        def written(message):
            return b"".join(report.data for report in message.reports if isinstance(report, slots.Wrote))

        return written(self.expect(slots.Reports, lambda each: each.slot == slot and written(each))).decode()


@pytest.fixture
def converse(fresh):
    connections, done = queue.Queue(), threading.Event()
    socket, agents = Home.locate(fresh.home).socket, []

    def start(before=""):
        code = f"{before}\nfrom rota.cli.main import main; main()"
        env = fresh.env | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
        agents.append(subprocess.Popen([sys.executable, "-c", code, "agent", "--name=n"], env=env))
        return Conversation(connections.get(timeout=60))

    with unix_serve(lambda connection: (connections.put(connection), done.wait()), str(socket)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield start
        fresh.lock("agent", "n").unlink()  # so that it takes its tasks with it
        for agent in agents:
            agent.terminate()
            agent.wait()
        done.set()
    socket.unlink()


def test_an_agent_reports_busy_gpus_and_gives_tasks_theirs(converse, tmp_path):
    path = tmp_path / "gpus.json"
    fake_nvml.write(path, [gpu("GPU-a", compute={1: GIB}), gpu("GPU-b"), gpu("GPU-c")])
    agent = converse(f"from agent import fake_nvml; fake_nvml.install('{path}')")
    hello = agent.expect(slots.Hello)
    assert (len(hello.info.gpus), hello.busy_gpus) == (3, ("GPU-a",))
    agent.send(slots.Welcome({}))
    argv = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES/${ROTA_GPUS-none} $CUDA_DEVICE_ORDER"]
    for slot, ids, share, said in [
        (1, (), None, "/none FASTEST_FIRST"),
        (2, ("GPU-b",), 0.6, "1/0.6 PCI_BUS_ID"),
        (3, ("GPU-b", "GPU-c"), 2.0, "1,2/2 PCI_BUS_ID"),
    ]:
        agent.open(slot, argv, gpus=ids, share=share)
        assert agent.output(slot) == f"{said}\n"
    fake_nvml.write(path, [gpu("GPU-a"), gpu("GPU-b", compute={1 << 23: GIB}, used=GIB), gpu("GPU-c")])
    agent.expect(slots.Heartbeat, lambda heartbeat: heartbeat.status.busy_gpus == ())


@pytest.mark.skipif(os.geteuid() != 0, reason="this needs root")
def test_a_root_agent_says_that_it_isolates_and_refuses_an_unknown_owner(converse):
    agent = converse()
    assert agent.expect(slots.Hello).info.isolates
    agent.send(slots.Welcome({}))
    agent.open(1, ["true"], "no-such-user")
    ended = agent.expect(slots.SlotEnded)
    assert ended.lost_because is None and ended.refused_because.startswith("has no Unix account no-such-user")


_COMPUTE = """
import ctypes, signal
from rota.agent.hardware import cuda
cuda.main()
assert not ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
print("computing", flush=True)
signal.pause()
"""


@pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="this needs an NVIDIA GPU")
def test_a_real_gpu_is_busy_with_an_outsider_and_not_with_a_task(converse):
    agent = converse()
    hello = agent.expect(slots.Hello)
    gpu = next((gpu for gpu in hello.info.gpus if gpu.id not in hello.busy_gpus), None)
    if not gpu:
        pytest.skip("no GPU is free")
    assert gpu.name and gpu.memory_bytes > GIB
    agent.send(slots.Welcome({}))
    code = f"import sys; sys.path += {sys.path!r}{_COMPUTE}"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": gpu.id}
    with subprocess.Popen([sys.executable, "-c", code], env=env) as outsider:
        try:
            agent.expect(slots.Heartbeat, lambda heartbeat: gpu.id in heartbeat.status.busy_gpus)
        finally:
            outsider.kill()
    agent.expect(slots.Heartbeat, lambda heartbeat: gpu.id not in heartbeat.status.busy_gpus)
    agent.open(1, [sys.executable, "-c", code], gpus=(gpu.id,), share=1)
    assert agent.output(1).split() == [gpu.id[4:], "computing"]
    assert all(gpu.id not in agent.expect(slots.Heartbeat).status.busy_gpus for _ in range(2))
