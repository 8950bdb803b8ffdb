"""A program that prints the UUID of each GPU that CUDA sees, in CUDA's order. Only CUDA knows that order."""

import ctypes
import sys
import uuid

_NO_DEVICE = 100


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count = ctypes.c_int()
    device = ctypes.c_int()
    raw = ctypes.create_string_buffer(16)
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)  # version 2 knows MIG instances
    status = cuda.cuInit(0)
    if status == _NO_DEVICE:
        return
    if status or cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for number in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), number) or get_uuid(raw, device):
            sys.exit(1)
        print(uuid.UUID(bytes=raw.raw))
