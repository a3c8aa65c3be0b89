"""Reading and comparing the traces of csrc/program/trace.c."""

import os
import struct
from pathlib import Path
from typing import NamedTuple

_SINGLE_RTOL = 1e-4  # the least tolerance for numbers of 4 bytes


class Sums(NamedTuple):
    """Of one kept datum before one step."""

    dtype: str
    count_of_rows: int
    hash: int
    weighted: float
    magnitude: float

    def is_close(self, other: "Sums", rtol: float) -> bool:
        """Bytes may be a struct with floats in it, so only their number can be compared."""
        if self.count_of_rows != other.count_of_rows:
            return False
        if self.hash == other.hash or self.dtype == "|u1" or self.dtype[1] == "V":
            return True
        rtol = max(rtol, _SINGLE_RTOL) if self.dtype[1:] in ("f4", "c8") else rtol
        gap = abs(self.weighted - other.weighted)
        return self.dtype[1] in "fc" and gap <= rtol * max(self.magnitude, other.magnitude)


Trace = dict[tuple[int, str], Sums]  # by step and name, in the order of the steps


def read(path: Path) -> Trace:
    """A step at which the program was entered again has two records, and the later one counts."""
    trace: Trace = {}
    for record in path.read_bytes().split(b"\0")[:-1] if path.exists() else ():
        numbers, _, name = record.partition(b"\n")
        step, dtype, count, hash_, *bits = numbers.decode().split()
        floats = struct.unpack("2d", struct.pack("2Q", *map(int, bits)))
        trace[int(step), os.fsdecode(name)] = Sums(dtype, int(count), int(hash_), *floats)
    return trace


def last_step(trace: Trace) -> int:
    return max((step for step, _ in trace), default=0)


def find_first_difference(a: Trace, b: Trace, rtol: float | None) -> tuple[int, str] | None:
    """Without a tolerance, every bit counts. A trace that ends early differs at its end."""
    for key, own in a.items():
        other = b.get(key)
        if other is None or not (
            own[:3] == other[:3] if rtol is None else own.is_close(other, rtol)
        ):
            return key
    return next((key for key in b if key not in a), None)
