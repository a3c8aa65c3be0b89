"""``world.rows``: rows or items of varying number."""

import bisect
import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library
from dpm._base.errors import refusal
from dpm._base.payloads import dumps_by_value, loads
from dpm._data import casts, parts
from dpm._data.kind import Kind, Outbox, Scope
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


def _row_type(share: Share) -> RowType | None:
    """None stands for a list."""
    return None if isinstance(share, list) else RowType(share.shape[1:], share.dtype)


def _label(name: str, share: Share) -> str:
    kind = _row_type(share)
    return f"{name!r}, " + (f"rows of shape {kind.shape} and {kind.dtype}" if kind else "a list")


def _is_untyped(share: Share) -> bool:
    """Whether it is what ``[]`` or ``np.array([])`` gives, and so says nothing of the rows."""
    return not len(share) and _row_type(share) in (None, ((), np.dtype(float)))


def _agree_on_type(job: _core.Job, call: str, name: str, share: Share) -> Share:
    """Return the share, which if it is empty takes the type of the others. Collective."""
    checks.agree(job, f"{call}({name!r})")
    own = (len(share) > 0, not _is_untyped(share)), dumps_by_value(_row_type(share))
    _, pickled = max(mpi_library.wrap(job.inner).allgather(own), key=lambda offer: offer[0])
    if not len(share) and pickled != own[1]:
        kind = loads(pickled)
        share = kind.allocate(0) if kind else []
    checks.agree(job, f"{call}({_label(name, share)})")
    return share


def _check_share(name: str, share: Any, previous: Share | None = None) -> Share:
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
        kind = _row_type(previous)
        return kind.allocate(0) if kind else share
    if share.dtype is not getattr(previous, "dtype", None):
        casts.check_dtype(share.dtype, f"rows {name!r}")
    return share


def _deal(items: Share, first: int, total: int, size: int) -> Iterator[tuple[int, Share]]:
    """Give each rank that gets some of the items, which start at ``first``, with those."""
    rank = bisect.bisect(range(size), first, key=lambda rank: _core.block(total, size, rank)[1])
    for taker in range(rank, size):
        start, stop = _core.block(total, size, taker)
        if start >= first + len(items):
            return
        if share := items[max(start - first, 0) : stop - first]:
            yield taker, share


