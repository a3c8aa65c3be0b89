"""Catching ``u, v = v, u``, which entering the function again would undo."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ._array import Array
from ._errors import UsageError, is_dpms
from ._rows import Rows

Holders = dict[tuple[int, CodeType, str], Any]

_HANDLES = (Array, Rows)
_MOST_ITEMS = 64  # containers beyond this hold data, not handles


def call_function(fn: Any, *args: Any) -> Any:
    """Call the user's function. The frames below this one are the user's."""
    return fn(*args)


def _places(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The variable itself, or what it holds directly."""
    kind = type(value)
    if kind in _HANDLES:
        yield name, value
    elif kind is list or kind is tuple:
        for i, item in enumerate(value[:_MOST_ITEMS]):
            if type(item) in _HANDLES:
                yield f"{name}[{i}]", item
    elif kind is dict:
        for key, item in itertools.islice(value.items(), _MOST_ITEMS):
            if type(item) in _HANDLES:
                yield f"{name}[{key!r}]", item
    elif kind.__dictoffset__ and not isinstance(value, (type, type(sys))):
        for key, item in itertools.islice(getattr(value, "__dict__", {}).items(), _MOST_ITEMS):
            if type(item) in _HANDLES:
                yield f"{name}.{key}", item


def find_holders(frame: FrameType | None) -> Holders:
    """Map the variables of the user's frames to the handles that they hold."""
    frames = []
    while frame is not None and frame.f_code is not call_function.__code__:
        frames.append(frame)
        frame = frame.f_back
    return {
        (depth, users.f_code, place): handle
        for depth, users in enumerate(reversed(frames))
        if not is_dpms(users)
        for name, value in users.f_locals.items()
        for place, handle in _places(name, value)
    }


def check(before: Holders) -> None:
    if not before:
        return
    for key, handle in find_holders(sys._getframe()).items():
        if before.get(key, handle) is not handle:
            raise UsageError(
                f"the variable {key[2]} held {before[key]} when the loop started, but now holds "
                f"{handle}. A resize enters the function again and would undo that: write "
                "u.swap(v) in place of u, v = v, u"
            )
