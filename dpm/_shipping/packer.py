"""Pickling one value for a receiver, and noting what else the receiver needs to use it.

The user's functions go by value, without their globals. A class of the script goes without its
attributes. Those are variables, which are sent apart and only when they have changed.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import io
import pickle
import sys
import threading
import weakref
from types import CellType, CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from dpm import _core
from dpm._base import footprints, payloads
from dpm._base.singledispatch import is_dispatcher
from dpm._fingerprint import sources
from dpm._shipping import definitions, file_maps, generators, places, rebuilding, scopes
from dpm._shipping.definitions import Definition
from dpm._shipping.results import Pickler, Reducer
from dpm._shipping.scopes import Need

if TYPE_CHECKING:
    from dpm._shipping.catalogue import Catalogue

# What the value is: that of a script's variable, of a module's, a function with all that it is
# bound to, or the arguments of one call.
VARIABLE, MODULES_VARIABLE, FUNCTION, ARGUMENTS = range(4)
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_WITH_SETS = frozenset({set, frozenset, CodeType})
_OF_FUNCTIONS = "__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__ __dict__"

# By an object's id: that object, and the definition and the index at which a receiver has it. Or
# None and its place, if the receiver has made it itself.
Known = dict[int, tuple[Any, Definition | None, Any]]


@functools.lru_cache(maxsize=1024)
def _list_markers(kind: type) -> dict[int, tuple[ModuleType, str]]:
    """A library's empty instances, such as ``dataclasses.MISSING``, are known by identity alone."""
    if sources.is_users_module(kind.__module__) or not (home := sys.modules.get(kind.__module__)):
        return {}
    own = ((name, it) for name, it in list(vars(home).items()) if type(it) is kind)
    return {id(it): (home, name) for name, it in own if getattr(it, "__dict__", None) == {}}


