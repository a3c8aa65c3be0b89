"""Warning when the steps change ``self`` or an argument, which dpm neither moves nor saves.

It lengthens every pause, so it looks at a sample: the first items of a container, a few levels
down, and evenly spaced items of a large array.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import pickle
import random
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
_FIXED = (*_SCALARS, np.ndarray, FunctionType)  # as an argument, an array is read-only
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
    if isinstance(value, np.random.RandomState):
        return pickle.dumps(value.get_state())
    if type(value) is random.Random:
        return value.getstate()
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
        self._changed: list[str] = []  # in the loops and phases that have ended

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
        kept = [pair for holders in bound.values() for pair in holders.items()]
        places = {(id(holder), f".{attribute}") for attribute, holder in kept}
        # A hook is likely to save the attributes that it names, and so is a kept property.
        savers = [getattr(getattr(type(it), name, None), "fget", None) for name, it in kept]
        codes = [getattr(fn, "__code__", None) for fn in (*savers, *self._entry.hooks)]
        saved = {f".{name}" for code in codes if code for name in code.co_names}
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
                for step, part in itertools.islice(_parts(value), _MOST_ITEMS):
                    if step not in saved and (id(value), step) not in places:
                        pending.append((path + step, part))

    def _describe_all(self) -> dict[str, Any]:
        return {path: _describe(value) for path, value in self._walk()}

    def _find_changes(self, before: dict[str, Any]) -> list[str]:
        """Add to those known. Of a container whose length has changed, no items are named."""
        found = list(self._changed)
        for path, now in self._describe_all().items() if len(found) <= _NAMES_SHOWN else ():
            is_new = now not in (None, before.get(path)) and path not in found
            if is_new and not path.startswith(tuple(f"{outer}[" for outer in found)):
                found.append(path)
        return found

    @contextlib.contextmanager
    def around_phase(self) -> Iterator[None]:
        """Later entries skip a phase, as they do a finished loop."""
        before = self._describe_all()
        yield
        self._changed = self._find_changes(before)

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        self._before = self._describe_all()

    def update(self, step: int, flags: int) -> None:
        if not flags & _OCCASIONS:
            return
        entry, changed = self._entry, self._find_changes(self._before)
        own = entry.size - entry.rank if changed else 0
        is_first = entry.job.agree("arguments()", 0, own) == own
        if is_first and not self._warned.issuperset(changed):
            self._warned.update(changed)
            names = ", ".join(changed[:_NAMES_SHOWN]) + " and more" * (len(changed) > _NAMES_SHOWN)
            warn(
                f"a loop or a phase has changed {names}, which dpm neither moves nor saves: new "
                "members and resumed runs get the values from the start. Declare what the result "
                "depends on with world.keep, or hold it in world.state or world.array"
            )

    def close(self, step: int, resumes: bool) -> None:
        if not resumes:
            self._changed = self._find_changes(self._before)


@contextlib.contextmanager
def watching(world: World, fn: Any, arguments: Arguments, warned: set[str]) -> Iterator[None]:
    """Observe a call of the function, unless it has nothing that could change."""
    given = fn, *arguments.args, *arguments.kwargs.values()
    found = {} if all(isinstance(it, _FIXED) for it in given) else _find_holders(fn, arguments)
    holders = {name: it for name, it in found.items() if not isinstance(it, _FIXED)}
    loops = world._loops
    earlier = loops.observers, loops.around_phase
    if holders:
        watch = ArgumentWatch(world, holders, warned)
        loops.observers, loops.around_phase = [watch, *loops.observers], watch.around_phase
    try:
        yield
    finally:
        loops.observers, loops.around_phase = earlier
