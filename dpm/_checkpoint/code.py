"""Telling whether the code of a call has changed. Comments, docstrings and layout do not count."""

import bisect
import contextlib
import dis
import functools
import sys
import zlib
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from dpm._base import user_files

Checksums = dict[str, int]  # by the qualified name of a function

_PYTHON = "<the version of Python>"  # whose bytecode the checksums are of
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NAMES_SHOWN = 3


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
    return zlib.crc32(ascii(_spell(fn.__code__)).encode())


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
    else:
        yield from (type(value), getattr(value, "__dict__", {}).get("__wrapped__"))


def checksums(values: list[Any]) -> Checksums:
    """Cover the user's own functions and classes that those values lead to."""
    found, seen = {_PYTHON: sys.hexversion >> 16}, dict[int, Any]()
    while values:
        value = values.pop()
        is_foreign = isinstance(value, (type, FunctionType)) and not user_files.is_users(
            value.__module__
        )
        if id(value) in seen or is_foreign:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):  # lambdas share a name
            found[value.__qualname__] = found.get(value.__qualname__, 0) + _checksum(value)
        values += _leads_to(value)
    return found


def find_changes(saved: Checksums, now: Checksums) -> str:
    """Name the functions that differ. Bytecode of two versions of Python cannot be compared."""
    if saved.get(_PYTHON) != now[_PYTHON]:
        return ""
    changed = sorted(name for name in saved.keys() & now.keys() if saved[name] != now[name])
    return ", ".join(changed[:_NAMES_SHOWN]) + (" and more" if changed[_NAMES_SHOWN:] else "")