class Packer(Pickler):
    def __init__(self, catalogue: Catalogue, role: int, known: Known | None = None) -> None:
        itself: Any = weakref.proxy(self)  # a cycle would keep the value alive
        super().__init__(functools.partial(Packer._take_buffer, itself))
        self._catalogue, self.role, self._known = catalogue, role, known
        self.needs: dict[Need, None] = {}
        self.uses: list[Definition] = []
        self.buffers: list[int] = []
        self.references: list[int] = []  # the ids of the known objects that it holds
        self.bindings: list[tuple[Any, str]] = []  # by which it names functions
        self.generators: list[Any] = []
        self.copied: dict[int, Any] = {}  # the functions that go by value
        self.has_cache = False
        self.mpi_object: Any = None
        self._plain_modules: set[int] = set()  # whose uses the code shows
        if known:
            self.persistent_id = functools.partial(Packer._refer, itself)

    def seal(self, value: Any) -> bytes:
        self._plain_modules.add(id(value) if self.role <= MODULES_VARIABLE else 0)
        whole = value if self.role == ARGUMENTS else Call(rebuilding.order_sets, value, _Sets(self))
        return definitions.seal(self.dumps(whole), self.buffers, bool(self.references))

    def list_objects(self) -> dict[int, tuple[int, Any]]:
        """Return by id, with its index in the pickle, each object that has an identity to keep."""
        return {
            key: it
            for key, it in self.memo.copy().items()
            if type(it[1]) not in footprints.SCALARS
            and type(it[1]) is not pickle.PickleBuffer
            and (key in self.copied or footprints.can_change(it[1]))
        }

    def _refer(self, obj: Any) -> Any:
        if not (self._known and (found := self._known.get(id(obj)))):
            return None
        _, definition, index = found
        self.references.append(id(obj))
        self.uses += [definition] if definition else []
        return definition and definition.number, index

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes < _core.LARGE_BYTES:
            return True
        definition, must_copy = self._catalogue.define_bytes(data, self.role)
        self.uses.append(definition)
        self.buffers.append(-definition.number if must_copy else definition.number)
        return False

    @classmethod
    def choose_reducer(cls, kind: type) -> Reducer | None:
        if issubclass(kind, ModuleType):
            return cls._module
        if issubclass(kind, enum.Enum):
            return cls._member
        if generators.is_generator(kind):
            return cls._generator
        if kind.__module__ == "mpi4py.MPI" or issubclass(kind, _mpi_handles()):
            return cls._mpi
        if kind in _LOCKS or issubclass(kind, (io.TextIOWrapper, threading.Condition)):
            return cls._resource
        if kind is CellType:
            return cls._cell
        return super().choose_reducer(kind) or (cls._marker if _list_markers(kind) else None)

    def _holder(self, scope: scopes.Scope) -> Any:
        if not scope.definition:
            return importlib.import_module, (scope.name,)
        self.uses.append(scope.definition)
        return rebuilding.find, scope.place

    def _module(self, module: ModuleType) -> Any:
        scope = self._catalogue.scope_of(module)
        if id(module) not in self._plain_modules:
            self.needs[scope, ()] = None
        return self._holder(scope)

    def _class(self, kind: type) -> Any:
        if (scope := self._catalogue.scope_of(kind)).origin > scopes.PACKAGE:
            return (
                NotImplemented if scope.place[1:] else payloads.ByValue.reducer_override(self, kind)
            )
        self.needs[scope, ()] = None
        return self._holder(scope) if scope.definition else NotImplemented

    def _function(self, fn: Any) -> Any:
        catalogue = self._catalogue
        if (needs := catalogue.needs_of_librarys(fn)) is not None:
            self.needs |= needs
            return NotImplemented
        home, name = sys.modules.get(fn.__module__), getattr(fn, "__qualname__", "")
        if self.role >= FUNCTION and home and vars(home).get(name) is fn:
            scope = catalogue.scope_of(home)
            self.needs[scope, (name,)] = None
            self.uses += [scope.definition] if scope.definition else []
            self.bindings.append((scope.variables, name))
            return rebuilding.find, (*scope.place, name)
        self.copied[id(fn)] = fn
        if type(fn) is not FunctionType:
            self.has_cache = True
            return payloads.reduce_cached(fn)
        if is_dispatcher(fn):
            fn._clear_cache()  # type: ignore[attr-defined]  # or all that it has seen would go along
        self.needs |= dict.fromkeys(catalogue.needs_of(fn))
        scope = catalogue.scope_of_globals(fn.__globals__)
        cells = fn.__closure__ or ()
        self._plain_modules.update(id(places.get(fn, n)) for n in range(len(cells)))
        state = {name: getattr(fn, name) for name in _OF_FUNCTIONS.split()}
        with contextlib.suppress(NameError):  # one that is worked out on demand
            state["__annotations__"] = fn.__annotations__
        find, place = self._holder(scope)  # which is not thereby needed as a whole
        arguments = fn.__code__, Call(find, *place), *cells
        return rebuilding.function, arguments, state, None, None, rebuilding.fill

    def _cell(self, cell: CellType) -> Any:
        with contextlib.suppress(ValueError):  # an empty one
            state = {"cell_contents": cell.cell_contents}
            return rebuilding.cell, (), state, None, None, rebuilding.fill
        return rebuilding.cell, ()

    def _member(self, member: Any) -> Any:
        kind = type(member)
        if not self._catalogue.scope_of(kind).definition:
            return NotImplemented
        base = next(it for it in kind._member_type_.__mro__ if it.__module__ == "builtins")
        data = base.__getnewargs__(member) if hasattr(base, "__getnewargs__") else ()
        arguments = kind, member._name_, member._value_, base, *data
        return rebuilding.enum_member, arguments, vars(member), None, None, rebuilding.fill

    def _marker(self, obj: Any) -> Any:
        found = _list_markers(type(obj)).get(id(obj))
        return (getattr, found) if found else NotImplemented

    def _array(self, array: Any) -> Any:
        if (reduced := file_maps.reduce(array)) is not NotImplemented:
            return reduced
        reduced = super()._array(array)
        is_frozen = type(array) is np.ndarray and not array.flags.writeable and len(reduced) == 2
        is_tasks = self._catalogue.is_for_tasks and self.role == ARGUMENTS
        return (rebuilding.writable, reduced) if is_frozen and is_tasks else reduced

    def _generator(self, generator: Any) -> Any:
        home = generators.home_of(generator)
        if not self._catalogue.is_for_tasks:
            if self.role == MODULES_VARIABLE and not home:
                raise pickle.PicklingError("each member must have a random generator of its own")
            return (generators.find_global, (home,)) if home else NotImplemented
        use = self._catalogue.count_use(generator) if self.role == ARGUMENTS else None
        if use == 0 and not home:
            return NotImplemented
        self.generators.append(generator)
        return rebuilding.generator, (pickle.dumps(generator), home, use)

    def _mpi(self, obj: Any) -> Any:
        mpi = sys.modules["mpi4py.MPI"]
        is_bound = isinstance(obj, _mpi_handles()) and bool(obj) and obj != mpi.COMM_SELF
        if is_bound or (
            isinstance(obj, (mpi.Datatype, mpi.Op, mpi.Info)) and not obj.is_predefined
        ):
            self.mpi_object = obj
            if self.role == MODULES_VARIABLE:
                raise pickle.PicklingError("it holds an MPI object")
        return NotImplemented

    def _resource(self, obj: Any) -> Any:
        if self.role != MODULES_VARIABLE or obj is sys.stdout or obj is sys.stderr:
            return NotImplemented
        if type(obj) in _LOCKS:
            return rebuilding.lock, (_LOCKS[type(obj)] is threading.RLock,)
        raise pickle.PicklingError(f"a {type(obj).__name__} belongs to its process")


def _mpi_handles() -> tuple[type, ...]:
    mpi = sys.modules.get("mpi4py.MPI")
    return (mpi.Comm, mpi.Group, mpi.Win, mpi.File, mpi.Request, mpi.Message) if mpi else ()


class Call:
    """Unpickling it makes the call."""

    def __init__(self, fn: Any, *args: Any) -> None:
        self._reduced = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Sets:
    """Pickled last, it gives the order of each set that came before it."""

    def __init__(self, packer: Packer) -> None:
        self._packer = weakref.proxy(packer)

    def __reduce__(self) -> tuple[Any, ...]:
        held = (it for _, it in self._packer.memo.copy().values() if type(it) in _WITH_SETS)
        orders = {
            id(it): (it, [(list(s), _core.set_layout(s)) for s in rebuilding.list_sets(it)])
            for it in held
        }
        return list, ([it for it in orders.values() if it[1]],)
