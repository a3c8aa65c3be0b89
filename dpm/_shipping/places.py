"""Where a value is kept, in a form that means the same in another process.

``import dpm`` loads this, so it cannot import NumPy.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from dpm._base import user_files
from dpm._fingerprint.nodes import ABSENT, ATOMS, attributes_of

Step = str | int | tuple[Any]  # an attribute, a cell of a closure, or the key of an item
Place = tuple[Any, ...]  # a module's name or a definition's number, and then steps

_MOST_PARTS, _DEEPEST = 1000, 6  # beyond which a value counts as one


def is_pythons(name: Any) -> bool:
    """Whether the name is of the kind that Python, or a metaclass, gives to its own attributes."""
    return (
        isinstance(name, str)
        and name != "__defaults__"
        and (name[:1] == "_" == name[-1:] or name == "_abc_impl")
    )


def parts_of(value: Any, is_thorough: bool = False) -> dict[Step, Any] | None:
    """Return what a container, a closure or an instance of the user's holds, or else None.

    Unless ``is_thorough``, a dict must be small and have plain keys.
    """
    kind, parts = type(value), dict[Step, Any]()
    if kind is FunctionType:
        for index, cell in enumerate(value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # an empty cell
                parts[index] = cell.cell_contents
        return {**parts, **vars(value), "__defaults__": value.__defaults__}
    if issubclass(kind, (dict, list)):
        is_simple = len(value) <= _MOST_PARTS and (
            kind is list or ATOMS.issuperset(map(type, value))
        )
        if not (is_simple or (is_thorough and issubclass(kind, dict))):
            return None
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        parts = {(key,): part for key, part in items}
    is_record = kind is SimpleNamespace or (kind.__module__, kind.__name__) == (
        "argparse",
        "Namespace",
    )
    if not issubclass(kind, (type, tuple, enum.Enum)) and (
        is_record or user_files.is_users(kind.__module__)
    ):
        parts.update(attributes_of(value).items())
        return parts
    return parts if issubclass(kind, (dict, list)) else None


def walk(holder: Any, place: Place, is_thorough: bool) -> Iterator[tuple[Place, Any, bool]]:
    """Give each value in a module or a class, with its place and whether its parts follow."""
    home = holder.__name__ if isinstance(holder, ModuleType) else None
    pending, seen = [(place, dict[Step, Any](vars(holder)))], set[int]()
    for outer, parts in pending:
        for step, value in parts.items():
            kind = type(value)
            inner: dict[Step, Any] | None = None
            if type(step) is str and step[:1] == "_" and is_pythons(step):
                continue
            is_bare = kind is FunctionType and not (
                value.__closure__ or value.__defaults__ or vars(value)
            )
            if not (kind in ATOMS or is_bare or id(value) in seen or len(outer) >= _DEEPEST):
                seen.add(id(value))
                if issubclass(kind, type):
                    inner = dict(vars(value).items()) if value.__module__ == home else None
                elif kind is tuple and len(value) <= _MOST_PARTS:
                    inner = {(index,): it for index, it in enumerate(value)}
                elif is_thorough or len(pending) < _MOST_PARTS:
                    inner = parts_of(value, is_thorough)
            if inner is not None:
                pending.append(((*outer, step), inner))
            yield (*outer, step), value, inner is not None and kind is not tuple


def flatten(holder: Any, place: Place, sign: Callable[[Any], Any]) -> dict[Place, Any]:
    """Give by place the type of each value that has parts, and the sign of any other."""
    found = walk(holder, place, is_thorough=True)
    return {at: type(it) if has_parts else sign(it) for at, it, has_parts in found}


def get(holder: Any, *steps: Step) -> Any:
    """Return ABSENT if nothing is there."""
    for step in steps:
        try:
            if isinstance(step, tuple):
                base = next(it for it in (dict, list, tuple) if isinstance(holder, it))
                holder = base.__getitem__(holder, step[0])
            elif isinstance(step, int):
                holder = holder.__closure__[step].cell_contents
            elif isinstance(holder, (type, ModuleType)):
                holder = vars(holder)[step]
            else:
                holder = (
                    holder.__defaults__ if step == "__defaults__" else attributes_of(holder)[step]
                )
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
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
        guards: Any = (vars(it).get("__setattr__") for it in type(holder).__mro__)
        base = next(it for it in guards if hasattr(it, "__objclass__")).__objclass__
        base.__delattr__(holder, step) if value is ABSENT else base.__setattr__(holder, step, value)


def spell(name: str, steps: Place) -> str:
    words = (f"[{it[0]!r:.60}]" if type(it) is tuple else f".{it}" for it in steps)
    return (name + "".join(words)).removeprefix("__main__.")
