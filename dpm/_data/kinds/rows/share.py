"""One member's share of some rows, which is an array or a list, and the type of its rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import refusal
from dpm._base.payloads import dumps_by_value, loads
from dpm._data import casts
from numpy.typing import NDArray

Share = NDArray[Any] | list[Any]


class RowType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self, count: int) -> NDArray[Any]:
        return np.empty((count, *self.shape), self.dtype)


def row_type(share: Share) -> RowType | None:
    """None stands for a list."""
    return None if isinstance(share, list) else RowType(share.shape[1:], share.dtype)


def label(name: str, share: Share) -> str:
    kind = row_type(share)
    return f"{name!r}, " + (f"rows of shape {kind.shape} and {kind.dtype}" if kind else "a list")


def _is_untyped(share: Share) -> bool:
    """Whether it is what ``[]`` or ``np.array([])`` gives, and so says nothing of the rows."""
    return not len(share) and row_type(share) in (None, ((), np.dtype(float)))


def agree_on_type(job: _core.Job, call: str, name: str, share: Share) -> Share:
    """Return the share, which if it is empty takes the type of the others. Collective."""
    checks.agree(job, f"{call}({name!r})")
    own = (len(share) > 0, not _is_untyped(share)), dumps_by_value(row_type(share))
    _, pickled = max(mpi_library.wrap(job.inner).allgather(own), key=lambda offer: offer[0])
    if not len(share) and pickled != own[1]:
        kind = loads(pickled)
        share = kind.allocate(0) if kind else []
    checks.agree(job, f"{call}({label(name, share)})")
    return share


def check_share(name: str, share: Any, previous: Share | None = None) -> Share:
    if isinstance(share, list):
        return share
    if type(share) is not np.ndarray or share.ndim == 0:
        raise refusal(
            TypeError(
                f"rows {name!r} must be a list, or a plain NumPy array with at least one axis "
                f"and no mask or unit, not {type(share).__name__}"
            )
        )
    if previous is not None and _is_untyped(share):
        kind = row_type(previous)
        return kind.allocate(0) if kind else share
    if share.dtype is not getattr(previous, "dtype", None):
        casts.check_dtype(share.dtype, f"rows {name!r}")
    return share
