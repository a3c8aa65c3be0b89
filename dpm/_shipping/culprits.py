"""Naming the part of a value that cannot be sent."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from dpm._shipping import places


def _list_suspects(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        name, cells = value.__name__, enumerate(value.__code__.co_freevars)
        found = [(f"the variable {it!r} that {name}() closes over", n) for n, it in cells]
        defaults = f"a default argument of {name}()", (value.__defaults__, value.__kwdefaults__)
        return [*((where, places.get(value, n)) for where, n in found), defaults]
    if isinstance(value, (MethodType, functools.partial)):
        names = "__self__", "__func__", "func", "args", "keywords"
        return [("", getattr(value, name, None)) for name in names]
    parts = places.parts_of(list(value) if isinstance(value, tuple) else value) or {}
    where = f"the attribute {type(value).__name__}."
    return [(where + step if type(step) is str else "", it) for step, it in parts.items()]


def name_culprit(value: Any, where: str, is_bad: Callable[[Any], bool]) -> str:
    """Name the innermost part of a bad value that is bad itself."""
    seen = {id(value): value}
    while True:
        suspects = ((at, it) for at, it in _list_suspects(value) if id(it) not in seen)
        if not (found := next((it for it in suspects if is_bad(it[1])), None)):
            return where
        where, value = found[0] or where, seen.setdefault(id(found[1]), found[1])
