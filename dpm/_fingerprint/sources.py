"""The source of the user's code, as it was when this job loaded it.

``import dpm`` loads this, so it cannot import NumPy.
"""

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from dpm._base import user_files
from dpm._base.errors import PACKAGE_FOLDER

Definition = ast.FunctionDef | ast.Lambda | ast.Module

texts: dict[str, bytes | str] = {}  # by file name; the file itself may have been edited since
_script_names: list[str] = []
_homes: set[str] = set()  # installed packages that hold a function which was given to dpm


def remember_script() -> None:
    if sys.argv[:1] == ["-c"]:
        texts["<string>"] = sys.orig_argv[-len(sys.argv)]
    if isinstance(path := user_files.file_of(sys.modules["__main__"]), str):
        with contextlib.suppress(OSError):
            texts[path] = Path(path).read_bytes()
    _script_names.extend(texts)


def text_of(filename: str) -> bytes | str:
    return texts.get(filename) or "".join(linecache.getlines(filename))


def beyond_modules() -> dict[str, bytes | str]:
    """Return the texts that a new process would not find: the script's, and a notebook's cells."""
    known = [it for it in list(linecache.cache.values()) if len(it) == 4 and it[1] is None]
    found: dict[str, bytes | str] = {it[3]: "".join(it[2]) for it in known}
    return found | {name: texts[name] for name in _script_names if name in texts}


def adopt_home(fn: Any) -> None:
    """Count the package of that function as the user's, even if it is installed."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    top = str(getattr(fn, "__module__", "")).partition(".")[0]
    path = user_files.file_of(sys.modules.get(top))
    if isinstance(path, str) and top not in sys.stdlib_module_names and not is_users_file(path):
        home = path.removesuffix("__init__.py")
        _homes.update({home} - {PACKAGE_FOLDER + os.sep})
        is_users_file.cache_clear()


@functools.lru_cache(maxsize=4)
def _installed_beside(folders: tuple[str, ...]) -> tuple[str, ...]:
    """Return the packages that pip has put in the user's own folders, as by ``--target``."""
    found = set[str]()
    for folder in filter(user_files.is_users_file, (os.path.join(it, "") for it in folders)):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            tops = (line.partition(b"/") for line in record.read_bytes().splitlines())
            found.update(folder + os.fsdecode(top + slash) for top, slash, _ in tops if slash)
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    is_users = user_files.is_users_file(path) and not path.startswith("<frozen")
    is_users = is_users and not path.startswith(_installed_beside(tuple(sys.path)))
    return is_users or path.startswith(tuple(_homes))


def is_users_module(name: Any) -> bool:
    if name == "__main__" or name not in sys.modules:
        return True
    path = user_files.file_of(sys.modules[name])
    return isinstance(path, str) and path.endswith(".py") and is_users_file(path)


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))


class File:
    """A parsed source."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parents: dict[ast.AST, ast.AST] = {}
        self.functions: dict[tuple[str, int], list[ast.FunctionDef | ast.Lambda]] = {}
        for node in ast.walk(tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, (ast.FunctionDef, ast.Lambda)):
                key = getattr(node, "name", "<lambda>"), _first_line(node)
                self.functions.setdefault(key, []).append(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Give the nodes that hold it, from the inside out."""
        while node in self.parents:
            yield (node := self.parents[node])


@functools.lru_cache(maxsize=1024)
def parse(text: bytes | str) -> File | None:
    try:
        return File(ast.parse(text)) if text else None
    except (SyntaxError, ValueError, SyntaxWarning, DeprecationWarning):
        return None


def file_named(filename: str) -> File | None:
    return parse(text_of(filename))


def parameters(node: ast.FunctionDef | ast.Lambda) -> list[str]:
    return [it.arg for it in (*node.args.posonlyargs, *node.args.args)]


def _uses_names_of(node: ast.AST, code: CodeType) -> bool:
    written = {getattr(it, "id", None) or getattr(it, "attr", None) for it in ast.walk(node)}
    return written.issuperset((*code.co_names, *code.co_freevars))


def definitions(code: CodeType) -> list[Definition]:
    """Return where the code is written. Only lambdas on one line can leave several candidates."""
    if (file := file_named(code.co_filename)) is None:
        return []
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return [file.tree] if code.co_name == "<module>" else []
    found = file.functions.get((code.co_name, code.co_firstlineno), ())
    names = list(code.co_varnames[: code.co_argcount])
    fitting: list[Definition] = [it for it in found if parameters(it) == names]
    return [it for it in fitting if _uses_names_of(it, code)] if fitting[1:] else fitting


def _spell(node: Any) -> Any:
    """Give a syntax tree in a form that no version of Python adds to, without its docstrings."""
    if isinstance(node, list):
        return [spelled for it in node if (spelled := _spell(it)) is not None]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return None
    if isinstance(node, ast.JoinedStr):
        return ["f", *_spell([it for it in node.values if getattr(it, "value", None) != ""])]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, it) for name, it in ast.iter_fields(node) if name != "ctx")
    return type(node).__name__, [(name, _spell(it)) for name, it in fields if it not in (None, [])]


def _spell_bytecode(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    if not isinstance(value, CodeType):
        return value
    return value.co_code, value.co_names, [_spell_bytecode(it) for it in value.co_consts]


def spell_code(code: CodeType) -> str:
    """Return what tells this code from any other. Only without a source is that its bytecode."""
    return ascii(_spell(definitions(code)) or _spell_bytecode(code))


def spell_file(filename: str) -> str:
    file = file_named(filename)
    return ascii(_spell(file.tree)) if file else ""


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _find_chains(steps: list[dis.Instruction], loads: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return each variable that is loaded so, with the attributes that are then taken in turn."""
    found: list[list[str]] = []
    is_open = False
    for step in steps:
        is_open = step.opname in loads or (is_open and step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        found += [[]] * (step.opname in loads)
        if is_open:
            found[-1].append(step.argval)
    return list(dict.fromkeys(map(tuple, found)))


class Names:
    """What some code names, together with the functions and classes that are defined within it."""

    def __init__(self, code: CodeType) -> None:
        self.name, codes = code.co_name, list(_with_nested(code))
        steps = [it for each in codes for it in dis.get_instructions(each)]
        steps = [it for it in steps if it.opname != "EXTENDED_ARG"]
        self.attributes = frozenset(name for each in codes for name in each.co_names)
        self.texts = {it for each in codes for it in each.co_consts if type(it) is str}
        self.assigned = {it.argval for it in steps if it.opname in ("STORE_GLOBAL", "STORE_NAME")}
        self.set_elsewhere = {
            it.argval for it in steps if it.opname in ("STORE_ATTR", "STORE_DEREF")
        }
        self.import_statements = [  # the level, the module, and what is taken from it
            (steps[place - 2].argval, it.argval, steps[place - 1].argval or ())
            for place, it in enumerate(steps)
            if it.opname == "IMPORT_NAME"
        ]
        self.imports = sorted({name for _, name, _ in self.import_statements} - {""})
        self.chains = _find_chains(steps, ("LOAD_GLOBAL", "LOAD_NAME"))
        self.closure_chains = _find_chains(steps, ("LOAD_DEREF",))
        # Each global that is loaded, with the attribute that is then taken of it.
        self.loads = dict.fromkeys((name, next(iter(rest), None)) for name, *rest in self.chains)
        self.globals = sorted({name for name, _ in self.loads} | self.assigned)


names_in = functools.lru_cache(maxsize=4096)(Names)
