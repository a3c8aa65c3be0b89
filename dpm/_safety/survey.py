"""Taking the fingerprint of a running entry."""

import inspect
from collections.abc import Container, Iterable, Sequence
from types import FrameType
from typing import Any

import numpy as np
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.keep import Attributes
from dpm._data.kinds.rows.shares import Shares
from dpm._data.kinds.state import Values
from dpm._fingerprint import differences, sources
from dpm._fingerprint.declared import Declared
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.flow import liveness
from dpm._fingerprint.flow.liveness import Pause
from dpm._fingerprint.graph import NO_HASHES, Graph, Hashes
from dpm._fingerprint.nodes import ABSENT, ATOMS, Node
from dpm._safety import generators, messages
from dpm._world import frames
from dpm._world.world import World

MOST_OBJECTS = 10_000  # of one declared value, that are known by any other name
SCRATCH = "scratch"
_COMPREHENSIONS = "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"


def users_frames() -> list[FrameType]:
    """Return those of the function, the innermost first, without a progress bar's and the like."""
    return [
        it
        for it in frames.of_user()
        if sources.is_users_file(it.f_code.co_filename) and it.f_code.co_name not in _COMPREHENSIONS
    ]


def _is_within(path: str, outers: Iterable[str]) -> bool:
    return any(path == it or path.startswith((f"{it}.", f"{it}[")) for it in outers)


class Scratch:
    """What ``world.scratch`` has named. A fingerprint may come to it by another path."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._attributes: dict[tuple[int, str], Any] = {}  # each with its holder
        self._objects: dict[str, Any] = {}

    def add(self, names: Sequence[str]) -> None:
        self.names.update(names)
        frame = next(iter(users_frames()), None)
        variables = {**frame.f_globals, **frame.f_locals} if frame else {}
        for name in names:
            first, *attributes = name.split(".")
            holder, value = None, variables.get(first, ABSENT)
            for attribute in attributes:
                holder, value = value, inspect.getattr_static(value, attribute, ABSENT)
            if attributes and holder is not ABSENT:
                self._attributes[id(holder), attributes[-1]] = holder
            elif type(value) not in ATOMS and value is not ABSENT:
                self._objects[name] = value

    def label(self, declared: Declared) -> None:
        for holder, attribute in self._attributes:
            declared.attributes.setdefault(holder, set()).add(attribute)
        declared.objects |= dict.fromkeys(map(id, self._objects.values()), SCRATCH)

    def has(self, name: str) -> bool:
        """The function may know a global by a shorter name than a helper does."""
        return any(f".{name}".endswith(f".{it}") for it in self.names)

    def covers(self, it: Difference) -> bool:
        is_labelled = type(it.new) is Node and it.new.summary == ("declared", SCRATCH)
        is_attribute = (it.slot[0], str(it.slot[1])[1:]) in self._attributes
        return is_labelled or is_attribute or _is_within(it.path, self.names)


class Survey:
    """``variables`` are the objects of the function's call."""

    def __init__(self, world: World, variables: dict[str, Any]) -> None:
        self.world, self.variables = world, variables
        self.scratch = Scratch()

    def declared(self) -> Declared:
        world, found = self.world, Declared()
        data = world._entry.data
        blocks, kept = data[Blocks], data[Attributes]
        found.memory += [(f"array {name!r}", blocks.present(name).padded) for name in list(blocks)]
        for name, holders in kept.bound.items():
            kept.read(name)
            for attribute, holder in holders.items():
                found.attributes.setdefault(id(holder), set()).add(attribute)
        labelled = [(f"rows {name!r}", it) for name, it in data[Shares].items()]
        labelled += [(f"state {name!r}", it) for name, it in data[Values].items()]
        labelled += [(f"keep {name!r}", it) for name in kept for it in kept[name].values()]
        labelled += [(f"{kind.noun} {n!r}", it) for kind in data.values() for n, it in kind.lent()]
        labelled += [(f"cached {name!r}", it) for name, it in world._cache.items()]
        for label, value in labelled:
            if type(value) not in ATOMS:
                found.add_value(label, value, MOST_OBJECTS)
        for thing in (*world._streams.values(), *world._entry.owned[1:], *world._entry.exempt):
            if not sources.is_users_module(type(thing).__module__):
                found.objects[id(thing)] = type(thing).__name__
        if self.scratch.names:
            self.scratch.label(found)
        return found

    def take(
        self,
        paused: Iterable[FrameType] = (),
        skipped: Container[tuple[int, str]] = (),
        hashes: Hashes = NO_HASHES,
    ) -> Graph:
        variables = self.variables | generators.states()
        return Graph(variables, paused, self.declared(), skipped=skipped, hashes=hashes)

    def find_needed(
        self, graph: Graph, found: list[Difference], pauses: list[Pause], is_result: bool = True
    ) -> messages.Found:
        """Return those differences on which the rest of the function depends."""
        found = [differences.within(graph, it) for it in found if not self.scratch.covers(it)]
        if not (found and pauses):
            return []
        views = [block.padded for block in self.world._entry.data[Blocks].values()]
        lines = liveness.find_needed(graph, found, pauses, views, is_result)
        return [(it, lines[it.place]) for it in found if it.place in lines]

    def find_stale_view(self, graph: Graph) -> str | None:
        """Describe a cached value that has memory which a resize would replace."""
        data, memory = self.world._entry.data, graph.declared.memory
        if not (cached := [(label, it) for label, it in memory if label.startswith("cached ")]):
            return None
        moving = {f"array {name!r}" for name in data[Blocks].keys() - data[Blocks].bound.keys()}
        moving |= {f"rows {name!r}" for name in data[Shares]}
        for label, array in memory:
            for name, view in cached if label in moving else ():
                if np.may_share_memory(view, array):
                    return messages.stale_view(name.removeprefix("cached "), label)
        return None
