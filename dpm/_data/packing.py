"""A replicated value as data of the core's store.

A number, a text or an array of numbers is stored as it is, which a C program can read too. Any
other is a pickle, after a datum for each large array within it. No array is copied.
"""

import functools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from dpm import _core
from dpm._base import exact_pickles, footprints
from dpm._data import datum
from dpm._data.datum import PICKLE, TEXT, Datum

_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_INT64 = range(-(2**63), 2**63)
_BUFFER = "buffer"  # of the pickle that follows


@functools.lru_cache(maxsize=1024)
def _spec(kind: str, dtype: str, shape: tuple[int, ...], role: str | None) -> bytes:
    items = dtype if dtype in (PICKLE, TEXT) else np.dtype(dtype)
    return datum.make_spec(kind, items, shape, **{"python": role} if role else {})


def of_bytes(kind: str, name: str, data: bytes, digest: int = 0, dtype: str = PICKLE) -> Datum:
    return _core.VALUE, _spec(kind, dtype, (len(data),), None), name, data, digest


def digest_of(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)


def _of_array(kind: str, name: str, array: Any, role: str | None = None) -> Datum:
    digest = digest_of(array.reshape(-1).view(np.uint8))
    return _core.VALUE, _spec(kind, array.dtype.str, array.shape, role), name, array, digest


def _holds_numbers(value: Any) -> bool:
    return value.dtype.kind in "biufc" and datum.is_plain(value.dtype)


def pack(kind: str, name: str, value: Any, what: str) -> list[Datum]:
    """Raises TypeError, which names ``what``, if the value cannot be pickled."""
    form = type(value)
    if form in _NUMBERS and (form is not int or value in _INT64):
        return [_of_array(kind, name, np.array(value, _NUMBERS[form]))]
    if form is str:
        text = value.encode(errors="surrogatepass")
        return [of_bytes(kind, name, text, digest_of(text), TEXT)]
    if isinstance(value, np.generic) and form.__module__ == "numpy" and _holds_numbers(value):
        return [_of_array(kind, name, np.array(value), "numpy")]
    if form is np.ndarray and value.ndim and value.flags.carray and _holds_numbers(value):
        return [_of_array(kind, name, value)]
    buffers: list[pickle.PickleBuffer] = []
    pickled = exact_pickles.dumps(value, what, footprints.find_spans(value), buffers)
    arrays = (np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers)
    large = [_of_array(kind, name, array, _BUFFER) for array in arrays]
    return [*large, of_bytes(kind, name, pickled, digest_of(pickled))]


def unpack(data: list[Datum]) -> Iterator[tuple[str, Any]]:
    """Give each name with its value, which takes over the memory of the data."""
    buffers = []
    for _, spec, name, content, _ in data:
        fields = datum.read_spec(spec)
        if (role := fields.get("python")) == _BUFFER:
            buffers.append(content)
        elif fields["dtype"] == PICKLE:
            yield name, pickle.loads(content, buffers=buffers)
            buffers = []
        elif fields["dtype"] == TEXT:
            yield name, content.decode(errors="surrogatepass")
        elif content.ndim:
            yield name, content
        else:
            yield name, content[()] if role else content.item()
