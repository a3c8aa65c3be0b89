"""Pickling one value for a receiver, and noting what else the receiver needs to use it.

The user's functions go by value, without their globals. A class of the script goes without its
attributes. Those are variables, which are sent apart and only when they have changed.
"""

from __future__ import annotations

import contextlib
import contextvars
import copyreg
import decimal
import enum
import functools
import importlib
import io
import operator
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, cast

import cloudpickle
import numpy as np
from dpm import _core
from dpm._base import flat, footprints, payloads
from dpm._base.singledispatch import is_dispatcher
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ATOMS
from dpm._shipping import (
    caches,
    definitions,
    file_maps,
    generators,
    places,
    rebuilding,
    scopes,
    users_settings,
)
from dpm._shipping.catalogue import Catalogue
from dpm._shipping.definitions import (
    ARGUMENTS,
    FUNCTION,
    HAS_SEQUEL,
    ITSELF,
    MODULES_VARIABLE,
    REFERS,
    VARIABLE,
    Call,
    Definition,
    Reduced,
    Reference,
)
from dpm._shipping.results import Pickler, Reducer, find_alias, note_named
from dpm._shipping.scopes import Need

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_MOST_FOR_A_VIEW = 8  # times its size, which a base may have
_WITH_SETS = frozenset({set, frozenset, CodeType})
_OF_FUNCTIONS = [f"__{it}__" for it in "name qualname module doc dict defaults kwdefaults".split()]  # noqa: SIM905


@functools.lru_cache(maxsize=1024)
def _list_singletons(kind: type) -> dict[int, tuple[str, str]]:
    """Return the instances of a library's class that it keeps as variables beside that class."""
    if sources.is_users_module(home := str(kind.__module__)) or home == "builtins":
        return {}
    homes = (sys.modules[it] for it in (home.partition(".")[0], home) if it in sys.modules)
    held = ((module, name, it) for module in homes for name, it in list(vars(module).items()))
    return {id(it): (module.__name__, name) for module, name, it in held if type(it) is kind}


def find_singleton(obj: Any) -> tuple[str, str] | None:
    kind: Any = type(obj)
    place = _list_singletons(kind).get(id(obj))
    return place if place and vars(sys.modules[place[0]]).get(place[1]) is obj else None


