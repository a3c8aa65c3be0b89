"""Where a value is kept, in a form that means the same in another process.

``import dpm`` loads this, so it cannot import NumPy.
"""

import argparse
import contextlib
import enum
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from dpm._base import user_files
from dpm._fingerprint.nodes import ABSENT, ATOMS, attributes_of

Step = str | int | tuple[Any]  # an attribute, a cell of a closure, or the key of an item
Place = tuple[Any, ...]  # a module's name or a definition's number, and then steps

_MOST_PARTS, _DEEPEST = 1000, 6  # beyond which a value counts as one


def is_pythons(name: Any) -> bool:
    """Whether the name is of the kind that Python, or a metaclass, gives to its own attributes."""
    return isinstance(name, str) and (name[:1] == "_" == name[-1:] or name == "_abc_impl")


def parts_of(value: Any, is_thorough: bool = False) -> dict[Step, Any] | None:
    """Return what a container, a closure or an instance of the user's holds, or else None.

    Unless ``is_thorough``, a dict must be small and have plain keys.
    """
    kind, parts = type(value), dict[Step, Any]()
    if kind is FunctionType:
        for index, cell in enumerate(value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # an empty cell
                parts[index] = cell.cell_contents
        return {**parts, **vars(value)}
    if issubclass(kind, (dict, list)):
        is_simple = len(value) <= _MOST_PARTS and (kind is list or ATOMS.issuperset(map(type, value)))
        if not (is_simple or (is_thorough and issubclass(kind, dict))):
            return None
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        parts = {(key,): part for key, part in items}
    is_record = kind in (SimpleNamespace, argparse.Namespace)
    if not issubclass(kind, (type, tuple, enum.Enum)) and (
        is_record or user_files.is_users(kind.__module__)
    ):
        return {**parts, **attributes_of(value)}
    return parts if issubclass(kind, (dict, list)) else None


def flatten(holder: Any, place: Place, sign: Callable[[Any], Any], is_thorough: bool) -> dict[Place, Any]:
    """Give by place what a module or a class holds: the type of what has parts, else its sign."""
    found: dict[Place, Any] = {}
    home = holder.__name__ if isinstance(holder, ModuleType) else None
    pending, seen = [(place, dict[Step, Any](vars(holder)))], set[int]()
    for outer, parts in pending:
        for step, value in parts.items():
            kind, inner = type(value), None
            if is_pythons(step):
                continue
            if kind not in ATOMS and id(value) not in seen and len(outer) < _DEEPEST:
                seen.add(id(value))
                is_own_class = issubclass(kind, type) and value.__module__ == home
                inner = dict[Step, Any](vars(value)) if is_own_class else parts_of(value, is_thorough)
            if inner is not None:
                pending.append(((*outer, step), inner))
            found[(*outer, step)] = kind if inner is not None else sign(value)
    return found


def get(holder: Any, *steps: Step) -> Any:
    """Return ABSENT if nothing is there."""
    for step in steps:
        try:
            if isinstance(step, tuple):
                holder = (dict if isinstance(holder, dict) else list).__getitem__(holder, step[0])
            elif isinstance(step, int):
                holder = holder.__closure__[step].cell_contents
            else:
                holder = (vars if isinstance(holder, type) else attributes_of)(holder)[step]
        except (LookupError, TypeError, ValueError, AttributeError):
            return ABSENT
    return holder


def put(holder: Any, step: Step, value: Any) -> None:
    """ABSENT removes what is there. No guard of the user's is asked, such as a frozen class's."""
    if get(holder, step) is value:
        return
    if isinstance(step, int):
        holder.__closure__[step].cell_contents = value
    elif isinstance(step, tuple) and isinstance(holder, list):
        holder[step[0] : None if value is ABSENT else step[0] + 1] = [value] * (value is not ABSENT)
    elif isinstance(step, tuple):
        holder.pop(step[0]) if value is ABSENT else holder.update({step[0]: value})
    else:
        guards = (vars(it).get("__setattr__") for it in type(holder).__mro__)
        base = next(it for it in guards if hasattr(it, "__objclass__")).__objclass__
        base.__delattr__(holder, step) if value is ABSENT else base.__setattr__(holder, step, value)


def spell(name: str, steps: Place) -> str:
    words = (f"[{it[0]!r:.60}]" if type(it) is tuple else f".{it}" for it in steps)
    return (name + "".join(words)).removeprefix("__main__.")
