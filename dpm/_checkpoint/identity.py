"""Telling whether a checkpoint comes from the same call of the same function.

A call is outlined as short texts by path, as in ``{"argument 1.dt": "0.5"}``. Unlike pickles,
these are the same in every process, and say what has changed.
"""

import contextlib
import functools
import marshal
import os
import zlib
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from dpm._checkpoint import code

Identity = dict[str, str]


class Call(NamedTuple):
    identity: Identity  # a difference refuses the checkpoint
    code: code.Checksums  # a difference gives a warning


_LONGEST_TEXT, _MOST_ITEMS, _DEEPEST = 60, 32, 100
_MANY_ITEMS = 1000
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.dtype)
_DIFFERENCES_SHOWN = 3


class Opaque:
    """The base of an object that stands in a call by its class alone."""


def _shorten(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... (checksum {zlib.crc32(text.encode(errors='replace'))})"


def _parts_of_function(fn: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            yield f", variable {name}", cell.cell_contents
    if fn.__defaults__ or fn.__kwdefaults__:
        yield ", defaults", (fn.__defaults__, fn.__kwdefaults__)


def _parts_of_object(value: Any) -> list[tuple[str, Any]]:
    """What pickling would keep. What cannot be pickled, as an open file, is only its type."""
    try:
        reduced: Any = value.__reduce_ex__(4)
    except Exception:
        return []
    if isinstance(reduced, str):  # found by its name
        return [(", name", reduced)]
    _, arguments, state, *items = list(reduced) + [None] * (len(reduced) == 2)
    parts = [(f"({i})", part) for i, part in enumerate(arguments) if part is not type(value)]
    if isinstance(state, dict):
        parts += [(f".{name}", part) for name, part in state.items()]
    elif state is not None:
        parts.append((".state", state))
    return parts + [(".items", list(part)) for part in items[:2] if part is not None]


def _describe(value: Any) -> tuple[str, list[tuple[str, Any]]]:
    """Return a text for the value itself, and its parts."""
    kind = type(value)
    if isinstance(value, Opaque):
        return kind.__qualname__, []
    if isinstance(value, np.generic):
        return str(value), []
    if kind in _PLAIN or isinstance(value, np.dtype):
        return repr(value), []
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value)), []
    if kind is np.ndarray and not value.dtype.hasobject:
        checksum = zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return f"array {value.shape} of {value.dtype.str}, checksum {checksum}", []
    if kind in (list, tuple):
        return f"{len(value)} items", [(f"[{i}]", item) for i, item in enumerate(value)]
    if kind is dict:
        return f"{len(value)} keys", [(f"[{_summary(key)}]", v) for key, v in value.items()]
    if kind in (set, frozenset):
        return f"{{{', '.join(sorted(map(_summary, value)))}}}", []
    if kind is FunctionType:
        return value.__qualname__, list(_parts_of_function(value))
    if kind is MethodType:
        return value.__qualname__, [(", self", value.__self__)]
    if kind is functools.partial:
        return "partial", [(f".{a}", getattr(value, a)) for a in ("func", "args", "keywords")]
    if isinstance(value, (type, ModuleType, np.ufunc)):
        return value.__name__, []
    return kind.__qualname__, _parts_of_object(value)


def _outline(
    path: str, value: Any, seen: dict[int, Any], depth: int = 0, is_quick: bool = False
) -> Identity:
    if id(value) in seen or depth > _DEEPEST:
        return {path: "as above"}
    if is_quick and type(value) in (list, tuple, dict) and len(value) > _MANY_ITEMS:
        with contextlib.suppress(ValueError):  # this version does not vary with what is shared
            return {path: f"{len(value)} items, checksum {zlib.crc32(marshal.dumps(value, 2))}"}
    text, parts = _describe(value)
    if parts and type(value) is not tuple:  # equal tuples may or may not be one object
        seen[id(value)] = value
    inner: Identity = {}
    for step, part in parts:
        inner |= _outline(path + step, part, seen, depth + 1, is_quick)
    if len(parts) > _MOST_ITEMS and type(value) in (list, tuple, dict):
        checksum = zlib.crc32(repr(sorted(inner.items())).encode(errors="replace"))
        return {path: f"{text}, checksum {checksum}"}
    return {path: _shorten(text)} | inner


def _summary(value: Any) -> str:
    """Return one short text for a key, or for an item of a set."""
    if type(value) in _PLAIN:
        return _shorten(repr(value))
    if hash(value) == object.__hash__(value) and not callable(value):
        return type(value).__qualname__  # it may lead back to the set
    return _shorten(" ".join(_outline("", value, {}, _DEEPEST - 4).values()))


def of(fn: Callable[..., Any], arguments: dict[str, Any]) -> Call:
    """The keys of ``arguments`` are such as "argument 1"."""
    identity = _outline("the function", fn, {})
    for label, value in arguments.items():
        identity |= _outline(label, value, {})
    return Call(identity, code.checksums([fn, *arguments.values()]))


def outline_quickly(values: dict[str, Any]) -> Identity:
    """Unlike that of ``of``, the result holds only within one version of Python."""
    outlines = (_outline(label, value, {}, is_quick=True) for label, value in values.items())
    return {path: text for outline in outlines for path, text in outline.items()}


def difference(saved: Identity, now: Identity) -> str:
    """Return "" if there is none."""
    changes = [
        f"{path} was {saved.get(path, 'absent')}, but is now {now.get(path, 'absent')}"
        for path in saved | now
        if saved.get(path) != now.get(path)
    ]
    return "; ".join(changes[:_DIFFERENCES_SHOWN])
