"""Reading a member's items through the caller's functions, and checking what those give."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import checks
from dpm._base.errors import printable
from dpm._data import casts
from dpm._data.kinds.rows.share import agree_on_type, label
from dpm._fingerprint import digests
from numpy.typing import NDArray

Integers = NDArray[np.int64]
_ALL = object()  # the ids that are owned, if no function says


class Items(NamedTuple):
    """Some items, as ``dpm_items`` in csrc/core/data/calls.h has them."""

    ids: Integers
    lengths: Integers | None  # if they are ragged
    rows: NDArray[Any]
    ghost_rows: NDArray[Any] | None = None

    @property
    def parts(self) -> tuple[Integers, Integers | None, NDArray[Any]]:
        return self.ids, self.lengths, self.rows

    def own_first(self, count: int) -> "Items":
        """Take all but that many for ghosts."""
        lengths = None if self.lengths is None else self.lengths[:count]
        end = count if lengths is None else lengths.sum()
        return Items(self.ids[:count], lengths, self.rows[:end], self.rows[end:])

    def copy(self) -> "Items":
        lengths = None if self.lengths is None else self.lengths.copy()
        return Items(self.ids.copy(), lengths, self.rows.copy())

    def checksum(self) -> int:
        return hash(tuple(digests.of_array(it) for it in self.parts if it is not None))

    def fetch(self, job: _core.Job, name: str, ids: Integers, owned: int) -> "Fetched":
        """Collective."""
        shape, dtype = self.rows.shape[1:], self.rows.dtype
        offsets = None if self.lengths is None else np.empty(len(ids) + 1, np.int64)
        rows, digest, bytes_moved = _core.fetch_items(
            job.inner,
            printable(name),
            self.parts,
            math.prod(shape) * dtype.itemsize,
            (ids, owned),
            offsets,
            lambda count: np.empty((count, *shape), dtype),
        )
        items = Items(ids, None if offsets is None else np.diff(offsets), rows)
        return Fetched(items, rows if offsets is None else (offsets, rows), digest, bytes_moved)


class Fetched(NamedTuple):
    items: Items
    values: Any  # as put() takes them
    digest: int  # of the set of all ids
    bytes_moved: int


class Reading(NamedTuple):
    owned: Items
    ids: Integers  # with the ghosts
    sources: list[weakref.ref[NDArray[Any]]]  # the caller's arrays that hold nothing else


def _to_integers(given: Any, what: str) -> Integers:
    array = np.asarray(given)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        found = f"shape {array.shape} and dtype {array.dtype}" if array.ndim else repr(given)
        raise TypeError(f"{what} must be a 1-D array of integers of up to 64 bits, not {found:.80}")
    return np.ascontiguousarray(array, np.int64)


def _to_rows(given: Any, what: str) -> NDArray[Any]:
    if extras := casts.describe_extras(given):
        raise TypeError(f"{what} would lose {extras}")
    try:
        rows = np.asarray(given)
    except ValueError:
        raise ValueError(f"{what} differ in length, so give them as (offsets, flat)") from None
    if not rows.ndim:
        raise TypeError(f"{what} must be an array, or a pair (offsets, flat), not {given!r:.80}")
    casts.check_dtype(rows.dtype, what)
    return rows


def _find_source(view: NDArray[Any], most_rows: int) -> NDArray[Any]:
    """Return the array whose first rows the view shows, unless that has more than so many."""
    source = view
    while isinstance(source.base, np.ndarray):
        source = source.base
    is_start = view.flags.c_contiguous and view.ctypes.data == source.ctypes.data
    is_padded = is_start and source.size <= math.prod(view.shape[1:]) * most_rows
    return source if is_padded or source.nbytes == view.nbytes else view


def _parse_ids(given: Any, owned: Any, where: str) -> tuple[Integers, int]:
    ids = _to_integers(given, f"the ids {where}")
    return ids, checks.integer(
        len(ids) if owned is _ALL else owned, f"owned() {where}", 0, len(ids)
    )


def _parse_values(values: Any, ids: Integers, owned: int, what: str) -> Items:
    is_ragged, lengths = isinstance(values, tuple) and len(values) == 2, None
    rows = _to_rows(values[1] if is_ragged else values, what)
    if is_ragged:
        offsets = _to_integers(values[0], f"the offsets of {what}")
        lengths = np.diff(offsets)
        if not len(offsets) or offsets[0] or offsets[-1] != len(rows) or (lengths < 0).any():
            raise ValueError(
                f"{what} are a pair (offsets, flat), so the offsets must rise from 0 to "
                f"len(flat), which is {len(rows)}, but they are {offsets}"
            )
    if (count := len(rows if lengths is None else lengths)) not in (len(ids), owned):
        raise ValueError(f"{what} are for {count} ids, but it names {len(ids)}")
    return Items(ids, lengths, np.ascontiguousarray(rows)).own_first(owned)


class Access(NamedTuple):
    """The functions of a declaration. All members call each, so they may be collective."""

    ids: Callable[[], Any]
    get: Callable[[], Any]
    put: Callable[[Any], object]
    owned: Callable[[], Any] | None

    def _ask_ids(self, job: _core.Job, name: str) -> tuple[Any, Any, str]:
        where = f"of items {name!r} on rank {job.rank}"
        return self.ids(), self.owned() if self.owned else _ALL, where

    def name_ids(self, job: _core.Job, name: str) -> tuple[Integers, int]:
        """Return the ids, and how many are owned. Collective."""
        asked = self._ask_ids(job, name)
        named = checks.checked(job, "items", lambda: _parse_ids(*asked))
        checks.agree(job, f"items({name!r})")
        return named

    def read(self, job: _core.Job, name: str) -> Reading:
        """Nothing is copied that need not be. Collective."""
        asked, values = self._ask_ids(job, name), self.get()

        def parse() -> tuple[Integers, Items]:
            ids, owned = _parse_ids(*asked)
            return ids, _parse_values(values, ids, owned, f"the values {asked[2]}")

        try:
            ids, items = checks.checked(job, "items", parse)
            checks.agree(job, f"items({label(name, items.rows)}, {items.lengths is None})")
        except ValueError:  # which all members have. An empty one's type may be all that differs
            ids, items = checks.checked(job, "items", parse)
            checks.agree(job, f"items({name!r}{'' if items.lengths is None else ', ragged'})")
            items = items._replace(rows=np.asarray(agree_on_type(job, "items", name, items.rows)))
        parts = [(values, len(ids))] if items.lengths is None else [(it, 0) for it in values]
        views = [it for it in [(asked[0], 0), *parts] if isinstance(it[0], np.ndarray)]
        lent = [weakref.ref(it) for pair in views for it in (pair[0], _find_source(*pair))]
        return Reading(items, ids, lent)
