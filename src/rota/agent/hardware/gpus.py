"""The GPUs that this node offers, how a task is shown its own, and which of them other programs use.

Within rota, a GPU that NVML found is named by its UUID. Tasks get numbers, since many programs can read nothing else.
NVML numbers GPUs by their place on the PCI bus, and so tasks are told to have CUDA do the same. A GPU in MIG mode
cannot be used whole. Each of its instances counts as a GPU instead, and has no number.
"""

import logging
import os
import subprocess
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rota.agent.options import Options
from rota.errors import UsageError
from rota.host.launch import python_command
from rota.model.cluster import gpu_variables
from rota.model.cluster.gpu_variables import CUDA, CUDA_ORDER, ROCR
from rota.model.cluster.nodes import Gpu
from rota.model.input_limits import MAX_GPUS, check_number
from rota.model.jobs.environment import SLOT_MARKER
from rota.model.units import counted

if TYPE_CHECKING:
    from rota.agent.hardware.nvml import GpuDevice

log = logging.getLogger(__name__)
_DRIVER = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg")  # the last is WSL's
_AMD_DRIVER = "/dev/kfd"
_BY_BUS = "PCI_BUS_ID"
_HOST_PIDS = "pid:[4026531836]"  # the first pid namespace has this name on every Linux


class NodeGpus:
    def __init__(self, options: Options) -> None:
        check(options)
        found = _find() if options.gpus != 0 else []
        most_bytes = options.gpu_memory_bytes
        self._is_amd = bool(options.gpus) and _has_amd()
        self._order = _BY_BUS
        self._numbers: dict[str, str] = {}  # by UUID
        if found is None:
            self._devices = []
            named = _named_for_amd() if self._is_amd else _named(CUDA)
            self.offered = _declare(named, options.gpus or 0, most_bytes)
            if named:  # they must go on meaning what they mean to the agent
                self._order = os.environ.get(CUDA_ORDER, "FASTEST_FIRST")
        else:
            self._devices = _visible(found)[: options.gpus]
            self._numbers = _numbers(self._devices, found)
            self.offered = tuple(_capped(device.gpu, most_bytes) for device in self._devices)
        if len(self.offered) < (options.gpus or 0):
            lists = (ROCR, *gpu_variables.ABOVE_ROCR) if self._is_amd else (CUDA,)
            limits = [f"{name}={os.environ[name]}" for name in lists if name in os.environ]
            raise UsageError(
                f"--gpus {options.gpus} is more than the {counted(len(self.offered), 'GPU')} that this agent has",
                f"they are limited by {' '.join(limits)}" if limits else "`nvidia-smi -L` lists them",
            )
        if most_bytes and not self.offered and options.gpus is None:
            raise UsageError("--gpu-mem is given, but no GPU was found", "declare some with --gpus N")

    @property
    def watched(self) -> bool:
        return bool(self._devices)

    def variables(self, gpus: Sequence[str]) -> dict[str, str]:
        """For a task that has these, or none."""
        if self._is_amd:
            return gpu_variables.for_amd(gpus)
        visible = {CUDA: ",".join(self._numbers.get(gpu, gpu) for gpu in gpus)}
        return visible | {CUDA_ORDER: self._order} if gpus else visible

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


def _has_amd() -> bool:
    """Unless it is told the make, Slurm sets AMD's variables beside CUDA's on any node."""
    if any(map(os.path.exists, _DRIVER)):
        return False
    return os.path.exists(_AMD_DRIVER) or (bool(_named_for_amd()) and not _named(CUDA))


def _declare(named: list[str], count: int, memory_bytes: int | None) -> tuple[Gpu, ...]:
    ids = named or list(map(str, range(count)))
    return tuple(Gpu(name, memory_bytes=memory_bytes) for name in list(dict.fromkeys(ids))[:count])


def _capped(gpu: Gpu, most_bytes: int | None) -> Gpu:
    return replace(gpu, memory_bytes=min(most_bytes, gpu.memory_bytes or most_bytes)) if most_bytes else gpu


def _named(variable: str) -> list[str]:
    return gpu_variables.entries(os.environ, variable)


def _named_for_amd() -> list[str]:
    """What both layers leave. Slurm gives each the same list, which is meant only once."""
    lower = _named(ROCR)
    upper = next(filter(None, map(_named, gpu_variables.ABOVE_ROCR)), [])
    if not lower or not upper or lower == upper:
        return lower or upper
    by_position = {str(position): name for position, name in enumerate(lower)}
    return [by_position[name] for name in upper if name in by_position] or lower


def _numbers(offered: "list[GpuDevice]", found: "list[GpuDevice]") -> dict[str, str]:
    """By UUID, the number that means each whole GPU to a task. One that has none for sure keeps its UUID."""
    numbers = {device.gpu.id: str(device.number) for device in offered if not device.gpu.is_mig}
    is_plain = all(device.number == at and not device.gpu.is_mig for at, device in enumerate(found))
    if is_plain or not numbers:
        return numbers
    # Whether CUDA counts a GPU that is broken or in MIG mode depends on the driver.
    uuids = _ask_cuda({CUDA: ",".join(numbers.values()), CUDA_ORDER: _BY_BUS}) or []
    return {f"GPU-{uuid}": number for uuid, number in zip(uuids, numbers.values(), strict=False)}


def _visible(devices: "list[GpuDevice]") -> "list[GpuDevice]":
    """Those that a CUDA program would see in the agent's place. As for CUDA, a wrong entry ends the list."""
    if CUDA not in os.environ:
        return devices
    names = _named(CUDA)
    are_all_uuids = all(name.startswith(("GPU-", "MIG-")) and "/" not in name for name in names)
    if len(devices) > 1 and not are_all_uuids:
        uuids = _ask_cuda({})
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


def _ask_cuda(variables: Mapping[str, str]) -> list[str] | None:
    """In another process, since CUDA cannot be unloaded and takes much memory."""
    try:
        done = subprocess.run(
            python_command("rota.agent.hardware.cuda"),
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=60,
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
