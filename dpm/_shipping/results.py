"""Pickling what comes back from a worker or a member. What goes out builds on the same pickler."""

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, WrapperDescriptorType
from typing import Any

import cloudpickle
import numpy as np
from dpm._base import array_pickles, payloads
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import attributes_of
from dpm._shipping import data_frames, rebuilding, scopes

Reducer = Callable[[Any, Any], Any]
_PICKLING = (
    *("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"),
    *("__getnewargs__", "__getnewargs_ex__", "__new__", "__slots__"),
)


named: dict[int, Any] = {}  # the libraries' functions and classes that need only their names


@functools.cache
def _is_large(module: str) -> bool:
    return scopes.origin_of(sys.modules[module]) > scopes.PACKAGE


def note_named(code: Any) -> Any:
    file = getattr(getattr(code, "__code__", None), "co_filename", "<frozen")
    if _is_large(code.__module__) and not sources.is_users_file(file):
        named[id(code)] = code
    return NotImplemented


def find_alias(code: Any) -> tuple[str, str] | None:
    """Return where a library offers a function or a class that it has made as it was imported."""
    home = sys.modules.get(str(code.__module__).partition(".")[0])
    file = getattr(getattr(code, "__code__", None), "co_filename", "<frozen")
    if home is None or sources.is_users_module(home.__name__) or sources.is_users_file(file):
        return None
    return next(((home.__name__, k) for k, it in list(vars(home).items()) if it is code), None)


@functools.lru_cache(maxsize=1)
def _list_reducers(registered_count: int) -> dict[type, Any]:
    """cloudpickle's own table is a ChainMap, which is slow to say that it lacks a class."""
    return dict(cloudpickle.Pickler.dispatch_table)


@functools.lru_cache(maxsize=4096)
def _choose(pickler: Any, kind: type) -> Reducer | None:
    return pickler.choose_reducer(kind)  # type: ignore[no-any-return]


def is_plain(kind: type) -> bool:
    """Whether an instance's pickle would hold no more than its ``__dict__``."""
    if _choose(Pickler, kind):
        return False
    own = (vars(base).get(name, ()) for base in kind.__mro__[:-1] for name in _PICKLING)
    return (
        kind.__dictoffset__ != 0
        and not any(own)
        and kind not in _list_reducers(len(copyreg.dispatch_table))
        and kind.__basicsize__ <= rebuilding.PLAIN_BYTES
    )


class Pickler(payloads.ByValue):
    def __init__(self, take_buffer: Callable[[pickle.PickleBuffer], bool] | None = None) -> None:
        self.dispatch_table = _list_reducers(len(copyreg.dispatch_table))
        self._file = io.BytesIO()
        self.proxies: list[Any] = []  # whose objects a manager keeps only while they live
        super().__init__(self._file, 5, take_buffer)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in named:
            return NotImplemented
        reducer = _choose(type(self), type(obj))  # type: ignore[arg-type]
        return reducer(self, obj) if reducer else NotImplemented

    @classmethod
    def choose_reducer(cls, kind: type) -> Reducer | None:
        if issubclass(kind, type):
            return cls._class
        if kind in (FunctionType, payloads.CACHED):
            return cls._function
        if issubclass(kind, np.ndarray) or str(kind.__module__).startswith("torch"):
            return cls._array
        if data_frames.is_one(kind):
            return lambda _, frame: data_frames.reduce(frame)
        if issubclass(kind, BaseException):
            return cls._exception
        if issubclass(kind, getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())):
            return cls._proxy
        return payloads.ByValue.reducer_override if kind in payloads.SPECIAL else None

    def _class(self, kind: type) -> Any:
        if key := rebuilding.keys_of_classes.get(kind):
            return rebuilding.known_class, (key,)
        if payloads.has_name(kind):
            return note_named(kind)
        if place := find_alias(kind):
            return rebuilding.imported, place
        return (
            NotImplemented
            if type(kind) in copyreg.dispatch_table
            else super().reducer_override(kind)
        )

    def _function(self, fn: Any) -> Any:
        is_scripts = rebuilding.receiver and rebuilding.receiver.has_own_modules
        if payloads.has_name(fn):
            return note_named(fn)
        if is_scripts and payloads.is_in_main(fn):
            return NotImplemented
        return super().reducer_override(fn)

    def _array(self, array: Any) -> Any:
        return array_pickles.reduce(array)

    def _exception(self, error: BaseException) -> Any:
        kind = type(error)
        base = next(it for it in kind.__mro__ if type(it.__init__) is WrapperDescriptorType)  # type: ignore[misc]
        has_own_pickle = any(getattr(kind, it) is not getattr(base, it) for it in _PICKLING[:2])
        if kind is base or has_own_pickle or kind in self.dispatch_table:
            return NotImplemented
        base = next(it for it in kind.__mro__ if it.__module__ == "builtins")
        args = (kind, base, *error.__reduce__()[1])
        return rebuilding.exception, args, attributes_of(error), None, None, rebuilding.fill

    def _proxy(self, proxy: Any) -> Any:
        self.proxies.append(proxy)
        return rebuilding.proxy, (bytes(proxy._authkey), *proxy.__reduce__())
