"""Noticing that a value is no longer what it was, in far less time than pickling it takes."""

import contextvars
import functools
import itertools
import logging
import mmap
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import cloudpickle
import numpy as np
import xxhash
from dpm import _core
from dpm._base import array_pickles, footprints, payloads, tensors
from dpm._fingerprint.graph import is_service

_CONSTANT, _REFERENCES, _WITH_FIELDS, _OPAQUE = range(4)  # as in watch_functions.c
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# Their objects keep no state in memory of their own, apart from arrays.
_TRANSPARENT = frozenset(
    "builtins collections _collections decimal functools itertools _random numpy pandas".split()  # noqa: SIM905
)
_HOLDERS = (
    tuple,
    frozenset,
    FunctionType,
    MethodType,
    BuiltinFunctionType,
    property,
    payloads.CACHED,
)
# With these, a device may write to memory without the kernel's knowledge.
_DEVICES = frozenset({"mpi4py.MPI", "torch", "cupy", "jax", "numba.cuda", "pycuda", "pyopencl"})
_LEAST_PAGED_BYTES = 1 << 18

_serials = itertools.count()


@functools.lru_cache(maxsize=4096)
def _classify(kind: type) -> int:
    if issubclass(kind, (*_HOLDERS, np.ndarray)):
        return _REFERENCES
    if str(kind.__module__).partition(".")[0] == "dpm" or kind in weakref.ProxyTypes:
        return _CONSTANT
    holds_values = kind.__module__ == "weakref" or str(kind.__module__).startswith("matplotlib")
    if issubclass(kind, (logging.Logger, *footprints.IMMUTABLE)) or (
        is_service(kind) and not holds_values
    ):
        return _CONSTANT
    native = next(filter(_is_native, kind.__mro__))
    if native in (object, dict, list):
        return _REFERENCES
    is_transparent = str(native.__module__).partition(".")[0] in _TRANSPARENT
    return _WITH_FIELDS if is_transparent and native not in (bytearray, memoryview) else _OPAQUE


def is_built_in(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def _is_native(kind: type) -> bool:
    """An extension may make a class as Python does, but then gives it fields of its own."""
    room = kind.__basicsize__ - (kind.__base__ or kind).__basicsize__
    has_fields = room > 8 * (len(vars(kind).get("__slots__", ())) + 2)
    return has_fields or is_built_in(kind)


class _Memory:
    """An array's own memory. Once it has stayed the same for a while, the kernel watches it."""

    def __init__(self, owner: Any) -> None:
        self.start, self.size = start, size = owner.ctypes.data, owner.nbytes
        self._head = -start % mmap.PAGESIZE
        self._pages = start + self._head, (size - self._head) // mmap.PAGESIZE * mmap.PAGESIZE
        self._edges: bytes | None = None  # the parts of pages at its ends, while it is watched
        self._digest, self._serial = -1, -1

    def release(self) -> None:
        if self._edges is not None:
            self._edges = None
            _core.release_pages(*self._pages)

    def _read_edges(self, data: memoryview) -> bytes:
        return bytes(data[: self._head]) + bytes(data[self._head + self._pages[1] :])

    def version(self, owner: Any) -> int:
        data = pickle.PickleBuffer(owner).raw()
        may_watch = self.size >= _LEAST_PAGED_BYTES and sys.modules.keys().isdisjoint(_DEVICES)
        is_watched = may_watch and self._edges == self._read_edges(data)
        if is_watched and _core.are_pages_unwritten(*self._pages):
            return self._serial
        self.release()
        if (digest := xxhash.xxh3_64_intdigest(data)) != self._digest:
            self._digest, self._serial = digest, next(_serials)
        elif may_watch and _core.watch_pages(*self._pages):
            self._edges = self._read_edges(data)
            if xxhash.xxh3_64_intdigest(data) != digest:  # another thread has just written
                self._digest, self._serial = -1, next(_serials)
        return self._serial


_memories: dict[int, _Memory] = {}  # by the id of the array


def owner_of(array: Any) -> Any:
    """Return the object whose memory the array, or a buffer of it, uses."""
    while True:
        if (base := getattr(array, "obj" if type(array) is memoryview else "base", None)) is None:
            return array
        array = base


def version_of(data: memoryview) -> int:
    """Return a number that is the same again only if those bytes are."""
    owner = owner_of(data)
    is_most = isinstance(owner, np.ndarray) and owner.flags.forc and 2 * data.nbytes > owner.nbytes
    if not (is_most and owner.flags.owndata and owner.dtype.kind not in "mMO"):
        return ~xxhash.xxh3_64_intdigest(data)
    memory = _memories.get(id(owner))
    if memory is None or (memory.start, memory.size) != (owner.ctypes.data, owner.nbytes):
        weakref.finalize(owner, _forget, id(owner)).atexit = False
        _forget(id(owner))
        memory = _memories[id(owner)] = _Memory(owner)
    return memory.version(owner)


def _forget(key: int) -> None:
    if memory := _memories.pop(key, None):
        memory.release()


def _sum(value: Any) -> Any:
    """Return what changes with a value that an image does not cover."""
    if type(value) is contextvars.ContextVar:
        return _sum([value.get(None)])
    if tensors.is_tensor(value):
        storage = value.untyped_storage()
        form = value.shape, value.stride(), value.storage_offset(), value.requires_grad
        return (
            form,
            _sum(array_pickles.memory_of(storage.cpu())),
            value.is_leaf and _sum(value.grad),
        )
    if isinstance(value, np.ndarray):
        if isinstance(owner_of(value), mmap.mmap) and getattr(value, "mode", "") != "c":
            return None  # its file holds the values
        value = np.asarray(value)
        if not value.dtype.hasobject and value.flags.forc:
            return version_of(value.reshape(-1, order="A").view(np.uint8).data)
    versions: list[int] = []
    try:
        pickled = cloudpickle.dumps(value, 5, lambda it: versions.append(version_of(it.raw())))
    except Exception:
        return None
    return xxhash.xxh3_64_intdigest(pickled), versions


class Watch:
    """Over all that a value leads to, but for classes, modules and the globals of functions.

    A binding is a mapping with a key, or with None for its length. A probe gives any other fact.
    """

    def __init__(
        self,
        value: Any = None,
        bindings: Iterable[tuple[Any, Any]] = (),
        probes: Iterable[Callable[[], Any]] = (),
    ) -> None:
        image, rest = _core.make_image(value, list(bindings), _classify)
        probes = [*probes, *(functools.partial(_sum, it) for it in rest)]
        self.images, self._probes = [image], [(probe, probe()) for probe in probes]

    def include(self, other: "Watch") -> None:
        self.images += other.images
        self._probes += other._probes

    @property
    def has_probes(self) -> bool:
        return bool(self._probes)

    def has_changed(self) -> bool:
        if not _core.are_true_images(self.images):
            return True
        for probe, before in self._probes:  # noqa: SIM110 (each submit pays for this)
            if probe() != before:
                return True
        return False
