"""One entry of the user's function: what is valid during it, and how it is left."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING, Any, NoReturn

from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import Unwinding, UsageError
from dpm._data import move
from dpm._data.kind import Scope
from dpm._data.store import Store
from dpm._protocols.exchanger import Exchanger

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_NOTHING = Store()  # what a closed entry holds

SWALLOWED = (
    "the function caught the exception by which dpm leaves it for a resize. Replace the bare "
    "`except:` or `except BaseException:` with `except Exception:`, or raise again"
)


def issue_warnings(job: _core.Job) -> None:
    while (text := job.warning()) is not None:
        warnings.warn(f"dpm: {text}", RuntimeWarning, stacklevel=3)


class Entry(Scope):
    def __init__(self, job: _core.Job, store: Store, comm: Intracomm | None = None) -> None:
        super().__init__(job, store.data)
        self.store = store
        self.comm = comm or mpi_library.wrap(job.take_comm())
        self.comm.Set_errhandler(mpi_library.load().ERRORS_RETURN)
        self.unwinding: Unwinding | None = None
        self.owned: list[Any] = [self.comm]
        self._closed = False
        self.is_setting_up = False  # in a cluster's set-up code, which must not resize
        self.stale_advice = "the function is entered again, and must ask the new world for it"
        self.note_arrays()

    def note_arrays(self) -> None:
        """Tell the core of the declared data, after it was loaded or dropped."""
        for kind in self.store.kinds:
            kind.enter(self.job)

    def check(self, what: str) -> None:
        if self.ok:
            return
        if self._closed:
            raise UsageError(
                f"{what} is from an earlier entry of the function. After a resize "
                f"{self.stale_advice}"
            )
        # A finally block, or a handler that raises again, may still use the world.
        error = sys.exc_info()[1]
        while error is not None and error is not self.unwinding:
            error = error.__context__
        if error is None:
            self.job.fail(SWALLOWED)  # in case this error is swallowed too
            raise UsageError(SWALLOWED)

    def unwind(self) -> NoReturn:
        self.store.paused_at = self.job.now() - self.job.stall_seconds
        self.ok = False
        self.unwinding = Unwinding("dpm leaves the function for a resize")
        raise self.unwinding

    def prepare_to_save(self, occasion: str) -> move.Summaries:
        """Make a resize's checks between two steps, without leaving the function. Collective."""
        checks.agree(self.job, f"{occasion}()")
        comms = [thing for thing in self.owned if isinstance(thing, mpi_library.load().Comm)]
        strays = next(filter(None, map(mpi_library.drop_strays, comms)), None)
        return move.prepare(self.job, self.store, strays, occasion)

    def forget(self, names: set[str]) -> None:
        """Drop the handles to data of those names."""
        self._handles = {key: it for key, it in self._handles.items() if key[1] not in names}

    def invalidate(self) -> None:
        """Make every handle raise, and let go of the frames that hold the old blocks."""
        self.ok, self._closed, self.unwinding = False, True, None
        self._handles.clear()
        self.store, self.data = _NOTHING, _NOTHING.data

    def release(self, in_step: bool, keep: int = 0) -> str | None:
        """Once all members have left the function, free what is owned but the first ``keep``.

        Returns a description of any message that was never received.
        """
        mpi, stray = mpi_library.load(), None
        while len(self.owned) > keep:
            thing = self.owned.pop()
            if isinstance(thing, mpi.Comm):
                stray = mpi_library.drop_strays(thing) or stray
            # Freeing these waits for members that may not have made them.
            if in_step or not isinstance(thing, (mpi.Win, mpi.File, Exchanger)):
                (getattr(thing, "free", None) or thing.close)()
        return stray
