"""Packing a value together with the state of its process that the value can reach."""

from __future__ import annotations

import linecache
import os
import pickle
import sys
import threading
from collections.abc import Iterable
from pathlib import PurePath
from types import FunctionType
from typing import Any, NamedTuple

from dpm._base.errors import UsageError
from dpm._base.warning import warn
from dpm._fingerprint.nodes import ABSENT
from dpm._shipping import (
    definitions,
    interpreter_settings,
    modules,
    originals,
    own_values,
    places,
    registrations,
    scopes,
    users_settings,
)
from dpm._shipping.catalogue import Catalogue
from dpm._shipping.culprits import name_culprit
from dpm._shipping.definitions import (
    FUNCTION,
    VARIABLE,
    Action,
    Call,
    Definition,
    Known,
)
from dpm._shipping.interpreter_settings import Setting
from dpm._shipping.packer import Packer
from dpm._shipping.reach import Reach
from dpm._shipping.scopes import Need
from dpm._shipping.variables import Variables
from dpm._shipping.watch import Watch

_SOURCE = "the source of "
_MOST_STATES, _LARGEST_PRESET = 256, 1 << 16


class State(NamedTuple):
    """The variables and settings that some code needs, as they were at one moment."""

    definition: Definition
    reach: Reach
    watch: Watch
    roots: Known  # the values of those variables, which an argument may be too
    generators: list[tuple[int, list[Any]]]  # by the definition that holds them
    key: tuple[Any, ...]


class Shipment(NamedTuple):
    definition: Definition
    packed: Packer
    state: State


def _list_presets() -> dict[str, list[tuple[places.Place, Any]]]:
    """Return the plain values that have replaced those of the user's imports."""
    found: dict[str, list[tuple[places.Place, Any]]] = {}
    for name, it in list(modules.imported.items()):
        for place in it.baseline:
            value = places.get(it.module, *place[1:])
            if value is ABSENT or own_values.is_as_imported(place, value):
                continue
            is_small = sys.getsizeof(value) < _LARGEST_PRESET
            if is_small and (originals.is_data(value) or isinstance(value, PurePath)):
                found.setdefault(name, []).append((place, value))
    return found


