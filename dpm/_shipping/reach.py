"""Following some code to every variable that it can use."""

from __future__ import annotations

import abc
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from dpm._base.errors import UsageError
from dpm._fingerprint.nodes import ABSENT
from dpm._fingerprint.sources import Names
from dpm._shipping import modules, places, scopes
from dpm._shipping.definitions import Action, Entry
from dpm._shipping.places import Place
from dpm._shipping.scopes import Need, Scope
from dpm._shipping.variables import Variable, Variables
from dpm._shipping.watch import Watch

# How sure it is that the code uses a variable: it names it, or it has the module that holds it.
NAMED, POSSIBLE = True, False
Row = tuple[Place, tuple[Entry, ...], bool]

_BY_TEXT = frozenset({"globals", "eval", "exec"})
_OF_PYTHON = {"__slots__", "__dict__", "__weakref__", "__annotate_func__", "__slotnames__"}
_OF_PYTHON |= {scopes.SUBCLASSES, "_abc_impl"}
_OF_IPYTHON = frozenset({"In", "Out", "exit", "quit", "get_ipython", "open"})


class Reach:
    def __init__(self, variables: Variables, needs: list[Need]) -> None:
        self._variables, self._catalogue = variables, variables.catalogue
        self.found: dict[Variable, bool] = {}  # each after what it needs
        self.modules: set[str] = set()
        self.wholes: set[Place] = set()  # the modules and classes of which it has all variables
        self.files: set[str] = set()
        self.unimported: dict[str, modules.Version] = {}
        self.watch = Watch()
        self._codes: dict[Names, bool] = {}
        self._classes: dict[Scope, bool] = {}
        self._edges: dict[Need, list[Need]] = {}
        self._later: list[Need] = []
        self._is_named = NAMED
        self._follow(needs)
        self._is_named = POSSIBLE
        while self._later:
            self._follow([self._later.pop(0)])
        self.sent = list(self.found)

    def _follow(self, needs: list[Need]) -> None:
        walks: list[tuple[list[Need], Iterator[Need]]] = [([], iter(needs))]
        while walks:
            if (need := next(walks[-1][1], None)) is None:
                walks.pop()
                if not walks and (more := self._list_relatives()):
                    walks.append(([], iter(more)))
                continue
            walks[-1][0].append(need)
            if need not in self._edges:
                walks.append((self._edges.setdefault(need, []), self._expand(*need)))

    def _list_relatives(self) -> list[Need]:
        """A class's subclasses count only for code that asks for them."""
        if not any("__subclasses__" in it.attributes for it in self._codes):
            return []
        needs = [(self._catalogue.relatives_of(it), (scopes.SUBCLASSES,)) for it in self._classes]
        return [it for it in needs if it not in self._edges]

    def _expand(self, scope: Scope | None, detail: Any) -> Iterator[Need]:
        if scope is None and detail[0] == scopes.PERHAPS:
            self._later.append(detail[1])
        elif scope is None:
            yield from (self._import if detail[0] == scopes.LATE else self._note_code)(*detail)
        elif detail[1:]:
            yield from self._expand_chain(scope, detail)
        elif detail:
            yield from self._expand_variable(scope, detail[0])
        elif scope.holder and scope.origin <= scopes.PACKAGE:
            yield from self._expand_class(scope)
        elif not scope.holder and scope.origin <= scopes.USERS:
            yield from self._expand_module(scope)

    def _expand_chain(self, scope: Scope, chain: tuple[str, ...]) -> Iterator[Need]:
        value = scope.variables.get(chain[0])
        is_module = scopes.is_module(value) and not chain[1].startswith("__")
        yield scope, (chain[0],) if not is_module else (f".{chain[0]}",)
        if is_module:
            yield self._catalogue.scope_of(value), chain[1:]  # type: ignore[arg-type]

    def _expand_variable(self, scope: Scope, name: str) -> Iterator[Need]:
        """With a dot before its name, it is a module of which only attributes are taken."""
        variable = self._variables.look(scope, name.removeprefix("."))
        if scope.origin == scopes.USERS:
            self.modules.add(scope.place[0])
        yield from variable.needs
        if scopes.is_module(variable.value) and name[0] != ".":
            yield self._catalogue.scope_of(variable.value), ()
        elif variable.value is ABSENT and "__getattr__" in scope.variables and not scope.origin > 1:
            yield scope, ("__getattr__",)
        if variable not in self.found:
            self.found[variable] = self._is_named
            if variable.watch:
                self.watch.include(variable.watch)

    def _list_names(self, scope: Scope) -> list[str]:
        self.watch.include(Watch(bindings=[(scope.variables, None)]))
        self.wholes.add(scope.place)
        known = modules.imported.get(scope.place[0])
        imported = (it[-1] for it in known.baseline if it[:-1] == scope.place) if known else ()
        return list({**scope.variables, **scope.sent_names, **dict.fromkeys(imported)})

    def _expand_class(self, scope: Scope) -> Iterator[Need]:
        yield from scope.needs
        if scope.origin <= scopes.USERS:
            self._classes[scope] = True
        if isinstance(scope.holder, abc.ABCMeta) and scope.origin == scopes.SCRIPT:
            yield self._catalogue.relatives_of(scope), (scopes.REGISTERED,)
        yield from ((scope, (it,)) for it in self._list_names(scope) if it not in _OF_PYTHON)

    def _expand_module(self, scope: Scope) -> Iterator[Need]:
        is_script = scope.name == "__main__"
        names = [it for it in self._list_names(scope) if not places.is_pythons(it)]
        names = [it for it in names if not (is_script and (it[0] == "_" or it in _OF_IPYTHON))]
        self._later += [(scope, (name,)) for name in names]
        yield from ()

    def _note_code(self, scope: Scope, names: Names, file: str) -> Iterator[Need]:
        self._codes.setdefault(names, self._is_named)
        self.files.add(file)
        self._later += [(scope, (name,)) for name in sorted(names.assigned)]
        if any(chain[0] in _BY_TEXT and chain[0] not in scope.variables for chain in names.chains):
            yield scope, ()
        by_name = {"import_module", "__import__"} & names.attributes or (
            "sys",
            "modules",
        ) in names.chains
        if by_name and scope.origin <= scopes.USERS:
            self._later += [(None, (scopes.LATE, it, names)) for it in modules.imported]
            self._later += [(scope, ())] * (("sys", "modules") in names.chains)
        quoted = (it for text in sorted(names.texts) for it in re.findall(r"@(\w+)", text))
        self._later += [(scope, (it,)) for it in quoted if it in scope.variables]  # for pandas

    def _import(self, _: str, name: str, names: Names) -> Iterator[Need]:
        """The receiver gets that module's variables once it has imported it itself."""
        self.watch.include(Watch(bindings=[(sys.modules, name)]))
        if scopes.is_module(module := sys.modules.get(name)):
            scope = self._catalogue.scope_of(module)  # type: ignore[arg-type]
            taken = sorted(names.attributes & scope.variables.keys())
            is_users = scope.origin <= scopes.USERS
            self._later += [(scope, ())] if is_users else [(scope, (it,)) for it in taken]
        elif name not in self.unimported and (found := scopes.read_unimported(name)):
            self.unimported[name] = modules.Version(-1, *found[:2])
            self._later += [(None, (scopes.LATE, it, names)) for it in found[2]]
        yield from ()

    # ---- What the receiver is told ----

    @functools.cached_property
    def _named(self) -> set[str]:
        return set[str]().union(
            *(it.attributes for it, is_named in self._codes.items() if is_named)
        )

    @functools.cached_property
    def _made_on_demand(self) -> set[str]:
        """The names to which the code itself gives a value if they have none."""
        found = set[str]()
        for names, is_named in self._codes.items():
            loaded = {chain[0] for chain in names.chains}
            found |= names.assigned | names.set_elsewhere if is_named else names.assigned & loaded
        return found

    def _describe(self, variable: Variable) -> str:
        scope, name = variable.scope, variable.name
        if scope.holder:
            return f"the attribute {scope.holder.__name__}.{name}"
        is_bare = not scope.origin or any(name in it.globals for it in self._codes)
        name = name if is_bare else f"{scope.name}.{name}"
        users = (it.name for it in self._codes if variable.name in it.attributes)
        return f"the global variable {name!r} that {next(users, 'the function')}() uses"

    @functools.cached_property
    def mpi_holders(self) -> list[tuple[str, Any]]:
        """A library's own default, such as ``comm = MPI.COMM_WORLD``, is not the user's to mend."""
        named = (it for it, is_named in self.found.items() if is_named)
        users = (it for it in named if it.scope.origin <= scopes.USERS)
        holders = (it for it in users if it.mpi_object or it.failures)
        return [(self._describe(it), it.value) for it in holders]

    def _refusals(self, variable: Variable) -> Iterator[Entry]:
        for place, value, error in variable.failures:
            if type(place[0]) is int:
                refusal = self._variables.explain(error, {self._describe(variable): value})
                yield Action.REFUSE, place, refusal
                continue
            known = modules.imported.get(place[0])
            was_unset = not known or known.baseline.get(place) is None
            if not (was_unset and (type(place[-1]) is tuple or place[-1] in self._made_on_demand)):
                text = (
                    f"the value that was set in {places.spell(place[0], place[1:])} cannot be sent "
                    f"to another process: {error}. Set it inside the function, in an initializer, "
                    "or as the module is imported"
                )
                yield Action.REFUSE, place, UsageError(text)

    def list_refusals(self, is_whole: bool = True) -> list[Exception]:
        """Return the error of each variable that the code names, and that cannot be sent."""
        named = (
            it for _, entries, is_named in self.list_rows(is_whole) if is_named for it in entries
        )
        return [payload for action, _, payload in named if action is Action.REFUSE]

    def list_rows(self, is_whole: bool) -> list[Row]:
        """Code comes first, since unpickling an instance may call its methods."""
        rows = []
        for variable in sorted(self.found, key=lambda it: it.has_instances):
            is_named, origin = self.found[variable], variable.scope.origin
            entries = (*variable.entries, *self._refusals(variable))
            if origin > scopes.USERS and variable.name[0] == "_":
                entries = () if variable.name in self._made_on_demand else entries
            if origin > scopes.USERS and not is_named:
                entries = tuple(it for it in entries if it[0] is not Action.IMPORT)
            is_named |= bool(variable.failures) and variable.name in self._named
            if entries and (is_whole or not origin):
                rows.append((variable.place, entries, is_named))
        return rows

    def list_needs_of_modules(self) -> list[Need]:
        """Return those that lead to all that it has found outside the script."""
        late = (it for it in self._edges if it[0] is None and it[1][0] == scopes.LATE)
        return [
            *late,
            *(
                it
                for it in self._edges
                if it[0] and it[0].origin and it[0].origin < scopes.PLATFORM
            ),
        ]

    def list_caches(self) -> dict[int, int]:
        """Return for each definition with a cache a number that changes with what it depends on."""
        found: dict[int, int] = {}
        by_need: dict[Need, Variable] = {(it.scope, (it.name,)): it for it in self.found}
        for start, variable in by_need.items():
            needs: list[Need] = [start] if variable.caches else []
            seen = set(needs)
            for need in needs:
                needs += (fresh := set(self._edges.get(need, ())) - seen)
                seen |= fresh
            entries = frozenset(
                it for need in seen & by_need.keys() for it in by_need[need].entries
            )
            found |= {it.number: hash(entries) for it in variable.caches}
        return found
