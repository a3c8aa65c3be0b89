"""Catching ``u, v = v, u``, which entering the function again would undo, and its relatives."""

import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np
from dpm._base.errors import UsageError
from dpm._base.warning import warn
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.array.handle import Array
from dpm._data.kinds.rows.handle import Rows
from dpm._world import frames

Variables = dict[tuple[int, CodeType, str], Any]  # by a frame's depth and code, and a name
Views = dict[str, tuple[int, str]]  # by variable: the id of its NumPy array, and the declared name

_HANDLES = (Array, Rows)
_CONTAINERS = (list, tuple, dict)
_MOST_ITEMS = 64  # containers beyond this hold data, not handles


def _held(name: str, value: Any, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """The wanted things that a container or an object holds directly."""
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
        if is_wanted(item):
            yield form.format(name, key), item


def _find_variables(is_wanted: Callable[[Any], bool]) -> Variables:
    """Map the variables of the user's frames to the wanted things that they hold."""
    variables = {}
    for depth, frame in enumerate(reversed(frames.of_user())):
        for name, value in frame.f_locals.items():
            kind = type(value)
            if is_wanted(value):
                variables[depth, frame.f_code, name] = value
            elif kind in _CONTAINERS or (kind.__dictoffset__ and kind.__module__ != "dpm"):
                for place, item in _held(name, value, is_wanted):
                    variables[depth, frame.f_code, place] = item
    return variables


def _find_handles() -> Variables:
    return _find_variables(lambda value: type(value) in _HANDLES)


def _find_views(blocks: Blocks) -> Views:
    """Map the variables of the innermost frame to the blocks' arrays that they hold."""
    frame = next(iter(frames.of_user()), None) if len(blocks) > 1 else None
    arrays = {
        n: id(v) for n, v in (frame.f_locals if frame else {}).items() if type(v) is np.ndarray
    }
    if not arrays:
        return {}
    own = (pair for pair in blocks.items() if pair[0] not in blocks.bound)
    names = {id(view): name for name, block in own for view in (block.local, block.padded)}
    return {variable: (view, names[view]) for variable, view in arrays.items() if view in names}


def _check_views(before: Views, now: Views) -> None:
    """Refuse variables that changed both view and array in a step. u.swap(v) changes only one."""
    changed = [name for name in before.keys() & now.keys() if not {*before[name]} & {*now[name]}]
    if len(changed) > 1:
        raise UsageError(
            f"the variables {' and '.join(sorted(changed))} have exchanged the blocks of declared "
            "arrays. A resize enters the function again and would undo that: call u.swap(v), and "
            "take u.padded and u.local afresh in each step"
        )


def _spell(handle: Array | Rows) -> str:
    return f"<dpm {type(handle).__name__.lower()} {handle._name!r}>"


class Baseline:
    """What the user's variables held as a loop opened."""

    def __init__(self, blocks: Blocks, is_fresh: bool) -> None:
        self._blocks = blocks
        self._handles = _find_handles()
        self._views = _find_views(blocks) if is_fresh else {}
        arrays = [(name, it) for name, it in blocks.bound.items() if not callable(it)]
        arrays += [(name, it.base) for name, it in arrays if isinstance(it.base, np.ndarray)]
        names = {id(array): name for name, array in arrays}
        found = _find_variables(lambda value: id(value) in names) if names else {}
        self._buffers = {key: names[id(buffer)] for key, buffer in found.items()}

    def check(self, is_after_first_step: bool = False) -> None:
        if is_after_first_step and self._views:
            _check_views(self._views, _find_views(self._blocks))
        if swap := self.find_swap():
            raise UsageError(swap)
        if self._buffers:
            self._check_buffers()

    def find_swap(self) -> str | None:
        for key, handle in _find_handles().items() if self._handles else ():
            old: Any = self._handles.get(key, handle)
            if (type(old), old._name) != (type(handle), handle._name):
                return (
                    f"the variable {key[2]} held {_spell(old)} when the loop started, but now "
                    f"holds {_spell(handle)}. A resize enters the function again and would undo "
                    "that: write u.swap(v) in place of u, v = v, u"
                )
        return None

    def _check_buffers(self) -> None:
        for key, array in _find_variables(lambda value: isinstance(value, np.ndarray)).items():
            name = self._buffers.get(key)
            buffer = self._blocks.bound.get(name) if name else None
            if (
                isinstance(buffer, np.ndarray)
                and array.size
                and not np.may_share_memory(array, buffer)
            ):
                del self._buffers[key]
                warn(
                    f"the variable {key[2]} held the buffer of array {name!r}, but now holds "
                    f"another array, which dpm neither moves nor saves. Write {key[2]}[...] = ..., "
                    "or pass buffer= a function that returns the present one"
                )
