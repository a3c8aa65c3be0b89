"""The payloads of tasks and results."""

import pickle
import struct
from typing import Any, NamedTuple

ONE_ARGUMENT, ARGUMENTS, WITH_KEYWORDS = range(3)  # what an item is, as in batch_functions.c
INDEX, IS_LAST = range(2)  # the fields of a batch's progress

_ALIGNMENT = 64


class Function(NamedTuple):
    """What the calls of a batch have in common."""

    states: tuple[int, ...]  # the definitions that the worker adopts
    number: int  # of the function's own
    can_change: bool  # so that each call must find it as it was
    names_variables: bool  # so that it is another one in another state
    streams: dict[int, list[int]]  # by definition, the use of each of its random generators


class Task(NamedTuple):
    """The worker makes one call after another, until one fails or writes, or the time is up."""

    function: Function
    items: bytes
    classes: bytes  # sealed, or empty
    style: int
    first: int  # the index of the first item in its map
    seconds: float  # 0 outside a map
    threads: int  # that a worker's libraries should use, or 0


class Failure(NamedTuple):
    error: bytes | None  # pickled, if it can be
    text: str  # says where, with the traceback
    rank: int


class Result(NamedTuple):
    values: bytes = b""
    classes: bytes = b""
    buffers: Any = ()  # of the last value
    length: int = 0
    failure: Failure | None = None  # of the call after those
    seconds: float = 0.0
    has_written: bool = False


def make_progress() -> tuple[bytearray, memoryview]:
    """Return what the core takes, and a view of its fields."""
    return (fields := bytearray(16)), memoryview(fields).cast("q")


def pack(result: Result) -> list[Any]:
    """Return the parts of a payload, which refer to the large buffers and do not copy them.

    Without such buffers it is the pickle. With them, it starts with a 0, their number and sizes.
    """
    if not result.buffers:
        return [pickle.dumps(tuple(result), 5)]
    pickled = pickle.dumps(tuple(result._replace(buffers=())), 5)
    sizes = [len(pickled), *(buffer.nbytes for buffer in result.buffers)]
    table = struct.pack(f"{2 + len(sizes)}Q", 0, len(sizes), *sizes)
    parts: list[Any] = []
    for part, size in zip([table, pickled, *result.buffers], [len(table), *sizes], strict=True):
        parts += part, bytes(-size % _ALIGNMENT)
    return parts


def unpack(payload: Any) -> Result:
    """Its buffers use the payload's memory."""
    if isinstance(payload, int):
        raise MemoryError(f"this process has no memory for a result of {payload} bytes")
    if payload[0]:
        return Result._make(pickle.loads(payload))
    view, parts = memoryview(payload), []
    (count,) = struct.unpack_from("Q", view, 8)
    end = 8 * (2 + count)
    for size in struct.unpack_from(f"{count}Q", view, 16):
        start = end + -end % _ALIGNMENT
        end = start + size
        parts.append(view[start:end])
    return Result._make(pickle.loads(parts[0]))._replace(buffers=parts[1:])
