"""``dpm.Deadline``: the smallest size that finishes the loop in time.

It forecasts the end of the loop at each size, from the pace at the present one and from how the
pace changed at earlier resizes. A job grows when it would be late, and shrinks only when it would
still be well in time, so noise between the two moves nothing.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dpm._policies.notes import Notes
from dpm._policies.progress import Progress, explain, spell_seconds
from dpm._policies.scaling import LEAP, find_dip, guess_cost, up_to
from dpm._policies.sizing import LEAST_GAIN_SECONDS, Sizing, positive_number
from dpm._policies.timing import Reading

# Shares of the time that is left.
_LATE, _AIM, _AMPLE = 0.97, 0.9, 0.85
_MEMORY = 0.05  # over which the pace is averaged
_LEAST_STAY = 0.02  # at a size, before the job shrinks

_WORTHWHILE = 0.9  # a resize must bring the size or the time down to this share
_NEW_WORK = 2.0  # a factor in a step's time, beyond which the job may scale differently


@dataclass
class _Pace:
    size: int = 0
    loop_count: int = 0
    latest: Reading | None = None
    mean: float = 0.0  # seconds a step
    variance: float = 0.0  # of that mean
    seconds: float = 0.0  # that it is taken over
    costs: dict[int, float] = field(default_factory=dict)  # at each size, of one and the same work
    came_at: float = 0.0  # to this size
    has_shrunk: bool = False
    rest: float = 0.0  # before the job shrinks; longer each time that it had to grow back

    def take(self, reading: Reading, notes: Notes, memory_seconds: float) -> None:
        if reading == self.latest:
            return
        cost = notes.size * reading.typical
        if self.latest and notes.size != self.size:
            scale = self.size * self.latest.typical / self.costs[self.size]
            self.costs = {size: each * scale for size, each in self.costs.items()}
            self.costs[notes.size] = cost
            if notes.size > self.size and self.has_shrunk:
                self.rest = 2 * max(self.rest, notes.changed_at - self.came_at)
            self.has_shrunk, self.came_at = notes.size < self.size, notes.changed_at
        elif not 1 / _NEW_WORK < self.costs.get(notes.size, 0.0) / cost < _NEW_WORK:
            self.costs = {notes.size: cost}
        if (notes.size, notes.loop_count) != (self.size, self.loop_count):
            self.seconds = 0.0
        self.size, self.loop_count, self.latest = notes.size, notes.loop_count, reading
        self.seconds = min(self.seconds, memory_seconds) + reading.seconds
        # A mean over steps: a slow reading counts by its steps, not by its seconds.
        share = reading.seconds / self.seconds
        steps = share / reading.mean + ((1 - share) / self.mean if share < 1 else 0.0)
        weight, self.mean = share / reading.mean / steps, 1 / steps
        error = reading.mean * reading.mean_error
        self.variance = (1 - weight) ** 2 * self.variance + (weight * error) ** 2

    def at(self, size: int) -> float:
        return self.mean * self.size / size * guess_cost(self.costs, size) / self.costs[self.size]

    def doubt(self) -> float:
        """Return the share by which the mean may well be wrong."""
        return min(2 * math.sqrt(self.variance) / self.mean, 0.5)


class Deadline(Sizing):
    """A policy: the smallest of ``sizes`` that finishes the running loop in time.

    If none does, it is the fastest. An endless loop keeps the size that it has.

    Args:
        seconds: The time that the job has, from the start of the run.
        sizes: Those that the job may have, such as ``range(2, 65)``. None stands for 1 up to the
            slots that the job has.
    """

    def __init__(self, seconds: float, sizes: Iterable[int] | None) -> None:
        super().__init__(sizes)
        self._seconds = positive_number(seconds, "seconds")

    def _seconds_left(self, progress: Progress) -> float:
        return self._seconds - progress.seconds

    def _choose(self, progress: Progress, reading: Reading, sizes: list[int]) -> int | None:
        notes, left = progress._notes, max(self._seconds_left(progress), 0.0)
        if progress.steps is None:
            explain(notes, "endless", "an endless loop cannot meet a deadline, and keeps its size")
            return None
        steps = progress.steps - progress.step
        pace: _Pace = notes.memory.setdefault("deadline", _Pace())
        pace.take(reading, notes, _MEMORY * max(left, steps * reading.typical))

        def forecast(size: int) -> float:
            if size == notes.size:
                return steps * pace.mean
            wait = min(notes.wait * (size > notes.size), steps * pace.mean)
            return wait + notes.pause + (steps - wait / pace.mean) * pace.at(size)

        if forecast(notes.size) < 2 * LEAST_GAIN_SECONDS:
            return None
        if forecast(notes.size) * (1 - pace.doubt()) > _LATE * left or notes.size not in sizes:
            size = self._hurry(notes, pace, sizes, forecast, left)
        elif notes.wish in sizes and notes.wish > notes.size:
            size = notes.wish if forecast(notes.size) > _AIM * left else notes.size
        else:
            size = self._relax(progress, pace, sizes, forecast, left)
        self._explain(notes, size, forecast, left, pace.doubt())
        return size

    def _hurry(
        self,
        notes: Notes,
        pace: _Pace,
        sizes: list[int],
        forecast: Callable[[int], float],
        left: float,
    ) -> int:
        size = next((size for size in sizes if forecast(size) <= _AIM * left), None)
        can_explore = size is None and forecast(notes.size) > 10 * (notes.pause + notes.wait)
        if can_explore and (dip := find_dip(pace.costs, sizes)):
            return dip
        if size is None:
            near = up_to(sizes, LEAP * notes.size)
            least = min(map(forecast, near))
            size = next(size for size in near if forecast(size) * _LATE <= least)
            is_slight = forecast(size) > _WORTHWHILE * forecast(notes.size)
            if is_slight and forecast(size) > left and notes.size in sizes:
                size = notes.size
        # A new request would go to the back of the queue.
        if notes.wish in sizes and forecast(notes.wish) <= max(left, forecast(size) / _WORTHWHILE):
            return notes.wish
        return size

    def _relax(
        self,
        progress: Progress,
        pace: _Pace,
        sizes: list[int],
        forecast: Callable[[int], float],
        left: float,
    ) -> int:
        notes = progress._notes
        if notes.wish in sizes:
            return notes.wish
        if min(pace.seconds, notes.now - pace.came_at) < _LEAST_STAY * forecast(notes.size):
            return notes.size
        if notes.now - pace.came_at < pace.rest:
            return notes.size
        if forecast(notes.size) < max(10 * notes.pause, progress.seconds / 4):
            return notes.size
        # There must be time to grow back, should the forecast be wrong.
        ample = _AMPLE * (left - notes.wait) / (1 + pace.doubt())
        smaller = (size for size in sizes if size <= _WORTHWHILE * notes.size)
        return next((size for size in smaller if forecast(size) <= ample), notes.size)

    def _explain(
        self, notes: Notes, size: int, forecast: Callable[[int], float], left: float, doubt: float
    ) -> None:
        is_late = forecast(size) * (1 - doubt) > left
        if not is_late and notes.last_topic == ("deadline", size, True):
            return  # or a forecast that wavers round the deadline would be told again and again
        text = f"the rest of the loop takes about {spell_seconds(forecast(size))}"
        if size != notes.size:
            text += f" there and {spell_seconds(forecast(notes.size))} at size {notes.size}"
        text += f", with {spell_seconds(left)} left" if left else ", and the time is up"
        text += ". No size within reach is in time" * is_late
        verb = "keeping to" if size == notes.size else "going to"
        explain(notes, ("deadline", size, is_late), f"{verb} size {size} for the deadline: {text}")
