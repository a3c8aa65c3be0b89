"""Which changes of the steps a ``load`` of ``world.keep`` or ``world.keep_files`` makes up for."""

from typing import Any

from dpm._data.kinds.saved import Loadable
from dpm._fingerprint import differences
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.graph import Graph
from dpm._fingerprint.nodes import ABSENT, Node, reached_from, same_atoms
from dpm._safety import messages
from dpm._safety.messages import Found
from dpm._safety.survey import Survey, users_frames
from dpm._safety.undo import Undo, spoil
from dpm._world.entry import Entry


def _list_parts(it: Difference) -> set[str]:
    """A library's object differs as a whole, but a load may restore only some of its parts."""
    found, pending, seen = {it.path}, [(it.path, it.old, it.new)], set[tuple[Node, Node]]()
    for path, old, new in pending:
        if type(old) is not Node or type(new) is not Node:
            found.update([] if same_atoms(old, new) else [path])
        elif old.summary != new.summary:
            found.add(path)
        elif (old, new) not in seen:
            seen.add((old, new))
            for key in (old.parts | new.parts).keys() - {"globals"}:
                was, now = old.parts.get(key, ABSENT), new.parts.get(key, ABSENT)
                pending.append((f"{path}{key}", was, now))
    return found


class Loads:
    """What a ``state_dict`` has been seen to restore needs no further trial, in any entry.

    A function's save may lose other values later, or leave out what members come to differ in.
    """

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def _bound(self) -> list[tuple[Loadable[Any], str]]:
        return [(kind, name) for kind in self._entry.loadable for name in sorted(kind.bound)]

    def __bool__(self) -> bool:
        return bool(self._bound())

    def _marks(self, it: Difference) -> set[str]:
        return {f"{path} is restored" for path in _list_parts(it)}

    def _are_trusted(self) -> bool:
        return bool(self) and all(kind.bound[name].is_alike for kind, name in self._bound())

    def untried(self, changes: Found) -> Found:
        known = self._entry.store.rehearsed
        if not self._are_trusted():
            return changes
        return [it for it in changes if not self._marks(it[0]) <= known]

    def note_restored(self, changes: Found) -> None:
        if self._are_trusted():
            self._entry.store.rehearsed.update(*(self._marks(it) for it, _ in changes))

    def find_problem(self) -> str | None:
        """Describe what the last saves have found."""
        return next(filter(None, (kind.find_problem() for kind in self._entry.loadable)), None)

    def mend(self) -> None:
        """Refuse to go on if a trial has left a holder in another state. Collective."""
        for kind in self._entry.loadable:
            if problem := kind.mend(self._entry, self._entry.store.scratch_paths):
                self._entry.refuse(problem)

    def require_restored(self) -> None:
        """A cell is back at its loop, after code that nothing could rehearse. Collective."""
        for kind in self._entry.loadable:
            if problem := kind.find_loss(
                self._entry, kind.unlike | self._entry.store.scratch_paths
            ):
                self._entry.refuse(problem)

    def find_unreachable(self, changes: Found) -> Found:
        """Return those that no load can get at."""
        loads = [kind.bound[name].load for kind, name in self._bound()]
        graph = Graph({"": loads}, hashes=None)
        places = {node.identity for node in graph.nodes.values()} | graph.namespaces.keys()
        return [it for it in changes if not places & {it[0].slot[0], it[0].place}]

    def try_in_place(self, survey: Survey, changes: Found) -> str | None:
        """Take the changes away, and load. A cell has no set-up to rehearse. Collective."""
        frames, undo = users_frames(), Undo()
        graph = survey.take(frames)
        undo.add_process()
        undo.add_lasting(graph, ())
        for node in (it for it in reached_from(graph.frames) if it.prefix is None):
            undo.add(node.value)
        try:
            for it, _ in changes:
                spoil(graph, differences.within(graph, it))
            for kind, name in self._bound():
                kind.load(self._entry, name)
            slots = {it.slot for it in differences.find(survey.take(frames), graph)}
        finally:
            undo.apply()
        self.mend()
        lost = [it for it in changes if it[0].slot in slots]
        return messages.steps_change(lost) if lost else None
