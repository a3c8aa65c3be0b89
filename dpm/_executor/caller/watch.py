"""Noticing that something which the workers have is no longer what the caller has."""

import functools
import hashlib
import operator
import pickle
from collections.abc import Container, Iterable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from dpm._base import payloads
from dpm._core import LARGE_BYTES
from dpm._executor import parcels
from dpm._fingerprint import sources

_CODE = type, FunctionType, ModuleType, CodeType, payloads.CACHED


class _Sum:
    """A file to pickle into, which keeps nothing."""

    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha1(usedforsecurity=False), 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.hash.update(view)
        self.size += view.nbytes


class _Summer(payloads.ByValue):
    """Code, and the objects whose ids are ``apart``, count only by their identity."""

    def __init__(self, file: _Sum, apart: Container[int]) -> None:
        super().__init__(file, 5, file.write)
        self._apart = apart

    def reducer_override(self, obj: Any) -> Any:
        if obj is not int and (isinstance(obj, _CODE) or id(obj) in self._apart):
            return int, (id(obj),)
        return NotImplemented if obj is int else super().reducer_override(obj)


def measure(value: Any, apart: Container[int] = ()) -> tuple[bytes | None, int]:
    """Return a digest of the value's pickle, or None if it has none, and the pickle's size."""
    total = _Sum()
    try:
        _Summer(total, apart).dump(value)
    except Exception:
        return None, 0
    return total.hash.digest(), total.size


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    return tuple({name for name, _ in sources.names_in(code).loads})


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


def _can_change(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.flags.writeable or value.base is not None
    is_code = isinstance(value, _CODE) or hasattr(type(value), "__get__")
    return not (is_code or isinstance(value, (str, bytes)) or parcels.is_plain(value))


class Bindings:
    """Which object each variable of some functions, classes and modules stands for."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._functions, self._namespaces = [], []
        for holder in holders:
            if isinstance(holder, FunctionType):
                self._functions.append((holder, _global_names(holder.__code__)))
            else:
                self._namespaces.append(vars(holder))
        self.values = self._look()

    def _look(self) -> list[Any]:
        values: list[Any] = []
        for fn, names in self._functions:
            values += fn.__code__, fn.__defaults__, fn.__kwdefaults__, *fn.__dict__.values()
            values += map(fn.__globals__.get, names)
            if fn.__closure__:
                values += map(_content, fn.__closure__)
        for namespace in self._namespaces:
            values += namespace.values()
        return values

    def have_changed(self) -> bool:
        values = self._look()
        return len(values) != len(self.values) or any(map(operator.is_not, values, self.values))


class Contents:
    """What some values hold. A large one takes long to look into, so that is done on demand."""

    def __init__(self, values: Iterable[Any], apart: Container[int] = ()) -> None:
        self._apart = apart
        self._small, self._large = list[Any](), list[Any]()
        self._large_digests = []
        for value in {id(it): it for it in values if id(it) not in apart}.values():
            digest, size = measure(value, apart) if _can_change(value) else (None, 0)
            if size >= LARGE_BYTES:
                self._large.append(value)
                self._large_digests.append(digest)
            elif digest:
                self._small.append(value)
        self._small_digest = self._digest(self._small) if self._small else None

    def _digest(self, value: Any) -> bytes | None:
        return measure(value, self._apart)[0]

    def have_changed(self, is_thorough: bool) -> bool:
        if self._small and self._digest(self._small) != self._small_digest:
            return True
        return is_thorough and list(map(self._digest, self._large)) != self._large_digests