class Sender:
    """Hold ``lock`` to use one that several threads share."""

    def __init__(
        self, *, is_for_tasks: bool = False, is_lasting: bool = True, has_initializer: bool
    ) -> None:
        self._seeds = own_values.OF_THE_ENVIRONMENT if has_initializer else frozenset()
        self._seeds |= own_values.OF_A_LAUNCH if is_lasting else frozenset()
        self._seeds |= frozenset() if is_for_tasks else own_values.OF_A_MEMBER
        self.lock = threading.RLock()
        self.catalogue = Catalogue(Packer, is_for_tasks, is_lasting)
        self.variables = Variables(self.catalogue)
        self.versions: dict[str, modules.Version] = {}
        self._states: dict[Any, State] = {}
        self._retirements, self.reloads = -1, 0
        self._environment = dict(os.environ)
        self._settings: dict[
            str, tuple[bytes, Definition, list[Need], tuple[str | None, bool]]
        ] = {}
        self._settings_watch: Watch | None = None
        self._reached_modules: set[str] = set()
        self._warned: set[str] = set()

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warn(text)

    def _set(self, setting: Setting) -> None:
        what, fn, args, module, is_needed = setting
        role = FUNCTION if fn is registrations.repeat else VARIABLE  # so not a function's copy
        try:
            packed, sealed = self.variables.pack(Call(fn, *args), role, {})
        except Exception as error:
            remedy = "Set it inside the function, or in an initializer"
            problem = f"{what} cannot be sent to new processes: {error}. {remedy}"
            if not is_needed:
                return self.warn_once(problem)
            raise pickle.PicklingError(problem) from None
        if self._settings.get(what, (None,))[0] != sealed:
            definition = self.catalogue.define(sealed, packed.uses)
            users = (it for it in packed.needs if not it[0] or it[0].origin <= scopes.USERS)
            needs = [it if is_needed else (None, (scopes.PERHAPS, it)) for it in users]
            self._settings[what] = sealed, definition, needs, (module, is_needed)
            self._states.clear()

    def _refresh(self) -> None:
        if self._settings_watch and not self._settings_watch.has_changed():
            return
        modules.note_the_rest()
        self.catalogue.forget_names()
        for it in list(modules.imported.values()) if modules.AUTORELOAD in sys.modules else ():
            it.is_edited()
        present = {name: it.version for name, it in modules.imported.items()}
        if not present.items() <= self.versions.items() or not self._settings:
            if any(0 <= self.versions.get(k, it).number != it.number for k, it in present.items()):
                self.reloads += 1
                self.variables.forget_all()
            self.variables.own_names = own_values.find_all_names(self._seeds)
            self._add_versions(present)
        keys = users_settings.list_keys()
        for setting in interpreter_settings.list_all(self._environment, keys):
            self._set(setting)
        self._settings_watch = interpreter_settings.watch(keys)

    def _add_versions(self, versions: dict[str, modules.Version]) -> None:
        self.versions = self.versions | versions
        self._set(Setting(interpreter_settings.SOURCES, modules.bring_up_to, (self.versions,)))

    def list_edits(self, reach: Reach) -> list[str]:
        """Return a warning for each module that is older than its file."""
        return [
            f"{modules.imported[name].file} has been edited since it was imported, so all "
            f"processes run its old code. importlib.reload({name}) gives the new code to a "
            "cluster or an executor"
            for name in sorted(reach.modules & modules.imported.keys())
            if modules.imported[name].is_edited()
        ]

    def state_for(self, needs: Iterable[Need], is_whole: bool = True) -> State:
        """Unless ``is_whole``, it holds only the script's variables."""
        self._refresh()
        return self._find_state(needs, is_whole)

    def _find_state(self, needs: Iterable[Need], is_whole: bool) -> State:
        if self._retirements != self.variables.retirements or len(self._states) > _MOST_STATES:
            self._states.clear()
        state = self._states.get(key := (*needs, is_whole))
        if state is None or state.watch.has_changed():
            state = self._make_state(key)
            if self._retirements != self.variables.retirements:
                self._states.clear()
            self._states[key], self._retirements = state, self.variables.retirements
        return state

    def is_current(self, state: State) -> bool:
        self._refresh()
        is_kept = (
            self._retirements == self.variables.retirements and self._states.get(state.key) is state
        )
        return is_kept and not state.watch.has_changed()

    def _make_state(self, key: tuple[Any, ...]) -> State:
        *needs, is_whole = key
        own = [need for _, _, its, _ in self._settings.values() for need in its] if is_whole else []
        reach = Reach(self.variables, needs + own)
        if unimported := reach.unimported.keys() - self.versions.keys():
            self._add_versions({it: reach.unimported[it] for it in unimported})
        if not reach.modules <= self._reached_modules or reach.unimported:
            self._reached_modules |= reach.modules
            presets = pickle.dumps(_list_presets()), modules.list_open_files()
            self._set(
                Setting(interpreter_settings.PRESETS, interpreter_settings.set_presets, presets)
            )
        for name in reach.files:
            known: Any = linecache.cache.get(name, ())
            if len(known) == 4 and known[1] is None:  # as of a notebook's cell
                self._set(
                    Setting(_SOURCE + name, interpreter_settings.remember_source, (name, known[2]))
                )
        rows = reach.list_rows(is_whole)
        for place, entries, is_named in rows:
            for action, _, error in entries if type(place[0]) is str and not is_named else ():
                if action is Action.REFUSE:
                    self.warn_once(f"{error}. Using it there will raise")
        uses = [it for variable in reach.sent for it in variable.definitions]
        early, late = list[Any](), list[Any]()
        for what, (_, definition, _, terms) in self._settings.items():
            is_source = what.removeprefix(_SOURCE) in reach.files
            if is_source or (is_whole and not what.startswith(_SOURCE)):
                (early if what in interpreter_settings.EARLY else late).append(
                    (what, definition.number, *terms)
                )
                uses.append(definition)
        early.sort(key=lambda it: interpreter_settings.EARLY.index(it[0]))
        pickled = pickle.dumps((early, rows, late, reach.list_caches(), reach.wholes), 5)
        definition = self.catalogue.define(definitions.seal(pickled, [], 0), uses)
        roots: Known = {}
        for it in reach.sent if self.catalogue.is_for_tasks else ():
            found = None if callable(it.value) else self.variables.known.get(id(it.value))
            roots |= it.identities | ({id(it.value): found} if found else {})
        streams = [(d.number, its) for it in reach.sent for d, its in it.generators]
        return State(definition, reach, reach.watch, roots, streams, key)

    def ship(
        self, values: dict[str, Any], needs: Iterable[Need] = (), is_whole: bool = True
    ) -> Shipment:
        """Pack a tuple of the values. The keys name them in the error, if one cannot be pickled."""
        value = tuple(values.values())
        scopes.homes.update(it.__module__ for it in value if isinstance(it, (type, FunctionType)))
        self._refresh()
        try:
            packed, sealed = self.variables.pack(value, FUNCTION, {})
        except Exception as error:
            self._refuse_mpi_objects(values.items())
            raise self.variables.explain(error, values) from None
        state = self._find_state([*needs, *packed.needs], is_whole)
        known = state.roots if self.catalogue.is_for_tasks else self.variables.known
        if not known.keys().isdisjoint(packed.held or packed.seen):
            packed, sealed = self.variables.pack(value, FUNCTION, known, packed)
            state = self._find_state([*needs, *packed.needs], is_whole)
        self._refuse_mpi_objects(values.items() if packed.mpi_object else ())
        self._refuse_mpi_objects(state.reach.mpi_holders)
        return Shipment(self.catalogue.define(sealed, packed.uses), packed, state)

    def _refuse_mpi_objects(self, suspects: Iterable[tuple[str, Any]]) -> None:
        find = self.variables.find_mpi_object
        for where, value in () if self.catalogue.is_for_tasks else suspects:
            if (found := find(value)) is not None:
                inner = name_culprit(value, where, lambda it: find(it) is not None)
                where = where if inner.startswith("the attribute") else inner
                raise UsageError(
                    f"{where} holds an MPI object ({type(found).__name__}), which would mean "
                    "something else in a new process. Use world.comm, or in helper code "
                    "dpm.current_world().comm; and take the rank and the size from the world "
                    "too. For launch processes alone, pass it as context="
                )
