"""One variable of a module or a class, as a receiver is to get it."""

from __future__ import annotations

import contextlib
import functools
import pickle
import re
import sys
from collections.abc import Callable
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np
from dpm._base import footprints
from dpm._base.errors import UsageError
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ABSENT, ATOMS
from dpm._shipping import generators, modules, own_values, packer, places, scopes
from dpm._shipping.catalogue import Catalogue
from dpm._shipping.definitions import ROOT, Action, Definition, Entry
from dpm._shipping.packer import Known, Packer
from dpm._shipping.places import Place
from dpm._shipping.scopes import Need, Scope
from dpm._shipping.watch import Watch

_LONGEST_INLINE = 256
_DEEPEST = 8
_CACHES = re.compile("cache|memo", re.IGNORECASE)
_METHODS = FunctionType, staticmethod, classmethod, property, functools.cached_property
_WRAPPERS = functools.partialmethod, functools.singledispatchmethod


def label(value: Any) -> Any:
    """What a receiver's own value must have in common with the sender's."""
    if type(value) is FunctionType:
        return value.__code__.co_name, value.__code__.co_firstlineno
    return modules.sign(value) if type(value) is np.ndarray else type(value).__qualname__


def is_data(value: Any) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict):
        parts = [*value, *value.values()] if type(value) is dict else value
        return ATOMS.issuperset(map(type, parts)) or all(is_data(it) for it in parts)
    is_numpys = type(value) is np.ndarray or isinstance(value, np.generic)
    return type(value) in ATOMS or (is_numpys and not value.dtype.hasobject)


