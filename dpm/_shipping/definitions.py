"""What is sent once under a number, and then named by that number. A definition never changes."""

import collections
import enum
import pickle
import struct
from collections.abc import Iterable
from typing import Any

from dpm._shipping.places import Place

REFERS, HAS_SEQUEL = 1, 2  # the flags of a seal: to other definitions; a second pickle
ITSELF = 0  # in place of a definition's number, in a reference that holds the object
ROOT = -1  # in place of an object's index in a pickle
# What the value is: that of a script's variable, of a module's, a function with all that it is
# bound to, or the arguments of one call.
VARIABLE, MODULES_VARIABLE, FUNCTION, ARGUMENTS = range(4)


class Action(enum.IntEnum):
    """What a receiver does at a place. Each entry is an action, a place and a payload."""

    PUT = enum.auto()  # a pickle of a number or a short text
    SET = enum.auto()  # the definition of a value
    LOAD = enum.auto()  # the same, for its effect alone
    IMPORT = enum.auto()  # a submodule
    DELETE = enum.auto()
    AS_IMPORTED = enum.auto()  # the sender has left it so, and a cell's change wins
    REFUSE = enum.auto()  # the error that says why the value was not sent


Entry = tuple[Action, Place, Any]


class Definition:
    """The bytes of a large array, or a sealed value. Receivers keep it while this object lives."""

    def __init__(
        self,
        number: int,
        data: bytes | pickle.PickleBuffer,
        uses: Iterable["Definition"],
        forgotten: collections.deque[int],
    ) -> None:
        self.number, self.data, self.is_sent = number, data, False
        self.uses: dict[Definition, None] = {}  # directly or not
        for other in uses:
            self.uses |= {**other.uses, other: None}
        self.needs = struct.pack(f"{len(self.uses) + 1}Q", *(it.number for it in self.uses), number)
        self._forgotten = forgotten

    def __del__(self) -> None:
        if self.is_sent:
            self._forgotten.append(self.number)


# By an object's id: that object, and the definition and the index at which a receiver has it. Or
# None and its place, for an original that holds what refers to it.
Reference = tuple[Any, Definition | None, Any]
Known = dict[int, Reference]


class Reduced:
    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class Call(Reduced):
    """Unpickling it makes the call."""

    def __init__(self, fn: Any, *args: Any) -> None:
        self._reduced = fn, args


def gather(definitions: Iterable[Definition]) -> dict[int, Any]:
    """Return the data of those and of all that they use."""
    return {it.number: it.data for each in definitions for it in (*each.uses, each)}


def seal(pickled: bytes, buffers: list[int], flags: int) -> bytes:
    """Add the numbers of a pickle's buffers. One that is negative must be copied for each use."""
    return pickled + struct.pack(f"={len(buffers)}qIB", *buffers, len(buffers), flags)


def read_seal(sealed: Any) -> tuple[tuple[int, ...], int]:
    count, flags = struct.unpack_from("=IB", sealed, -5)
    return struct.unpack_from(f"={count}q", sealed, -5 - 8 * count), flags
