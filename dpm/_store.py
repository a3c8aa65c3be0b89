"""Everything that a job keeps across a resize, as one member holds it."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ._array import Block
    from ._rows import Share


class Change(NamedTuple):
    """One resize. ``step`` is the first at the new size; ``pause`` is in seconds, from ``time``."""

    step: int
    old_size: int
    new_size: int
    pause: float
    bytes_moved: int
    time: float  # by world.clock


@dataclass
class Loop:
    next_step: int = 0
    finished: bool = False


@dataclass
class Store:
    # Alike on every member.
    schedule: dict[tuple[str, int], int] = field(default_factory=dict)  # yet to fire
    loops: dict[str, Loop] = field(default_factory=dict)
    left_loop: str | None = None  # where the function was left, until it is back there
    # Each a Change, but plain tuples pickle ten times faster.
    history: list[tuple[int, int, int, float, int, float]] = field(default_factory=list)
    once: dict[str, bytes] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)

    # This member's own.
    blocks: dict[str, Block] = field(default_factory=dict)
    shares: dict[str, Share] = field(default_factory=dict)
    tallies: dict[str, Any] = field(default_factory=dict)
    paused_at: float = 0.0  # by the job's clock

    def add_to_tally(self, name: str, value: Any) -> None:
        if name in self.tallies:
            self.tallies[name] = self.tallies[name] + value
        else:
            self.tallies[name] = copy.deepcopy(value)  # the caller may reuse its buffer
