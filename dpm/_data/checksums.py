"""Checksums of declared data, which tell whether some code has changed it."""

import zlib
from typing import Any

import numpy as np
from dpm._base import payloads
from numpy.typing import NDArray

_PIECE_BYTES = 1 << 18  # the most that is copied at a time


def of_array(array: NDArray[Any], checksum: int = 0) -> int:
    if array.flags.c_contiguous or array.nbytes <= _PIECE_BYTES:
        raw = np.ascontiguousarray(array.view(f"V{array.itemsize}"))  # with a record's padding
        return zlib.crc32(raw.reshape(-1).view(np.uint8).data, checksum)
    rows = max(len(array) * _PIECE_BYTES // array.nbytes, 1)
    for start in range(0, len(array), rows):
        piece = array[start : start + rows]
        checksum = of_array(piece[0] if rows == 1 and array.ndim > 1 else piece, checksum)
    return checksum


def of_value(value: Any) -> int:
    if type(value) is np.ndarray and not value.dtype.hasobject and value.dtype.itemsize:
        return of_array(value, value.size)
    try:
        return zlib.crc32(payloads.dumps(value))
    except Exception:
        return 0  # a move or a save will report it
