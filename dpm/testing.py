"""Checking that a function gives the same answer however the job is resized or resumed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from dpm._base import current
from dpm._newcomers.arguments import Arguments
from dpm._testing.checking import check
from dpm._testing.comparison import Tolerance
from dpm._testing.trials import Trials, make_home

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
        check(Trials(fn, arguments, comm, initializer, home, ignored), comm, Tolerance(rtol, atol))
