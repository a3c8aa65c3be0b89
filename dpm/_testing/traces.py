"""Reading and comparing the traces of csrc/program/trace.c."""

import os
import struct
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

_SINGLE_RTOL = 1e-4  # the least tolerance for numbers of 4 bytes


class Sums(NamedTuple):
    """Of one kept datum before one step."""

    is_rows: bool
    dtype: str
    row_count: int
    hash: int
    weighted: float
    magnitude: float

    @property
    def is_opaque(self) -> bool:
        """Bytes may be a struct, with floats and padding in it."""
        return self.dtype == "|u1" or self.dtype[1] == "V"

    def is_same(self, other: "Sums") -> bool:
        return (self.row_count, self.hash) == (other.row_count, other.hash)

    def is_close(self, other: "Sums", rtol: float) -> bool:
        """Of rows only the totals count, since each member may keep its part of a sum in one."""
        if self.is_opaque:
            return self.row_count == other.row_count
        rtol = max(rtol, _SINGLE_RTOL) if self.dtype[1:] in ("f4", "c8") else rtol
        most = rtol * max(self.magnitude, other.magnitude)
        may_differ = self.is_rows or self.dtype[1] in "fc"
        return self.is_same(other) or (may_differ and abs(self.weighted - other.weighted) <= most)


Trace = dict[tuple[int, str], Sums]  # by step and name, in the order of the steps


def read(path: Path) -> Trace:
    """A step at which the program was entered again has two records, and the later one counts."""
    trace: Trace = {}
    for record in path.read_bytes().split(b"\0")[:-1] if path.exists() else ():
        numbers, _, name = record.partition(b"\n")
        step, is_rows, dtype, count, hash_, *bits = numbers.decode().split()
        floats = struct.unpack("2d", struct.pack("2Q", *map(int, bits)))
        trace[int(step), os.fsdecode(name)] = Sums(
            is_rows == "1", dtype, int(count), int(hash_), *floats
        )
    return trace


def last_step(trace: Trace) -> int:
    return max((step for step, _ in trace), default=0)


def without(trace: Trace, names: Container[str]) -> Trace:
    return {key: sums for key, sums in trace.items() if key[1] not in names}


def find_first_difference(a: Trace, b: Trace, rtol: float | None) -> tuple[int, str] | None:
    """Without a tolerance, every bit counts. A trace that ends early differs at its end."""
    for key, own in a.items():
        other = b.get(key)
        if other is None or not (own.is_same(other) if rtol is None else own.is_close(other, rtol)):
            return key
    return next((key for key in b if key not in a), None)
