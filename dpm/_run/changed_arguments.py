"""Warning when the steps change ``self`` or an argument, which dpm neither moves nor saves.

It lengthens every pause, so it looks at a sample: the first items of a container, a few levels
down, and evenly spaced items of a large array.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from dpm._base import user_files
from dpm._base.warning import warn
from dpm._data import checksums
from dpm._data.history import Change
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.keep import Attributes
from dpm._data.kinds.rows.shares import Shares
from dpm._data.kinds.state import Values
from dpm._run.arguments import Arguments
from dpm._world.entry import Entry
from dpm._world.loops import LEAVING, SAVE, SAVE_AND_STOP, SNAPSHOT

_MOST_ITEMS, _MOST_VALUES, _MOST_ARRAY_ITEMS = 64, 1000, 4096
_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_OCCASIONS = LEAVING | SAVE | SAVE_AND_STOP | SNAPSHOT


def _is_record(value: Any) -> bool:
    """Whether its attributes are the user's data, and not the workings of some library."""
    kind = type(value)
    if isinstance(value, SimpleNamespace) or kind.__module__ == "argparse":
        return True
    return dataclasses.is_dataclass(kind) or user_files.is_users(kind.__module__)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple, collections.deque)):
        yield from ((f"[{i}]", item) for i, item in enumerate(value))
    elif isinstance(value, dict):
        yield from ((f"[{key!r:.40}]", item) for key, item in value.items())
    elif _is_record(value):
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())
        yield from ((f".{name}", getattr(value, name, None)) for name in slots if name[:2] != "__")


def _describe(value: Any) -> Any:
    """Return what tells whether the value itself has changed, or None if nothing does."""
    if isinstance(value, _SCALARS):
        return repr(value) if isinstance(value, (float, complex, np.generic)) else (value,)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.nbytes:
        spacing = value.size // _MOST_ARRAY_ITEMS | 1
        return value.shape, checksums.of_array(np.asarray(value).flat[::spacing])
    if isinstance(value, np.random.Generator):
        return str(value.bit_generator.state)
    return len(value) if isinstance(value, (list, dict, set, collections.deque)) else None


def _find_holders(fn: Any, arguments: Arguments) -> dict[str, Any]:
    """Return the objects of a call that could change, under the function's names for them."""
    if isinstance(fn, functools.partial):
        given = Arguments(arguments.args, fn.keywords | arguments.kwargs)
        return _find_holders(fn.func, given) | Arguments(fn.args, {}).labelled()
    code = getattr(fn, "__code__", None)
    names = code.co_varnames[1 + isinstance(fn, MethodType) : code.co_argcount] if code else ()
    labels = itertools.chain(names, [*arguments.labelled()][len(names) :])
    holders = dict(zip(labels, arguments.args, strict=False)) | arguments.kwargs
    if not isinstance(fn, FunctionType):
        holders["self"] = getattr(fn, "__self__", fn)
    return holders


class ArgumentWatch:
    """Observes the loops of one entry. ``warned`` has what this process has warned of before."""

    def __init__(self, entry: Entry, fn: Any, arguments: Arguments, warned: set[str]) -> None:
        self._entry, self._warned = entry, warned
        holders = _find_holders(fn, arguments).items()
        self.holders = [
            pair for pair in holders if not isinstance(pair[1], (*_SCALARS, np.ndarray))
        ]
        self._before: dict[str, Any] = {}
        self._changed: str | None = None

    def _is_declared(self, value: Any) -> bool:
        data = self._entry.data
        held = [it for kind in (Values, Shares, Attributes) for it in data[kind].values()]
        if not isinstance(value, np.ndarray):
            return any(value is it for it in held)
        held += [data[Blocks].present(name).padded for name in data[Blocks]]
        return any(isinstance(it, np.ndarray) and np.may_share_memory(value, it) for it in held)

    def _walk(self) -> Iterator[tuple[str, Any, Any]]:
        """Give each value with its path and its holder, the shallowest first."""
        pending = collections.deque((path, value, None) for path, value in self.holders)
        seen: set[int] = set()
        while pending and len(seen) < _MOST_VALUES:
            path, value, holder = pending.popleft()
            yield path, value, holder
            if not isinstance(value, _SCALARS) and id(value) not in seen:
                seen.add(id(value))
                parts = itertools.islice(_parts(value), _MOST_ITEMS)
                pending += ((path + step, part, value) for step, part in parts)

    def _find_change(self) -> str | None:
        kept = {
            (id(it), key.rpartition(".")[2])
            for key, it in self._entry.data[Attributes].bound.items()
        }
        exempt: list[str] = []
        for path, value, holder in itertools.islice(self._walk(), _MOST_VALUES):
            is_new = self._before.get(path) != (now := _describe(value))
            if any(path.startswith((f"{outer}.", f"{outer}[")) for outer in exempt):
                continue
            is_kept = (id(holder), path.rpartition(".")[2]) in kept
            if is_kept or (not isinstance(value, _SCALARS) and self._is_declared(value)):
                exempt.append(path)
            elif is_new and now is not None:
                return path
        return None

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        found = itertools.islice(self._walk(), _MOST_VALUES)
        self._before = {path: _describe(value) for path, value, _ in found}

    def update(self, step: int, flags: int) -> None:
        if not flags & _OCCASIONS:
            return
        entry = self._entry
        changed = self._changed or self._find_change()
        own = entry.size - entry.rank if changed else 0
        is_first = entry.job.agree("arguments()", 0, own) == own
        if changed and is_first and changed not in self._warned:
            self._warned.add(changed)
            warn(
                f"{changed} has changed during the loop, but dpm neither moves nor saves it: new "
                "members and resumed runs get it as it was at the start. If the result depends on "
                "it, declare it with world.keep, or hold it in world.state or world.array"
            )

    def close(self, step: int, resumes: bool) -> None:
        if not resumes and not self._changed:
            self._changed = self._find_change()
