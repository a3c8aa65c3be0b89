"""The payloads of tasks and results: pickles, with large arrays beside them.

A task is ``(state, function, items, style, seconds)``. The worker adopts the definition numbered
``state``, and calls the function for one item after another until it fails or the seconds are up.
The function is a definition's number, or sealed. The result is ``(values, failure, seconds)``.

Each item and value is *sealed* on its own, so that none shares an object with another, and one
that cannot be unpickled spoils no other. What is plain stands for itself, and all else is a list
of a pickle and its buffers.
"""

import pickle
import struct
from typing import Any, NamedTuple

from dpm._core import LARGE_BYTES

NUMBERS = frozenset({type(None), bool, int, float, complex})
ONE_ARGUMENT, ARGUMENTS, WITH_KEYWORDS = range(3)  # what an item is
BATCH_BYTES = 1 << 18  # at which a batch ends

_TEXTS = str, bytes
_SHORT = 256
_ALIGNMENT = 64


class Failure(NamedTuple):
    error: Any  # sealed, or None if it cannot be pickled
    text: str  # says where, with the traceback
    rank: int


class Shipment(NamedTuple):
    """A value with code that goes by value, and what a worker must know of that code."""

    value: Any
    classes: dict[int, type]  # by their ids in the caller
    sources: dict[str, list[str]]  # that are in no file
    namespaces: dict[int, dict[str, Any]]  # the globals of the functions


class Buffers(list[pickle.PickleBuffer]):
    def take_if_large(self, buffer: pickle.PickleBuffer) -> bool:
        """A ``buffer_callback``, which returns whether the buffer is to stay in the pickle."""
        if buffer.raw().nbytes < LARGE_BYTES:
            return True
        self.append(pickle.PickleBuffer(buffer.raw()))
        return False


def is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return len(value) < _SHORT and (
            NUMBERS.issuperset(map(type, value))
            or all(type(part) is not tuple and is_plain(part) for part in value)
        )
    return kind in NUMBERS or (kind in _TEXTS and len(value) < _SHORT)


def sealed(pickled: bytes, buffers: Buffers) -> list[Any]:
    return [pickled if len(pickled) < LARGE_BYTES else pickle.PickleBuffer(pickled), *buffers]


def count_bytes(item: Any) -> int:
    if type(item) is not list:
        return _SHORT // 2
    return sum(memoryview(part).nbytes for part in item)


def unseal(item: Any) -> Any:
    return pickle.loads(item[0], buffers=item[1:]) if type(item) is list else item


def pack(value: Any) -> list[Any]:
    """Return the parts of a payload, which refer to the large buffers and do not copy them.

    Without such buffers it is the pickle. With them, it starts with a 0, their number and sizes.
    """
    buffers = Buffers()
    pickled = pickle.dumps(value, 5, buffer_callback=buffers.take_if_large)
    if not buffers:
        return [pickled]
    sizes = [len(pickled), *(buffer.raw().nbytes for buffer in buffers)]
    table = struct.pack(f"{2 + len(sizes)}Q", 0, len(sizes), *sizes)
    parts: list[Any] = []
    for part, size in zip([table, pickled, *buffers], [len(table), *sizes], strict=True):
        parts += part, bytes(-size % _ALIGNMENT)
    return parts


def unpack(payload: Any) -> Any:
    """The arrays in the result use the payload's memory."""
    if payload[0]:
        return pickle.loads(payload)
    view, parts = memoryview(payload), []
    (count,) = struct.unpack_from("Q", view, 8)
    end = 8 * (2 + count)
    for size in struct.unpack_from(f"{count}Q", view, 16):
        start = end + -end % _ALIGNMENT
        end = start + size
        parts.append(view[start:end])
    return pickle.loads(parts[0], buffers=parts[1:])