class Shares(Kind[Share]):
    """This member's share of each set of rows."""

    noun, has_npy_files, must_be_saved = "rows", True, True

    def _lists(self) -> dict[str, Share]:
        return {name: share for name, share in self.items() if isinstance(share, list)}

    def summarize(self) -> str:
        return str([_label(name, share) for name, share in self.items()]) if self else ""

    def reconcile(self, job: _core.Job, summary: str, occasion: str) -> None:
        for name, share in self.items():
            self[name] = _agree_on_type(job, occasion, name, share)

    def introduce(self, summary: str) -> bytes:
        return dumps_by_value({name: _row_type(it) for name, it in self.items()}) if self else b""

    def join(self, introduction: bytes) -> None:
        for name, kind in loads(introduction).items() if introduction else ():
            self[name] = kind.allocate(0) if kind else []

    def move(self, job: _core.Job, outbox: Outbox) -> None:
        for name in self:
            if kind := _row_type(self[name]):
                rows = np.ascontiguousarray(self[name])
                self[name] = job.move_rows(rows, len(rows), kind.nbytes, kind.allocate)
        if not (self and (lists := self._lists())):
            return
        transit, sends = mpi_library.wrap(job.transit), outbox.setdefault(self.noun, {})
        counts = np.array([len(items) for items in lists.values()], np.int64)
        ends, totals = counts.copy(), counts.copy()
        transit.Scan(counts, ends)
        transit.Allreduce(counts, totals)
        for name, first, total in zip(
            lists, (ends - counts).tolist(), totals.tolist(), strict=True
        ):
            for rank, items in _deal(self[name], first, total, job.size):
                sends.setdefault(job.place_of(rank), {})[name] = items

    def finish_move(self, received: list[dict[str, list[Any]]]) -> None:
        for name, share in self.items():
            if isinstance(share, list):
                self[name] = [item for lists in received for item in lists.get(name, ())]

    def save(self, part: parts.Part, summary: str) -> dict[str, tuple[str, int]]:
        """Return each share's file and length."""
        part.own["rows"], part.dtypes["rows"], saved = self._lists(), {}, {}
        for number, (name, share) in enumerate(self.items()):
            file = parts.member_file(part.rank)
            if not isinstance(share, list):
                file = f"rows{number}-{part.rank}.npy"
                part.arrays[file], part.dtypes["rows"][name] = share, share.dtype
            saved[name] = file, len(share)
        return saved

    def describe(self, saved: list[dict[str, tuple[str, int]]]) -> dict[str, Any]:
        rows = {}
        for name, own in self.items():
            spans, start = [], 0
            for file, count in (shares[name] for shares in saved):
                spans.append({"file": file, "start": start, "stop": (start := start + count)})
            rows[name] = {"kind": "list" if isinstance(own, list) else "array", "parts": spans}
        return {"rows": rows}

    @staticmethod
    def manifest_form(parts_form: Any) -> dict[str, Any]:
        return {"rows": {str: {"kind": re.compile("array|list"), "parts": parts_form}}}

    @staticmethod
    def find_files(manifest: dict[str, Any]) -> parts.Shapes:
        shapes: parts.Shapes = {}
        for name, rows in manifest["rows"].items():
            parts.count_rows(name, rows["parts"], manifest["size"])
            for span in rows["parts"]:
                if (is_npy := span["file"].endswith(".npy")) != (rows["kind"] == "array"):
                    raise ValueError(f"the files of rows {name!r} do not match their kind")
                shapes[span["file"]] = (span["stop"] - span["start"], ...) if is_npy else None
        return shapes

    def load(self, source: parts.Source) -> None:
        for name, saved in source.manifest["rows"].items():
            spans = saved["parts"]
            start, stop = _core.block(spans[-1]["stop"], source.size, source.rank)
            if source.size == len(spans):  # each member gets back the share that it had
                start, stop = spans[source.rank]["start"], spans[source.rank]["stop"]
            if saved["kind"] == "list":
                items = self[name] = []
                for file, at, low, high in parts.overlaps(spans, start, stop):
                    items += source.unpickle(file)["rows"][name][low - at : high - at]
                continue
            first = source.map_array(spans[0]["file"])
            dtype = source.dtypes.get("rows", {}).get(name, first.dtype)
            rows = self[name] = RowType(first.shape[1:], dtype).allocate(stop - start)
            for file, at, low, high in parts.overlaps(spans, start, stop):
                source.copy(rows[low - start : high - start], file, slice(low - at, high - at))


KIND = Shares


class Rows:
    """A handle to distributed rows, valid until the function is left."""

    __module__ = "dpm._rows"  # see _pickled_names.py
    __slots__ = ("_name", "_scope")

    def __init__(self, scope: Scope, name: str) -> None:
        self._scope = scope
        self._name = name

    def __repr__(self) -> str:
        return f"<dpm rows {self._name!r}>"

    @property
    def local(self) -> Any:
        """This member's share: a NumPy array or a list. It may be replaced by any other."""
        self._scope.check(f"rows {self._name!r}")
        return self._scope.data[Shares][self._name]

    @local.setter
    def local(self, share: Any) -> None:
        checked = _check_share(self._name, share, self.local)
        self._scope.data[Shares][self._name] = checked

    def _check_destinations(self, destinations: Any) -> NDArray[np.int64]:
        ranks, count = np.asarray(destinations), len(self.local)
        where = f"on rank {self._scope.rank}"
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
        share, job = self.local, self._scope.job
        shares, ranks = self._scope.data[Shares], None

        def check() -> NDArray[np.int64]:
            return checks.checked(job, "migrate", lambda: self._check_destinations(destinations))

        with contextlib.suppress(ValueError):  # raised on every member, and below if it persists
            checked = check()
            checks.agree(job, f"migrate({_label(self._name, share)})")
            ranks = checked
        if ranks is None:  # an empty share may be all that differs
            ranks = check()
            share = _agree_on_type(job, "migrate", self._name, share)
        if kind := _row_type(share):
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


def declare(scope: Scope, name: Any, init: Any) -> Rows:
    """Create the rows, or find those that have moved here."""
    job = scope.job
    if not (isinstance(name, str) and name in scope.data[Shares]):

        def parse() -> None:
            checks.function(init, f"init of rows {checks.text(name, 'the name of rows')!r}")

        checks.checked(job, "rows", parse)
        checks.agree(job, f"rows({name!r})")
        made = init()
        share = checks.checked(job, "init", lambda: _check_share(name, made))
        share = _agree_on_type(job, "init", name, share)
        scope.data[Shares][name] = share.copy()  # init may return an argument or a global
    return scope.handle(Rows, name)
