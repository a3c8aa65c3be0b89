"""The order of ``check_elastic``'s trials, and its verdict."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dpm._base.errors import UsageError
from dpm._testing import diagnosis
from dpm._testing.comparison import Difference, Tolerance, find_difference
from dpm._testing.file_contents import find_file_difference
from dpm._testing.trials import Report, Trials

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class _RefusedChange(UsageError, AssertionError):
    """A function that dpm refuses to resize or to save has failed the check too."""


def check(trials: Trials, comm: Intracomm, tolerance: Tolerance) -> Any:
    """Return the result at a fixed size. Collective."""
    (expected, loops, most), files = trials.at_fixed_size(), trials.written
    if expected is None and not comm.bcast(bool(files)):
        raise UsageError(
            "check_elastic needs a function whose rank 0 returns a result to compare, or which "
            "writes a file"
        )
    if not any(loops.values()) or most == 1:
        raise UsageError("check_elastic needs a function that has world.steps() and can resize")

    for name, count in loops.items():
        chosen = {min(1, count - 1), 2, count // 2, count // 2 + 1}  # odd and even steps
        trials.places += [(name, step) for step in sorted(chosen) if 0 <= step < count]
    first = comm.size - (most == comm.size)  # one more is always possible, and is spawned
    small = max(first // 2, 1)
    schedule = dict(zip(trials.places, itertools.cycle([first + 1, small])))
    ways: dict[str, Callable[[], Report]] = {
        f"with the resizes {schedule}": functools.partial(trials.with_resizes, first, schedule),
        f"when stopped and resumed at {trials.places}": lambda: trials.with_stops(
            itertools.cycle([comm.size, small if small < comm.size else 2])
        ),
    }
    for is_resumed, (way, attempt) in enumerate(ways.items()):
        try:
            value = attempt().value
        except UsageError as error:
            raise _RefusedChange(str(error)) from None
        own = None if comm.rank else find_difference(expected, value, tolerance, "the result")
        is_in_file = comm.rank == 0 and not own
        if is_in_file:
            own = find_file_difference(files, trials.written, tolerance)
        difference: Difference | None = comm.bcast(own)
        if difference and difference.is_reordering:
            raise AssertionError(f"{difference.text} {way}. {diagnosis.NUMBERING}")
        if difference:
            cause = diagnosis.explain(trials, attempt, tolerance, bool(is_resumed))
            cause += f". {diagnosis.FILES}" if is_in_file else ""
            raise AssertionError(f"{difference.text} {way}. {comm.bcast(cause)}")
    return expected
