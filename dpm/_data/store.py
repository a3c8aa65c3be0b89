"""Everything that a job keeps across a resize, as one member holds it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from dpm._data.history import RawChange, Spell
from dpm._data.kind import Kind
from dpm._data.kinds import KINDS

Names = set[tuple[str, str]]  # each a kind's noun and a name


@dataclass
class Loop:
    next_step: int = 0
    finished: bool = False
    steps: int | None = None


@dataclass
class Store:
    # Alike on every member.
    schedule: dict[tuple[str, int], int] = field(default_factory=dict)  # sizes yet to come
    loops: dict[str, Loop] = field(default_factory=dict)
    left_loop: str | None = None  # where the function was left, until it is back there
    history: list[RawChange] = field(default_factory=list)
    spells: list[Spell] = field(default_factory=list)  # as this member timed them
    restores: str | None = None  # "checkpoint" or "snapshot", to be read at the next entry
    snapshot_number: int = 0
    damaged_checkpoints: list[str] = field(default_factory=list)
    steps_saved: int = 0  # of all loops, at the last checkpoint
    owes_save: bool = False  # whether a checkpoint is put off until after a change
    awaited_size: int = 0  # the size that a background spawn was for, at the last snapshot
    next_save: float = math.inf  # by the job's clock
    agenda: Any = None  # what a cluster's newcomers need to catch up

    # This member's own.
    data: dict[type, Any] = field(default_factory=lambda: {kind: kind() for kind in KINDS})
    paused_at: float = 0.0  # by the job's clock

    @property
    def kinds(self) -> Iterable[Kind[Any]]:
        return self.data.values()

    def replicated(self) -> dict[str, Any]:
        """Return all but the declared data, history and spells, in plain types, which are fast."""
        loops = {name: (it.next_step, it.finished, it.steps) for name, it in self.loops.items()}
        return self.__dict__ | {"data": None, "loops": loops, "history": [], "spells": []}

    @classmethod
    def from_replicated(cls, replicated: dict[str, Any]) -> Store:
        store = cls.__new__(cls)
        store.__dict__ = replicated
        store.data = {kind: kind() for kind in KINDS}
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

    def names(self) -> Names:
        """Return what has been declared."""
        return {(kind.noun, name) for kind in self.kinds for name in kind.names()}

    def keep_only(self, kept: Names) -> set[str]:
        """Drop all else that has been declared, and return its names."""
        dropped = self.names() - kept
        for kind in self.kinds:
            kind.keep_only({name for noun, name in kept if noun == kind.noun})
        return {name for _, name in dropped}
