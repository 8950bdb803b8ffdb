"""The GPUs that this node offers, and which of them other programs use.

CUDA and NVML may number GPUs differently, so a GPU that NVML found is only ever named by its UUID. A GPU
in MIG mode cannot be used whole, and each of its instances counts as a GPU instead.
"""

import logging
import os
import subprocess
from collections.abc import Collection
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rota.agent.options import Options
from rota.errors import UsageError
from rota.host.launch import python_command
from rota.model.cluster.nodes import Gpu
from rota.model.input_limits import MAX_GPUS, check_number
from rota.model.jobs.environment import SLOT_MARKER
from rota.model.units import counted

if TYPE_CHECKING:
    from rota.agent.hardware.nvml import GpuDevice

log = logging.getLogger(__name__)
_DRIVER = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg")  # the last is WSL's
_HOST_PIDS = "pid:[4026531836]"  # the first pid namespace has this name on every Linux


class NodeGpus:
    def __init__(self, options: Options) -> None:
        check(options)
        found = _find() if options.gpus != 0 else []
        most_bytes = options.gpu_memory_bytes
        if found is None:
            self._devices = []
            self.offered = _declare(options.gpus or 0, most_bytes)
        else:
            self._devices = _visible(found)[: options.gpus]
            self.offered = tuple(_capped(device.gpu, most_bytes) for device in self._devices)
        if len(self.offered) < (options.gpus or 0):
            limited = "CUDA_VISIBLE_DEVICES" in os.environ
            raise UsageError(
                f"--gpus {options.gpus} is more than the {counted(len(self.offered), 'GPU')} that this agent has",
                "CUDA_VISIBLE_DEVICES limits them" if limited else "`nvidia-smi -L` lists them",
            )
        if most_bytes and not self.offered and options.gpus is None:
            raise UsageError("--gpu-mem is given, but no GPU was found", "declare some with --gpus N")

    @property
    def watched(self) -> bool:
        return bool(self._devices)

    def busy(self, held: Collection[str], markers: Collection[str]) -> tuple[str, ...]:
        """`held` are the GPUs of this agent's slots, and `markers` name those slots. This blocks."""
        busy = []
        for device in self._devices:
            is_busy = _has_stranger(device, markers) if device.gpu.id in held else device.in_use()
            if is_busy:
                busy.append(device.gpu.id)
        return tuple(busy)


def check(options: Options) -> None:
    if options.gpus is not None:
        check_number("gpus", options.gpus, 0, MAX_GPUS)


def _find() -> "list[GpuDevice] | None":
    """None where there is no NVML to ask."""
    if not any(map(os.path.exists, _DRIVER)):
        return None
    try:
        from rota.agent.hardware import nvml
    except ImportError as error:
        log.warning("this host has a GPU driver, but no GPUs can be found without nvidia-ml-py: %s", error)
        return None
    return nvml.find()


def _declare(count: int, memory_bytes: int | None) -> tuple[Gpu, ...]:
    ids = _named() or list(map(str, range(count)))
    return tuple(Gpu(name, memory_bytes=memory_bytes) for name in list(dict.fromkeys(ids))[:count])


def _capped(gpu: Gpu, most_bytes: int | None) -> Gpu:
    return replace(gpu, memory_bytes=min(most_bytes, gpu.memory_bytes or most_bytes)) if most_bytes else gpu


def _named() -> list[str]:
    return [name for name in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) if name]


def _visible(devices: "list[GpuDevice]") -> "list[GpuDevice]":
    """Those that a CUDA program would see in the agent's place. As for CUDA, a wrong entry ends the list."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return devices
    names = _named()
    are_all_uuids = all(name.startswith(("GPU-", "MIG-")) and "/" not in name for name in names)
    if len(devices) > 1 and not are_all_uuids:
        uuids = _ask_cuda()
        if uuids is not None:
            return [device for uuid in uuids for device in devices if device.gpu.id.endswith(uuid)]
        log.warning("CUDA cannot say which GPUs CUDA_VISIBLE_DEVICES means, so they are counted as NVML does")
    visible: list[GpuDevice] = []
    for name in names:
        meant = [device for device in devices if device.is_named(name)]
        if len({device.whole for device in meant}) != 1:
            break
        visible += [device for device in meant if device not in visible]
    return visible


def _ask_cuda() -> list[str] | None:
    """In another process, since CUDA cannot be unloaded and takes much memory."""
    try:
        done = subprocess.run(
            python_command("rota.agent.hardware.cuda"), capture_output=True, text=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.split()


def _has_stranger(device: "GpuDevice", markers: Collection[str]) -> bool:
    """Only with proof. In a container NVML's pids may be the host's, and then prove nothing."""
    if os.readlink("/proc/self/ns/pid") != _HOST_PIDS:
        return False
    return any(_is_stranger(pid, markers) for pid in device.computing())


def _is_stranger(pid: int, markers: Collection[str]) -> bool:
    """A task can clear its own environment, but it still descends from its runner."""
    import psutil

    try:
        process = psutil.Process(pid)
        family = [each.as_dict(["environ"])["environ"] or {} for each in (process, *process.parents())]
        return all(env.get(SLOT_MARKER) not in markers for env in family) and process.is_running()
    except psutil.Error:
        return False
