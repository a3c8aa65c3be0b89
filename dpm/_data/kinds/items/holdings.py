"""All of one member's items, as a kind of declared data, and their declaration.

The store has them as rows: the ids, the values, and the lengths of ragged ones. They go to the
members that name them only at the next declaration.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import UsageError, printable
from dpm._data import datum
from dpm._data.datum import Datum
from dpm._data.kind import Kind, Scope
from dpm._data.kinds.items.access import Access, Fetched, Items, Reading
from numpy.typing import NDArray

_PARTS = "dpm.ids:", "dpm.lengths:", "dpm.values:"  # begin the names of the rows, as in C


class Holdings(Kind[Items | None]):
    """By name, the items as last collected, or None. ``bound`` has the Access of declared ones."""

    noun, is_split, is_lent = "items", True, True

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[str, list[Any]] = {}
        self._digests: dict[str, int] = {}  # of the ids, when they were last found sound
        self._first_digests: dict[str, int] = {}  # as this entry first named them
        self._is_detached = False  # so the caller's functions may no longer work
        self._job: _core.Job

    def enter(self, job: _core.Job) -> None:
        self._job, self._is_detached = job, False

    def _read(self, name: str, access: Access, digest: int) -> Items:
        """The ids are checked unless they still have that digest. Collective."""
        reading: Reading = access.read(self._job, name)
        named = reading.ids, len(reading.owned.ids)
        self._digests[name] = _core.check_ids(self._job.inner, printable(name), named, digest)
        self._sources[name] = reading.sources
        return reading.owned

    def present(self, name: str) -> Items:
        """Collective, if the caller has them."""
        if name in self.bound and not self._is_detached:
            return self._read(name, self.bound[name], self._digests[name])
        items = self[name]
        assert items is not None
        return items

    def bind(self, name: str, access: Access, digest: int) -> Items:
        items = self._read(name, access, digest)
        self[name], self.bound[name] = None, access
        self._first_digests.setdefault(name, self._digests[name])
        return items

    def drop(self, name: str, is_replayed: bool) -> None:
        if is_replayed and name in self.bound:
            self[name] = self.present(name).copy()
        super().drop(name, is_replayed)

    def lent(self) -> Iterator[tuple[str, Any]]:
        return ((name, source()) for name in self.bound for source in self._sources[name])

    def refresh(self, job: _core.Job) -> bool:
        self.collect(job, False)
        return any(self._digests[name] != self._first_digests[name] for name in self.bound)

    def verify(self, job: _core.Job) -> None:
        self.collect(job, False)
        self.detach()

    def collect(self, job: _core.Job, is_for_move: bool) -> None:
        self.update({name: self.present(name) for name in self.bound})

    def detach(self) -> None:
        self._is_detached = True
        self.update({name: self.present(name).copy() for name in self.bound})

    def unbind(self) -> None:
        super().unbind()
        self._first_digests.clear()

    def checksum(self, name: str) -> int:
        return self.present(name).checksum()

    def whole(self, job: _core.Job, name: str) -> Any:
        """Return the ids in order, and their values."""
        items = self.present(name)
        ids = np.sort(np.concatenate(mpi_library.large(job.inner).gather(items.ids) or [[]]))
        ids = ids.astype(np.int64, copy=False)
        return ids, items.fetch(job, printable(name), ids, len(ids)).values

    def pack(self, is_for_move: bool) -> list[Datum]:
        """They stay where they are in a move, unless a member leaves."""
        data: list[Datum] = []
        for name, items in self.items():
            assert items is not None
            for part, rows in zip(_PARTS, items.parts, strict=True):
                if rows is not None:
                    spec = datum.make_spec(self.noun, rows.dtype, rows.shape[1:])
                    data.append((_core.ROWS, spec, part + name, rows, is_for_move or None))
        return data

    def summarize(self, packed: list[Datum]) -> list[str]:
        return list(self)

    def reconcile(self, job: _core.Job, packed: list[Datum], occasion: str) -> None:
        checks.agree(job, f"{occasion}(the items {list(self)})")

    def unpack(self, job: _core.Job, data: list[Datum]) -> None:
        found: dict[str, Any] = {name: rows for _, _, name, rows, _ in data}
        for name in (it.removeprefix(_PARTS[0]) for it in found if it.startswith(_PARTS[0])):
            self[name] = _check_parts(name, Items(*(found.get(part + name) for part in _PARTS)))


def _check_parts(name: str, items: Items) -> Items:
    """The core trusts these, which may come from a checkpoint."""
    numbers = [it for it in items[:2] if it is not None]
    if items.rows is None or any(
        (it.dtype, it.shape) != (np.int64, (len(items.ids),)) for it in numbers
    ):
        raise ValueError(f"the saved parts of the items {name!r} do not fit each other")
    return items


def _are_close(given: NDArray[Any], found: NDArray[Any]) -> bool:
    """``put`` may convert the values, as to another basis, and ``get`` convert them back."""
    if given.shape != found.shape:
        return not (len(given) or len(found))
    if given.dtype == found.dtype and given.tobytes() == found.tobytes():
        return True
    if found.dtype.kind not in "fc":
        return np.array_equal(given, found)
    scale = abs(given[np.isfinite(given)]).max(initial=0)
    return np.allclose(given, found, 0, scale * np.finfo(found.dtype).eps ** 0.5, equal_nan=True)


def _put(holdings: Holdings, scope: Scope, name: str, access: Access) -> None:
    job, held = scope.job, holdings.present(name)
    _, ids, owned = access.name_ids(job, name)
    fetched: Fetched = held.fetch(job, printable(name), ids, owned)
    lengths = None if fetched.offsets is None else np.diff(fetched.offsets)
    given = Items(ids, lengths, fetched.rows).own_first(owned)
    if scope.is_rehearsal and np.shape(held.ghost_rows) == np.shape(given.ghost_rows):
        fetched.rows[len(given.rows) :] = held.ghost_rows  # which may be out of date, and rightly
    given = given.copy()
    access.put(fetched.values)
    found = holdings.bind(name, access, fetched.digest)

    def compare() -> None:
        pairs = zip(given.parts, found.parts, strict=True)
        if not all(
            a is b or (a is not None and b is not None and _are_close(a, b)) for a, b in pairs
        ):
            raise UsageError(
                f"on rank {job.rank}, get() of the items {name!r} does not return what put() has "
                "just been given, so a change would lose their values. Have put() write into what "
                "get() reads, in the order of ids(), as `x[:] = values` does"
            )

    checks.checked(job, "put", compare)
    checks.agree(job, "put()")
    scope.note_move(fetched.bytes_moved)


def declare(scope: Scope, name: Any, access: Access) -> None:
    holdings: Holdings = scope.data[Holdings]

    def parse() -> None:
        what = f"items {checks.text(name, 'the name of items')!r}"
        for key, fn in access._asdict().items():
            if fn is not None or key != "owned":
                checks.function(fn, f"{key} of {what}")
        if (Holdings.noun, name) in scope.borrowed:
            raise UsageError(
                f"{what} outlast this job, so it cannot declare them with functions of its own. "
                "Use the variables of the cell that has declared them"
            )

    checks.checked(scope.job, "items", parse)
    checks.agree(scope.job, f"items({name!r})")
    if name not in holdings:
        holdings.bind(name, access, 0)
    elif not scope.will_repeat_drop(name):
        with scope.rearranging(holdings, name):
            _put(holdings, scope, name, access)
