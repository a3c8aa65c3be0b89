"""Telling whether the code of a call has changed. Comments, docstrings and layout do not count."""

import bisect
import contextlib
import dis
import functools
import itertools
import sys
import zlib
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from dpm._base import user_files

Checksums = dict[str, int]  # by the qualified name of a function

_PYTHON = "<the version of Python>"  # whose bytecode the checksums are of
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NAMES_SHOWN, _MOST_ITEMS = 3, 64


def _spell(value: Any) -> Any:
    """Give code as its instructions. Their offsets and indices would vary with the layout."""
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if not isinstance(value, CodeType):
        return value
    steps = [it for it in dis.get_instructions(value) if it.opname not in ("NOP", "EXTENDED_ARG")]
    offsets, spelled = [step.offset for step in steps], []
    for step in steps:
        meaning = value.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if step.opcode in _JUMPS:
            meaning = bisect.bisect_left(offsets, meaning)
        spelled.append((step.opname, _spell(meaning)))
    return spelled


def _checksum(fn: FunctionType) -> int:
    defaults = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    plain = [value for value in defaults if type(value) in (bool, int, float, complex, str)]
    return zlib.crc32(ascii((_spell(fn.__code__), plain)).encode())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _leads_to(value: Any) -> Iterator[Any]:
    """Give what a function names, what a class defines, and what a wrapper calls."""
    if isinstance(value, FunctionType):
        names = set(_names(value.__code__))
        for found in (value.__globals__[name] for name in names & value.__globals__.keys()):
            is_module = isinstance(found, ModuleType) and user_files.is_users(found.__name__)
            yield from map(vars(found).get, names) if is_module else [found]
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents
    elif isinstance(value, type):
        yield from (*value.__bases__, *vars(value).values())
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args)
    elif isinstance(value, (staticmethod, classmethod)):
        yield value.__func__
    elif isinstance(value, property):
        yield from (value.fget, value.fset)
    elif type(value) in (list, tuple, dict):
        yield from itertools.islice(value.values() if type(value) is dict else value, _MOST_ITEMS)
    else:
        yield from (type(value), getattr(value, "__dict__", {}).get("__wrapped__"))


def _functions(roots: list[Any]) -> Iterator[FunctionType]:
    """Give the user's own functions and methods that those values lead to."""
    values, seen = list(roots), dict[int, Any]()
    while values:
        value = values.pop()
        is_foreign = isinstance(value, (type, FunctionType)) and not user_files.is_users(
            value.__module__
        )
        if id(value) in seen or is_foreign:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            yield value
        values += _leads_to(value)


def checksums(roots: list[Any]) -> Checksums:
    found = {_PYTHON: sys.hexversion >> 16}
    for fn in _functions(roots):  # lambdas share a name
        found[fn.__qualname__] = found.get(fn.__qualname__, 0) + _checksum(fn)
    return found


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def globals_of(roots: list[Any]) -> dict[str, Any]:
    """Return the globals that those functions read, also as attributes of the user's modules."""
    found = {}
    for fn in _functions(roots):
        home = "" if fn.__module__ == "__main__" else f"{fn.__module__}."
        for name in set(_globals_read(fn.__code__)) & fn.__globals__.keys():
            value = found[home + name] = fn.__globals__[name]
            if isinstance(value, ModuleType) and user_files.is_users(value.__name__):
                named = set(_names(fn.__code__)) & vars(value).keys()
                found |= {f"{value.__name__}.{it}": vars(value)[it] for it in named}
    return dict(sorted(found.items()))


def find_changes(saved: Checksums, now: Checksums) -> str:
    """Name the functions that differ. Bytecode of two versions of Python cannot be compared."""
    if saved.get(_PYTHON) != now[_PYTHON]:
        return ""
    changed = sorted(name for name in saved.keys() & now.keys() if saved[name] != now[name])
    return ", ".join(changed[:_NAMES_SHOWN]) + (" and more" if changed[_NAMES_SHOWN:] else "")
