"""The record of how the code that is being followed reads and writes the values that differ."""

import collections
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from dpm._fingerprint.declared import memory_of
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.flow import regions
from dpm._fingerprint.flow.regions import View
from dpm._fingerprint.flow.values import CLOCK, UNKNOWN, Within, is_abstract, is_clock, is_constant
from dpm._fingerprint.graph import Graph
from dpm._fingerprint.nodes import ABSENT, Node, Slot

Line = tuple[str, int]  # a file's name, and a line's number
# What has certainly been written on the way here: by slot the value, and under these tags the
# parts of arrays and the whole objects.
Written = dict[Any, Any]
_REGION, _CONTENT = object(), object()


class Write(enum.Enum):
    CLOCK = enum.auto()
    CONSTANT = enum.auto()
    COUNT = enum.auto()  # adds a constant
    OTHER = enum.auto()


def kind_of_write(value: Any) -> Write:
    return Write.CLOCK if is_clock(value) else Write.CONSTANT if is_constant(value) else Write.OTHER


def _is_timer(kinds: Iterable[Write]) -> bool:
    return set(kinds) - {Write.CONSTANT} == {Write.CLOCK}


class Usage:
    def __init__(self, graph: Graph, differences: list[Difference], declared: list[View]) -> None:
        self._graph, self._declared = graph, declared
        self._slots = {it.slot for it in differences if it.content is None}
        self._contents = {it.place for it in differences if it.content and not it.content.array}
        self._arrays: dict[Any, View] = {}
        self._array_slots: dict[Slot, Any] = {}
        for it in differences:
            if it.content and it.content.array:
                memory = memory_of(it.content.value)
                if memory is None:
                    self._contents.add(it.place)
                else:
                    self._arrays[it.place], self._array_slots[it.slot] = memory, it.place
        self._leading = self._find_leading()
        self.line: Line = "", 0
        self.varying: dict[Slot, Any] = {}  # what the loop assigns, as known from earlier passes
        self.has_swaps = False
        self.standing: list[Any] = []  # the buffers that persistent requests fill
        self.restart()

    def restart(self) -> None:
        self.written: Written | None = {}  # None where no code gets to
        self.writes: list[tuple[Any, Write, Line]] = []  # to any place
        self._reads: dict[Any, Line] = {}
        self._array_reads: dict[Any, dict[Any, tuple[View, list[View], Line]]] = {}
        self._array_writes: dict[Any, dict[Any, View]] = {place: {} for place in self._arrays}

    def _find_leading(self) -> set[Node]:
        """Return the nodes from which there is a way to a difference."""
        graph, holders = self._graph, collections.defaultdict(list)
        places = {holder for holder, _ in self._slots} | self._contents | self._arrays.keys()
        nodes = [*graph.nodes.values(), *graph.roots()]
        for node in nodes:
            for part in node.parts.values():
                if type(part) is Node:
                    holders[part].append(node)
        found = {node for node in nodes if node.identity in places}
        pending = list(found)
        for node in pending:
            fresh = set(holders[node]) - found
            found |= fresh
            pending += fresh
        return found

    def _below(self, roots: Iterable[Node | None]) -> Iterator[Node | Slot]:
        """Give the nodes and slots that lead to differences, but not past what has been written."""
        written = self.written or {}
        pending = [root for root in roots if root in self._leading]
        seen = set(pending)
        for node in pending:
            if node is None or (_CONTENT, node.identity) in written:
                continue
            yield node
            for key, part in node.parts.items():
                if (slot := (node.identity, key)) in self._slots or slot in written:
                    yield slot
                elif type(part) is Node and part in self._leading and part not in seen:
                    seen.add(part)
                    pending.append(part)

    # ---- Reading ----

    def load(self, slot: Slot, present: Any) -> Any:
        written = self.written or {}
        if slot in written:
            return written[slot]
        if (_CONTENT, slot[0]) in written:
            return UNKNOWN
        for place in {slot} & self._slots | {slot[0]} & self._contents:
            self._reads.setdefault(place, self.line)
        if present is ABSENT or is_constant(present):
            return self.varying.get(slot, UNKNOWN if present is ABSENT else present)
        return present

    def _read_array(self, view: View) -> None:
        fresh = {key: it for key, it in (self.written or {}).items() if key[0] is _REGION}
        for place, array in self._arrays.items():
            if np.may_share_memory(view, array):
                reads = self._array_reads.setdefault(place, {})
                key = regions.key_of(view), frozenset(fresh)
                reads.setdefault(key, (view, [*fresh.values()], self.line))

    def read(self, value: Any) -> None:
        """Something may look at all of an object that exists now."""
        if (view := memory_of(value)) is not None:
            self._read_array(view)
        self.read_nodes([self._graph.nodes.get(id(value))])

    def read_nodes(self, roots: Iterable[Node | None]) -> None:
        written = self.written or {}
        for part in self._below(roots):
            if not isinstance(part, Node):
                if part not in written:
                    self._reads.setdefault(part, self.line)
                elif (view := memory_of(written[part])) is not None:
                    self._read_array(view)
            elif part.identity in self._arrays:
                self._read_array(self._arrays[part.identity])
            elif part.identity in self._contents:
                self._reads.setdefault(part.identity, self.line)

    # ---- Writing ----

    def note(self, place: Any, kind: Write) -> None:
        self.writes.append((place, kind, self.line))

    def store(self, slot: Slot, value: Any) -> None:
        self.note(slot, kind_of_write(value))
        if slot[0] in self._contents:
            self.note(slot[0], kind_of_write(value))
        if (place := self._array_slots.get(slot)) is not None:
            if is_abstract(value):
                self._array_writes[place][None] = self._arrays[place]
            else:
                self.has_swaps = True
        if self.written is not None:
            self.written[slot] = value

    def change(self, value: Any, kind: Write) -> None:
        """Something writes into an object, but perhaps not all of it."""
        while type(value) is Within:
            value = value.holder
        if is_abstract(value):
            return
        self.note(id(value), kind)
        views = [memory_of(value)]
        for part in self._below([self._graph.nodes.get(id(value))]):
            place = part.identity if isinstance(part, Node) else part
            self.note(place, kind)
            views.append(self._arrays.get(place))
        for view in views:
            for place, array in self._arrays.items() if view is not None else ():
                if view is not None and np.may_share_memory(view, array):
                    self.note(place, kind)
                    self._array_writes[place][regions.key_of(view)] = view

    def overwrite(self, value: Any, kind: Write) -> None:
        """Something replaces all that is in an object."""
        self.change(value, kind)
        if self.written is None or is_abstract(value):
            return
        if (view := memory_of(value)) is None:
            self.written[_CONTENT, id(value)] = None
        elif any(np.may_share_memory(view, array) for array in self._arrays.values()):
            self.written[_REGION, regions.key_of(view)] = view

    # ---- Branches ----

    def fork(self) -> Written | None:
        return None if self.written is None else dict(self.written)

    def join(self, *branches: Written | None) -> list[Any]:
        """Go on with what all have written. Returns the values that are lost track of."""
        reached = [it for it in branches if it is not None]
        if len(reached) < 2:
            self.written = reached[0] if reached else None
            return []
        self.written, lost = {}, []
        for key in set().union(*reached):
            values = [it[key] for it in reached if key in it]
            is_alike = key[0] is _REGION or all(it is values[0] for it in values)
            if len(values) == len(reached):
                self.written[key] = values[0] if is_alike else UNKNOWN
            if key[0] is not _REGION and not (is_alike and key in self.written):
                lost += values
        return lost

    # ---- The outcome ----

    def _kinds(self) -> dict[Any, set[Write]]:
        kinds = collections.defaultdict(set)
        for place, kind, _ in self.writes:
            kinds[place].add(kind)
        return kinds

    def learn(self) -> bool:
        """Note which variables the loop assigns, and return whether the next pass would differ."""
        kinds, before = self._kinds(), self.varying
        slots = (it for it in kinds if type(it) is tuple and type(it[0]) in (int, tuple))
        self.varying = before | {it: CLOCK if _is_timer(kinds[it]) else UNKNOWN for it in slots}
        return self.varying != before

    def _first_stale_read(self, place: Any) -> Line | None:
        array = self._arrays[place]
        changing = [*self._array_writes[place].values()] or [array]
        declared = [it for it in self._declared if np.may_share_memory(it, array)]
        for view, fresh, line in self._array_reads.get(place, {}).values():
            if regions.is_stale(array, view, fresh + declared, changing):
                return line
        return None

    def find_timers(self) -> set[Any]:
        return {place for place, kinds in self._kinds().items() if _is_timer(kinds)}

    def find_read(self) -> dict[Any, Line]:
        """Return the places whose old values are needed, each with the line that tells most."""
        kinds, lines = self._kinds(), dict(self._reads)
        lines |= {it: line for it in self._arrays if (line := self._first_stale_read(it))}
        changed_at = {place: line for place, _, line in reversed(self.writes)}
        return {
            place: changed_at.get(place, line)
            for place, line in lines.items()
            if not _is_timer(kinds[place])
        }
