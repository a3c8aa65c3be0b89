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
from dpm._data.kinds.items.access import Access, Items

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
        reading = access.read(self._job, name)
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

    def take(self, name: str) -> Items:
        """Return them in memory that the caller cannot write."""
        return self.present(name).copy() if name in self.bound else self.present(name)

    def bind(self, name: str, access: Access, digest: int) -> Items:
        items = self._read(name, access, digest)
        self[name], self.bound[name] = None, access
        self._first_digests.setdefault(name, self._digests[name])
        return items

    def drop(self, name: str, is_replayed: bool) -> None:
        if is_replayed:
            self[name] = self.take(name)
        super().drop(name, is_replayed)

    def lent(self) -> Iterator[tuple[str, Any]]:
        return ((name, source()) for name in self.bound for source in self._sources[name])

    def refresh(self, job: _core.Job) -> bool:
        self.collect(job, False)
        return any(self._digests[name] != self._first_digests[name] for name in self.bound)

    def freeze(self, job: _core.Job) -> None:
        self.collect(job, False)
        self.detach()

    def collect(self, job: _core.Job, is_for_move: bool) -> None:
        self.update({name: self.present(name) for name in self.bound})

    def detach(self) -> None:
        self._is_detached = True
        self.update({name: self.take(name) for name in self.bound})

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
        return ids, items.fetch(job, name, ids, len(ids)).values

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
            self[name] = _join_parts(name, *(found.get(part + name) for part in _PARTS))


def _join_parts(name: str, ids: Any, lengths: Any, rows: Any) -> Items:
    """The core trusts their forms, but they may come from a checkpoint."""
    forms = {(it.dtype, it.shape) for it in (ids, lengths) if it is not None}
    if rows is None or forms != {(np.dtype(np.int64), (len(ids),))}:
        raise ValueError(f"the saved parts of the items {name!r} do not fit each other")
    return Items(ids, lengths, rows)


def _are_close(given: Items, found: Items) -> bool:
    """``put`` may convert the values, as to another basis, and ``get`` convert them back."""
    pairs: Any = zip(given.parts[:2], found.parts[:2], strict=True)
    if not all(np.array_equal(*it) for it in pairs):
        return False
    old, new = given.rows, found.rows
    if old.shape != new.shape or new.dtype.kind not in "fc":
        return np.array_equal(old, new)
    scale = abs(old[np.isfinite(old)]).max(initial=0)
    return np.allclose(old, new, 0, scale * np.finfo(new.dtype).eps ** 0.5, equal_nan=True)


def put(scope: Scope, name: str, held: Items, access: Access) -> None:
    """Give the caller those values for the ids that it now names. Collective."""
    job, holdings = scope.job, scope.data[Holdings]
    ids, owned = access.name_ids(job, name)
    fetched = held.fetch(job, name, ids, owned)
    given = fetched.items.own_first(owned)
    ghost_rows = fetched.items.rows[len(given.rows) :]
    if (
        scope.is_rehearsal
        and held.ghost_rows is not None
        and held.ghost_rows.shape == ghost_rows.shape
    ):
        ghost_rows[...] = held.ghost_rows  # which may rightly be stale
    checksum = given.checksum()
    access.put(fetched.values)
    found = holdings.bind(name, access, fetched.digest)
    scope.note_move(fetched.bytes_moved)
    if not job.agree("put()", 0, found.checksum() != checksum):
        return
    given = held.fetch(job, name, ids, owned).items.own_first(owned)  # put() may have altered them
    if job.agree("put(again)", 0, not _are_close(given, found)):
        raise UsageError(
            f"get() of the items {name!r} does not return what put() has just been given, so a "
            "change would lose their values. Have put() write into what get() reads, in the order "
            "of ids(), as `x[:] = values` does. Values that several ids share must be equal, so "
            "update a library's ghosts in each step"
        )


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
            put(scope, name, holdings.take(name), access)
