"""Pickling an array that maps a file as a map of that file, so that writes to it reach the file."""

import mmap
import os
import pickle
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from dpm._shipping.watch import owner_of

_UNSHARED = (
    "writes to this array would not reach the memory that it shares. Send a copy of it, or a plain "
    "np.memmap of a file that has a name"
)
# For each map: its first address, and its file, offset and mode; or None if it is a private copy.
_known: weakref.WeakKeyDictionary[mmap.mmap, tuple[int, str, int, str] | None]
_known = weakref.WeakKeyDictionary()


def _look_up(memory: mmap.mmap) -> tuple[int, str, int, str] | None:
    address = np.frombuffer(memory, np.uint8).ctypes.data
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, offset, _, _, *path = os.fsdecode(line).split(maxsplit=5)
        start, stop = (int(it, 16) for it in span.split("-"))
        if start <= address < stop and rights.endswith("s"):
            return start, "".join(path), int(offset, 16), "r+" if "w" in rights else "r"
    return None


def is_shared(array: Any) -> bool:
    return isinstance(array, np.ndarray) and reduce(array) is not NotImplemented


def _open(kind: type, path: str, mode: str, bounds: range, first: int, *layout: Any) -> Any:
    shape, dtype, strides = layout
    mapped = np.memmap(path, np.uint8, mode, bounds.start, len(bounds))  # type: ignore[call-overload]
    array: Any = np.ndarray.__new__(kind, shape, dtype, mapped, first, strides)
    if kind is np.memmap:
        vars(array).update(vars(mapped))
    return array


def reduce(array: Any) -> Any:
    """Serve as a ``reducer_override`` for arrays."""
    memory = owner_of(array)
    if hasattr(memory, "_wrapper") and array.flags.writeable:  # of multiprocessing
        raise pickle.PicklingError(_UNSHARED)
    if not isinstance(memory, mmap.mmap) or not array.size:
        return NotImplemented
    if memory not in _known or not os.path.exists((_known[memory] or (0, "/"))[1]):
        _known[memory] = _look_up(memory)
    if (found := _known[memory]) is None:
        return NotImplemented
    start, path, offset, mode = found
    mode = mode if array.flags.writeable else "r"
    if not os.path.isfile(path) or type(array) not in (np.ndarray, np.memmap):
        if mode == "r":
            return NotImplemented
        raise pickle.PicklingError(_UNSHARED)
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    first = offset + array.ctypes.data - start
    low = first + sum(min(it, 0) for it in reaches)
    bounds = range(low, first + sum(max(it, 0) for it in reaches) + array.itemsize)
    layout = array.shape, array.dtype, array.strides
    return _open, (type(array), path, mode, bounds, first - low, *layout)
