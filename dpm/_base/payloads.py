"""Turning the user's values into bytes and back, and comparing them."""

import functools
import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import xxhash
from dpm._base.equality import same
from dpm._base.singledispatch import is_dispatcher
from numpy.typing import NDArray

loads = pickle.loads
CACHED = type(functools.cache(len))
# Beside functions and classes, what ByValue has its own way to pickle.
SPECIAL = (
    CodeType,
    functools.cached_property,
    functools.singledispatchmethod,
    weakref.WeakKeyDictionary,
)


def has_name(obj: Any) -> bool:
    """Whether another process finds it by importing its module."""
    home = getattr(obj, "__module__", "__main__")
    if home == "__main__" or home in cloudpickle.list_registry_pickle_by_value():
        return False
    found = sys.modules.get(home)
    for name in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is obj


def is_in_main(obj: Any) -> bool:
    found = getattr(sys.modules["__main__"], getattr(obj, "__qualname__", ""), None)
    return found is obj and obj.__module__ == "__main__"


def _cache(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _state_without(obj: Any, name: str) -> dict[str, Any]:
    return {key: value for key, value in vars(obj).items() if key != name}


def reduce_cached(obj: Any) -> Any:
    """The copy starts with an empty cache."""
    state = _state_without(obj, "cache_parameters")
    return _cache, (obj.__wrapped__, obj.cache_parameters()), state


class ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle may drop the file's name, and tracebacks would lose their source.
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        kind = type(obj)
        if kind is CACHED and not has_name(obj):
            return reduce_cached(obj)
        if kind is functools.cached_property:
            return kind, (obj.func,), _state_without(obj, "lock")
        if kind is functools.singledispatchmethod:
            return kind, (obj.func,), _state_without(obj, "_method_cache")
        if kind is weakref.WeakKeyDictionary:  # as in the closure of a singledispatch function
            return kind, (), None, None, iter(list(obj.items()))
        if is_dispatcher(obj):
            obj._clear_cache()  # or every type that it has seen would go along
        return super().reducer_override(obj)


def dumps_by_value(value: Any) -> bytes:
    """Pickle with the code of what the receiver cannot import."""
    ByValue(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


def is_importable(name: str) -> bool:
    top = getattr(sys.modules.get(name), "__name__", "__main__").partition(".")[0]
    finders = [f for f in sys.meta_path if hasattr(f, "find_spec")]
    return top == "__main__" or any(finder.find_spec(top, None) for finder in finders)


class ByNameIfPossible(ByValue):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, (type, FunctionType, CACHED)) and is_in_main(obj):
            return NotImplemented
        return super().reducer_override(obj)


def dumps(value: Any) -> bytes:
    """Pickle by name where that works, so that a class stays the receiver's own."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        file = io.BytesIO()
        ByNameIfPossible(file, 5).dump(value)
        return file.getvalue()


def dumps_or_refuse(value: Any, what: str, dumps: Callable[[Any], bytes] = dumps) -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled: {error}") from error


@functools.lru_cache(maxsize=64)
def _dtype_from(description: bytes) -> np.dtype[Any]:
    return pickle.loads(description)  # type: ignore[no-any-return]


def describe(array: NDArray[Any]) -> bytes:
    """Give the shape and dtype of an array whose data travels raw."""
    return np.array([array.ndim, *array.shape], np.int64).tobytes() + pickle.dumps(array.dtype)


def allocate(description: bytes) -> NDArray[Any]:
    ndim = int(np.frombuffer(description, np.int64, 1)[0])
    shape = np.frombuffer(description, np.int64, ndim, 8).tolist()
    return np.ndarray(shape, _dtype_from(description[8 * (ndim + 1) :]))


def checksum(value: Any) -> int | None:
    """Hash a value's pickle without copying its arrays, or give None if it has none."""
    total = xxhash.xxh3_64()
    add = lambda data: total.update(pickle.PickleBuffer(data).raw())  # noqa: E731
    try:
        pickle.Pickler(SimpleNamespace(write=add), 5, buffer_callback=add).dump(value)
    except Exception:
        return None
    return total.intdigest()


def matches(value: Any, pickled: bytes) -> bool:
    return same(value, loads(pickled))
