"""The user's own modules: what each held after its import, and which ones a function can reach.

Only a record from the time of the import tells a value that the script has set from one that each
process makes for itself, such as a pid. So ``import dpm`` starts to watch imports.
"""

import ast
import collections
import contextlib
import dis
import itertools
import marshal
import os
import pathlib
import pickle
import subprocess
import sys
import threading
from collections.abc import Hashable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from dpm._base.user_files import file_of, is_users, is_users_file
from dpm._files import script
from dpm._run import module_changes, module_sources
from dpm._run.module_changes import MISSING, Change, Path
from dpm._run.module_reloads import Version

SCRIPT, RUN, INITIALIZER = "the script", "an earlier run", "an initializer"


def imported_by(code: CodeType) -> Iterator[str]:
    """Each part of each name that the code may import."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("IMPORT_NAME", "IMPORT_FROM"):
                yield from instruction.argval.split(".")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from imported_by(constant)
        elif isinstance(constant, str) and {"import_module", "__import__"} & set(code.co_names):
            yield from constant.split(".")


def _run_at_import(source: ast.Module) -> list[ast.AST]:
    """The nodes of the top level, and of each function or class that those name."""
    bodies, pending, nodes = {}, list[ast.AST](), []
    for statement in source.body:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            bodies[statement.name] = statement.body
            pending += statement.decorator_list
        else:
            pending.append(statement)
    while pending:
        for node in ast.walk(pending.pop()):
            nodes.append(node)
            pending += bodies.pop(node.id, []) if isinstance(node, ast.Name) else []
    return nodes


def _literals(source: ast.Module) -> Iterator[tuple[str, Any]]:
    """The values that an import certainly gave to names, for a module imported before dpm."""
    names = [node for node in _run_at_import(source) if isinstance(node, ast.Name)]
    uses = collections.Counter(name.id for name in names)
    stores = collections.Counter(name.id for name in names if type(name.ctx) is not ast.Load)
    for statement in source.body:
        match statement:
            case ast.Assign([ast.Name(name)], rhs) | ast.AnnAssign(ast.Name(name), _, rhs) if rhs:
                with contextlib.suppress(ValueError, TypeError):
                    value = ast.literal_eval(rhs)
                    counts = stores if isinstance(value, Hashable) else uses
                    if counts[name] == 1 and not name.startswith("__"):
                        yield name, value


def _modified_ns(module: ModuleType) -> int:
    try:
        return os.stat(file_of(module)).st_mtime_ns
    except OSError:
        return 0


def _source_on_disk(module: ModuleType) -> bytes | None:
    path = str(file_of(module))
    with contextlib.suppress(OSError):
        return pathlib.Path(path).read_bytes() if path.endswith(".py") else None
    return None


def _patchable_parts(module: ModuleType) -> list[Any]:
    """IPython's %autoreload may replace functions' code and constants, and not run the module."""
    values = list(vars(module).values())
    constants = [*map(id, values)] if "IPython.extensions.autoreload" in sys.modules else []
    values += [part for it in values if issubclass(type(it), type) for part in vars(it).values()]
    codes = (it.__code__ for it in values if type(it) is FunctionType)
    return [*(it for it in codes if it.co_filename in (file_of(module), "<string>")), *constants]


_version_numbers = itertools.count()


_COMPILE = """
import ast, marshal, pickle, sys
tree = ast.parse(sys.stdin.buffer.read())
pickle.dump((tree, marshal.dumps(compile(tree, sys.argv[1], "exec"))), sys.stdout.buffer)
"""


def _read_again(
    loader: SourceFileLoader, needs_tree: bool
) -> tuple[ast.Module | None, CodeType | None]:
    """Return the syntax tree, if that is needed, and the code of a module that was imported."""
    try:
        tree = ast.parse(loader.get_data(loader.path), loader.path) if needs_tree else None
        return tree, compile(tree, loader.path, "exec") if tree else loader.get_code(loader.name)
    except SyntaxError:
        # The program's filters can make an error of a compiler's warning, and they are not ours
        # to change. Another interpreter has filters of its own.
        command = [sys.executable, "-I", "-S", "-c", _COMPILE, loader.path]
        source = loader.get_data(loader.path)
        done = subprocess.run(command, input=source, capture_output=True, check=True)
        tree, marshalled = pickle.loads(done.stdout)
        return tree if needs_tree else None, marshal.loads(marshalled)


class Found(NamedTuple):
    change: Change
    after: int  # it was made when that many of the user's modules had been imported
    maker: str  # SCRIPT, RUN, INITIALIZER, or the module whose import made it


class Watched:
    def __init__(self, module: ModuleType, saw_import: bool) -> None:
        self.module, self._saw_import = module, saw_import
        self.baseline = module_changes.Baseline(module, is_users)
        self._noted: dict[Path, tuple[int, Found]] = {}  # the value's id, so as not to keep it
        self._imports: set[str] | None = None
        imported = module_sources.loaded.get(file_of(module)) if saw_import else None
        self._begin_version(imported or _source_on_disk(module))

    def _begin_version(self, source: bytes | None) -> None:
        module = self.module
        self._version = Version(
            next(_version_numbers), _modified_ns(module), file_of(module), source
        )
        self._patchable = _patchable_parts(module)

    def version(self) -> tuple[Version, bool]:
        """Return the version, and whether the file has been edited since."""
        if _modified_ns(self.module) in (0, self._version.modified_ns):
            return self._version, False
        source = _source_on_disk(self.module)
        if _patchable_parts(self.module) != self._patchable:
            self._begin_version(source)
        return self._version, source is None or source != self._version.source

    def imports(self) -> set[str]:
        """What the module imports. Its source is read only once a function can reach it."""
        if self._imports is None:
            self._imports, path = set(), str(file_of(self.module))
            loader = SourceFileLoader(self.module.__name__, path)
            with contextlib.suppress(Exception):  # it may have no source
                source, code = _read_again(loader, needs_tree=not self._saw_import)
                self._imports.update(imported_by(code) if code else ())
                for name, value in _literals(source) if source else ():
                    self.baseline.assume(name, value)
        return self._imports

    def note(self, sums: dict[int, int | None] | None, maker: str) -> list[Found]:
        """Return the present changes, and remember when each was first seen."""
        found = []
        for change in self.baseline.changes(sums):
            path, _, value = change
            is_module = type(value) is ModuleType
            if is_module and value.__name__ == module_changes.spell(self.module.__name__, path):
                continue  # importing a submodule sets it in its package
            if path not in self._noted or self._noted[path][0] != id(value):
                bare = Found(change._replace(value=None), len(_watched), maker)
                self._noted[path] = id(value), bare
            found.append(self._noted[path][1]._replace(change=change))
        return found

    def changes(self, sums: dict[int, int | None]) -> list[Found]:
        """Include those that were undone since, which a cluster's members may still have."""
        found, undone = self.note(sums, SCRIPT), []
        paths = {each.change.path for each in found}
        for path, (_, (old, after, _)) in self._noted.items():
            is_covered = any(path[:length] in paths for length in range(1, len(path) + 1))
            if not is_covered and module_changes.find(self.module, path[:-1]) is not MISSING:
                value = module_changes.find(self.module, path)
                action = "refill" if old.action == "refill" else "set"
                change = Change(path, "delete") if value is MISSING else Change(path, action, value)
                undone.append(Found(change, after, RUN))
        return undone + found