def _list_suspects(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        name, cells = value.__name__, enumerate(value.__code__.co_freevars)
        found = [(f"the variable {it!r} that {name}() closes over", n) for n, it in cells]
        defaults = f"a default argument of {name}()", (value.__defaults__, value.__kwdefaults__)
        return [*((where, places.get(value, n)) for where, n in found), defaults]
    if isinstance(value, (MethodType, functools.partial)):
        names = "__self__", "__func__", "func", "args", "keywords"
        return [("", getattr(value, name, None)) for name in names]
    parts = places.parts_of(list(value) if isinstance(value, tuple) else value) or {}
    where = f"the attribute {type(value).__name__}."
    return [(where + step if type(step) is str else "", it) for step, it in parts.items()]


def name_culprit(value: Any, where: str, is_bad: Callable[[Any], bool]) -> str:
    """Name the innermost part of a bad value that is bad itself."""
    seen = {id(value): value}
    while True:
        suspects = ((at, it) for at, it in _list_suspects(value) if id(it) not in seen)
        if not (found := next((it for it in suspects if is_bad(it[1])), None)):
            return where
        where, value = found[0] or where, seen.setdefault(id(found[1]), found[1])


class Variable:
    def __init__(self, scope: Scope, name: str) -> None:
        self.scope, self.name, self.place = scope, name, (*scope.place, name)
        self.value = scope.variables.get(name, ABSENT)
        self.entries: list[Entry] = []
        self.needs: dict[Need, None] = {}
        self.definitions: list[Definition] = [scope.definition] if scope.definition else []
        self.known: Known = {}  # the objects that it holds, and no earlier variable does
        self.owners: list[Variable] = []  # of the others
        self.generators: list[tuple[Definition, list[Any]]] = []
        self.caches: list[Definition] = []
        self.failures: list[tuple[Place, Any, Exception]] = []
        self.mpi_object: Any = None
        self.has_instances = self.is_retired = False
        self.watch: Watch | None = None

    def is_current(self) -> bool:
        if self.is_retired or (self.watch and self.watch.has_changed()):
            return False
        return all(it.is_current() for it in self.owners)


class Variables:
    """A sender's latest of each. An object that several hold is sent with the first."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.known: Known = {}
        self.retirements = 0
        self.own_names: set[str] = set()
        self._latest: dict[Place, Variable] = {}
        self._owners: dict[int, Variable] = {}
        self._sealed: dict[Place, tuple[bytes, Definition]] = {}

    def _retire(self, variable: Variable) -> None:
        self.retirements += 1
        variable.is_retired = True
        for key in variable.known:
            if self._owners.get(key) is variable:
                del self.known[key], self._owners[key]

    def look(self, scope: Scope, name: str) -> Variable:
        old = self._latest.get((*scope.place, name))
        if old and old.is_current():
            return old
        if old:
            self._retire(old)
        made = self._latest[(*scope.place, name)] = Variable(scope, name)
        scope.sent_names[name] = None
        if scope.origin > scopes.USERS:
            self._carry_librarys(made)
        elif not (scope.holder and self._is_of_the_class_itself(made)):
            self._carry(made, made.place, made.value)
        if self.catalogue.is_lasting:
            is_held = made.known or made.failures or made.definitions[bool(scope.definition) :]
            is_relatives = isinstance(scope.variables, scopes.Relatives)
            probes = [functools.partial(scope.variables.get, name)] * is_relatives
            made.watch = Watch(made.value if is_held else None, [(scope.variables, name)], probes)
        return made

    def _is_of_the_class_itself(self, variable: Variable) -> bool:
        """Whether making or importing the class gives it that attribute."""
        value, name = variable.value, variable.name
        if isinstance(value, (MemberDescriptorType, GetSetDescriptorType)):
            return True
        if name == scopes.SUBCLASSES:
            return False
        if variable.scope.origin == scopes.SCRIPT or isinstance(value, _METHODS + _WRAPPERS):
            inner = getattr(value, "__func__", value)
            home = vars(inner).get("__wrapped__", inner) if type(inner) is FunctionType else None
            is_added = home and self.catalogue.scope_of_globals(inner.__globals__).origin > 1
            return bool(variable.scope.origin and is_added and places.is_pythons(name))
        is_librarys = not sources.is_users_module(type(value).__module__)
        is_descriptor = is_librarys and hasattr(type(value), "__get__") and not callable(value)
        return (
            places.is_pythons(name)
            or is_descriptor
            or isinstance(value, variable.scope.holder)
            and hasattr(value, "_name_")
        )

    def pack(self, value: Any, role: int, known: Known) -> tuple[Packer, bytes]:
        """Pickle it, with references to the ``known`` objects that it holds."""
        first = Packer(self.catalogue, role, known if id(value) in known else None)
        try:
            sealed = first.seal(value)
        except Exception:
            if not self._look_at_homes(first, value) and known.keys().isdisjoint(first.memo.copy()):
                raise
            first, known = Packer(self.catalogue, role, self.known), self.known
            sealed = first.seal(value)
        shared = [*first.references, *(known.keys() & first.memo.copy().keys() if known else ())]
        owners = {self._owners[it] for it in shared if known is self.known}
        stale = [it for it in owners if not it.is_current()]
        for owner in stale:
            self._retire(owner)
        if stale or len(shared) > len(first.references):
            first = Packer(self.catalogue, role, known)
            sealed = first.seal(value)
        for owner in self.list_owners(first):
            first.needs[owner.scope, (owner.name,)] = None
        return first, sealed

    def list_owners(self, packed: Packer) -> list[Variable]:
        return list({self._owners[it]: None for it in packed.references if it in self._owners})

    def _look_at_homes(self, failed: Packer, value: Any) -> bool:
        """After ``from module import name``, the receiver may make the object by that import."""
        held = {id(value), *failed.memo.copy(), *failed.copied} - self.known.keys()
        held |= {id(it) for _, it in _list_suspects(value)}
        homes = [
            (self.catalogue.scope_of(it.module), name)
            for it in (
                list(modules.imported.values()) if failed.role != packer.MODULES_VARIABLE else ()
            )
            for name, part in vars(it.module).items()
            if id(part) in held and type(part) not in ATOMS and not places.is_pythons(name)
        ]
        return any([self.look(*it).known for it in homes if it[0].origin == scopes.USERS])

    def _own(self, variable: Variable, known: Known) -> None:
        known = {key: it for key, it in known.items() if key not in self.known}
        variable.known |= known
        self.known |= known
        self._owners |= dict.fromkeys(known, variable)

    def _send(self, variable: Variable, place: Place, value: Any, action: Action) -> None:
        if value is ABSENT:
            variable.entries.append((Action.DELETE, place, None))
            return
        if type(value) in ATOMS and sys.getsizeof(value) < _LONGEST_INLINE:
            variable.entries.append((Action.PUT, place, pickle.dumps(value)))
            return
        role = packer.MODULES_VARIABLE if variable.scope.origin else packer.VARIABLE
        packed, sealed = self.pack(value, role, self.known)
        if self._sealed.get(place, (None,))[0] != sealed:  # or the receiver would lose its changes
            self._sealed[place] = sealed, self.catalogue.define(sealed, packed.uses)
        definition, objects = self._sealed[place][1], packed.list_objects()
        variable.entries.append((action, place, definition.number))
        variable.definitions.append(definition)
        variable.needs |= packed.needs
        variable.owners += (it for it in self.list_owners(packed) if it is not variable)
        variable.generators += [(definition, packed.generators)] * bool(packed.generators)
        variable.caches += [definition] * packed.has_cache
        variable.mpi_object = variable.mpi_object or packed.mpi_object
        kinds = {type(it) for _, it in packed.memo.copy().values()}
        variable.has_instances |= any(it and it.holder in kinds for it, _ in packed.needs)
        variable.has_instances |= any(it.has_instances for it in variable.owners)
        known = {
            key: (it, definition, ROOT if it is value else n) for key, (n, it) in objects.items()
        }
        self._own(variable, known)  # type: ignore[arg-type]

    def _is_each_processs_own(self, variable: Variable, place: Place, value: Any) -> bool:
        if not variable.scope.origin or id(value) in self.known:
            return False
        if callable(value) and not isinstance(value, (type, *_METHODS, *footprints.CODE)):
            is_own = bool(self.catalogue.needs_of(value)) and not isinstance(value, MethodType)
        elif type(value) is np.ndarray:
            is_own = value.nbytes >= modules.HUGE_BYTES and not self.catalogue.is_for_tasks
        else:
            is_own = not (callable(value) or self.own_names.isdisjoint(place[1:]))
            is_own &= places.parts_of(value) is not None or not footprints.can_change(value)
        return is_own and value is not ABSENT and own_values.is_as_imported(place, value)

    def _carry(self, variable: Variable, place: Place, value: Any) -> None:
        """What cannot be sent whole is sent part by part, into what the receiver has imported."""
        error = None
        if not self._is_each_processs_own(variable, place, value):
            try:
                return self._send(variable, place, value, Action.SET)
            except Exception as caught:
                error = caught.with_traceback(None)
        parts = places.parts_of(value) if variable.scope.origin and len(place) < _DEEPEST else None
        if parts is None and error:
            variable.mpi_object = variable.mpi_object or self.find_mpi_object(value)
            if not (variable.scope.origin and own_values.is_as_imported(place, value)):
                return variable.failures.append((place, value, error))
        if parts is not None or type(value) is np.ndarray:
            variable.entries.append((Action.MATCH, place, (label(value), tuple(parts or ()))))
        if type(value) not in ATOMS:
            self._own(variable, {id(value): (value, None, place)})
        variable.needs |= dict.fromkeys(self.catalogue.needs_of(value) if callable(value) else ())
        with contextlib.suppress(Exception):
            variable.needs[self.catalogue.scope_of(type(value)), ()] = None
        for step, part in (parts or {}).items():
            self._carry(variable, (*place, step), part)
        return None

    def _carry_librarys(self, variable: Variable) -> None:
        """A library's code stays its own. So does what it keeps to itself, but for plain settings."""
        scope, name, value = variable.scope, variable.name, variable.value
        if value is ABSENT or places.is_pythons(name) and not callable(value):
            return
        if scopes.is_module(value):
            if value.__name__ == f"{scope.name}.{name}":
                variable.entries.append((Action.IMPORT, variable.place, value.__name__))
            return
        is_users = sources.is_users_file(
            getattr(getattr(value, "__code__", 0), "co_filename", "<frozen")
        )
        if type(drawn := getattr(value, "__self__", None)) and generators.home_of(drawn):
            return self._send(variable, variable.place, value, Action.LOAD)
        if (callable(value) or isinstance(value, _METHODS)) and not is_users:
            is_class = isinstance(value, type) and scope.origin == scopes.PACKAGE
            with contextlib.suppress(Exception):
                needs = (
                    [(self.catalogue.scope_of(value), ())]
                    if is_class
                    else self.catalogue.needs_of(value)
                )
                variable.needs |= dict.fromkeys(needs)
            return
        with contextlib.suppress(Exception):
            if name.startswith("_"):
                is_wanted = is_data(value) and type(value) is not bool and not _CACHES.search(name)
            else:
                is_wanted = scope.origin == scopes.PACKAGE or is_data(value)
            is_wanted &= scope.origin != scopes.PLATFORM and not hasattr(type(value), "__get__")
            home = sys.modules[scope.place[0]].__file__
            if is_users or (is_wanted and name not in own_values.find_names(home)):
                self._send(variable, variable.place, value, Action.MERGE)

    def find_mpi_object(self, value: Any) -> Any:
        tried = Packer(self.catalogue, packer.VARIABLE)
        with contextlib.suppress(Exception):
            tried.seal(value)
        return tried.mpi_object

    def explain(self, error: Exception, values: dict[str, Any]) -> Exception:
        """Return the error of values that cannot be pickled, with its cause and a remedy."""

        def is_bad(part: Any) -> bool:
            with contextlib.suppress(Exception):
                return not self.pack(part, packer.VARIABLE, {})
            return True

        bad = (name_culprit(it, where, is_bad) for where, it in values.items() if is_bad(it))
        cause = next(bad, "")
        remedy = "make that inside the function, in an initializer, or as a module is imported"
        kind = TypeError if isinstance(error, (TypeError, UsageError)) else pickle.PicklingError
        return kind(f"{error}. The cause is {cause}: {remedy}" if cause else str(error))
