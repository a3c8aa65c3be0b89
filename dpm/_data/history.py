"""``world.history``: the resizes so far, and their plot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Plain tuples pickle ten times faster than named ones.
RawChange = tuple[int, int, int, float, int, float]
Spell = tuple[float, float, int, int]  # a run of steps at one size: from, until, steps, size
Mark = tuple[int, int]  # a list's length, and a hash of its last entry
Tail = tuple[int, list[Any]]  # an index, and a list's entries from there on


def _hash(entry: RawChange | Spell) -> int:
    """Hash the first field and the last: one is a time, and both are alike on every member."""
    return hash((entry[0], entry[-1]))


def mark(entries: Sequence[RawChange | Spell]) -> Mark:
    """Say how much of a job's changes, or of its spells, this is."""
    return len(entries), _hash(entries[-1]) if entries else 0


def tail(entries: Sequence[RawChange | Spell], marks: Iterable[Sequence[int]]) -> Tail:
    """Return what the processes with those marks lack, so that a resize need not copy all.

    That is everything if a mark is from another job, or from steps that a recovery has undone.
    It includes the last entry that they have, as a change learns its pause late.
    """
    start = min(
        length - 1 if 0 < length <= len(entries) and _hash(entries[length - 1]) == last else 0
        for length, last in marks
    )
    return start, list(entries[start:])


def extend(entries: list[Any], news: Tail) -> list[Any]:
    """Return the entries brought up to date. Unless all are new, it is the same list."""
    start, added = news
    if start == 0:
        return list(added)
    entries[start:] = added
    return entries


class Change(NamedTuple):
    """One resize. ``step`` is the first at the new size; ``pause`` is in seconds, from ``time``."""

    step: int
    old_size: int
    new_size: int
    pause: float
    bytes_moved: int
    time: float  # by world.clock


def describe(change: Change) -> str:
    return (
        f"step {change.step}: {change.old_size} -> {change.new_size} members, paused "
        f"{change.pause * 1e3:.1f} ms, moved {change.bytes_moved:,} bytes"
    )


class History(list[Change]):
    """A list of the changes, which can plot itself."""

    def __init__(self, changes: Iterable[RawChange] = (), spells: Iterable[Spell] = ()) -> None:
        super().__init__(Change(*change) for change in changes)
        self._spells = list(spells)

    def plot(self) -> Figure:
        """Return a matplotlib figure of the size, the mean step time and the pauses over time."""
        try:
            from matplotlib import pyplot, ticker
        except ImportError as error:
            raise ImportError("history.plot() needs matplotlib: pip install matplotlib") from error

        sizes = [(t, size) for start, end, _, size in self._spells for t in (start, end)]
        for change in self:
            sizes += [(change.time, change.old_size), (change.time + change.pause, change.new_size)]
        sizes.sort()
        zero = sizes[0][0] if sizes else 0.0
        step_times = [
            (t - zero, height * (end - start) / steps * 1e3)
            for start, end, steps, _ in self._spells
            for t, height in ((start, 1), (end, 1), (end, math.nan))
        ]

        figure, axes = pyplot.subplots(3, sharex=True, figsize=(7, 4), layout="constrained")
        pyplot.close(figure)  # or a notebook would show it twice
        axes[0].step([t - zero for t, _ in sizes], [size for _, size in sizes], where="post", lw=2)
        axes[0].yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        axes[1].plot([t for t, _ in step_times], [ms for _, ms in step_times], "C2", lw=2)
        times, pauses = [c.time - zero for c in self], [c.pause * 1e3 for c in self]
        axes[2].vlines(times, 0, pauses, "C3")
        axes[2].plot(times, pauses, "C3o")
        axes[2].set_xlabel("time (s)")
        for panel, label in zip(axes, ("members", "step (ms)", "pause (ms)"), strict=True):
            panel.set_ylabel(label)
            panel.set_ylim(0, panel.get_ylim()[1] * 1.15)
            panel.grid(alpha=0.3)
        figure.align_ylabels()
        return figure
