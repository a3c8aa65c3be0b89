"""One entry of the user's function: what is valid during it, and how it is left."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dpm import _core
from dpm._base import mpi_library
from dpm._base.errors import Unwinding, UsageError
from dpm._data.store import Store
from dpm._protocols.exchanger import Exchanger

if TYPE_CHECKING:
    from dpm._data.array import Spec
    from mpi4py.MPI import Intracomm

_H = TypeVar("_H")
_NOTHING = Store()  # what a closed entry holds

SWALLOWED = (
    "the function caught the exception by which dpm leaves it for a resize. Replace the bare "
    "`except:` or `except BaseException:` with `except Exception:`, or raise again"
)


def issue_warnings(job: _core.Job) -> None:
    while (text := job.warning()) is not None:
        warnings.warn(f"dpm: {text}", RuntimeWarning, stacklevel=3)


class Entry:
    def __init__(self, job: _core.Job, store: Store, comm: Intracomm | None = None) -> None:
        self.job = job
        self.store = store
        self.rank, self.size = job.rank, job.size
        self.comm = comm or mpi_library.wrap(job.take_comm())
        self.comm.Set_errhandler(mpi_library.load().ERRORS_RETURN)
        self.ok = True  # whether check() would pass for certain
        self.unwinding: Unwinding | None = None
        self.owned: list[Any] = [self.comm]
        self._closed = False
        self._handles: dict[tuple[object, str], Any] = {}
        self.is_setting_up = False  # in a cluster's set-up code, which must not resize
        self.stale_advice = "the function is entered again, and must ask the new world for it"
        # Until a resumed run is back in its loop, a mismatch is the checkpoint's.
        self.explain_mismatch: Callable[[str], Exception] | None = None
        self.halo_keys: dict[str, int] = {}
        self.note_arrays()

    def note_arrays(self) -> None:
        self.halo_keys.clear()
        for name, block in self.store.blocks.items():
            self.note_array(name, block.spec)

    def note_array(self, name: str, spec: Spec) -> None:
        self.halo_keys[name] = len(self.halo_keys)
        if spec.most_members is not None and spec.most_members < 2**31:
            reason = f"the halo of array {name!r:.100} would be wider than a block"
            self.job.limit_size(spec.most_members, reason)

    def handle(self, kind: Callable[[Entry, str], _H], name: str) -> _H:
        if (kind, name) not in self._handles:
            self._handles[kind, name] = kind(self, name)
        return self._handles[kind, name]  # type: ignore[no-any-return]

    def check(self, what: str) -> None:
        """Raise unless ``what`` may be used now."""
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

    def forget(self, names: set[str]) -> None:
        """Drop the handles to data of those names."""
        self._handles = {
            key: handle for key, handle in self._handles.items() if key[1] not in names
        }

    def invalidate(self) -> None:
        """Make every handle raise, and let go of the frames that hold the old blocks."""
        self.ok, self._closed, self.unwinding = False, True, None
        self._handles.clear()
        self.store = _NOTHING

    def release(self, in_step: bool, keep: int = 0) -> str | None:
        """Free the communicator and what was owned, but for the first ``keep``, after all left.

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
