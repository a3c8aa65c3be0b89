"""Everything that a job keeps across a resize, as one member holds it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpm._data.array import Block
    from dpm._data.history import RawChange, Spell
    from dpm._data.rows import Share


Names = set[tuple[str, str]]  # each a kind and a name


@dataclass
class Loop:
    next_step: int = 0
    finished: bool = False
    steps: int | None = None


@dataclass
class Store:
    # Alike on every member.
    schedule: dict[tuple[str, int], int] = field(default_factory=dict)  # yet to fire
    loops: dict[str, Loop] = field(default_factory=dict)
    left_loop: str | None = None  # where the function was left, until it is back there
    history: list[RawChange] = field(default_factory=list)
    spells: list[Spell] = field(default_factory=list)  # as this member timed them
    tally_names: set[str] = field(default_factory=set)
    has_tallies: bool = False  # whether any member may, as of the last check
    restores: str | None = None  # "checkpoint" or "snapshot", to be read at the next entry
    snapshot_number: int = 0
    damaged_checkpoints: list[str] = field(default_factory=list)
    steps_saved: int = 0  # of all loops, at the last checkpoint
    owes_save: bool = False  # put off until after a change
    awaited_size: int = 0  # of a growth in the background, as a snapshot was taken
    next_save: float = math.inf  # by the job's clock
    agenda: Any = None  # what a cluster's newcomers need to catch up
    once: dict[str, bytes] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)

    # This member's own.
    blocks: dict[str, Block] = field(default_factory=dict)
    shares: dict[str, Share] = field(default_factory=dict)
    tallies: dict[str, Any] = field(default_factory=dict)
    paused_at: float = 0.0  # by the job's clock

    def replicated(self) -> dict[str, Any]:
        """Return what a newcomer can unpickle without the user's code. Plain types are fastest.

        The history and the spells travel by themselves, as tails.
        """
        loops = {name: (it.next_step, it.finished, it.steps) for name, it in self.loops.items()}
        own: dict[str, Any] = {"fields": {}, "blocks": {}, "shares": {}, "tallies": {}}
        return self.__dict__ | own | {"loops": loops, "history": [], "spells": []}

    @classmethod
    def from_replicated(cls, replicated: dict[str, Any]) -> Store:
        store = cls.__new__(cls)
        store.__dict__ = replicated
        store.loops = {name: Loop(*loop) for name, loop in replicated["loops"].items()}
        return store

    def at(self, loop: str) -> Store:
        """Return a view that would resume in that loop, which is running."""
        return replace(self, left_loop=loop)

    def count_steps(self) -> int:
        return sum(loop.next_step for loop in self.loops.values())

    def record_change(self, old_size: int, new_size: int, now: float, bytes_moved: int) -> None:
        if self.left_loop is not None:
            step, pause = self.loops[self.left_loop].next_step, now - self.paused_at
            self.history.append((step, old_size, new_size, pause, bytes_moved, self.paused_at))

    def _by_kind(self) -> dict[str, dict[str, Any]]:
        return {"array": self.blocks, "rows": self.shares, "state": self.fields, "once": self.once}

    def names(self) -> Names:
        """Return what has been declared."""
        names = {(kind, name) for kind, held in self._by_kind().items() for name in held}
        return names | {("tally", name) for name in self.tally_names}

    def keep_only(self, kept: Names) -> set[str]:
        """Drop all else that has been declared, and return its names."""
        dropped = self.names() - kept
        for kind, name in dropped:
            if kind == "tally":
                self.tally_names.remove(name)
            else:
                del self._by_kind()[kind][name]
        self.tallies = {name: v for name, v in self.tallies.items() if name in self.tally_names}
        return {name for _, name in dropped}

    def merge_tallies(self, shares: dict[str, Any]) -> None:
        """Take over another member's shares."""
        for name, share in shares.items():
            self.tallies[name] = self.tallies[name] + share if name in self.tallies else share
