"""Guesses how a job runs at sizes that it has not had.

A step's *cost* is its seconds times the size. Under Amdahl's law that is a straight line in the
size, and a level one if the job scales perfectly.
"""

import bisect
import itertools
import math
from collections.abc import Mapping

LEAP = 4  # how many times larger a job may become on a guess
_LEAST_SPAN = 1.5  # between sizes that are closer, a slope is mostly noise


def guess_cost(costs: Mapping[int, float], size: int) -> float:
    """Interpolate between the measured ``costs``, or go on beyond them."""
    sizes = sorted(costs)
    if sizes[0] < size <= sizes[-1]:
        place = bisect.bisect_left(sizes, size)
        return costs[sizes[place]] + _slope(costs, *sizes[place - 1 : place + 1]) * (
            size - sizes[place]
        )
    end = sizes[0] if size <= sizes[0] else sizes[-1]
    far = [each for each in sizes if max(each / end, end / each) >= _LEAST_SPAN]
    slope = _slope(costs, end, min(far, key=lambda each: abs(each - end))) if far else 0.0
    # Fewer members are never guessed to be faster, nor more to be cheaper.
    return max(costs[end] + max(slope, 0.0) * (size - end), costs[end] * min(size / end, 1))


def _slope(costs: Mapping[int, float], one: int, other: int) -> float:
    return (costs[one] - costs[other]) / (one - other)


def find_dip(costs: Mapping[int, float], sizes: list[int]) -> int | None:
    """Return a size that may be faster than all that were measured, though no line says so.

    It lies between the fastest and a neighbour that is far away, yet hardly differs in speed.
    """
    seconds = {size: cost / size for size, cost in costs.items()}
    fastest = min(seconds, key=seconds.__getitem__)
    for low, high in itertools.pairwise(sorted(costs)):
        if fastest in (low, high) and high >= LEAP * low and seconds[low] < 2 * seconds[high]:
            between = [size for size in sizes if low < size < high]
            if between:
                return up_to(between, math.sqrt(low * high))[-1]
    return None


def up_to(sizes: list[int], most: float) -> list[int]:
    """Return those of the sorted sizes that are no larger, or else the first."""
    return sizes[: max(bisect.bisect_right(sizes, most), 1)]
