"""Hashing whole values. The hashes are the same in every process."""

import pickle
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ABSENT, Node
from numpy.typing import NDArray

_PIECE_BYTES = 1 << 18  # the most that is copied at a time


def of_bytes(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)


def of_text(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))


def _add_array(total: xxhash.xxh3_64, array: NDArray[Any]) -> None:
    if array.flags.c_contiguous or array.nbytes <= _PIECE_BYTES:
        total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return
    rows = max(len(array) * _PIECE_BYTES // array.nbytes, 1)
    for start in range(0, len(array), rows):
        piece = array[start : start + rows]
        _add_array(total, piece[0] if rows == 1 and array.ndim > 1 else piece)


def of_array(array: NDArray[Any]) -> int:
    """Hash the items of an array without objects, leaving out any padding between its fields."""
    if array.dtype.names is not None:
        return hash(tuple(of_array(array[name]) for name in array.dtype.names)) % 2**64
    if array.dtype.char in "gG":  # a long double has padding of its own
        with np.errstate(all="ignore"):
            nearest = array.astype(complex if array.dtype.char == "G" else float)
            return of_array(np.array([nearest, (array - nearest).astype(nearest.dtype)]))
    total = xxhash.xxh3_64()
    if array.nbytes:
        _add_array(total, array.T if array.flags.f_contiguous else array)
    return total.intdigest()


class _BuiltinsPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        raise ValueError


def of_builtins(value: Any) -> int | None:
    """Hash containers of any depth at C's speed, unless they hold an object of another class."""
    total = xxhash.xxh3_64()
    pickler = _BuiltinsPickler(SimpleNamespace(write=total.update), 5)
    pickler.fast = True  # so that it does not matter which of equal parts are one object
    try:
        pickler.dump(value)
    except (ValueError, RecursionError):
        return None
    return total.intdigest()


def spell(value: Any) -> str:
    """Give the repr of an atom, or of a small value that is made of atoms."""
    try:
        return repr(value)
    except ValueError:  # Python refuses to write an integer of thousands of digits
        return f"#{of_bytes(pickle.dumps(value, 5)):x}"


def spell_summary(summary: Any) -> str:
    if isinstance(summary, CodeType):
        return sources.spell_code(summary)
    if isinstance(summary, tuple) and isinstance(summary[-1], frozenset):
        return ascii(sorted(map(spell, summary[-1])))
    return ascii(summary)


def spell_string(value: str | bytes) -> str:
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return f"#{type(value).__name__} {of_bytes(data):x}"


def of_node(root: Node) -> str:
    """Hash an object with all its parts. The globals of its functions are left to their scopes."""
    total, numbers, pending = xxhash.xxh3_64(), dict[Node, int](), list[Any]([root])
    while pending:
        part = pending.pop()
        if isinstance(part, (str, bytes)):
            text = spell_string(part)
        elif type(part) is not Node:
            text = "absent" if part is ABSENT else spell(part)
        elif part in numbers:
            text = f"the same as {numbers[part]}"
        else:
            keys = sorted(part.parts.keys() - {"globals"}, key=spell)
            text = f"{spell_summary(part.summary)} {spell(keys)}"
            pending += map(part.parts.get, keys)
            if keys and type(part.value) is not tuple:  # equal tuples may or may not be one object
                numbers[part] = len(numbers)
        total.update(f"{text}\n".encode(errors="backslashreplace"))
    return total.hexdigest()
