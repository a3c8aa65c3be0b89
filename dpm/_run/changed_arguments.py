"""Warning when the steps change ``self`` or an argument, which dpm neither moves nor saves.

It lengthens every pause, so it looks at a sample: the first items of a container, a few levels
down, and evenly spaced items of a large array.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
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
from dpm._world.loops import LEAVING, SAVE, SAVE_AND_STOP, SNAPSHOT
from dpm._world.world import World

_MOST_ITEMS, _MOST_VALUES, _MOST_ARRAY_ITEMS = 64, 1000, 4096
_NAMES_SHOWN = 8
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

    def __init__(self, world: World, holders: dict[str, Any], warned: set[str]) -> None:
        self._entry, self._streams = world._entry, world._streams
        self._holders, self._warned = holders, warned
        self._before: dict[str, Any] = {}
        self._changed: list[str] = []  # in the loops that have ended

    def _find_dpms(self) -> Callable[[Any], bool]:
        """Return a test for declared data, and for the streams of world.rng."""
        data = self._entry.data
        held = [it for kind in (Values, Shares, Attributes) for it in data[kind].values()]
        ids = set(map(id, (*held, *self._streams.values())))
        arrays = [it for it in held if isinstance(it, np.ndarray)]
        arrays += [data[Blocks].present(name).padded for name in data[Blocks]]
        return lambda value: (
            id(value) in ids
            or (
                isinstance(value, np.ndarray)
                and any(np.may_share_memory(value, it) for it in arrays)
            )
        )

    def _walk(self) -> Iterator[tuple[str, Any]]:
        """Give each value that dpm does not keep, with its path, the shallowest first."""
        bound = self._entry.data[Attributes].bound
        kept = {(id(holder), key[key.rindex(".") :]) for key, holder in bound.items()}
        pending, seen = collections.deque(self._holders.items()), set[int]()
        is_dpms = self._find_dpms()
        for _ in range(_MOST_VALUES):
            if not pending:
                return
            path, value = pending.popleft()
            if isinstance(value, _SCALARS):
                yield path, value
            elif id(value) not in seen and not is_dpms(value):
                yield path, value
                seen.add(id(value))
                parts = itertools.islice(_parts(value), _MOST_ITEMS)
                pending += ((path + to, it) for to, it in parts if (id(value), to) not in kept)

    def _find_changes(self) -> list[str]:
        """Of a container whose length has changed, the items are not named too."""
        found: list[str] = []
        for path, value in self._walk():
            is_changed = _describe(value) not in (None, self._before.get(path))
            if is_changed and not path.startswith(tuple(f"{outer}[" for outer in found)):
                found.append(path)
        return found

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        self._before = {path: _describe(value) for path, value in self._walk()}

    def update(self, step: int, flags: int) -> None:
        if not flags & _OCCASIONS:
            return
        entry, changed = self._entry, [*dict.fromkeys(self._changed + self._find_changes())]
        own = entry.size - entry.rank if changed else 0
        is_first = entry.job.agree("arguments()", 0, own) == own
        if is_first and not self._warned.issuperset(changed):
            self._warned.update(changed)
            names = ", ".join(changed[:_NAMES_SHOWN]) + " and more" * (len(changed) > _NAMES_SHOWN)
            warn(
                f"the steps have changed {names}, which dpm neither moves nor saves: new members "
                "and resumed runs get the values from the start. Declare what the result depends "
                "on with world.keep, or hold it in world.state or world.array"
            )

    def close(self, step: int, resumes: bool) -> None:
        if not resumes and len(self._changed) <= _NAMES_SHOWN:
            self._changed = [*dict.fromkeys(self._changed + self._find_changes())]


def watch(world: World, fn: Any, arguments: Arguments, warned: set[str]) -> list[ArgumentWatch]:
    """Return an observer, unless the call has nothing that could change."""
    fixed = (*_SCALARS, np.ndarray, FunctionType)  # an array is read-only
    holders = {k: v for k, v in _find_holders(fn, arguments).items() if not isinstance(v, fixed)}
    return [ArgumentWatch(world, holders, warned)] if holders else []
