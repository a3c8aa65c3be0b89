"""Modules and classes as holders of variables, and which variables some code needs."""

from __future__ import annotations

import abc
import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import resolve_name
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle
from dpm._base import payloads, user_files
from dpm._fingerprint import sources
from dpm._fingerprint.graph import is_service
from dpm._shipping.places import Place

if TYPE_CHECKING:
    from dpm._shipping.definitions import Definition

# Whose values a scope holds. A receiver makes the script's from nothing, and imports the others.
SCRIPT, USERS, PACKAGE, LARGE_PACKAGE, PLATFORM = range(5)
SUBCLASSES, REGISTERED = "__subclasses__", "_abc_registry"
_MOST_MODULES = 30  # of an installed package whose code is followed
_PLATFORM = {*sys.stdlib_module_names, "dpm", "numpy", "mpi4py", "cloudpickle"}
homes: set[str] = set()  # the modules of the functions that were given to dpm


class Scope:
    def __init__(self, holder: Any, variables: Mapping[str, Any], origin: int, name: str) -> None:
        self.holder, self.variables, self.origin, self.name = holder, variables, origin, name
        self.place: Place = (name,)
        self.definition: Definition | None = None  # which makes a script's
        self.needs: list[Need] = []  # of a class, such as its bases
        self.relatives: Scope | None = None
        self.sent_names: dict[str, None] = {}
        self.codes: dict[tuple[CodeType, str], Definition] = {}
        self.needs_of_code: dict[tuple[CodeType, str], list[Need]] = {}


class Relatives(dict[str, list[type]]):
    """A class's subclasses, and those that are registered with it. Each look is a new one."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def get(self, name: str, default: Any = None) -> Any:
        if name == SUBCLASSES:
            return type.__subclasses__(self._kind)
        return [it() for it in abc._get_dump(self._kind)[0]]  # type: ignore[attr-defined]


# A variable with the attributes that are taken of it; with none, the whole scope. Or, without a
# scope, a fact about some code: its scope, Names and file; or LATE, a module's name and Names.
Need = tuple[Scope | None, Any]
# Or PERHAPS, and a need that counts only once the receiver has imported its module.
LATE, PERHAPS = "late", "perhaps"


def origin_of(module: Any) -> int:
    name = getattr(module, "__name__", "")
    top = name.partition(".")[0]
    if name == "__main__" or sys.modules.get(name) is not module:
        return SCRIPT
    if any(f"{name}.".startswith(f"{it}.") for it in cloudpickle.list_registry_pickle_by_value()):
        return SCRIPT
    file = user_files.file_of(module) or next(iter(vars(module).get("__path__", ())), "") + "/"
    if file == "/":  # built in, or put there by another module's import
        is_home = name in homes and top not in _PLATFORM
        return SCRIPT if is_home and not payloads.is_importable(name) else PLATFORM
    if user_files.is_users_file(file) and not payloads.is_importable(name):
        return SCRIPT
    if sources.is_users_file(file) and file.endswith((".py", "/")):
        return USERS
    if top in _PLATFORM or is_service(type("", (), {"__module__": top})):
        return PLATFORM
    return LARGE_PACKAGE if _count_modules(top) > _MOST_MODULES else PACKAGE


@functools.cache
def _count_modules(top: str) -> int:
    return sum(name.startswith(f"{top}.") for name in list(sys.modules))


def _with_parents(name: str) -> Iterator[str]:
    return (name.rsplit(".", cut)[0] for cut in range(name.count("."), -1, -1))


def list_imports(code: CodeType, package: Any) -> list[str]:
    """Return the names of the modules that the code may import as it runs."""
    names, found = sources.names_in(code), list[str]()
    for level, name, members in names.import_statements:
        with contextlib.suppress(ImportError, ValueError):
            whole = resolve_name("." * level + name, package)
            found += [*_with_parents(whole), *(f"{whole}.{it}" for it in members)]
    if not names.attributes.isdisjoint(("import_module", "__import__")):
        found += (it for text in names.texts if " " not in text for it in _with_parents(text))
    return found


def read_unimported(name: str) -> tuple[str, bytes, list[str]] | None:
    """Return the file, the source and the imports of a module of the user's, without running it."""
    places, spec = None, None
    for part in name.split("."):
        if not part or (spec := PathFinder.find_spec(part, places)) is None:
            return None
        places = list(spec.submodule_search_locations or ())
    loader = spec and spec.loader
    if type(loader) is not SourceFileLoader or not user_files.is_users_file(loader.path):
        return None
    source, package = loader.get_data(loader.path), name if places else name.rpartition(".")[0]
    try:
        code = compile(source, loader.path, "exec")
    except (SyntaxError, ValueError):  # its import will say so
        return None
    return loader.path, source, list_imports(code, package)


def is_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType)
