"""Pickling tasks, so that what they have in common goes to each worker once.

Such a thing is a *definition*: a function or class with all that it leads to, a large array among
those, or the state of the user's modules. A definition never changes. When its original does, later
tasks get a new one, so each task sees the values from when it was submitted.
"""

import collections
import io
import itertools
import pickle
import struct
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np
from dpm._base import payloads, user_files
from dpm._base.warning import warn
from dpm._cluster import shipping
from dpm._core import LARGE_BYTES
from dpm._executor import parcels, references
from dpm._executor.caller.watch import Bindings, Contents, measure
from dpm._run import scan, script_state, user_modules

_CODE = type, FunctionType, payloads.CACHED
_MOST_KEPT, _MOST_LARGE_KEPT = 256, 4  # of the definitions that no task needs at present


class Definition:
    """The workers keep it for as long as this object lives."""

    def __init__(self, number: int, size: int, parts: Iterable["Definition"] = ()) -> None:
        self.number, self.parts = number, list(parts)
        self.is_large: bool = size >= LARGE_BYTES or any(part.is_large for part in self.parts)
        own = struct.pack("Q", number)
        self.needs: bytes = b"".join(part.needs for part in self.parts) + own
        self.original: Any = None  # held, so that nothing else gets its id
        self.bindings: Bindings | None = None
        self.contents: Contents | None = None
        self.checked_in = 0  # the number of the last thorough look


class _Shipper(script_state.Packer):
    """Pickles a definition, and notes what goes by value."""

    def __init__(self, imports: set[str], define_array: Callable[[Any], Definition] | None) -> None:
        self._file, self._buffers = io.BytesIO(), parcels.Buffers()
        super().__init__(self._file, imports, take_buffer=self._buffers.take_if_large)
        self._define_array = define_array
        self.arrays: dict[int, Definition] = {}
        self.code: list[Any] = []
        self._classes: dict[int, type] = {}
        self._sources: dict[str, list[str]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if self._define_array and _is_large_array(obj):
            self.arrays[id(obj)] = self._define_array(obj)
            return references.definition, (self.arrays[id(obj)].number,)
        reduced = super().reducer_override(obj)
        if isinstance(obj, CodeType):
            self._sources |= shipping.source_in_memory(obj)
        elif reduced is not NotImplemented and isinstance(obj, (type, FunctionType)):
            self.code.append(obj)
            if isinstance(obj, type):
                self._classes[id(obj)] = references.shipped_classes[id(obj)] = obj
        return reduced

    def seal(self, value: Any, *functions: Any) -> list[Any]:
        try:
            with payloads.by_value_unless_importable(value, *functions):
                # The dicts are filled by the time that their turn comes.
                self.dump(parcels.Shipment(value, self._classes, self._sources, self.globals_ref))
        except TypeError as error:
            raise TypeError(f"{error}{scan.name_unpicklable(value, {})}") from None
        return parcels.sealed(self._file.getvalue(), self._buffers)


class _Sealer(payloads.ByValue):
    """Pickles a task's own values, with definitions in place of the user's code."""

    def __init__(self, packer: "TaskPacker", needed: list[Definition]) -> None:
        self._file, self._buffers = io.BytesIO(), parcels.Buffers()
        super().__init__(self._file, 5, self._buffers.take_if_large)
        self._packer, self._needed = packer, needed

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, _CODE):
            return super().reducer_override(obj)
        if self._packer.is_librarys(obj):
            return NotImplemented
        self._needed.append(self._packer.define(obj))
        return references.definition, (self._needed[-1].number,)

    def seal(self, value: Any) -> list[Any]:
        self.dump(value)
        return parcels.sealed(self._file.getvalue(), self._buffers)


def _is_large_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.nbytes >= LARGE_BYTES and not value.dtype.hasobject


def pack_setup(initializer: Callable[..., Any] | None, initargs: tuple[Any, ...]) -> bytes:
    """Pickle what a worker starts with: the state of the modules, and the initializer."""
    imports: set[str] = set()
    call = _Shipper(imports, None).seal((initializer, initargs), initializer)
    state = script_state.ScriptState(imports).pack(first=references.Surroundings())
    return pickle.dumps((state, call), 5)


