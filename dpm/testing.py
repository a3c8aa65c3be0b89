"""Checking that a function gives the same answer however the job is resized or resumed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from dpm._base import current
from dpm._base.errors import UsageError
from dpm._run.arguments import Arguments
from dpm._testing import diagnosis
from dpm._testing.comparison import find_difference
from dpm._testing.trials import Report, Trials

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

__all__ = ["check_elastic"]


def check_elastic(
    fn: Callable[..., Any],
    *args: Any,
    comm: Intracomm | None = None,
    rtol: float = 1e-9,
    kwargs: Mapping[str, Any] | None = None,
    initializer: Callable[[], object] | None = None,
) -> None:
    """Run ``fn`` at a fixed size, then with resizes, and then with stops at checkpoints.

    Raises ``AssertionError`` if the results differ, naming the data that first did. Sums round
    differently at different sizes, so floats may differ by ``rtol`` times the largest magnitude in
    their array. Collective.
    """
    comm = current.resolve(comm)
    trials = Trials(fn, Arguments.parse(args, kwargs), comm, initializer)
    expected, loops, most = trials.at_fixed_size()
    if expected is None:
        raise UsageError("check_elastic needs a function whose rank 0 returns a result to compare")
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
        if difference := find_difference(expected, attempt().value, rtol, "the result"):
            cause = diagnosis.explain(trials, attempt, rtol, bool(is_resumed))
            raise AssertionError(f"{difference} {way}. {comm.bcast(cause)}")
