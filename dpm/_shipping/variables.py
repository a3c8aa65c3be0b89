"""One variable of a module or a class, as a receiver is to get it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import pickle
import re
import sys
import threading
from collections.abc import Iterable
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np
from dpm._base import footprints, payloads
from dpm._base.errors import UsageError
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ABSENT, ATOMS
from dpm._shipping import (
    file_maps,
    generators,
    modules,
    originals,
    own_values,
    packer,
    places,
    scopes,
)
from dpm._shipping.catalogue import Catalogue
from dpm._shipping.culprits import name_culprit
from dpm._shipping.definitions import (
    FUNCTION,
    MODULES_VARIABLE,
    ROOT,
    VARIABLE,
    Action,
    Call,
    Definition,
    Entry,
    Known,
    Reference,
)
from dpm._shipping.packer import Packer
from dpm._shipping.places import Place
from dpm._shipping.scopes import Need, Scope
from dpm._shipping.watch import Watch

_LONGEST_INLINE = 256
_OPEN = dict, list, set, threading.local, contextvars.ContextVar  # which are always refilled
# What a library keeps under such a private name describes its own process.
_OF_THE_PROCESS = re.compile("cache|memo(?!ry)|init|load|ready|start|lock|count", re.IGNORECASE)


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
        self.bases: list[Any] = []  # the arrays of which it holds views
        self.mpi_object: Any = None
        self.has_instances = self.is_retired = False
        self.watch: Watch | None = None

    @functools.cached_property
    def identities(self) -> Known:
        """Its objects that are equal only to themselves."""
        return {
            key: it
            for key, it in self.known.items()
            if not (callable(it[0]) or any("__eq__" in vars(k) for k in type(it[0]).__mro__[:-1]))
        }

    def is_current(self) -> bool:
        if self.is_retired or (self.watch and self.watch.has_changed()):
            return False
        return all(it.is_current() for it in self.owners)


class Variables:
    """A sender's latest of each. An object that several hold is sent with the first."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.known = catalogue.known
        self.retirements = 0
        self.own_names: dict[str, set[str]] = {}  # by module
        self._latest: dict[Place, Variable] = {}
        self._owners: dict[int, Variable] = {}
        self._sealed: dict[Any, tuple[bytes, Definition]] = {}

    def _retire(self, variable: Variable) -> None:
        self.retirements += 1
        variable.is_retired = True
        for key in variable.known:
            if self._owners.get(key) is variable:
                del self.known[key], self._owners[key]

    def forget_all(self) -> None:
        """After a reload, a pickle that is the same stands for other classes and objects."""
        for variable in self._latest.values():
            self._retire(variable)
        self._latest.clear()
        self._sealed.clear()
        self.catalogue.forget_classes()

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
            self._carry(made)
        if self.catalogue.is_lasting:
            is_held = made.failures or made.definitions[bool(scope.definition) :]
            is_relatives = isinstance(scope.variables, scopes.Relatives)
            probes = [functools.partial(scope.variables.get, name)] * is_relatives
            made.watch = Watch(
                (made.value, *made.bases) if is_held else None, [(scope.variables, name)], probes
            )
        return made

    def _is_of_the_class_itself(self, variable: Variable) -> bool:
        """Whether making or importing the class gives it that attribute."""
        scope, value, name = variable.scope, variable.value, variable.name
        is_field = type(value).__name__ == "CField"  # of a ctypes.Structure
        if is_field or isinstance(value, (MemberDescriptorType, GetSetDescriptorType)):
            return True
        if scope.origin == scopes.SCRIPT or name == scopes.SUBCLASSES:
            return False
        if type(inner := getattr(value, "__func__", value)) is FunctionType:
            origin = self.catalogue.scope_of_globals(inner.__globals__).origin
            return origin > scopes.USERS and places.is_pythons(name)
        return places.is_pythons(name) or name in getattr(scope.holder, "_member_map_", ())

    def _find_current(self, obj: Any) -> Reference | None:
        if (owner := self._owners.get(id(obj))) and not owner.is_current():
            self._retire(owner)
        return self.known.get(id(obj))

    def pack(
        self, value: Any, role: int, known: Known, earlier: Packer | None = None
    ) -> tuple[Packer, bytes]:
        """Pickle a function or arguments, with references to the ``known`` objects among them.

        ``earlier`` has just packed the same value.
        """
        resolve = self._find_current if known is self.known else lambda it: known.get(id(it))
        is_sure = known is self.known or id(value) in known
        packed = Packer(self.catalogue, role, resolve if is_sure else None)
        packed.flat |= earlier.flat if earlier and is_sure else {}
        try:
            sealed = packed.seal(value)
            if is_sure or not known or known.keys().isdisjoint(packed.held or packed.memo.copy()):
                return self._with_owners(packed), sealed
        except Exception:  # an import may give a receiver what cannot be pickled
            modules.note_the_rest()
            packed = Packer(self.catalogue, role, self._find_at_home)
        else:
            packed = Packer(self.catalogue, role, resolve)
        sealed = packed.seal(value)
        return self._with_owners(packed), sealed

    def _find_at_home(self, obj: Any) -> Reference | None:
        if found := modules.find_place(obj):
            self.look(self.catalogue.scope_of(sys.modules[found[0][0]]), found[0][1])
        return self._find_current(obj) if found else None

    def _with_owners(self, packed: Packer) -> Packer:
        for owner in {self._owners[it]: None for it in packed.references if it in self._owners}:
            packed.needs[owner.scope, (owner.name,)] = None
        return packed

    def _own(self, variable: Variable, reference: Reference) -> None:
        key = id(reference[0])
        variable.known[key] = self.known[key] = reference
        self._owners[key] = variable

    def _resolve(self, variable: Variable, copied: Any, obj: Any) -> Reference | None:
        owner = self._owners.get(id(obj))
        if obj is copied:
            return None
        if owner and (owner is variable or owner in variable.owners):
            return self.known[id(obj)]
        if found := self._find_current(obj):
            variable.owners.append(self._owners[id(obj)])
            return found
        if home := modules.find_place(obj):
            return self._send_original(variable, obj, *home)
        if obj is sys.path or obj is sys.argv:  # which follow the sender's as settings
            return obj, None, ("sys", "path" if obj is sys.path else "argv")
        place = footprints.can_change(obj) and packer.find_singleton(obj)
        return self._send_original(variable, obj, place, False) if place else None

    def _define(
        self,
        variable: Variable,
        key: Any,
        value: Any,
        copied: Any = None,
        uses: Iterable[Definition] = (),
    ) -> tuple[Definition, Packer]:
        """If its pickle is the last one under that key, a receiver keeps what it has."""
        role = MODULES_VARIABLE if variable.scope.origin or key[1] else VARIABLE
        packed = Packer(self.catalogue, role, functools.partial(self._resolve, variable, copied))
        try:
            sealed = packed.seal(value)
        finally:
            variable.mpi_object = variable.mpi_object or packed.mpi_object
        if self._sealed.get(key, (None,))[0] != sealed:
            self._sealed[key] = sealed, self.catalogue.define(sealed, [*packed.uses, *uses])
        definition = self._sealed[key][1]
        variable.definitions.append(definition)
        variable.needs |= self._with_owners(packed).needs
        variable.generators += [(definition, packed.generators)] * bool(packed.generators)
        variable.caches += [definition] * packed.has_cache
        kinds = {type(it) for _, it in packed.held.values()}
        variable.has_instances |= any(it and it.holder in kinds for it, _ in packed.needs)
        variable.has_instances |= packed.compiles
        variable.bases += packed.bases
        if copied is None or isinstance(copied, (dict, list, set)):  # any other may never be loaded
            for index, it in packed.list_objects().values():
                if it is not copied:
                    self._own(variable, (it, definition, ROOT if it is value else index))
        return definition, packed

    def _is_each_processs_own(self, place: Place, value: Any) -> bool:
        steps = (it[0] if type(it) is tuple else it for it in place[1:])
        is_named = not self.own_names.get(place[0], set()).isdisjoint(steps)
        if type(value) is FunctionType:
            is_named = own_values.defaults_of(value.__name__) in self.own_names.get(place[0], ())
            return is_named and own_values.is_untouched(place)
        return is_named and own_values.is_as_imported(place, value)

    def _stays(self, place: Place, value: Any) -> bool:
        """What can change is an original instead, so that its other names find it."""
        return not footprints.can_change(value) and self._is_each_processs_own(place, value)

    def _send_original(
        self, variable: Variable, obj: Any, place: Place, has_parts: bool
    ) -> Reference | None:
        with contextlib.suppress(pickle.PicklingError):
            if file_maps.is_shared(obj):
                return None
        self._own(variable, (obj, None, place))
        if has_parts and (parts := places.parts_of(obj)) is not None:
            definition = self._send_parts(variable, obj, place, parts)
        else:
            definition = self._send_whole(variable, obj, place)
        self._own(variable, (obj, definition, ROOT))
        return self.known[id(obj)]

    def _send_parts(
        self, variable: Variable, obj: Any, place: Place, parts: dict[Any, Any]
    ) -> Definition:
        def define() -> Definition:
            call = Call(originals.refill_parts, place, type(obj), list(parts), sent)
            return self._define(variable, (place, "parts"), call)[0]

        sent = {step: it for step, it in parts.items() if not self._stays((*place, step), it)}
        variable.has_instances |= sources.is_users_module(type(obj).__module__)
        with contextlib.suppress(Exception):
            return define()
        for step, part in list(sent.items()):
            try:
                self._define(variable, (place, "trial"), part)
            except Exception as error:
                variable.failures.append(
                    ((*place, step), sent.pop(step), error.with_traceback(None))
                )
                del parts[step]
        return define()

    def _send_whole(self, variable: Variable, obj: Any, place: Place) -> Definition:
        """What cannot be pickled stays as the receiver's import has made it."""
        call, uses = Call(originals.keep, place), list[Definition]()
        is_huge = type(obj) is np.ndarray and obj.nbytes >= modules.HUGE_BYTES
        if (
            callable(obj)
            and (needs := self.catalogue.needs_of(obj))
            and not isinstance(obj, functools.partial)
        ):
            variable.needs |= dict.fromkeys(needs)  # a compiler's or a decorator's
            definition = self._define(variable, (place, "whole"), call)[0]
            variable.caches.append(definition)
            return definition
        if is_huge and not self.catalogue.is_for_tasks and own_values.is_as_imported(place, obj):
            call = Call(originals.keep, place, modules.sign(obj))
        elif isinstance(obj, (dict, list)) or not self._is_each_processs_own(place, obj):
            with contextlib.suppress(Exception):
                copy, packed = self._define(variable, (place, "copy"), obj, obj)
                is_open = type(obj) in _OPEN or packed.generators
                digest = None if is_open else originals.fingerprint(obj)
                call = Call(
                    originals.refill, place, digest, copy.number, originals.list_settings(obj)
                )
                uses = [copy]
        return self._define(variable, (place, "whole"), call, uses=uses)[0]

    def _send(self, variable: Variable, action: Action = Action.SET) -> None:
        place, value = variable.place, variable.value
        if value is ABSENT:
            variable.entries.append((Action.DELETE, place, None))
        elif type(value) in ATOMS and sys.getsizeof(value) < _LONGEST_INLINE:
            variable.entries.append((Action.PUT, place, pickle.dumps(value)))
        else:
            number = self._define(variable, (place, ""), value)[0].number
            variable.has_instances |= any(it.has_instances for it in variable.owners)
            if type(value) is variable.scope.holder:  # a singleton's __new__ asks for it
                variable.entries.append((Action.PUT, place, pickle.dumps(None)))
            variable.entries.append((action, place, number))

    def _carry(self, variable: Variable) -> None:
        place, value = variable.place, variable.value
        if self._stays(place, value):
            variable.needs |= dict.fromkeys(
                self.catalogue.needs_of(value) if callable(value) else ()
            )
            return
        if variable.scope.origin and self.catalogue.is_lasting and not self.catalogue.is_for_tasks:
            variable.entries += [(Action.AS_IMPORTED, place, None)] * own_values.is_untouched(place)
        try:
            self._send(variable)
        except Exception as error:
            if not (variable.scope.origin and own_values.is_as_imported(place, value)):
                variable.failures.append((place, value, error.with_traceback(None)))
            variable.needs |= dict.fromkeys(
                self.catalogue.needs_of(value) if callable(value) else ()
            )

    def _carry_librarys(self, variable: Variable) -> None:
        """Of a large package only plain data goes along, and what the user has put in."""
        scope, name, value = variable.scope, variable.name, variable.value
        if scopes.is_module(value):
            is_own = value.__name__ == f"{scope.name}.{name}"
            variable.entries += [(Action.IMPORT, variable.place, value.__name__)] * is_own
            return
        code, is_small = getattr(value, "__code__", None), scope.origin == scopes.PACKAGE
        is_code = isinstance(value, footprints.CODE) or hasattr(type(value), "__get__")
        with contextlib.suppress(Exception):
            if callable(value) and generators.home_of(getattr(value, "__self__", None)):
                self._send(variable, Action.LOAD)
            elif isinstance(code, CodeType) and sources.is_users_file(code.co_filename):
                self._send(variable)
            elif is_code and is_small and not scope.holder and payloads.has_name(value):
                self._send(variable)  # the script may have chosen another
            elif is_code:
                variable.needs |= dict.fromkeys(self.catalogue.needs_of(value))
            elif self._is_setting(variable):
                if footprints.can_change(value) and not self._find_current(value):
                    self._send_original(variable, value, variable.place, has_parts=False)
                self._send(variable)

    def _is_setting(self, variable: Variable) -> bool:
        scope, name, value = variable.scope, variable.name, variable.value
        if value is ABSENT or scope.origin == scopes.PLATFORM or places.is_pythons(name):
            return False
        if name.startswith("_") and _OF_THE_PROCESS.search(name):
            return False
        is_wanted = scope.origin == scopes.PACKAGE or originals.is_data(value)
        file = str(sys.modules[scope.place[0]].__file__)
        return is_wanted and name not in own_values.find_names(file)

    def find_mpi_object(self, value: Any) -> Any:
        """It looks past whatever cannot be pickled."""

        def pass_over(obj: Any) -> Reference | None:
            try:
                if not (
                    Packer.knows(type(obj))
                    or isinstance(obj, (list, tuple, dict, set, pickle.PickleBuffer))
                ):
                    obj.__reduce_ex__(5)
            except Exception:
                return obj, None, ()
            return None

        tried = Packer(self.catalogue, VARIABLE, pass_over)
        with contextlib.suppress(Exception):
            tried.seal(value)
        return tried.mpi_object

    def explain(self, error: Exception, values: dict[str, Any]) -> Exception:
        """Return the error of values that cannot be pickled, with its cause and a remedy."""

        def is_bad(part: Any) -> bool:
            with contextlib.suppress(Exception):
                return not self.pack(part, FUNCTION, {})
            return True

        bad = (name_culprit(it, where, is_bad) for where, it in values.items() if is_bad(it))
        cause = next(bad, "")
        remedy = "make that inside the function, in an initializer, or as a module is imported"
        kind = TypeError if isinstance(error, (TypeError, UsageError)) else pickle.PicklingError
        return kind(f"{error}. The cause is {cause}: {remedy}" if cause else str(error))
