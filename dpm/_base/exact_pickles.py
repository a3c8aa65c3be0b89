"""Pickling declared data with its byte order, which NumPy's own pickles often make native."""

import copyreg
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from dpm._base import payloads
from numpy.typing import NDArray


def _reduce(array: NDArray[Any]) -> Any:
    # A record has the order "|", and its fields keep their own.
    if array.dtype.byteorder not in "<>" or array.dtype.isnative:
        return array.__reduce_ex__(5)
    return np.ndarray.view, (array.view(array.dtype.newbyteorder()), array.dtype)


class _WithCode(payloads.ByNameIfPossible):
    def reducer_override(self, obj: Any) -> Any:
        return _reduce(obj) if type(obj) is np.ndarray else super().reducer_override(obj)


def _dumps(value: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: _reduce}
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError):
        _WithCode(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


def dumps(value: Any, what: str) -> bytes:
    """Raises TypeError, which names ``what``, if the value cannot be pickled."""
    return payloads.dumps_or_refuse(value, what, _dumps)


class Payload:
    """A payload of an exchange, which arrives as ``unpack`` makes it from its pickle."""

    def __init__(self, value: Any, unpack: Callable[[bytes], Any]) -> None:
        self._value, self._unpack = value, unpack

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return self._unpack, (dumps(self._value, "an item of rows, or a tally,"),)
