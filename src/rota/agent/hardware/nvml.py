"""What NVIDIA's management library says of each GPU. Much of it depends on the model, driver and container."""

import logging
from collections.abc import Callable
from typing import Any

import pynvml  # type: ignore[import-untyped]

from rota.model.cluster.nodes import Gpu

log = logging.getLogger(__name__)
_DESKTOP_BYTES = 512 << 20  # a program that draws, and computes in less than this, is part of a desktop
_HIDDEN_BYTES = 256 << 20  # more than an idle GPU reports as used
_NO_ANSWER = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,  # for a question about the whole GPU, put to a MIG instance
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)


class GpuDevice:
    def __init__(self, handle: Any, number: int, whole: str) -> None:
        """`number` and `whole` are the place and the UUID of the GPU that it is, or is an instance of."""
        self.number = number
        self.whole = whole
        self._handle = handle
        self._failing = False
        memory = self._memory()
        name = _optional(pynvml.nvmlDeviceGetName, handle) or ""
        self.gpu = Gpu(pynvml.nvmlDeviceGetUUID(handle), name, memory and memory.total)

    def is_named(self, name: str) -> bool:
        """By an entry of CUDA_VISIBLE_DEVICES, where the start of a UUID is enough."""
        if name.startswith(("GPU-", "MIG-")):
            return self.gpu.id.startswith(name) or self.whole.startswith(name)
        return name == str(self.number)

    def in_use(self) -> bool:
        """Whether anything computes on it. One that has stopped answering is of no use either."""
        try:
            computing, shown_bytes = self._programs()
            memory = self._memory()
            display = _optional(pynvml.nvmlDeviceGetDisplayActive, self._handle)
        except pynvml.NVMLError as error:
            if not self._failing:
                log.warning("%s gets no tasks while it does not answer: %s", self.gpu.id, error)
            self._failing = True
            return True
        self._failing = False
        if computing or not memory:
            return bool(computing)
        # A container is not told of programs outside it, which then show only as memory. So would a desktop.
        return bool(memory.used - shown_bytes > (memory.total // 4 if display else _HIDDEN_BYTES))

    def computing(self) -> list[int]:
        try:
            return self._programs()[0]
        except pynvml.NVMLError:
            return []

    def _programs(self) -> tuple[list[int], int]:
        """The pids that compute, and the memory of the programs that draw."""
        drawing = {
            process.pid: process.usedGpuMemory or 0
            for process in _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, self._handle) or ()
        }
        computing = [
            process.pid
            for process in _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handle) or ()
            if drawing.get(process.pid, _DESKTOP_BYTES) >= _DESKTOP_BYTES
        ]
        return computing, sum(drawing.values())

    def _memory(self) -> Any:
        """Version 2 does not count what the driver reserves as used."""
        ask = pynvml.nvmlDeviceGetMemoryInfo
        return _optional(ask, self._handle, pynvml.nvmlMemory_v2) or _optional(ask, self._handle)


def find() -> list[GpuDevice] | None:
    """None if the driver does not work."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        log.warning("no GPUs can be found, as their driver does not work: %s", error)
        return None
    devices = []
    denied = 0  # as by a device cgroup. CUDA does not count those
    for index in range(count):
        number = index - denied
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            devices += [GpuDevice(part, number, pynvml.nvmlDeviceGetUUID(handle)) for part in _parts(handle)]
        except pynvml.NVMLError as error:
            log.warning("GPU %d is not offered: %s", index, error)
            denied += error.value == pynvml.NVML_ERROR_NO_PERMISSION
    return devices


def _parts(handle: Any) -> list[Any]:
    mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [handle]
    indexes = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    parts = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index) for index in indexes)
    return [part for part in parts if part is not None]


def _optional(ask: Callable[..., Any], *arguments: Any) -> Any:
    """None where this GPU, driver or account has no answer. A fault raises."""
    try:
        return ask(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NO_ANSWER:
            return None
        raise
