"""Comparing the files that two trials have written."""

import contextlib
import gzip
import io
import pickle
import re
import sys
from typing import Any

import numpy as np
from dpm._testing.comparison import Difference, Tolerance, are_close, find_difference

Written = dict[str, bytes | None]  # by path; None for a file that was removed

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")
_COARSEST = 1e-3  # the most, as a share of a number, that its last digit may be rounded by


def _read_hdf5(content: bytes) -> dict[str, Any]:
    found = {}

    def read(name: str, item: Any) -> None:
        found[name] = {"attrs": dict(item.attrs), "data": item[()] if hasattr(item, "dtype") else 0}

    with sys.modules["h5py"].File(io.BytesIO(content)) as file:
        read("/", file)
        file.visititems(read)
    return found


def _parse(content: bytes) -> Any:
    """Return the values in a file of a known format, or its text, or else its bytes."""
    with contextlib.suppress(Exception):  # it only began like one of these formats
        if content.startswith(b"\x1f\x8b"):
            return _parse(gzip.decompress(content))
        if content.startswith(b"\x93NUMPY"):
            return np.load(io.BytesIO(content), allow_pickle=True)
        if content.startswith(b"PK"):
            with np.load(io.BytesIO(content), allow_pickle=True) as archive:
                if any(name.endswith("/data.pkl") for name in archive):
                    return [sys.modules["torch"].load(io.BytesIO(content), weights_only=False)]
                return dict(archive)
        if content.startswith(b"\x89HDF"):
            return _read_hdf5(content)
        if content.startswith((b"\x80\x04\x95", b"\x80\x05\x95")):
            return [pickle.loads(content)]
        if b"\0" not in content:
            return content.decode()
    return content


def _last_place(number: str) -> float:
    digits, _, exponent = number.lower().partition("e")
    return float(f"1e{int(exponent or 0) - len(digits.partition('.')[2])}")


def _find_line(a: list[str], b: list[str], tolerance: Tolerance) -> int | None:
    """Return the index of the first line that differs in its words or in a number."""
    numbers: list[tuple[int, str, str]] = []
    first = None if len(a) == len(b) else min(len(a), len(b))
    for index, lines in enumerate(zip(a, b, strict=False)):
        own, theirs = map(_NUMBER.split, lines)
        if [it.split() for it in own[::2]] != [it.split() for it in theirs[::2]]:
            first = index
            break
        numbers += [(index, x, y) for x, y in zip(own[1::2], theirs[1::2], strict=True)]
    values = np.array([(float(x), float(y)) for _, x, y in numbers]).reshape(-1, 2)
    close = are_close(values[:, 0], values[:, 1], tolerance)
    for (index, x, y), is_close in zip(numbers, close, strict=True):
        if x == y:
            continue
        if x.lstrip("+-").isdigit() and y.lstrip("+-").isdigit():
            is_close = int(x) == int(y)
        elif not is_close and (unit := min(map(_last_place, (x, y)))) <= _COARSEST * abs(float(x)):
            is_close = abs(float(x) - float(y)) < 1.5 * unit
        if not is_close:
            return index
    return first


def is_same_line(a: str, b: str, tolerance: Tolerance) -> bool:
    return a == b or _find_line([a], [b], tolerance) is None


def _compare_text(a: str, b: str, tolerance: Tolerance, where: str) -> Difference | None:
    both = a.splitlines(), b.splitlines()
    if (index := _find_line(*both, tolerance)) is None:
        return None
    own, theirs = (f"{it[index]!r:.200}" if index < len(it) else "missing" for it in both)
    text = f"line {index + 1} of {where} is {own} at a fixed size, but {theirs}"
    return Difference(text, _find_line(sorted(both[0]), sorted(both[1]), tolerance) is None)


def _compare(a: bytes, b: bytes, tolerance: Tolerance, where: str) -> Difference | None:
    own, theirs = _parse(a), _parse(b)
    if isinstance(own, str) and isinstance(theirs, str):
        return _compare_text(own, theirs, tolerance, where)
    if not isinstance(own, (str, bytes)) and not isinstance(theirs, (str, bytes)):
        return find_difference(own, theirs, tolerance, where)
    if own == theirs:
        return None
    if len(a) != len(b):
        return Difference(f"{where} has {len(a)} bytes at a fixed size, but {len(b)}")
    at = int((np.frombuffer(a, np.uint8) != np.frombuffer(b, np.uint8)).argmax())
    return Difference(
        f"byte {at} of {where}, whose format is unknown and which must so match exactly, is "
        f"{a[at]} at a fixed size, but {b[at]}"
    )


def find_file_difference(a: Written, b: Written, tolerance: Tolerance) -> Difference | None:
    for path in sorted(a | b):
        own, theirs, where = a.get(path), b.get(path), f"the file {path!r}"
        if own is None or theirs is None:
            fates = [
                "left alone" if path not in it else "removed" if it[path] is None else "written"
                for it in (a, b)
            ]
            if fates[0] != fates[1]:
                return Difference(f"{where} is {fates[0]} at a fixed size, but {fates[1]}")
        elif own != theirs and (difference := _compare(own, theirs, tolerance, where)):
            return difference
    return None
