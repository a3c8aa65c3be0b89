"""Comparing values by what they hold, since equal values may have different pickles."""

import collections
import contextlib
import copyreg
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from dpm._base import array_pickles, tensors

_NUMBERS = bool, int, float, complex
_MASKS_OWN = "_mask", "_fill_value", "_sharedmask", "_optinfo", "_basedict", "_isfield"


class Pair(NamedTuple):
    """The corresponding parts of two values."""

    a: Any
    b: Any
    path: str  # as in "['x'].mass"
    holder: "Pair | None"  # that of which these are parts

    def lineage(self) -> "Iterator[Pair]":
        """Give this pair, and then each that holds the last."""
        pair: Pair | None = self
        while pair:
            yield pair
            pair = pair.holder


Parts = list[tuple[Any, Any, str]]  # each a pair, with the last step of its path


def is_number(value: Any) -> bool:
    is_numpys = isinstance(value, np.number) and not isinstance(value, np.timedelta64)
    return is_numpys or type(value) in _NUMBERS


def _same_number(a: Any, b: Any) -> bool:
    a, b = (it.item() if isinstance(it, np.generic) else it for it in (a, b))
    return all(x == y or (x != x and y != y) for x, y in [(a.real, b.real), (a.imag, b.imag)])


def _name(value: Any) -> tuple[Any, Any]:
    return getattr(value, "__module__", None), value.__qualname__


def _split_set(a: Any, b: Any) -> Parts | bool:
    theirs = {item: item for item in b}
    parts = [(item, theirs.pop(item), "") for item in a if item in theirs]
    left = list(theirs)  # as when the items are hashed by identity
    for item in (item for item in a if item not in b):
        match = next((at for at, other in enumerate(left) if same(item, other)), None)
        if match is None:
            return False
        del left[match]
    return parts


def _split_dict(a: Any, b: Any) -> Parts:
    """Keys that only one has are paired in order. Tensors, for one, are hashed by identity."""
    theirs = {} if isinstance(a, collections.OrderedDict) else {key: key for key in b}
    keys = [(key, theirs[key]) for key in a if key in theirs]
    matched = {id(key) for pair in keys for key in pair}
    keys += zip(*([key for key in it if id(key) not in matched] for it in (a, b)), strict=False)
    parts: Parts = [(x, y, ".keys()") for x, y in keys]
    for x, y in keys:
        step = f"[{x!r}]" if isinstance(x, (str, int, float, tuple)) else "[...]"
        parts.append((dict.__getitem__(a, x), dict.__getitem__(b, y), step))
    return parts


def _split_attributes(a: Any, b: Any) -> Parts:
    if type(a) is type(b) is dict and a.keys() == b.keys():
        return [(a[name], b[name], f".{name}") for name in a]
    return [(a, b, "")]


def _describe_array(array: Any) -> tuple[Any, dict[str, Any]]:
    attributes = array_pickles.attributes_of(array)
    if not isinstance(array, np.ma.MaskedArray):
        return array_pickles.plain(array), attributes
    attributes = {name: it for name, it in attributes.items() if name not in _MASKS_OWN}
    attributes |= {"mask": np.ma.getmaskarray(array), "fill_value": array.fill_value}
    return np.asarray(array.filled()), attributes


def _split_array(a: Any, b: Any) -> Parts | bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if type(a) is not np.ndarray:
        (x, own), (y, theirs) = _describe_array(a), _describe_array(b)
        return [*_split_attributes(own, theirs), (x, y, "")]
    if a.dtype.names:
        return [(a[name], b[name], f"[{name!r}]") for name in a.dtype.names]
    if a.dtype.hasobject:
        return [(a.tolist(), b.tolist(), "")]
    if a.dtype.kind == "c":
        return all(np.array_equal(f(a), f(b), equal_nan=True) for f in (np.real, np.imag))
    return np.array_equal(a, b, equal_nan=a.dtype.kind in "fmM")


