"""An array's items on a socket, in C's order, with as few copies as may be."""

import contextlib
import ctypes
import fcntl
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PIECE_BYTES = 1 << 20  # of a strided array, which is packed piece by piece; and of the pipe

_vmsplice = ctypes.CDLL(None).vmsplice
_vmsplice.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint
_vmsplice.restype = ctypes.c_ssize_t


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Cut it, in C's order, into views that are contiguous or small."""
    if array.flags.c_contiguous or array.nbytes <= _PIECE_BYTES or array.size == 1:
        yield array
    elif (rows := _PIECE_BYTES * len(array) // array.nbytes) == 0:
        for index in range(len(array)):
            yield from _pieces(array[index : index + 1] if array.ndim == 1 else array[index])
    else:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))


def _memory_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _lend(descriptor: int, array: NDArray[Any]) -> int:
    """Have the socket refer to the array's pages, which spares a copy. Returns the bytes sent.

    A sandbox may forbid it. The array must not change until the other end has read it.
    """
    sent, (out_of_pipe, into_pipe) = 0, os.pipe()
    with io.FileIO(out_of_pipe), io.FileIO(into_pipe, "w"):
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(into_pipe, fcntl.F_SETPIPE_SZ, _PIECE_BYTES)
        while sent < array.nbytes:
            span = (ctypes.c_size_t * 2)(array.ctypes.data + sent, array.nbytes - sent)
            if (count := _vmsplice(into_pipe, span, 1, 0)) <= 0:
                break
            sent += count
            while count:
                count -= os.splice(out_of_pipe, descriptor, count)
    return sent


def send(descriptor: int, array: NDArray[Any]) -> None:
    for piece in _pieces(array):
        is_large = piece.flags.c_contiguous and piece.nbytes > _PIECE_BYTES
        sent = _lend(descriptor, piece) if is_large else 0
        rest = _memory_of(np.ascontiguousarray(piece))[sent:]
        while rest:
            rest = rest[os.write(descriptor, rest) :]


def receive(descriptor: int, target: NDArray[Any]) -> None:
    with io.FileIO(descriptor, closefd=False) as stream:
        for piece in _pieces(target):
            packed = piece if piece.flags.c_contiguous else np.empty(piece.shape, piece.dtype)
            rest = _memory_of(packed)
            while rest:
                if not (count := stream.readinto(rest)):
                    raise EOFError("the old launch has ended before it had passed on all its data")
                rest = rest[count:]
            if packed is not piece:
                piece[...] = packed
