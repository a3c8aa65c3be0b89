"""Pickling declared data with its byte order, which NumPy's own pickles often make native."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from dpm._base import payloads
from numpy.typing import NDArray


def _is_swapped(array: NDArray[Any]) -> bool:
    """A record's fields keep their order by themselves."""
    return array.dtype.byteorder in "<>" and not array.dtype.isnative


def _reduce(array: NDArray[Any]) -> Any:
    if not _is_swapped(array):
        return array.__reduce_ex__(5)
    return np.ndarray.view, (array.view(array.dtype.newbyteorder()), array.dtype)


class _Swapped:
    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return _reduce(self._array)


def wrap(value: Any) -> Any:
    """Return what unpickles as that value, and if it is an array, exactly so from any pickler."""
    return _Swapped(value) if type(value) is np.ndarray and _is_swapped(value) else value


def dumps(value: Any, what: str) -> bytes:
    """Raises TypeError, which names ``what``, if the value cannot be pickled."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: _reduce}
    try:
        pickler.dump(value)
    except Exception:
        return payloads.dumps_or_refuse(value, what)
    return file.getvalue()


class Payload:
    """A payload of an exchange, which arrives as ``unpack`` makes it from its pickle."""

    def __init__(self, value: Any, unpack: Callable[[bytes], Any]) -> None:
        self._value, self._unpack = value, unpack

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return self._unpack, (dumps(self._value, "an item of rows, or a tally,"),)
