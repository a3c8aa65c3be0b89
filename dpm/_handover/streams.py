"""An array's items on a channel, in C's order, with as few copies as may be."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from dpm._handover.channels import Channel
from numpy.typing import NDArray

_PIECE_BYTES = 1 << 20  # of a strided array, which is packed piece by piece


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


def send(channel: Channel, array: NDArray[Any]) -> None:
    for piece in _pieces(array):
        channel.write(_memory_of(np.ascontiguousarray(piece)))  # a copy is too small to be lent


def receive(channel: Channel, target: NDArray[Any]) -> None:
    for piece in _pieces(target):
        packed = piece if piece.flags.c_contiguous else np.empty(piece.shape, piece.dtype)
        channel.read_into(_memory_of(packed))
        if packed is not piece:
            piece[...] = packed
