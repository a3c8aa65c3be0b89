"""Pickles that may be large, on their way between a cluster's caller and its members.

A copy costs less than the faults of the pages that it fills. So a large pickle is a NumPy array,
which has huge pages. Its own arrays follow it uncopied, and so does it within another.
"""

from __future__ import annotations

import itertools
import os
import pickle
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Packed = bytes | NDArray[np.uint8]
TakeBuffer = Callable[[pickle.PickleBuffer], bool]

_LARGE_BYTES, _ALIGNMENT = 1 << 18, 64
_HAS_TABLE = 0  # the first byte, which no pickle has, and then a count and each piece's size


def _find_starts(sizes: list[int]) -> list[int]:
    """The last is the end."""
    spans = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in (16 + 8 * len(sizes), *sizes))
    return list(itertools.accumulate(spans))


def pack(dump: Callable[[TakeBuffer], bytes]) -> Packed:
    """``dump`` makes a pickle with that ``buffer_callback``."""
    apart: list[memoryview] = []

    def take(buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes >= _LARGE_BYTES:
            apart.append(data)
        return data.nbytes < _LARGE_BYTES

    if len(pickled := dump(take)) < _LARGE_BYTES and not apart:
        return pickled
    pieces = [memoryview(pickled), *apart]
    starts = _find_starts(sizes := list(map(len, pieces)))
    whole = np.empty(starts[-1], np.uint8)
    table = memoryview(struct.pack(f"<{2 + len(sizes)}Q", _HAS_TABLE, len(sizes), *sizes))
    for piece, (start, end) in zip([table, *pieces], itertools.pairwise([0, *starts]), strict=True):
        whole.data[start : start + len(piece)] = piece
        whole[start + len(piece) : end] = 0
    return whole


def dumps(value: Any) -> Packed:
    return pack(lambda take: pickle.dumps(value, 5, buffer_callback=take))


def loads(packed: Any, is_kept: bool = False) -> Any:
    """The value's arrays use the memory of ``packed``, unless that ``is_kept`` for another time."""
    if packed[0] != _HAS_TABLE:
        return pickle.loads(packed)
    (count,) = struct.unpack_from("<Q", packed, 8)
    sizes, whole = list(struct.unpack_from(f"<{count}Q", packed, 16)), np.frombuffer(packed, "u1")
    pickled, *apart = (
        whole[at : at + n] for at, n in zip(_find_starts(sizes), sizes, strict=False)
    )
    is_copied = is_kept or not whole.flags.writeable
    # A small array must not keep all the rest alive.
    buffers = [it.copy() if is_copied or 2 * len(it) < len(whole) else it for it in apart]
    return pickle.loads(pickled.data, buffers=buffers)


def view(packed: Packed) -> bytes | memoryview:
    return packed if isinstance(packed, bytes) else packed.data


def is_same(a: Packed, b: Packed) -> bool:
    if isinstance(a, bytes) or isinstance(b, bytes):
        return type(a) is type(b) and a == b
    return a is b or np.array_equal(a.view("u8"), b.view("u8"))


def _read(descriptor: int, count: int) -> Packed:
    if count < _LARGE_BYTES:
        data = b""
        while len(data) < count:
            if not (piece := os.read(descriptor, count - len(data))):
                raise EOFError
            data += piece
        return data
    rest = (whole := np.empty(count, np.uint8)).data
    while rest:
        if not (size := os.readv(descriptor, [rest])):
            raise EOFError
        rest = rest[size:]
    return whole


def receive(descriptor: int) -> Packed:
    """As ``Connection.recv_bytes``."""
    if (count := int.from_bytes(_read(descriptor, 4), "big", signed=True)) < 0:
        count = int.from_bytes(_read(descriptor, 8), "big")
    return _read(descriptor, count)
