"""What a sender has given numbers to: its modules, its classes and its large arrays."""

from __future__ import annotations

import collections
import itertools
import pickle
import sys
import typing
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from cloudpickle import cloudpickle as tracker
from dpm._base import payloads
from dpm._fingerprint import sources
from dpm._shipping import generators, places, rebuilding, results, scopes, watch
from dpm._shipping.definitions import (
    ARGUMENTS,
    FUNCTION,
    VARIABLE,
    Call,
    Definition,
    Known,
)
from dpm._shipping.scopes import Need, Scope

_WRAPPED = "__func__", "fget", "py_func", "__wrapped__"
_MOST_RECENT = 4  # large arguments that are remembered, in case they come again


class Catalogue:
    """If ``is_lasting``, its values may change between one sending and the next."""

    def __init__(
        self, make_packer: Callable[..., Any], is_for_tasks: bool, is_lasting: bool
    ) -> None:
        self._make_packer = make_packer
        self.is_for_tasks, self.is_lasting = is_for_tasks, is_lasting
        self.forgotten = collections.deque[int]()  # the definitions that nothing uses any more
        self.uses_of_call: dict[int, int] = {}  # a call's arguments may be pickled twice
        self.known: Known = {}  # the objects that variables hold
        self._numbers = itertools.count(1)
        self._scopes: dict[int, Scope] = {}  # by the id of the class, or of the module's dict
        self._librarys: dict[int, tuple[Any, dict[Need, None]]] = {}
        self._arrays = weakref.WeakValueDictionary[Any, Definition]()
        self._recent: dict[tuple[int, int], Definition | None] = {}

    def define(self, data: Any, uses: Iterable[Definition] = ()) -> Definition:
        return Definition(next(self._numbers), data, uses, self.forgotten)

    def forget_names(self) -> None:
        """The user may have put another function in the place of a library's."""
        self._librarys.clear()
        results.named.clear()

    def forget_classes(self) -> None:
        """One that a reload has replaced can no longer go by its name."""
        for key, it in list(self._scopes.items()):
            if it.holder and it.origin == scopes.USERS and not payloads.has_name(it.holder):
                del self._scopes[key]

    def list_modules(self) -> set[str]:
        """Return the names of those that it has met, which a receiver may have to import."""
        named = {getattr(it[0], "__module__", None) for it in self._librarys.values()}
        return {
            it for it in named | {it.place[0] for it in self._scopes.values()} if type(it) is str
        }

    def count_use(self, generator: Any) -> int:
        if id(generator) not in self.uses_of_call:
            self.uses_of_call[id(generator)] = generators.count_use(generator)
        return self.uses_of_call[id(generator)]

    def define_bytes(self, data: memoryview, role: int) -> tuple[Definition, bool]:
        """Return its definition, and whether calls share that, so that each must copy it."""
        span = np.frombuffer(data, np.uint8).ctypes.data, data.nbytes
        is_shared = self.is_for_tasks and role >= FUNCTION
        before = self._recent.pop(span, self) if is_shared else None  # which this keeps alive
        is_new = before is self
        made = None
        if not (role == ARGUMENTS and is_new):
            key = span, is_shared, self.is_lasting and watch.version_of(data)
            made = self._arrays.get(key) or self.define(pickle.PickleBuffer(data))
            self._arrays[key] = made
        if is_shared:
            self._recent[span] = made
            if len(self._recent) > _MOST_RECENT:
                del self._recent[next(iter(self._recent))]
        return (made, is_shared) if made else (self.define(pickle.PickleBuffer(data)), False)

    def _define_holder(self, scope: Scope, *call: Any) -> None:
        pickler = self._make_packer(self, VARIABLE)
        scope.definition = self.define(pickler.seal(Call(*call)), pickler.uses)
        scope.place, scope.needs = (scope.definition.number,), list(pickler.needs)

    def define_code(self, scope: Scope, code: CodeType) -> Definition:
        """Return that of the code with its globals, which each closure of it has in common."""
        if (key := (code, code.co_filename)) not in scope.codes:
            pickler = self._make_packer(self, VARIABLE)
            sealed = pickler.seal(pickler.bind(scope, code))
            scope.codes[key] = self.define(sealed, pickler.uses)
        return scope.codes[key]

    def scope_of_globals(self, variables: dict[str, Any]) -> Scope:
        if (scope := self._scopes.get(id(variables))) is None:
            module = sys.modules.get(name := str(variables.get("__name__")))
            is_module = getattr(module, "__dict__", None) is variables
            origin = scopes.origin_of(module) if is_module else scopes.SCRIPT
            scope = self._scopes[id(variables)] = Scope(None, variables, origin, name)
            if origin == scopes.SCRIPT:
                own = {it: variables[it] for it in ("__file__", "__package__") if it in variables}
                self._define_holder(scope, rebuilding.namespace, name, is_module, own)
        return scope

    def scope_of(self, holder: ModuleType | type) -> Scope:
        if not isinstance(holder, type):
            return self.scope_of_globals(vars(holder))
        return self._scopes.get(id(holder)) or self._add_class(holder)

    def _add_class(self, kind: type) -> Scope:
        name = f"{kind.__module__}.{kind.__qualname__}"
        origin = (
            self.scope_of(sys.modules[kind.__module__]).origin if payloads.has_name(kind) else 0
        )
        scope = Scope(kind, vars(kind), origin, name)
        if origin != scopes.SCRIPT:
            scope.place = kind.__module__, *kind.__qualname__.split(".")
            related = (*kind.__bases__, type(kind)) if origin <= scopes.PACKAGE else ()
            scope.needs = [(self.scope_of(it), ()) for it in related]
        elif watch.is_built_in(kind):
            scope.origin = scopes.PLATFORM
        else:
            body = {
                it: vars(kind)[it] for it in ("__slots__", "__orig_bases__") if it in vars(kind)
            }
            body |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
            bases = () if typing.is_typeddict(kind) else kind.__bases__
            meta = None if type(kind) in map(type, bases) else type(kind)  # it may have no name
            key = tracker._get_or_create_tracker_id(kind)
            self._define_holder(
                scope, rebuilding.empty_class, key, meta, kind.__name__, bases, body
            )
            home = sys.modules.get(kind.__module__)
            if home and vars(home).get(kind.__name__) is kind:  # for pickles that go by name
                scope.needs.append((self.scope_of(home), (kind.__name__,)))
        self._scopes[id(kind)] = scope
        return scope

    def relatives_of(self, scope: Scope) -> Scope:
        """Return a scope with a class's subclasses, which are none of its attributes."""
        if scope.relatives is None:
            scope.relatives = Scope(
                scope.holder, scopes.Relatives(scope.holder), scope.origin, scope.name
            )
            scope.relatives.place, scope.relatives.definition = scope.place, scope.definition
        return scope.relatives

    def needs_of_librarys(self, fn: Any) -> dict[Need, None] | None:
        """Return None unless it is a library's function that goes by name."""
        if id(fn) not in self._librarys:
            if not payloads.has_name(fn):
                return None
            if self.scope_of(sys.modules[fn.__module__]).origin <= scopes.USERS:
                return None
            if isinstance(fn, FunctionType) and sources.is_users_file(fn.__code__.co_filename):
                return None  # it has taken the place of the library's own
            self._librarys[id(fn)] = fn, dict.fromkeys(self.needs_of(fn))
        return self._librarys[id(fn)][1]

    def needs_of(self, fn: Any) -> list[Need]:
        """Return what a function needs, or the one that a decorator or a compiler has wrapped."""
        if type(fn) is not FunctionType:
            inner = (getattr(fn, it, None) for it in _WRAPPED if it in dir(fn))
            return next((self.needs_of(it) for it in inner if type(it) is FunctionType), [])
        scope, code = self.scope_of_globals(fn.__globals__), fn.__code__
        if scope.origin > scopes.PACKAGE:
            return []
        names = sources.names_in(code)
        if (needs := scope.needs_of_code.get((code, code.co_filename))) is None:
            needs = [(scope, chain) for chain in names.chains]
            needs += [(None, (scope, names, code.co_filename))]
            late = scopes.list_imports(code, scope.variables.get("__package__"))
            needs += [(None, (scopes.LATE, name, names)) for name in late]
            scope.needs_of_code[code, code.co_filename] = needs
        for name, *rest in names.closure_chains if fn.__closure__ else ():
            index = (
                code.co_freevars.index(name) if name in code.co_freevars else len(code.co_freevars)
            )
            if scopes.is_module(module := places.get(fn, index)):
                needs = [*needs, (self.scope_of(module), tuple(rest))]
        return needs
