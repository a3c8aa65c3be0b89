"""Whether a read of an array can meet what an earlier step has left in it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from dpm._fingerprint.declared import bounds
from numpy.typing import NDArray

View = NDArray[Any]


def key_of(view: View) -> tuple[Any, ...]:
    return view.ctypes.data, view.shape, view.strides, view.itemsize


class _Shadow:
    """A flag for each item of the memory that some views span."""

    def __init__(self, views: Sequence[View]) -> None:
        self._first = min(bounds(view)[0] for view in views)
        last = max(bounds(view)[1] + view.itemsize for view in views)
        measures = ((it.ctypes.data - self._first, it.itemsize, *it.strides) for it in views)
        self._unit = math.gcd(*(length for each in measures for length in each))
        self._length = (last - self._first) // self._unit

    def of(self, flags: NDArray[np.bool_], view: View) -> NDArray[np.bool_]:
        shape = (*view.shape, view.itemsize // self._unit)
        strides = (*(step // self._unit for step in view.strides), 1)
        return np.ndarray(
            shape, bool, flags, (view.ctypes.data - self._first) // self._unit, strides
        )

    def mark(self, views: Iterable[View]) -> NDArray[np.bool_]:
        flags = np.zeros(self._length, bool)
        for view in views:
            self.of(flags, view)[...] = True
        return flags


def is_stale(array: View, read: View, fresh: Sequence[View], changing: Sequence[View]) -> bool:
    """Whether ``read`` has items of the array that the steps are ``changing``, and not fresh."""
    covered = set(map(key_of, fresh))
    if covered & {key_of(read), key_of(array)} or covered.issuperset(map(key_of, changing)):
        return False
    shadow = _Shadow([array, read, *fresh, *changing])
    stale = shadow.mark(changing) & shadow.mark([array])
    for view in fresh:
        shadow.of(stale, view)[...] = False
    return bool(shadow.of(stale, read).any())
