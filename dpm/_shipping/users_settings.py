"""What the user's code sets in a library, as in ``Image.MAX_IMAGE_PIXELS = None``.

No code that is sent need name such a setting, since the library reads it. So the sources say where
to look, and the library's own attribute or getter gives the value.
"""

import ast
import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

from dpm._base import footprints, payloads
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ABSENT
from dpm._shipping import modules, places, scopes

_IMPORTED = re.compile(r"import (?:\([^)]*\)|.*)")
_MAY_SET = re.compile(
    r"""(?<![\w.])(?<!\w: )(?=(\w+)(?:[.[][^\n=()]*=[^=]|[\w.]*\.(?:set|update|append)|\())"""
)
A_FUNCTION, _CALL = "a function", "()"  # what may set a key; and a step
_ASSIGNED, _FILLED, _CALLED = range(3)  # how a chain is used
# What these hold belongs to one process, or travels as one of the interpreter's settings.
_OF_THE_PROCESS = frozenset(
    """asyncio dpm logging mpi4py multiprocessing os pytest signal sys threading
    warnings""".split()  # noqa: SIM905
)


class Key(NamedTuple):
    module: str
    steps: places.Place
    getter: str | None  # if the last step is a function that sets it

    def __str__(self) -> str:
        return places.spell(self.module, self.steps).replace(".()", "()")