_watched: dict[str, Watched] = {}  # in the order in which their imports ended
_looked_at: dict[str, Any] = {}  # a copy of sys.modules
_importing = threading.local()


def _watch(name: str, module: ModuleType, saw_import: bool) -> None:
    _watched.pop(name, None)
    # Recording calls the user's code, as in __reduce__, and must not make an import fail.
    with contextlib.suppress(Exception):
        _watched[name] = Watched(module, saw_import)


def _watch_the_rest() -> None:
    """Take up modules that were imported before dpm, or by another loader such as pytest's."""
    if _looked_at == sys.modules:
        return
    modules = sys.modules.copy()
    for name, module in modules.items():
        if module is _looked_at.get(name) or module is modules["__main__"]:
            continue
        is_watched = name in _watched and _watched[name].module is module
        if not is_watched and type(module) is ModuleType and is_users_file(file_of(module)):
            _watch(name, module, False)
    _looked_at.clear()
    _looked_at.update(modules)


def note_changes(maker: str) -> None:
    """Date the changes since the last call, and say who has made them."""
    for watched in list(_watched.values()):
        with contextlib.suppress(Exception):
            watched.note(None, maker)


class _WatchingLoader(module_sources.Loader):
    def exec_module(self, module: ModuleType) -> None:
        __tracebackhide__ = True
        is_outermost = not getattr(_importing, "is_active", False)
        if is_outermost:
            note_changes(SCRIPT)
        _importing.is_active = True
        try:
            super().exec_module(module)
        finally:
            _importing.is_active = not is_outermost
        _watch(self.name, module, True)
        if is_outermost:
            note_changes(self.name)


class _Finder:
    loader: type[module_sources.Loader] = _WatchingLoader

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        others = [f for f in sys.meta_path if hasattr(f, "find_spec")]
        for finder in others[others.index(cls) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if type(spec.loader) is SourceFileLoader and is_users_file(spec.origin):
                    spec.loader = cls.loader(name, spec.loader.path)
                return spec
        return None


def start_watching() -> None:
    _watch_the_rest()
    sys.meta_path.insert(0, _Finder)


def stop_watching() -> None:
    """For a process that only receives values."""
    _Finder.loader = module_sources.Loader
    script.stop_listening()


def has_modules() -> bool:
    _watch_the_rest()
    return bool(_watched)


def reached(imports: set[str]) -> dict[str, tuple[int, Watched]]:
    """The modules that code with those imports can lead to, each with its place in the order."""
    _watch_the_rest()
    imports, found = set(imports), dict[str, tuple[int, Watched]]()
    while more := {
        name: (index, watched)
        for index, (name, watched) in enumerate(list(_watched.items()))
        if name not in found
        and imports.issuperset(name.split("."))
        and sys.modules.get(name) is watched.module
    }:
        found |= more
        imports.update(*(watched.imports() for _, watched in more.values()))
    return dict(sorted(found.items(), key=lambda item: item[1][0]))
