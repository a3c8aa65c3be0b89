"""``dpm.Efficiency``: a search for the largest efficient size, made again when the work changes.

A search measures the smallest size, and then closes in on the answer by guessing from what it has
measured. Once it has settled, noise cannot move the job, because the measurements stay as they are
until steps have been clearly faster or slower for some time.

A measurement that will probably change the answer is made at once. One that only removes a doubt
waits until the job has run many times as long as the resizes for it would take.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from dpm._policies.notes import Notes
from dpm._policies.progress import Progress, explain, spell_seconds
from dpm._policies.scaling import LEAP, guess_cost, up_to
from dpm._policies.sizing import LEAST_GAIN_SECONDS, Sizing, positive_number
from dpm._policies.timing import Reading, seconds_to_read

_RESOLUTION = 1.1  # sizes that are closer than this are not told apart
_SHIFT, _LARGE_SHIFT, _COLLAPSE = 1.25, 2.0, 3.0  # factors by which a step's time changes
_IMPLAUSIBLE = 1.5  # an efficiency that suggests that the work fell between two measurements
_PATIENCE = 20  # with a doubt, as a multiple of what it costs to remove
_PAYBACK = 5  # the least that must be left of a loop for that, as a multiple of the last search
_LEAST_REST, _MOST_REST = 2, 32  # between two searches, as multiples of the first one's length


@dataclass
class _Search:
    began_at: float
    total_wait: float  # the job's, at that time
    loop_count: int
    rest: int = _LEAST_REST
    readings: dict[int, Reading] = field(default_factory=dict)  # the first at each size
    is_recheck: bool = False  # whether it is to remove a doubt
    latest: Reading | None = None
    settled_at: float | None = None
    length: float = 0.0  # in seconds, without the waits for growth
    shifted_at: float = 0.0  # since when the readings have differed from the first
    shifted_count: int = 0
    drift: float = 1.0  # by which steps have become slower since the search began
    doubt: str | None = None

    def costs(self) -> dict[int, float]:
        return {size: size * reading.typical for size, reading in self.readings.items()}

    def rested(self, notes: Notes) -> float:
        return notes.now - (self.began_at if self.settled_at is None else self.settled_at)

    def begin_again(self, notes: Notes, reading: Reading, why: str) -> "_Search":
        """Return the next search, which rests longer if it follows this one closely."""
        explain(notes, ("again", notes.now), f"measuring again: {why}")
        is_soon = self.rested(notes) < 4 * self.rest * self.length
        rest = min(2 * self.rest, _MOST_REST) if is_soon else _LEAST_REST
        return _Search(notes.now, notes.total_wait, notes.loop_count, rest, {notes.size: reading})

    def take(self, reading: Reading, notes: Notes) -> None:
        if reading == self.latest:
            return
        self.latest = reading
        as_at_first = reading._replace(typical=reading.typical / self.drift)
        first = self.readings.setdefault(notes.size, as_at_first)
        if not reading.differs(first, _SHIFT):
            self.shifted_count, self.drift = 0, 1.0
            return
        if not self.shifted_count or self.shifted_at < notes.changed_at:
            self.shifted_at, self.shifted_count = notes.now - reading.seconds, 0
        self.shifted_count += 1
        if self.shifted_count > 1:
            self.drift = reading.typical / first.typical


def _round_trip(notes: Notes) -> float:
    return 2 * notes.pause + notes.wait


def _seconds_left(progress: Progress, reading: Reading) -> float:
    if progress.steps is None:
        return math.inf
    return (progress.steps - progress.step) * reading.typical


def _horizon(progress: Progress, reading: Reading) -> float:
    """Return how long the job is likely to go on. After several loops, more will follow."""
    has_many_loops = progress._notes.loop_count > 2
    return max(_seconds_left(progress, reading), progress.seconds * has_many_loops)


class Efficiency(Sizing):
    """A policy: the largest of ``sizes`` whose parallel efficiency is ``at_least`` that.

    The efficiency of a size is its speed-up over the smallest of ``sizes``, divided by how many
    times larger it is. The job runs for some steps at the smallest size and at a few others, and
    does so again when its work changes.

    Args:
        at_least: A fraction, such as 0.7.
        sizes: Those that the job may have, such as ``range(2, 65)``. None stands for 1 up to the
            slots that the job has.
    """

    def __init__(self, at_least: float, sizes: Iterable[int] | None) -> None:
        super().__init__(sizes)
        self._at_least = positive_number(at_least, "at_least")
        if self._at_least > 1:
            raise ValueError(f"at_least must be a fraction up to 1, such as 0.7, not {at_least!r}")

    def _choose(self, progress: Progress, reading: Reading, sizes: list[int]) -> int | None:
        notes = progress._notes
        if "efficiency" not in notes.memory:
            notes.memory["efficiency"] = _Search(notes.now, notes.total_wait, notes.loop_count)
        search: _Search = notes.memory["efficiency"]
        search.take(reading, notes)
        if len(sizes) == 1:
            advice = ". Name more with --sizes" * (self._sizes is None)
            explain(notes, ("only", sizes[0]), f"size {sizes[0]} is the only one to be had{advice}")
            return sizes[0]
        if sizes[0] not in search.readings:
            return self._measure_smallest(progress, reading, search, sizes[0])
        if renewed := self._renew(progress, reading, search, sizes):
            notes.memory["efficiency"] = renewed
            return self._choose(progress, reading, sizes)
        return self._close_in(progress, reading, search, sizes)

    def _measure_smallest(
        self, progress: Progress, reading: Reading, search: _Search, smallest: int
    ) -> int:
        notes = progress._notes
        seconds = seconds_to_read(reading.typical * notes.size / smallest) + 2 * notes.pause
        if notes.wish != smallest and 4 * seconds > _horizon(progress, reading):
            text = f"staying at size {notes.size}: the loop ends too soon to measure size"
            explain(notes, ("short", notes.size), f"{text} {smallest}")
            return notes.size
        text = f"trying size {smallest}, against which efficiency is measured"
        explain(notes, ("try", smallest), text)
        return smallest

    def _passing(self, costs: Mapping[int, float], sizes: list[int], base: int) -> list[int]:
        return [size for size in sizes if guess_cost(costs, size) * self._at_least <= costs[base]]

    def _close_in(
        self, progress: Progress, reading: Reading, search: _Search, sizes: list[int]
    ) -> int:
        notes, costs, base = progress._notes, search.costs(), sizes[0]
        best = self._passing(costs, sorted(costs.keys() & sizes), base)[-1]
        trial = self._find_trial(progress, reading, search, sizes, best)
        if trial and self._pays(progress, reading, trial, is_trial=True):
            text = f"size {notes.size} takes {spell_seconds(reading.typical)} a step"
            if notes.size != base:
                text += f", and is {costs[base] / costs[notes.size]:.0%} efficient"
            explain(notes, ("try", trial), f"trying size {trial}: {text}")
            return trial
        if not self._pays(progress, reading, best, is_trial=False):
            return notes.size
        if search.settled_at is None and best == notes.size:
            search.settled_at = notes.now
            search.length = notes.now - search.began_at - (notes.total_wait - search.total_wait)
            if costs[base] / costs[best] > _IMPLAUSIBLE and not search.is_recheck:
                search.doubt = f"size {best} seemed {costs[base] / costs[best]:.0%} efficient"
        found = ", ".join(f"{costs[base] / costs[size]:.0%} at {size}" for size in sorted(costs))
        text = f"keeping to size {best} for an efficiency of {self._at_least:.0%}: it is {found}"
        explain(notes, ("keep", best), text)
        return best

    def _find_trial(
        self, progress: Progress, reading: Reading, search: _Search, sizes: list[int], best: int
    ) -> int | None:
        """Return a size between the best so far and the next that has failed, to be measured."""
        notes, costs, base = progress._notes, search.costs(), sizes[0]
        failing = set(costs) - set(self._passing(costs, list(costs), base))
        failed = min((size for size in failing if size > best), default=math.inf)
        between = [
            size
            for size in sizes
            if size not in costs and best < size <= failed / _RESOLUTION
            if size >= best * _RESOLUTION or size == sizes[-1]
        ]
        if likely := self._passing(costs, up_to(between, LEAP * best), base):
            return likely[-1]
        # The cost may stay low and then rise steeply, as where the cores of a host run out.
        below = {size: cost for size, cost in costs.items() if size <= best}
        possible = self._passing(below, up_to(between, math.sqrt(best * failed)), base)
        if possible and self._can_afford_doubt(progress, reading, notes.changed_at):
            return possible[-1]
        return None

    def _pays(self, progress: Progress, reading: Reading, size: int, is_trial: bool) -> bool:
        """Whether enough of the job is left to make up for the resize."""
        notes = progress._notes
        if size in (notes.size, notes.wish):
            return True
        seconds = _horizon(progress, reading) - notes.wait * (size > notes.size)
        share = 1 - min(size, notes.size) / max(size, notes.size)
        return seconds * share > (3 if is_trial else 1) * notes.pause + LEAST_GAIN_SECONDS

    def _can_afford_doubt(self, progress: Progress, reading: Reading, since: float) -> bool:
        notes = progress._notes
        seconds = min(notes.now - since, _seconds_left(progress, reading))
        return seconds >= _PATIENCE * _round_trip(notes)

    def _renew(
        self, progress: Progress, reading: Reading, search: _Search, sizes: list[int]
    ) -> _Search | None:
        """Return a new search if the measurements no longer hold, and it is time for one."""
        notes = progress._notes
        if search.loop_count != notes.loop_count:
            search.loop_count, search.doubt = notes.loop_count, "another loop has begun"
        rested = search.rested(notes)
        if rested < search.rest * search.length:
            return None
        # The more a resize costs, and the longer the work was steady, the longer a shift must last.
        lasting = max(4 * notes.pause, notes.wait / 4, min(rested / 50, 60))
        if search.shifted_count > 1 and notes.now - search.shifted_at >= lasting:
            return self._follow_shift(progress, reading, search, sizes)
        if search.shifted_count or search.settled_at is None or not search.doubt:
            return None
        is_long = _seconds_left(progress, reading) > _PAYBACK * search.length
        if is_long and self._can_afford_doubt(progress, reading, search.settled_at):
            return replace(search.begin_again(notes, reading, search.doubt), is_recheck=True)
        return None

    def _follow_shift(
        self, progress: Progress, reading: Reading, search: _Search, sizes: list[int]
    ) -> _Search | None:
        notes, size = progress._notes, progress.size
        before, after = search.readings[size].typical, reading.typical
        costs, gain = self._foresee(search, size, after, sizes)
        is_affordable = self._can_afford_doubt(progress, reading, search.shifted_at)
        if not (
            max(gain, 1 / gain) > _RESOLUTION
            or (before > _COLLAPSE * after and size > sizes[0])
            or (is_affordable and max(before / after, after / before) > _LARGE_SHIFT)
        ):
            return None
        why = f"a step has gone from {spell_seconds(before)} to {spell_seconds(after)}"
        renewed = search.begin_again(notes, reading, why)
        if gain > _RESOLUTION and size > sizes[0] and not is_affordable:
            # Members that are given back to measure the smallest size may be slow to return.
            for smaller in (each for each in costs if each < size):
                renewed.readings[smaller] = reading._replace(typical=costs[smaller] / smaller)
            renewed.doubt = f"the time at size {sizes[0]} was only inferred"
        return renewed

    def _foresee(
        self, search: _Search, size: int, step_seconds: float, sizes: list[int]
    ) -> tuple[dict[int, float], float]:
        """Return the costs if only the parallel work has changed, and how the answer then grows."""
        old, base = search.costs(), sizes[0]
        more = size * step_seconds - old[size]
        new = {each: max(cost + more, cost * 1e-9) for each, cost in old.items()}
        return new, self._passing(new, sizes, base)[-1] / self._passing(old, sizes, base)[-1]
