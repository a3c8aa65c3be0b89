"""What finished loops, phases and the like have changed. A later entry skips that code."""

from dpm._fingerprint import differences
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.graph import Graph
from dpm._fingerprint.nodes import reached_from


class Leftovers:
    def __init__(self) -> None:
        self._changes: list[Difference] = []
        self._last_end: Graph | None = None

    def add(self, changes: list[Difference], end: Graph | None = None) -> None:
        """``end`` is a fingerprint of what lasts, as that code has ended."""
        self._changes += changes
        if end and self._changes:
            self._last_end = end.release()

    def forget_overwritten(self, baseline: Graph) -> None:
        if self._last_end:
            later = {it.slot for it in differences.find(self._last_end, baseline, False)}
            self._changes = [it for it in self._changes if it.slot not in later]
            self._last_end = None

    def within(self, graph: Graph) -> list[Difference]:
        """Return those of objects that outlast the entry. A rehearsal finds any others."""
        if not self._changes:
            return []
        lasting = {node.identity for node in reached_from(graph.roots())}
        return [it for it in self._changes if it.slot[0] in lasting]