class TaskPacker:
    """For one thread at a time. ``send`` takes a new definition's number and parts."""

    def __init__(self, send: Callable[[int, list[Any]], None]) -> None:
        self.forgotten: collections.deque[int] = collections.deque()  # for the dispatcher to hear
        self._send = send
        self._numbers = itertools.count(1)
        self._kept: collections.OrderedDict[Any, Definition] = collections.OrderedDict()
        self._arrays: weakref.WeakValueDictionary[int, Definition] = weakref.WeakValueDictionary()
        self._librarys: dict[int, Any] = {}
        self._look, self._is_thorough = 0, False
        self._imports: set[str] = set()
        self._state: Definition | None = None
        self._state_sums: dict[Any, int] = {}
        self._state_imports, self._has_modules = 0, False
        self._warned: set[str] = set()

    def begin(self, is_thorough: bool) -> None:
        """Say whether, for what is packed next, to look for changes inside large values."""
        self._is_thorough = is_thorough
        self._look += is_thorough

    def is_librarys(self, code: Any) -> bool:
        """Whether a function or class is one that the workers import, and that has no state."""
        if id(code) not in self._librarys:
            if not payloads.has_name(code) or user_files.is_users(code.__module__):
                return False
            self._librarys[id(code)] = code
        return True

    def _publish(self, sealed: Any, parts: Iterable[Definition] = ()) -> Definition:
        made = Definition(next(self._numbers), parcels.count_bytes(sealed), parts)
        made.checked_in = self._look
        weakref.finalize(made, self.forgotten.append, made.number).atexit = False
        self._send(made.number, parcels.pack(sealed))
        return made

    def _is_outdated(self, known: Definition) -> bool:
        is_thorough = self._is_thorough and known.checked_in != self._look
        if (
            (known.bindings and known.bindings.have_changed())
            or (known.contents and known.contents.have_changed(is_thorough))
            or any(map(self._is_outdated, known.parts))
        ):
            known.checked_in = -1
            return True
        if is_thorough:
            known.checked_in = self._look
        return known.checked_in < 0

    def _keep(self, key: Any, made: Definition) -> Definition:
        self._kept[key] = made
        self._kept.move_to_end(key)
        if made.is_large:
            large = [other for other, it in self._kept.items() if it.is_large]
            for other in large[:-_MOST_LARGE_KEPT]:
                del self._kept[other]
        if len(self._kept) > _MOST_KEPT:
            self._kept.popitem(last=False)
        return made

    def _define_array(self, array: Any) -> Definition:
        known = self._arrays.get(id(array))
        if known is None or self._is_outdated(known):
            known = self._arrays[id(array)] = self._publish(_Shipper(set(), None).seal(array))
            known.original, known.contents = array, Contents([array])
        return known

    def define(self, code: Any) -> Definition:
        known = self._kept.get(id(code))
        if known and not self._is_outdated(known):
            self._kept.move_to_end(id(code))
            return known
        shipper = _Shipper(self._imports, self._define_array)
        made = self._publish(shipper.seal(code), shipper.arrays.values())
        made.original = code
        if shipper.code:
            made.bindings = Bindings(shipper.code)
            made.contents = Contents(made.bindings.values, frozenset(shipper.arrays))
        return self._keep(id(code), made)

    def seal(self, value: Any, needed: list[Definition]) -> Any:
        return value if parcels.is_plain(value) else _Sealer(self, needed).seal(value)

    def refer_to(self, fn: Any, needed: list[Definition], is_shared: bool = False) -> Any:
        """Return what stands for a task's function. If ``is_shared``, many tasks will have it."""
        if isinstance(fn, _CODE) or (type(fn) is BuiltinFunctionType and payloads.has_name(fn)):
            needed.append(self.define(fn))
            return needed[-1].number
        sealed = _Sealer(self, needed).seal(fn)
        if not is_shared or parcels.count_bytes(sealed) < LARGE_BYTES // 16:
            return sealed
        digest = measure(sealed)[0]
        known = self._kept.get(digest) or self._publish(sealed)
        needed.append(self._keep(digest, known))
        return known.number

    def refresh_state(self) -> Definition:
        """Return the state of the modules that the functions so far lead to."""
        state = self._state
        if (
            state
            and self._state_imports == len(self._imports)
            and not (self._has_modules and (self._is_thorough or self._is_outdated(state)))
        ):
            return state
        found = script_state.ScriptState(self._imports)
        for text in {*found.problems, *found.edits} - self._warned:
            self._warned.add(text)
            warn(text)
        if not state or found.sums != self._state_sums or self._state_imports != len(self._imports):
            pickled = found.pack(first=references.Surroundings())
            state = self._state = self._publish([pickle.dumps(pickled, 5)])
        modules = [watched.module for _, watched in user_modules.reached(self._imports).values()]
        state.bindings, state.checked_in = Bindings(modules), self._look
        self._state_sums, self._state_imports = found.sums, len(self._imports)
        self._has_modules = bool(modules)
        return state
