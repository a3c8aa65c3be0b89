"""Telling whether a checkpoint comes from the same call of the same function."""

from __future__ import annotations

import io
import pickle
import reprlib
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import _payloads


def _name(fn: Any) -> str:
    fn = getattr(fn, "func", fn)  # of a functools.partial
    return str(getattr(fn, "__qualname__", type(fn).__qualname__))


class _Outliner(pickle.Pickler):
    """Puts checksums for arrays and names for code, so that an outline is small and stable."""

    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) is np.ndarray and not obj.dtype.hasobject:
            data = np.ascontiguousarray(obj).reshape(-1).view(np.uint8)
            return f"array {obj.shape} {obj.dtype.str} {zlib.crc32(data.data)}"
        if callable(obj) and "<" in getattr(obj, "__qualname__", ""):
            return f"code {obj.__qualname__}"
        return None


class _OutlineReader(pickle.Unpickler):
    def persistent_load(self, description: Any) -> Any:
        return description


def _outline(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Outliner(file, 5).dump(value)
    except Exception:
        return pickle.dumps(f"an object of type {type(value).__qualname__}", 5)
    return file.getvalue()


def _match(first: bytes, second: bytes) -> bool:
    try:
        return first == second or _payloads.same(
            *(_OutlineReader(io.BytesIO(outline)).load() for outline in (first, second))
        )
    except Exception:
        return False


class Identity(NamedTuple):
    function: str
    arguments: list[str]  # for people
    outlines: list[bytes]

    @classmethod
    def of(cls, fn: Callable[..., Any], args: tuple[Any, ...]) -> Identity:
        args = (*getattr(fn, "args", ()), *args, *getattr(fn, "keywords", {}).items())
        return cls(_name(fn), [*map(reprlib.repr, args)], [*map(_outline, args)])

    def difference(self, saved: Identity) -> str | None:
        if saved.function != self.function or len(saved.outlines) != len(self.outlines):
            return (
                f"it is of {saved.function}({', '.join(['world', *saved.arguments])}), but this is "
                f"{self.function}({', '.join(['world', *self.arguments])})"
            )
        for i, (then, now) in enumerate(zip(saved.outlines, self.outlines, strict=True)):
            if not _match(then, now):
                was, is_ = saved.arguments[i], self.arguments[i]
                how = f"was {was}, but is now {is_}" if was != is_ else f"({was}) has changed"
                return f"argument {i + 1} of {self.function} {how}"
        return None
