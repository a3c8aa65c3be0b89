"""Putting objects back as they were, in place, after a rehearsal has had them."""

import collections
import contextlib
import functools
import logging
import os
import random
import sys
from collections.abc import Callable, Container, Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from dpm._base import devices
from dpm._fingerprint import sources
from dpm._fingerprint.declared import memory_of
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.graph import Graph, is_service
from dpm._fingerprint.nodes import ABSENT, Node, attributes_of, reached_from
from dpm._safety import generators
from numpy.typing import NDArray

_SEQUENCES = list, collections.deque, bytearray
_MOST_CACHED_BYTES = 1 << 28


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    """No code of the holder's runs."""
    base: Any = type if isinstance(holder, type) else object
    if base is object and name not in dir(type(holder)) and hasattr(holder, "__dict__"):
        _set_item(vars(holder), name, value)
    elif value is ABSENT:
        base.__delattr__(holder, name)
    else:
        base.__setattr__(holder, name, value)


def _set_item(holder: Any, key: Any, value: Any) -> None:
    if value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


def _set_items(holder: Any, items: dict[Any, Any]) -> None:
    for key, value in items.items():
        _set_item(holder, key, value)


def _refill(container: Any, items: Any) -> None:
    """Another thread may be reading it, so it is left alone unless it has changed."""

    def ids(of: Any) -> list[int]:
        return [*map(id, (*of, *of.values()) if isinstance(of, dict) else of)]

    if ids(container) == ids(items):
        return
    container.clear()
    if isinstance(container, dict):
        _set_items(container, items)  # a Counter's update would add
    else:
        (container.extend if isinstance(container, _SEQUENCES) else container.update)(items)


class Undo:
    def __init__(self) -> None:
        self._actions: list[Callable[[], object]] = []
        self._seen: set[int] = set()

    def add_process(self) -> None:
        """Note what a set-up commonly sets for the whole process."""
        folder, numpys, pythons = os.getcwd(), np.random.get_state(False), random.getstate()
        self._actions += [
            lambda: os.chdir(folder),
            lambda: np.random.set_state(numpys),
            lambda: random.setstate(pythons),
        ]
        for torch in generators.list_torch_modules():
            self._actions.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
        for logger in logging.root, *logging.root.manager.loggerDict.values():
            self.add(getattr(logger, "handlers", None))

    def add_lasting(self, graph: Graph, constant: Container[int]) -> None:
        """``constant`` has the addresses of large arrays that the set-up is known not to write."""
        for namespace in graph.namespaces.values():
            self._add_variables(namespace.value, [str(key)[1:] for key in namespace.parts])
        for node in reached_from(graph.roots()):
            if node.prefix is None:
                array = memory_of(node.value)
                self.add(node.value, array is None or array.ctypes.data not in constant)

    def _add_variables(self, variables: dict[str, Any], names: list[str]) -> None:
        before = {name: variables.get(name, ABSENT) for name in names}
        self._actions.append(lambda: _set_items(variables, before))

    def _add_attributes(self, holder: Any) -> None:
        def read() -> dict[str, Any]:
            return dict(vars(holder)) if isinstance(holder, type) else attributes_of(holder)

        def restore() -> None:
            now = read()
            for name in now.keys() | before.keys():
                if now.get(name, ABSENT) is not before.get(name, ABSENT):
                    _set_attribute(holder, name, before.get(name, ABSENT))

        before = read()
        self._actions.append(restore)

    def add(self, value: Any, with_memory: bool = True) -> None:
        """Note what the object holds directly."""
        kind = type(value)
        is_dpms = str(kind.__module__).partition(".")[0] == "dpm"
        if id(value) in self._seen or is_dpms or is_service(kind) or isinstance(value, ModuleType):
            return
        self._seen.add(id(value))
        saved: Any
        if (array := memory_of(value)) is not None:
            if with_memory and array.flags.writeable and not isinstance(value, np.memmap):
                self.add_memory(array, array.copy("K"))
        elif restore := devices.remember(value):
            self._actions.append(restore)
        elif isinstance(value, (dict, set, *_SEQUENCES)):
            saved = dict(value) if isinstance(value, dict) else list(value)
            self._actions.append(lambda: _refill(value, saved))
        elif isinstance(value, np.random.Generator):
            saved = value.bit_generator.state
            self._actions.append(lambda: setattr(value.bit_generator, "state", saved))
        elif isinstance(value, np.random.RandomState):
            saved = value.get_state(False)
            self._actions.append(lambda: value.set_state(saved))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            saved = value.getstate()
            self._actions.append(lambda: value.setstate(saved))
        elif isinstance(value, FunctionType):
            self._add_cells(value.__closure__ or ())
        if not isinstance(value, type) or sources.is_users_module(value.__module__):
            self._add_attributes(value)

    def add_memory(self, array: NDArray[Any], copy: NDArray[Any]) -> None:
        self._actions.append(lambda: np.copyto(array, copy))

    def add_cached(self, value: Any) -> None:
        """An array too large to copy is made read-only meanwhile."""
        is_large = isinstance(value, np.ndarray) and value.nbytes > _MOST_CACHED_BYTES
        if (
            is_large
            and value.flags.writeable
            and value.flags.owndata
            and id(value) not in self._seen
        ):
            value.flags.writeable = False
            self._actions.insert(0, lambda: value.setflags(write=True))
        self.add(value)

    def _add_cells(self, cells: Iterable[Any]) -> None:
        for cell in cells:
            with contextlib.suppress(ValueError):  # an empty cell
                held = cell.cell_contents
                self._actions.append(lambda c=cell, it=held: setattr(c, "cell_contents", it))  # type: ignore[misc]

    def apply(self) -> None:
        for action in self._actions:
            action()


def spoil(graph: Graph, it: Difference) -> bool:
    """Take away what the steps have done to a lasting value, which a newcomer would not have.

    Returns False if that cannot be done and undone.
    """
    (identity, key), old = it.slot, None if type(it.old) is Node else it.old
    value = it.content.value if it.content else None
    if (array := memory_of(value)) is not None and array.flags.writeable:
        array[...] = np.zeros((), array.dtype)
    elif isinstance(value, (dict, set, *_SEQUENCES)):
        value.clear()
    elif isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
        value.random()
    elif it.path in ("np.random", "random", "torch.random"):
        sys.modules[it.path.replace("np.", "numpy.")].seed()
    elif it.content is None and identity in graph.namespaces:
        _set_item(graph.namespaces[identity].value, key[1:], old)
    elif it.content is None and (holder := graph.nodes.get(identity)):
        if isinstance(key, str):
            _set_attribute(holder.value, key[1:], old)
        elif isinstance(holder.value, dict):
            _set_item(holder.value, key[0], old)
        elif isinstance(holder.value, _SEQUENCES):
            holder.value.clear()
        else:
            return False
    else:
        return False
    return True
