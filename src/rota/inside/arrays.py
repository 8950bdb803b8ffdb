"""Getting the memory of large arrays out of a pickle, and mapping it from a file."""

import functools
import mmap
import operator
import sys
import weakref
from typing import IO, Any

LARGE_BYTES = 16 << 10  # a smaller buffer stays in the pickle
_MOST_MAPS = 16_384  # a quarter of what Linux allows a process by default
_MAP_FIXED = 0x10

_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def is_large(value: Any) -> bool:
    """Whether it is a large numpy array of plain data. A subclass pickles itself in its own way."""
    return (
        type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
        and value.nbytes >= LARGE_BYTES
        and not value.dtype.hasobject
    )


def reduce(array: Any) -> Any:
    """numpy would put a strided view, or an array of times, into the pickle itself."""
    whole = array if array.flags.c_contiguous or array.flags.f_contiguous else array.copy("C")
    if array.dtype.kind in "mM":
        return operator.methodcaller("view", array.dtype), (whole.view("i8"),)
    return whole.__reduce_ex__(5)


def map_privately(file: IO[bytes], size_bytes: int) -> mmap.mmap:
    """The start of a file, copied on write. Where it cannot be mapped, it is read.

    Python's own map of a file holds a descriptor, and a call may have more inputs than it may have of those.
    So the file is put in the place of an empty map, which removes it in the end.
    """
    import ctypes

    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    if len(_maps) < _MOST_MAPS:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _mmap()(address, size_bytes, access, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), 0) == address:
            _maps.add(memory)
            return memory
        memory.close()  # a failure may have left a hole in its place
        memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    file.seek(0)
    file.readinto(memory)  # type: ignore[attr-defined]
    return memory


def is_of_file(memory: mmap.mmap) -> bool:
    return memory in _maps


@functools.cache
def _mmap() -> Any:
    from ctypes import CDLL, CFUNCTYPE, c_int, c_long, c_size_t, c_void_p

    return CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long)(("mmap", CDLL(None)))
