"""The variables that show a process some of its node's GPUs, and no others.

NVIDIA has one list, whose numbers mean what CUDA_DEVICE_ORDER says. AMD has two layers: ROCR_VISIBLE_DEVICES chooses
among the node's GPUs, and the lists of HIP and OpenCL count from 0 among those that it has left. HIP also reads CUDA's.
"""

from collections.abc import Iterable, Mapping, Sequence

CUDA = "CUDA_VISIBLE_DEVICES"
CUDA_ORDER = "CUDA_DEVICE_ORDER"
ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
OPENCL = "GPU_DEVICE_ORDINAL"
ABOVE_ROCR = (HIP, CUDA, OPENCL)  # HIP prefers the first to the second
NAMES = (CUDA_ORDER, ROCR, *ABOVE_ROCR)


def entries(environ: Mapping[str, str], name: str) -> list[str]:
    return list(filter(None, map(str.strip, environ.get(name, "").split(","))))


def for_amd(devices: Sequence[str]) -> dict[str, str]:
    counted_from_zero = ",".join(map(str, range(len(devices))))
    return {ROCR: ",".join(devices)} | dict.fromkeys(ABOVE_ROCR, counted_from_zero)


def devices_of(environ: Mapping[str, str]) -> list[str]:
    """A task's GPUs, as its node names them."""
    return entries(environ, ROCR if _is_amd(environ) else CUDA)


def for_step(environ: Mapping[str, str], positions: Iterable[int]) -> dict[str, str]:
    """For a process of `srun` that gets only these of its task's GPUs."""
    devices = devices_of(environ)
    chosen = [devices[position] for position in positions]
    listed = ",".join(chosen)
    visible = for_amd(chosen) if _is_amd(environ) else {CUDA: listed}
    return visible | {"SLURM_STEP_GPUS": listed}


def _is_amd(environ: Mapping[str, str]) -> bool:
    """On any other node, one of AMD's variables can only have come with the submitter's."""
    return for_amd(entries(environ, ROCR)).items() <= environ.items()