class Packer(Pickler):
    """``resolve`` gives the reference to an object that a receiver has elsewhere, or None."""

    def __init__(
        self,
        catalogue: Catalogue,
        role: int,
        resolve: Callable[[Any], Reference | None] | None = None,
    ) -> None:
        itself: Any = weakref.proxy(self)  # a cycle would keep the value alive
        super().__init__(functools.partial(Packer._take_buffer, itself))
        self._catalogue, self.role, self._resolve = catalogue, role, resolve
        self.needs: dict[Need, None] = {}
        self.uses: list[Definition] = []
        self.buffers: list[int] = []
        self.references: list[int] = []  # the ids of the known objects that it holds
        self.bindings: list[tuple[Any, str]] = []  # by which it names functions
        self.generators: list[Any] = []
        self.copied: dict[int, Any] = {}  # the functions that go by value
        self.bases: list[Any] = []
        self.has_cache = self.compiles = False
        self.mpi_object: Any = None
        self._plain_modules: set[int] = set()  # whose uses the code shows
        self.held: dict[int, tuple[int, Any]] = {}  # by id, each object with its index
        self._sets: list[Any] = []
        self.flat: dict[int, tuple[Any, Call]] = {}  # by id, each with what stands in for it
        self.seen: dict[int, Any] = {}  # without `resolve`, each object that it might have known
        if resolve or (role == FUNCTION and not catalogue.is_for_tasks):
            refer = functools.partial(Packer._refer, itself)
            self.persistent_id = functools.partial(_core.call_unless_atom, refer)

    def seal(self, value: Any) -> bytes:
        self._plain_modules.add(id(value) if self.role <= MODULES_VARIABLE else 0)
        pickled = self.dumps(value)
        is_looked_into = self.role < FUNCTION or (
            self.role == FUNCTION and self._catalogue.is_for_tasks
        )
        self.held = self.memo.copy() if is_looked_into else {}  # which takes long
        for key, (obj, stand_in) in self.flat.items():
            if found := self.held.pop(id(stand_in), None):
                self.held[key] = found[0], obj
        holders = [it for _, it in self.held.values() if type(it) in _WITH_SETS] or self._sets
        orders = [(it, order) for it in holders if (order := _read_orders(it))]
        if orders:  # a second pickle, which can refer into the first
            pickled = self.dumps(Call(rebuilding.order_sets, orders))
        flags = bool(self.references or self.flat) * REFERS + bool(orders) * HAS_SEQUEL
        return definitions.seal(pickled, self.buffers, flags)

    def list_objects(self) -> dict[int, tuple[int, Any]]:
        """Return those of ``held`` that have an identity to keep."""
        copied, can_change = self.copied, cast(Any, _can_change)
        return {k: it for k, it in self.held.items() if can_change(type(it[1])) or k in copied}

    def _refer(self, obj: Any) -> Any:
        if not (self._resolve and (found := self._resolve(obj))):
            self._sets += [obj] if type(obj) in _WITH_SETS and self.role == FUNCTION else ()
            if not self._resolve:
                self.seen[id(obj)] = obj
            return self._refer_to_flat(obj) if flat.is_candidate(obj) else None
        _, definition, index = found
        self.references.append(id(obj))
        self.uses += [definition] if definition else []
        return definition and definition.number, index

    def _refer_to_flat(self, obj: Any) -> Any:
        """The stand-in is memoised, so the receiver too has one object for all its occurrences."""
        if id(obj) not in self.flat:
            if (pickled := flat.dumps(obj)) is None:
                return None
            apart = pickled if self._catalogue.is_lasting else pickle.PickleBuffer(pickled)
            self.flat[id(obj)] = obj, Call(pickle.loads, apart)
        return ITSELF, self.flat[id(obj)][1]

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes < _core.LARGE_BYTES:
            return True
        definition, must_copy = self._catalogue.define_bytes(data, self.role)
        self.uses.append(definition)
        self.buffers.append(-definition.number if must_copy else definition.number)
        return False

    @classmethod
    def choose_reducer(cls, kind: Any) -> Reducer | None:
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
        own = {
            threading.local: cls._local,
            CellType: cls._cell,
            BuiltinFunctionType: cls._named,
            np.ufunc: cls._named,
            contextvars.ContextVar: cls._context_variable,
            decimal.Context: cls._decimal_context,
        }
        if kind in own or kind.__name__ == "_ArrayFunctionDispatcher":
            return own.get(kind, cls._named)
        if kind.__name__.endswith("Dispatcher") and hasattr(kind, "recompile"):
            return cls._compiled
        return super().choose_reducer(kind) or (cls._marker if _list_singletons(kind) else None)

    @classmethod
    def knows(cls, kind: type) -> bool:
        """Whether it has its own way to pickle the class's instances."""
        is_special = cls.choose_reducer(kind) not in (
            None,
            cls._resource,
            cls._marker,
            cls._named,
        )
        return is_special or (
            kind in cloudpickle.Pickler.dispatch_table and kind is not io.TextIOWrapper
        )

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

    def _class(self, kind: Any) -> Any:
        if type(kind) in copyreg.dispatch_table:
            return NotImplemented
        if (
            type(kind).__module__ == "_ctypes"
            and not payloads.has_name(kind)
            and "_type_" in vars(kind)
        ):
            is_array = hasattr(kind, "_length_")
            return (
                (operator.mul, (kind._type_, kind._length_))
                if is_array
                else (rebuilding.pointer, (kind._type_,))
            )
        if type(kind).__name__ == "PyCFuncPtrType" and not payloads.has_name(kind):
            raise pickle.PicklingError("a function of a C library belongs to its process")
        if rebuilding.is_compiled_class(kind):
            self.has_cache = self.compiles = True
            return rebuilding.compiled_class, (kind.__base__, dict(kind.class_type.struct))
        if not payloads.has_name(kind) and (place := find_alias(kind)):
            return rebuilding.imported, place
        if (scope := self._catalogue.scope_of(kind)).origin <= scopes.PACKAGE:
            self.needs[scope, ()] = None
            return self._holder(scope) if scope.definition else NotImplemented
        if not scope.place[1:]:
            return payloads.ByValue.reducer_override(self, kind)
        return note_named(kind)

    def _function(self, fn: Any) -> Any:
        catalogue = self._catalogue
        if (needs := catalogue.needs_of_librarys(fn)) is not None:
            self.needs |= needs
            return note_named(fn)
        if (displaced := users_settings.reduce_displaced(fn)) is not NotImplemented:
            return displaced
        if place := find_alias(fn):
            return rebuilding.imported, place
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
            return caches.reduce(fn) if catalogue.is_for_tasks else payloads.reduce_cached(fn)
        fill = rebuilding.fill
        if is_dispatcher(fn):
            fill = rebuilding.fill_dispatcher
            fn._clear_cache()  # type: ignore[attr-defined]  # or all that it has seen would go along
        self.needs |= dict.fromkeys(catalogue.needs_of(fn))
        scope = catalogue.scope_of_globals(fn.__globals__)
        cells = fn.__closure__ or ()
        self._plain_modules.update(id(places.get(fn, n)) for n in range(len(cells)))
        state = {name: it for name in _OF_FUNCTIONS if (it := getattr(fn, name))}
        with contextlib.suppress(NameError):  # one that is worked out on demand
            state |= {"__annotations__": fn.__annotations__} if fn.__annotations__ else {}
        if self.role >= FUNCTION and catalogue.is_for_tasks:  # closures come by the thousand
            self.uses.append(shared := catalogue.define_code(scope, fn.__code__))
            bound: Any = shared.number
        else:
            bound = self.bind(scope, fn.__code__)
        return rebuilding.function, (bound, *cells), state, None, None, fill

    def bind(self, scope: scopes.Scope, code: CodeType) -> tuple[CodeType, Call]:
        find, place = self._holder(scope)  # which is not thereby needed as a whole
        return code, Call(find, *place)

    def _cell(self, cell: CellType) -> Any:
        with contextlib.suppress(ValueError):  # an empty one
            if type(cell.cell_contents) in ATOMS:
                return rebuilding.cell, (cell.cell_contents,)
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
        """An empty one, such as ``dataclasses.MISSING``, is known by its identity alone."""
        place = getattr(obj, "__dict__", None) == {} and find_singleton(obj)
        return (rebuilding.imported, place) if place else NotImplemented

    def _compiled(self, dispatcher: Any) -> Any:
        """Numba's own pickle would take along the globals as they are now, and for good."""
        self.has_cache = self.compiles = True
        states = dispatcher._reduce_states()
        states["sigs"] = [] if states["can_compile"] else states["sigs"]
        return rebuilding.compiled, (type(dispatcher), states)

    def _local(self, obj: Any) -> Any:
        return threading.local, (), dict(vars(obj)), None, None, rebuilding.set_all

    def _context_variable(self, variable: Any) -> Any:
        default = []
        with contextlib.suppress(LookupError):
            default.append(contextvars.Context().run(variable.get))
        made, values = (variable.name, *default), rebuilding.read_context(variable)
        return rebuilding.context_variable, made, values, None, None, rebuilding.set_in_context

    def _decimal_context(self, context: Any) -> Any:
        is_live = self.role <= MODULES_VARIABLE and context is decimal.getcontext()
        return (decimal.getcontext, ()) if is_live else NotImplemented

    def _named(self, fn: Any) -> Any:
        return users_settings.reduce_displaced(fn)

    def _array(self, array: Any) -> Any:
        is_view = isinstance(array, np.ndarray) and array.base is not None
        if is_view and (reduced := file_maps.reduce(array)) is not NotImplemented:
            return reduced
        if is_view and self._takes_base(array, base := array.base):
            self.bases.append(base)
            offset = array.ctypes.data - base.ctypes.data
            layout = array.shape, array.dtype, array.strides
            return rebuilding.view, (base, array.flags.writeable, offset, *layout)
        reduced = super()._array(array)
        is_frozen = type(array) is np.ndarray and not array.flags.writeable and len(reduced) == 2
        is_tasks = self._catalogue.is_for_tasks and self.role == ARGUMENTS
        return (rebuilding.writable, reduced) if is_frozen and is_tasks else reduced

    def _takes_base(self, view: Any, base: Any) -> bool:
        """A view stays one, unless that would send far more than any variable needs."""
        if self.role == ARGUMENTS or not (type(view) is type(base) is np.ndarray and view.size):
            return False
        if (
            not base.flags.forc
            or base.dtype.hasobject
            or not (base.dtype.isnative and base.flags.owndata)
        ):
            return False
        is_near = base.nbytes <= max(_MOST_FOR_A_VIEW * view.nbytes, 1 << 24)
        return is_near or (id(base) in self._catalogue.known and self._resolve is not None)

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
        made = Call(generators.find_global, home) if home else self._hide(generator)
        return rebuilding.generator, (made, generators.save(generator), use)

    def _hide(self, generator: Any) -> Reduced:
        """The parts of a library's generator are generators too, and must not count again."""
        if sources.is_users_module(type(generator).__module__):
            return Reduced(generator.__reduce_ex__(5))
        return Call(pickle.loads, pickle.dumps(generator))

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
        is_tasks_lock = (
            self.role == VARIABLE and self._catalogue.is_for_tasks and type(obj) in _LOCKS
        )
        if not (is_tasks_lock or self.role == MODULES_VARIABLE) or obj in (sys.stdout, sys.stderr):
            return NotImplemented
        if type(obj) in _LOCKS:
            return rebuilding.lock, (_LOCKS[type(obj)] is threading.RLock,)
        raise pickle.PicklingError(f"a {type(obj).__name__} belongs to its process")


def _mpi_handles() -> tuple[type, ...]:
    mpi = sys.modules.get("mpi4py.MPI")
    return (mpi.Comm, mpi.Group, mpi.Win, mpi.File, mpi.Request, mpi.Message) if mpi else ()


def _read_orders(holder: Any) -> list[tuple[list[Any], bytes]]:
    return [(list(it), _core.set_layout(it)) for it in rebuilding.list_sets(holder)]


@functools.lru_cache(maxsize=4096)
def _can_change(kind: type) -> bool:
    return not issubclass(kind, (*footprints.IMMUTABLE, pickle.PickleBuffer, Reduced))
