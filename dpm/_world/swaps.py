"""Catching ``u, v = v, u``, which entering the function again would undo."""

import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from dpm._base.errors import UsageError, is_dpms
from dpm._data.kinds.array import Array, Block
from dpm._data.kinds.rows import Rows

Variables = dict[tuple[int, CodeType, str], Any]  # by a frame's depth and code, and a name
Views = dict[str, tuple[int, str]]  # by variable: the id of its NumPy array, and the declared name

_HANDLES = (Array, Rows)
_CONTAINERS = (list, tuple, dict)
_MOST_ITEMS = 64  # containers beyond this hold data, not handles


def call_function(fn: Any, *args: Any) -> Any:
    """Call the user's function. The frames below this one are the user's."""
    return fn(*args)


def _held(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The handles that a container or an object holds directly."""
    items: Iterator[tuple[Any, Any]]
    if type(value) in (list, tuple):
        form, items = "{}[{}]", iter(enumerate(value))
    elif type(value) is dict:
        form, items = "{}[{!r}]", iter(value.items())
    elif isinstance(value, (type, type(sys))):
        return
    else:
        form, items = "{}.{}", iter(getattr(value, "__dict__", {}).items())
    for key, item in itertools.islice(items, _MOST_ITEMS):
        if type(item) in _HANDLES:
            yield form.format(name, key), item


def find_variables(frame: FrameType | None) -> Variables:
    """Map the variables of the user's frames to the handles that they hold."""
    frames, variables = [], {}
    while frame is not None and frame.f_code is not call_function.__code__:
        frames.append(frame)
        frame = frame.f_back
    for depth, users in enumerate(reversed(frames)):
        for name, value in () if is_dpms(users) else users.f_locals.items():
            kind = type(value)
            if kind in _HANDLES:
                variables[depth, users.f_code, name] = value
            elif kind in _CONTAINERS or (kind.__dictoffset__ and kind.__module__ != "dpm"):
                for place, handle in _held(name, value):
                    variables[depth, users.f_code, place] = handle
    return variables


def find_views(frame: FrameType | None, blocks: dict[str, Block]) -> Views:
    """Map the variables of that frame to the blocks' arrays that they hold, with their names."""
    names = {id(view): name for name, b in blocks.items() for view in (b.local, b.padded)}
    variables = frame.f_locals.items() if frame and len(blocks) > 1 else ()
    return {name: (id(value), names[id(value)]) for name, value in variables if id(value) in names}


def check_views(before: Views, now: Views) -> None:
    """Refuse variables that changed both view and array in a step. u.swap(v) changes only one."""
    changed = [name for name in before.keys() & now.keys() if not {*before[name]} & {*now[name]}]
    if len(changed) > 1:
        raise UsageError(
            f"the variables {' and '.join(sorted(changed))} have exchanged the blocks of declared "
            "arrays. A resize enters the function again and would undo that: call u.swap(v), and "
            "take u.padded and u.local afresh in each step"
        )


def check(before: Variables) -> None:
    if not before:
        return
    for key, handle in find_variables(sys._getframe()).items():
        if before.get(key, handle) is not handle:
            raise UsageError(
                f"the variable {key[2]} held {before[key]} when the loop started, but now holds "
                f"{handle}. A resize enters the function again and would undo that: write "
                "u.swap(v) in place of u, v = v, u"
            )