def _split_tensor(a: Any, b: Any) -> Parts | bool:
    if (a.dtype, a.layout, a.requires_grad) != (b.dtype, b.layout, b.requires_grad):
        return False
    return [(tensors.as_array(a), tensors.as_array(b), ""), *_split_attributes(vars(a), vars(b))]


def _describe_function(function: FunctionType) -> list[Any]:
    held = [_name(function), function.__code__, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            held.append(cell.cell_contents)
    return held


def _reduce(value: Any) -> list[Any]:
    """Return how pickle would make the value, its state, and its items of both sorts."""
    registered = copyreg.dispatch_table.get(type(value))
    reduced = registered(value) if registered else value.__reduce_ex__(4)
    padded = [*([reduced] if isinstance(reduced, str) else reduced), None, None, None, None]
    return [padded[:2], padded[2], list(padded[3] or ()), list(padded[4] or ())]


def _split_object(a: Any, b: Any) -> Parts | bool:
    try:
        own, theirs = _reduce(a), _reduce(b)
    except Exception:
        return (a == b) is True
    rest = [(own[at], theirs[at], "") for at in (0, 2, 3)]
    return [*_split_attributes(own[1], theirs[1]), *rest]


def _split(a: Any, b: Any) -> Parts | bool:
    """Return whether the two are equal, or else the parts on which that depends."""
    if is_number(a) and is_number(b):
        return _same_number(a, b)
    kind = type(a)
    if kind is not type(b) and _name(kind) != _name(type(b)):  # a class may have come by value
        return False
    if kind in (str, bytes, bytearray):
        return bool(a == b)
    if isinstance(a, (list, tuple, set, frozenset, dict)):
        if len(a) != len(b):
            return False
        parts: Parts | bool
        if isinstance(a, dict):
            parts = _split_dict(a, b)
        elif isinstance(a, (list, tuple)):
            parts = [(x, y, f"[{at}]") for at, (x, y) in enumerate(zip(a, b, strict=True))]
        elif isinstance(parts := _split_set(a, b), bool):
            return parts
        if isinstance(a, collections.defaultdict):
            parts.append((a.default_factory, b.default_factory, ".default_factory"))
        return parts + _split_attributes(getattr(a, "__dict__", {}), getattr(b, "__dict__", {}))
    if isinstance(a, np.ndarray):
        return _split_array(a, b)
    if isinstance(a, np.generic):
        return [(np.asarray(a), np.asarray(b), "")]
    if tensors.is_tensor(a):
        return _split_tensor(a, b)
    if tensors.framework_of(a):
        return a.dtype == b.dtype and [(tensors.as_array(a), tensors.as_array(b), "")]
    if isinstance(a, FunctionType):
        return [(_describe_function(a), _describe_function(b), "")]
    if isinstance(a, MethodType):
        return [(a.__func__, b.__func__, ""), (a.__self__, b.__self__, ".__self__")]
    if isinstance(a, type):
        return _name(a) == _name(b)
    if isinstance(a, ModuleType):
        return bool(a.__name__ == b.__name__)
    return _split_object(a, b)


def find_differences(
    a: Any, b: Any, is_whole: Callable[[Any, Any], bool] | None = None
) -> Iterator[Pair]:
    """Give the smallest parts that differ, in order. Those that ``is_whole`` are not split."""
    pending = [Pair(a, b, "", None)]
    seen: dict[tuple[int, int], Any] = {}  # it holds each pair, so that the ids stay theirs
    while pending:
        a, b, path, _ = pair = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        parts = _split(a, b)
        if parts is False or (is_whole and is_whole(a, b) and not same(a, b)):
            yield pair
        elif parts is not True:
            seen[id(a), id(b)] = a, b
            pending += [Pair(x, y, (path + step)[-300:], pair) for x, y, step in reversed(parts)]


def same(a: Any, b: Any) -> bool:
    """Whether two values are equal. A tensor's gradient and a plain dict's order do not count."""
    return next(find_differences(a, b), None) is None
