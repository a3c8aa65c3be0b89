"""``dpm.Clock``: one time on every rank."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any, NamedTuple

from dpm import _core
from dpm._base import current

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Offset(NamedTuple):
    rank: int
    host: str
    pid: int
    offset: float
    error_bound: float


def _seconds(value: Any) -> float:
    """The core refuses a NaN on every rank."""
    try:
        return float(value) if isinstance(value, numbers.Real) else math.nan
    except OverflowError:
        return math.nan


class Clock:
    """A clock that reads rank 0's ``time.monotonic()`` on every rank. Collective over ``comm``.

    With ``drift_seconds``, each round measures twice, that far apart, and fits the drift.
    """

    def __init__(self, comm: Intracomm | None = None, drift_seconds: float = 0.0) -> None:
        self._comm = current.resolve(comm)
        self._clock = _core.create_clock(self._comm.py2f(), _seconds(drift_seconds))

    def now(self) -> float:
        """Return the common time in seconds. It never goes back."""
        return self._clock.now()

    @property
    def offset(self) -> float:
        """``now()`` less ``time.monotonic()``."""
        return self._clock.offset()

    @property
    def error_bound(self) -> float:
        """How far ``now()`` can be from the truth at this moment, in seconds."""
        return self._clock.error_bound()

    def offsets(self) -> list[Offset]:
        """Return each rank's ``rank``, ``host``, ``pid``, ``offset`` and ``error_bound``."""
        return [Offset(*row) for row in self._clock.offsets()]

    def sync(self, drift_seconds: float = 0.0) -> None:
        """Measure again. Collective."""
        self._clock.sync(self._comm.py2f(), _seconds(drift_seconds))

    def wait_until(self, t: float) -> bool:
        """Return at the common time ``t``, or return False if it has passed already."""
        return self._clock.wait_until(t)

    def start_together(self) -> bool:
        """Return at one time on all ranks, with False if this one was late. Collective."""
        return self._clock.start_together(self._comm.py2f())


def job_clock(job: _core.Job, comm: Intracomm) -> Clock:
    clock = Clock.__new__(Clock)
    clock._comm, clock._clock = comm, job.clock()
    return clock
