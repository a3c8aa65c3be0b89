"""Turns noisy step times into readings whose error is known."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_BATCH_SECONDS = 0.1  # shorter stretches show the votes and the scheduler, not the work
_FEWEST, _USUAL, _LATEST, _MOST = 3, 6, 8, 30  # batches in a reading
_LEAST_SECONDS = _USUAL * _BATCH_SECONDS
_PRECISION = 0.02


class Reading(NamedTuple):
    """The time of a step. The errors are standard errors, as fractions."""

    typical: float  # without the slowest and the fastest batches
    error: float
    mean: float
    mean_error: float
    seconds: float  # that it took to measure
    until: float  # by the job's clock

    def differs(self, other: "Reading", factor: float) -> bool:
        """Whether one is that many times the other, and noise cannot explain it."""
        gap = abs(math.log(self.typical / other.typical))
        return gap > max(math.log(factor), 3 * math.hypot(self.error, other.error))


def seconds_to_read(step_seconds: float) -> float:
    """Return how long steady steps take to give a first reading after a resize."""
    batch = max(step_seconds, _BATCH_SECONDS)
    return batch + max(_FEWEST * batch, _LEAST_SECONDS)


def _trimmed_mean(times: list[float], cut: int) -> tuple[float, float]:
    """Return the mean without ``cut`` values at each end, and its error by Tukey and McLaughlin."""
    kept = sorted(times)[cut : len(times) - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    mean, centre = sum(kept) / len(kept), sum(winsorized) / len(times)
    squares = sum((time - centre) ** 2 for time in winsorized)
    return mean, math.sqrt(squares / (len(kept) * (len(kept) - 1))) / mean


@dataclass
class Meter:
    """Times the steps from one resize to the next."""

    reading: Reading | None = None  # the latest; no two share a step
    _batches: list[tuple[int, float]] = field(default_factory=list)  # steps, and their seconds
    _steps: int = 0
    _seconds: float = 0.0
    _is_warm: bool = False  # the first batch is not timed: it fills caches, and makes connections

    def add(self, steps: int, seconds: float, now: float) -> None:
        self._steps += steps
        self._seconds += seconds
        if self._seconds < _BATCH_SECONDS:
            return
        if self._is_warm:
            self._batches.append((self._steps, self._seconds))
            self._try_to_read(now)
        self._steps, self._seconds, self._is_warm = 0, 0.0, True

    def recent_mean(self) -> float | None:
        if self.reading:
            return self.reading.mean
        steps = sum(steps for steps, _ in self._batches)
        return sum(seconds for _, seconds in self._batches) / steps if steps else None

    def _try_to_read(self, now: float) -> None:
        times = [seconds / steps for steps, seconds in self._batches]
        steps, seconds = map(sum, zip(*self._batches, strict=True))
        if len(times) < _FEWEST or seconds < _LEAST_SECONDS:
            return
        typical, error = _trimmed_mean(times, len(times) // 7)
        if error > _PRECISION and len(times) > _LATEST:
            # If the work has changed among these batches, the latest agree with each other.
            latest = _trimmed_mean(times[-_LATEST:], 0)
            typical, error = latest if latest[1] < _PRECISION / 2 else (typical, error)
        # A few noisy batches may agree by chance, so they must agree better.
        if error <= (_PRECISION if len(times) >= _USUAL else _PRECISION / 5) or len(times) == _MOST:
            mean_error = _trimmed_mean(times, 0)[1]
            self.reading = Reading(typical, error, seconds / steps, mean_error, seconds, now)
            self._batches = []
