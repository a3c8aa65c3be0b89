"""Making a process's variables and settings those of a sender's state."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from dpm._base import payloads
from dpm._base.errors import UsageError
from dpm._base.stderr import say
from dpm._files import audit
from dpm._fingerprint.nodes import ABSENT
from dpm._shipping import (
    caches,
    interpreter_settings,
    log_settings,
    modules,
    places,
    rebuilding,
)
from dpm._shipping.definitions import Action, Entry
from dpm._shipping.loader import Loader
from dpm._shipping.places import Place
from dpm._shipping.watch import Watch

_USES = """getattribute setattr call bool len iter getitem setitem contains enter str float index
eq lt gt add radd sub rsub mul rmul truediv rtruediv pow array"""


def _stand_in(error: Exception) -> Any:
    """Return what raises at any use, for a value that the code may never use."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise type(error)(*error.args)

    return type("NotSent", (), {f"__{name}__": refuse for name in _USES.split()})()


def _spare_senders_files(act: audit.Act) -> None:
    if act.verb is audit.Verb.EMPTY and act.path in modules.senders_files and not act.is_logging:
        raise UsageError(
            f"{act} as a new process imports that module, and the script is writing to it. Open "
            "the file in the script, or name it after os.getpid()"
        )


class Receiver(Loader):
    """With a ``parent``, it has a script of its own, and the parent's modules.

    If ``is_strict``, it raises at once for a module's value that the code names and cannot have.
    """

    def __init__(
        self, has_own_modules: bool, is_strict: bool = False, parent: Receiver | None = None
    ) -> None:
        super().__init__(has_own_modules, is_strict, parent)
        self.replaced: list[tuple[Any, Any]] | None = None  # each old value, with the new one
        self._late: list[tuple[str, int, str | None, bool]] = []  # the settings that follow imports
        self._initializers_modules: set[str] = set()
        self._state: tuple[int, ...] = ()
        self._rows: dict[Place, tuple[tuple[Entry, ...], bool]] = {}
        self._applied: dict[Any, Any] = {}
        self._added: set[Place] = set()  # which an import or an empty class does not have
        self._is_applying = False
        if not parent:
            rebuilding.receiver, modules.around_import = self, self._around_import
            modules.on_import, modules.on_awaited = self._apply_rows, self._set_precision

    def reload(self, numbers: set[int]) -> set[int]:
        numbers = super().reload(numbers)
        for place, entries in list(self._applied.items()):
            if type(place) is tuple and any(
                type(it[2]) is int and it[2] in numbers for it in entries
            ):
                del self._applied[place]
                self._state = ()
        return numbers

    # ---- Variables ----

    def _act(self, action: Action, place: Place, payload: Any) -> None:
        holder, step = places.get(self._holder(place[0]), *place[1:-1]), place[-1]
        old = new = places.get(holder, step)
        if action is Action.REFUSE:
            raise type(payload)(*payload.args)
        if action is Action.IMPORT:
            importlib.import_module(payload)
        elif action is Action.LOAD:
            self.load(payload)
        else:
            new = pickle.loads(payload) if action is Action.PUT else payload and self.load(payload)
            new = ABSENT if action is Action.DELETE else new
        if new is not old:
            rebuilding.assign(holder, step, new)
            is_variable = place in self._rows and (
                type(place[0]) is str or isinstance(holder, type)
            )
            self._added.update([place] * (old is ABSENT and is_variable))
            if self.replaced is not None:
                self.replaced.append((old, new))

    def _apply(self, place: Place, entries: tuple[Entry, ...], is_named: bool) -> None:
        is_scripts = type(place[0]) is int
        for entry in entries:
            if entry[0] is Action.AS_IMPORTED:
                if place not in self._applied and self.own.keeps(place):
                    break
                continue
            if entry[0] is Action.SET and entry[1] in self.own.altered:
                self.own.check(entry[1], self.load(entry[2]))
            try:
                if not self.own.covers(entry[1]):
                    self._act(*entry)
            except Exception as error:
                if is_named and (is_scripts or place[0] not in sys.modules):
                    raise
                if not (is_scripts or isinstance(error, UsageError)):
                    name = places.spell(entry[1][0], entry[1][1:])
                    error = UsageError(f"{name} cannot be unpickled in another process: {error!r}")
                if is_named and self._is_strict:
                    raise error from None
                with contextlib.suppress(Exception):
                    places.put(self.find(entry[1][:-1]), entry[1][-1], _stand_in(error))
                break
        self._applied[place] = entries

    def _apply_rows(self, module: str | None = None) -> None:
        """A variable may import a module, whose variables then follow, or which changes others."""
        was_applying, self._is_applying, count = self._is_applying, True, -1
        try:
            while count != (count := len(sys.modules)):
                for place, (entries, is_named) in self._rows.items():
                    is_due = is_named or type(place[0]) is int or place[0] in sys.modules
                    if (
                        is_due
                        and module in (None, place[0])
                        and self._applied.get(place) != entries
                    ):
                        self._apply(place, entries, is_named)
            self.own.put_back(
                lambda root: self._holder(root) if root in self.data or type(root) is str else None
            )
        finally:
            self._is_applying = was_applying

    def _list_applied(self) -> list[Place]:
        """Return the places of the user's modules that have been set."""
        return [it for it in self._applied if type(it) is tuple and it[0] in modules.imported]

    def _undo(self, changed: list[Place]) -> None:
        for place in changed:
            entries = self._applied.pop(place, ())
            self.reload(self.with_borrowed({it[2] for it in entries if it[0] is Action.SET}))

    def _unload_outdated(self) -> None:
        """Have a task import again what only tasks import, if it may have used other values."""
        due = (at for at, it in self._rows.items() if self._applied.get(at) != it[0])
        changed = {it[0] for it in due if it[0] in modules.imported}
        if used := modules.unload_own_users(changed, self._initializers_modules):
            self._undo([it for it in self._list_applied() if it[0] in used])

    @contextlib.contextmanager
    def _around_import(self, name: str | None = None) -> Iterator[None]:
        """The sender's values hold the effects of its own imports, so those here are undone."""
        watches, is_senders = {}, self._is_applying or modules.is_senders(name)
        for place in self._list_applied() if is_senders else ():
            holder = places.get(modules.imported[place[0]].module, *place[1:-1])
            if holder is not ABSENT and not callable(value := places.get(holder, place[-1])):
                watches[place] = Watch(value, [(vars(holder), place[-1])])
        for other in modules.presets.keys() & sys.modules.keys():
            modules.preset(other, lambda it: it[:2] in self._applied or self.own.covers(it))
        modules.around_import = contextlib.nullcontext
        try:
            with (
                audit.listening(_spare_senders_files)
                if modules.senders_files
                else contextlib.nullcontext()
            ):
                yield
        finally:
            modules.around_import = self._around_import
        self._undo([place for place, watch in watches.items() if watch.has_changed()])
        for what, *_ in self._late if is_senders else ():  # the import may have set it too
            if interpreter_settings.follows_imports(what):
                self._applied.pop(what, None)
        if not self._is_applying:
            self._apply_rows()
            self._set(self._late)

    # ---- States ----

    def _set(self, listed: list[tuple[str, int, str | None, bool]]) -> None:
        for what, number, module, is_needed in listed:
            is_due = module is None or module in sys.modules
            if is_due and self._applied.get(what) != number and what not in self.own.settings:
                self._applied[what] = number  # setting it may import, which comes back here
                try:
                    outcome = self.unseal(self._bytes(number))
                except Exception as error:
                    problem, outcome = f"{what} could not be set in a new process: {error!r}", None
                    if is_needed:
                        self._applied.pop(what, None)
                        raise UsageError(problem) from error
                    say(problem)
                self._applied[what] = None if outcome is log_settings.NOT_YET else number
                if what == interpreter_settings.SOURCES and outcome:  # the modules that ran again
                    self._applied = {k: v for k, v in self._applied.items() if k[0] not in outcome}

    def _set_precision(self, module: str | None = None) -> None:
        due = (it for it in self._late if module in (None, it[2]))
        self._set([it for it in due if interpreter_settings.is_of_precision(it[0])])

    def disturb(self, what: str) -> None:
        """Have that setting made again, since the code has changed it."""
        self._applied.pop(what, None)
        self._state = ()

    def adopt(self, *numbers: int) -> bool:
        """Where the states differ, the last counts. Returns whether there was anything to do."""
        if numbers == self._state:
            return False
        self._state, states = (), [self.load(it) for it in numbers]
        self._rows = {it[0]: it[1:] for _, rows, *_ in states for it in rows}
        self._late = states[-1][2]
        for _, _, module, _ in self._late:  # with its package, so as not to be set amid that
            modules.awaited |= {module, module.partition(".")[0]} if module else set()
        self._set(states[-1][0])
        self._set_precision()
        if self.has_own_modules:
            self._unload_outdated()
        modules.awaited |= {it[0] for it in self._rows if type(it[0]) is str}
        roots = {it[0]: None for it, (_, is_named) in self._rows.items() if is_named}
        if missing := [it for it in roots if type(it) is str and it not in sys.modules]:
            self._is_applying = True
            try:
                with self._around_import():
                    for name in missing:
                        importlib.import_module(name)
            finally:
                self._is_applying = False
        for place in self._added - self._rows.keys():  # by a later state than this one
            if any(place[:-1] in wholes for *_, wholes in states):
                self._added.remove(place)
                self._applied.pop(place, None)
                places.put(self.find(place[:-1]), place[-1], ABSENT)
        self._apply_rows()
        for _, _, late, marks, _ in states:
            self._set(late)
            for number, mark in marks.items():
                self._renew_caches(number, mark)
        self._state = numbers
        return True

    def _renew_caches(self, number: int, mark: int) -> None:
        if (loaded := self.loaded.get(number)) and loaded.cache_mark not in (None, mark):
            for it in [loaded.value, *loaded.list_objects().values()]:
                if type(it) is payloads.CACHED:
                    caches.reset(it)
                elif rebuilding.is_compiled_class(it):
                    self.reload({number})
                    self._apply_rows()
                elif not isinstance(it, type) and hasattr(type(it), "recompile"):
                    it.recompile()
        if number in self.loaded:
            self.loaded[number].cache_mark = mark

    def list_holders(self) -> dict[int, Any]:
        return {it: self.load(it) for it in self._holders if it in self.data}

    def initialise(self, fn: Callable[..., object], *args: Any) -> None:
        """Call an initializer. What it changes stays this process's own."""
        streams = [it for each in self.loaded.values() for it, _ in each.generators]
        self.own.record(self.list_holders(), streams, fn, args)
        self._initializers_modules = set(modules.imported)
