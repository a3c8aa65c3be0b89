"""Checking that a function gives the same answer however the job is resized or resumed."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from dpm._base import current
from dpm._base.errors import UsageError
from dpm._newcomers.arguments import Arguments
from dpm._testing import diagnosis
from dpm._testing.comparison import Difference, Tolerance, find_difference
from dpm._testing.file_contents import find_file_difference
from dpm._testing.trials import Report, Trials, make_home

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

__all__ = ["check_elastic"]


class _RefusedChange(UsageError, AssertionError):
    """A function that dpm refuses to resize or to save has failed the check too."""


def check_elastic(
    fn: Callable[..., Any],
    *args: Any,
    comm: Intracomm | None = None,
    rtol: float = 1e-9,
    kwargs: Mapping[str, Any] | None = None,
    initializer: Callable[[], object] | None = None,
    atol: float = 0.0,
    ignore_files: Iterable[str] | str = (),
) -> None:
    """Run ``fn`` at a fixed size, then with resizes, and then with stops at checkpoints.

    Raises ``AssertionError`` if the results or the files that ``fn`` writes differ, naming the data
    that first did. Files that Python code changes are put back after each run. Collective.

    Sums round differently at different sizes, so each float may differ by ``atol`` plus ``rtol``
    times its own magnitude. One that is near zero by cancellation may also differ by the rounding
    error of a larger element of its array, if that is under 1e-6.

    ``ignore_files`` has patterns, such as ``"*.log"``, for files that may differ.
    """
    comm, arguments = current.resolve(comm), Arguments.parse(args, kwargs)
    ignored = [ignore_files] if isinstance(ignore_files, str) else [*map(os.fspath, ignore_files)]
    with make_home(comm) as home:
        _check(Trials(fn, arguments, comm, initializer, home, ignored), comm, Tolerance(rtol, atol))


def _check(trials: Trials, comm: Intracomm, tolerance: Tolerance) -> None:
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
