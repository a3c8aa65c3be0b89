"""``world.rows``: rows or items of varying number."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library
from dpm._base.errors import refusal
from dpm._base.payloads import dumps_by_value, loads
from dpm._data.array import check_dtype
from numpy.typing import NDArray

if TYPE_CHECKING:
    from dpm._world.entry import Entry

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


def describe(name: str, share: Share) -> str:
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
    checks.agree(job, f"{call}({describe(name, share)})")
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
        check_dtype(share.dtype, f"rows {name!r}")
    return share


class Rows:
    """A handle to distributed rows, valid until the function is left."""

    __slots__ = ("_entry", "_name")

    def __init__(self, entry: Entry, name: str) -> None:
        self._entry = entry
        self._name = name

    def __repr__(self) -> str:
        return f"<dpm rows {self._name!r}>"

    @property
    def local(self) -> Any:
        """This member's share: a NumPy array or a list. It may be replaced by any other."""
        self._entry.check(f"rows {self._name!r}")
        return self._entry.store.shares[self._name]

    @local.setter
    def local(self, share: Any) -> None:
        checked = check_share(self._name, share, self.local)
        self._entry.store.shares[self._name] = checked

    def _check_destinations(self, destinations: Any) -> NDArray[np.int64]:
        ranks, count = np.asarray(destinations), len(self.local)
        where = f"on rank {self._entry.rank}"
        if ranks.shape != (count,):
            raise ValueError(
                f"migrate needs one destination for each of the {count} rows of {self._name!r} "
                f"{where}, not shape {ranks.shape}"
            )
        if count and ranks.dtype.kind not in "iu":
            raise TypeError(f"migrate needs integer destinations {where}, not {ranks.dtype}")
        return np.ascontiguousarray(ranks, np.int64)

    def migrate(self, destinations: Any) -> None:
        """Send row ``i`` to rank ``destinations[i]``. Collective.

        Rows arrive in the order of their sources, and then in their own order.
        """
        share, job = self.local, self._entry.job
        shares, ranks = self._entry.store.shares, None

        def check() -> NDArray[np.int64]:
            return checks.checked(job, "migrate", lambda: self._check_destinations(destinations))

        with contextlib.suppress(ValueError):  # which every member gets, and gets again below
            checked = check()
            checks.agree(job, f"migrate({describe(self._name, share)})")
            ranks = checked
        if ranks is None:  # an empty share may be all that differs
            ranks = check()
            share = agree_on_type(job, "migrate", self._name, share)
        if kind := row_type(share):
            rows = np.ascontiguousarray(share)
            shares[self._name] = _core.migrate(
                job.inner, rows, len(rows), kind.nbytes, ranks, kind.allocate
            )
            return
        groups: dict[int, list[Any]] = {}
        for item, rank in zip(share, ranks.tolist(), strict=True):
            groups.setdefault(rank, []).append(item)
        kept = {job.rank: groups.pop(job.rank, [])}
        payloads = {rank: exact_pickles.Payload(items, loads) for rank, items in groups.items()}
        arrived = _core.exchange(payloads, job.inner, 0) | kept
        shares[self._name] = [item for source in sorted(arrived) for item in arrived[source]]


def declare_rows(entry: Entry, name: Any, init: Any) -> Rows:
    """Create the rows, or find those that have moved here."""
    job = entry.job
    if not (isinstance(name, str) and name in entry.store.shares):

        def parse() -> None:
            checks.function(init, f"init of rows {checks.text(name, 'the name of rows')!r}")

        checks.checked(job, "rows", parse)
        checks.agree(job, f"rows({name!r})")
        made = init()
        share = checks.checked(job, "init", lambda: check_share(name, made))
        share = agree_on_type(job, "init", name, share)
        entry.store.shares[name] = share.copy()  # init may return an argument or a global
    return entry.handle(Rows, name)