def read_chain(node: ast.AST) -> places.Place:
    """Return a name and its steps. The name is empty if the node is no such chain."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(holder, name):
            return *read_chain(holder), name
        case ast.Subscript(holder, ast.Constant(key)):
            return *read_chain(holder), (key,)
        case ast.Call(fn, [], []) if str((chain := read_chain(fn))[-1]).startswith("get"):
            return *chain, _CALL
    return ("",)


def _list_uses(node: ast.AST) -> Iterator[tuple[places.Place, int]]:
    match node:
        case ast.Subscript(holder, key, ast.Store() | ast.Del()) if type(key) is not ast.Constant:
            yield read_chain(holder), _FILLED
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield read_chain(node), _ASSIGNED
        case ast.Call(ast.Attribute(holder, "update" | "append")):
            yield read_chain(holder), _FILLED
        case ast.Call(fn, arguments):
            *chain, last = read_chain(fn)
            first, second = (getattr(it, "value", None) for it in [*arguments, None, None][:2])
            if last in ("setattr", "object") and type(second) is str:  # or mock's patch.object
                yield (*read_chain(arguments[0]), second), _ASSIGNED
            elif chain[-1:] == ["patch"] and last == "dict" and arguments:
                yield read_chain(arguments[0]), _FILLED
            elif not chain or str(last).startswith("set"):
                yield (*chain, last), _CALLED
                yield from [((*chain, first), _ASSIGNED)] if chain and type(first) is str else ()


@functools.lru_cache(maxsize=4096)
def _scan(source: bytes | str) -> tuple[dict[str, str], list[tuple[places.Place, int, bool]]]:
    """Return what each imported name stands for, and each use, with whether it is in a function."""
    names, uses, file = {}, [], sources.parse(source)
    for node in ast.walk(file.tree) if file else ():
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            for it in node.names:
                top = it.name if it.asname else it.name.partition(".")[0]
                names[it.asname or top] = f"{getattr(node, 'module', '')}.{top}".lstrip(".")
        for chain, how in _list_uses(node):
            uses.append((chain, how, any(hasattr(it, "returns") for it in file.around(node))))  # type: ignore[union-attr]
    return names, uses


@functools.lru_cache(maxsize=4096)
def _may_set(source: bytes) -> bool:
    """Parsing all the modules of a large program would take seconds."""
    text = os.fsdecode(source)
    names = {"setattr", *re.findall(r"\w+", " ".join(_IMPORTED.findall(text)))}
    found = (it for it in _MAY_SET.finditer(text) if it[1] in names)
    return any(it[1].startswith("set") or text[it.end(1)] != "(" for it in found)


def _follow(holder: Any, steps: places.Place) -> Any:
    for step in steps:
        if type(step) is tuple:
            holder = holder[step[0]]
        else:
            holder = holder() if step == _CALL else getattr(holder, step)
    return holder


def _make_key(whole: str, steps: places.Place, how: int) -> Key | None:
    module, *names = whole.split(".")
    steps = *names, *steps
    is_setter = str(steps[-1]).startswith("set")
    if module in _OF_THE_PROCESS or module not in sys.modules or (how == _CALLED and not is_setter):
        return None
    while steps[1:] and scopes.is_module(inner := vars(sys.modules[module]).get(steps[0])):
        module, steps = inner.__name__, steps[1:]  # type: ignore[union-attr]
    origin = scopes.origin_of(sys.modules[module])
    if origin <= scopes.USERS:  # only a library's object may hide what was set from its pickle
        held = vars(sys.modules[module]).get(steps[0])
        is_open = type(held) is ContextVar or places.parts_of(held) is not None
        if is_open or not (steps[1:] and footprints.can_change(held)):
            return None
    if how != _CALLED:
        key = Key(module, steps, None)
        return key if how == _ASSIGNED or type(read(key)) in (dict, list) else None
    # A platform's getter may start something, and each process has its own share of threads.
    if origin == scopes.PLATFORM or re.search("thread|worker|state|device", steps[-1], re.I):
        return None
    getters = (it + steps[-1].removeprefix("set") for it in ("get", "is"))
    holder = _follow(sys.modules[module], steps[:-1])
    return next((Key(module, steps, it) for it in getters if hasattr(holder, it)), None)


def read(key: Key) -> Any:
    try:
        holder, last = _follow(sys.modules[key.module], key.steps[:-1]), key.steps[-1]
        if key.getter:
            value = getattr(holder, key.getter)()
            return dict(value) if isinstance(value, Mapping) else value
        return vars(holder)[last] if isinstance(holder, type) else _follow(holder, (last,))
    except Exception:
        return ABSENT


def list_imported(texts: Iterable[bytes | str]) -> dict[str, str]:
    return {name: whole for text in texts for name, whole in _scan(text)[0].items()}


def list_keys() -> dict[Key, set[str]]:
    """Return with each the modules whose top level sets it, and perhaps A_FUNCTION."""
    each = ((name, it.version.source) for name, it in list(modules.imported.items()))
    groups: dict[str, Any] = {name: [it] for name, it in each if _may_set(it)}
    groups["__main__"] = sources.beyond_modules().values()  # cells share their imports
    found: dict[Key, set[str]] = {}
    for module, texts in groups.items():
        names = list_imported(texts)
        for (name, *steps), how, is_in_function in (it for text in texts for it in _scan(text)[1]):
            with contextlib.suppress(Exception):
                if name in names and (key := _make_key(names[name], tuple(steps), how)):
                    found.setdefault(key, set()).add(A_FUNCTION if is_in_function else module)
    return found


given: dict[Key, tuple[str, set[Any]]] = {}  # to a receiver: its text then, and a dict's keys
_displaced: dict[tuple[int, Any], Any] = {}  # by the id of its holder and its name


def _find_displaced(module: str, *steps: str) -> Any:
    holder = _follow(importlib.import_module(module), steps[:-1])
    return _displaced.get((id(holder), steps[-1])) or getattr(holder, steps[-1])


def _is_users(fn: Any) -> bool:
    return type(fn) is FunctionType and sources.is_users_file(fn.__code__.co_filename)


def reduce_displaced(fn: Any) -> Any:
    """The user may have put a wrapper in the place of a library's function, which calls it."""
    module = getattr(fn, "__module__", "numpy")  # which a ufunc may lack
    if module is None or sources.is_users_module(module):
        return NotImplemented
    steps = tuple(getattr(fn, "__qualname__", fn.__name__).split("."))
    present = read(Key(module, steps, None))
    is_replaced = (type(present) is functools.partial or _is_users(present)) and not _is_users(fn)
    return (_find_displaced, (module, *steps)) if is_replaced else NotImplemented


def _change(key: Key, old: Any, value: Any) -> None:
    holder, last = _follow(sys.modules[key.module], key.steps[:-1]), key.steps[-1]
    _displaced.setdefault((id(holder), last), old)
    if key.getter and type(value) is dict:
        getattr(holder, last)(**{k: v for k, v in value.items() if repr(v) != repr(old.get(k))})
    elif key.getter:
        getattr(holder, last)(value)
    elif type(old) is type(value) is dict:  # in place, since others may hold it
        old.update(value)
        for gone in given[key][1] - value.keys() if key in given else ():
            old.pop(gone, None)
    elif type(old) is type(value) is list:
        old[:] = value
    elif type(last) is tuple:
        holder[last[0]] = value
    else:
        setattr(holder, last, value)


def write(key: Key, value: Any) -> None:
    importlib.import_module(key.module)
    if (old := read(key)) is ABSENT or payloads.checksum(old) != (payloads.checksum(value) or -1):
        _change(key, old, value)
    given[key] = repr(read(key)), set(value) if type(value) is dict else set()


def remove(key: Key) -> None:
    if given.pop(key, None) and not key.getter:
        places.put(_follow(sys.modules[key.module], key.steps[:-1]), key.steps[-1], ABSENT)
