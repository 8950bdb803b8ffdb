"""A small NVML and CUDA. Their GPUs are in a JSON file, so that a test can change them under a running agent."""

import itertools
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pynvml

from rota.agent.hardware import gpus

GIB = 1 << 30


def gpu(uuid, **more):
    return {"uuid": uuid, "used": 0, "compute": {}, "graphics": {}, "display": 0} | more


def write(path, gpus):
    Path(f"{path}.new").write_text(json.dumps(gpus))
    Path(f"{path}.new").replace(path)


def seen_by_cuda(path, env):
    """The UUIDs that a program with these variables gets. The last GPU on the bus is the fastest."""
    gpus = json.loads(Path(path).read_text())
    uuids = [gpu["uuid"] for gpu in gpus if not gpu.keys() & {"lost", "denied"}]
    if env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        uuids.reverse()
    known = {str(number): uuid for number, uuid in enumerate(uuids)} | {uuid: uuid for uuid in uuids}
    return list(itertools.takewhile(bool, map(known.get, env["CUDA_VISIBLE_DEVICES"].split(","))))


def install(path, patch=setattr):
    def find(handle):
        found = {"parts": json.loads(Path(path).read_text())}
        for place in handle:
            found = (found["parts"] + [None] * 7)[place] or fail(pynvml.NVML_ERROR_NOT_FOUND)
        if found.get("denied"):
            fail(pynvml.NVML_ERROR_NO_PERMISSION)
        return fail(pynvml.NVML_ERROR_GPU_IS_LOST) if found.get("lost") else found

    def fail(code):
        raise pynvml.NVMLError(code)

    def processes(kind):
        return lambda handle: [
            SimpleNamespace(pid=int(pid), usedGpuMemory=used) for pid, used in find(handle)[kind].items()
        ]

    answers = {
        "Count": lambda: len(find(())["parts"]),
        "HandleByIndex": lambda number: (number,),
        "UUID": lambda handle: find(handle)["uuid"],
        "Name": lambda handle: "Fake",
        "MemoryInfo": lambda handle, version=None: SimpleNamespace(total=16 * GIB, used=find(handle)["used"]),
        "DisplayActive": lambda handle: find(handle)["display"],
        "MigMode": lambda handle: (
            [1, 1] if "parts" in find(handle) else fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
        ),
        "MaxMigDeviceCount": lambda handle: 7,
        "MigDeviceHandleByIndex": lambda handle, place: find((*handle, place)) and (*handle, place),
        "ComputeRunningProcesses": processes("compute"),
        "GraphicsRunningProcesses": processes("graphics"),
    }
    for name, answer in answers.items():
        patch(pynvml, f"nvmlDeviceGet{name}", answer)
    patch(pynvml, "nvmlInit", lambda: None)
    patch(gpus, "_ask_cuda", lambda env: [uuid[4:] for uuid in seen_by_cuda(path, os.environ | env)])
    patch(gpus, "_DRIVER", (path,))
