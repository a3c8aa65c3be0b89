"""What the built-in policies share."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from dpm._base import checks
from dpm._policies.notes import YIELD_SECONDS
from dpm._policies.progress import Progress, explain
from dpm._policies.timing import Reading

MOST_SIZES = 1_000_000
LEAST_GAIN_SECONDS = 0.5  # a request that is to gain less may well come after the last step


def positive_number(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{what} must be above 0 and finite, not {value!r}")
    return float(value)


def _check_sizes(sizes: Any) -> list[int]:
    if isinstance(sizes, (str, bytes)) or not isinstance(sizes, Iterable):
        raise TypeError(f"sizes must be integers, such as range(2, 65) or [2, 4, 8], not {sizes!r}")
    checked = {checks.integer(size, "each of sizes", 1, MOST_SIZES) for size in sizes}
    if not checked:
        raise ValueError(f"sizes must hold a size, but {sizes!r} is empty")
    return sorted(checked)


class Sizing:
    """A policy that chooses among sizes. It never changes: what it learns is in the job's notes."""

    def __init__(self, sizes: Iterable[int] | None) -> None:
        self._sizes = None if sizes is None else _check_sizes(sizes)

    def __call__(self, progress: Progress) -> int | None:
        """Return the size that the job should have, or None while there is nothing to go by."""
        notes = progress._notes
        if notes.now < notes.yields_until:
            text = f"the policy did not ask for size {notes.size}, and leaves it for"
            explain(notes, ("yield", notes.size), f"{text} {YIELD_SECONDS:g} s")
            return None
        if (reading := notes.meter.reading) is None:
            return None
        # Choosing takes a look at every size, so it is done only when there is news.
        key, news = f"choice of {type(self).__name__}", (reading, len(notes.refused))
        if notes.memory.get(key, (None,))[0] != news:
            sizes = notes.within_reach(self._sizes or list(range(1, notes.slots + 1)))
            notes.memory[key] = news, self._choose(progress, reading, sizes)
        choice: int | None = notes.memory[key][1]
        return choice

    def _choose(self, progress: Progress, reading: Reading, sizes: list[int]) -> int | None:
        raise NotImplementedError
