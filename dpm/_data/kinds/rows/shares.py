"""All of one member's rows, as a kind of declared data."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library
from dpm._base.payloads import dumps_by_value, loads
from dpm._data import parts
from dpm._data.kind import Kind, Outbox
from dpm._data.kinds.rows.dealing import Deal, Weights, check_weights
from dpm._data.kinds.rows.share import RowType, Share, agree_on_type, label, row_type


def _overlaps(spans: parts.Spans, start: int, stop: int) -> Iterator[tuple[str, int, int, int]]:
    """Give each file that has some of those rows, its first row, and the range that it has."""
    for span in spans:
        if (low := max(start, span["start"])) < (high := min(stop, span["stop"])):
            yield span["file"], span["start"], low, high


def _check_spans(name: str, spans: parts.Spans, size: int) -> None:
    edges = [0, *(span["stop"] for span in spans)]
    if len(spans) != size or edges != sorted(edges) or edges[:-1] != [s["start"] for s in spans]:
        raise ValueError(f"the parts of {name!r} are not one for each member, end to end")


class Shares(Kind[Share]):
    """This member's share of each set of rows. ``bound`` has the Rule of those that have one."""

    noun, has_npy_files, must_be_saved = "rows", True, True

    def __init__(self) -> None:
        super().__init__()
        # For the next move:
        self._weights: dict[str, Weights] = {}
        self._owned: set[str] = set()  # those that have an owner=

    def weigh(self, job: _core.Job, name: str) -> Weights | None:
        """Return the cost of each row, if they have a weight=. Collective if so."""
        if name not in self.bound or not (weight := self.bound[name].weight):
            return None
        count = len(self[name])

        def find() -> Weights:
            return check_weights(name, weight(self[name]) if count else (), count, job.rank)

        weights = checks.checked(job, "weight", find)
        checks.agree(job, f"weight({name!r})")
        return weights

    def collect(self, job: _core.Job, is_for_move: bool) -> None:
        if is_for_move:
            weighed = {name: self.weigh(job, name) for name in self.bound}
            self._weights = {name: it for name, it in weighed.items() if it is not None}
            self._owned = {name for name, rule in self.bound.items() if rule.owner}

    def whole(self, job: _core.Job, name: str) -> Any:
        own: Any = self[name]
        own = exact_pickles.Payload(own, loads) if isinstance(own, list) else own
        gathered = mpi_library.large(job.inner).gather(own) or ()
        shares = [share for share in gathered if len(share)] or [self[name]]
        if any(isinstance(share, list) for share in shares):
            return [row for share in shares for row in share]
        return np.concatenate(shares)

    def comparable(self, job: _core.Job, name: str) -> Any:
        """The rows' order may depend on the size. So give their number, or their sorted values."""
        rows = self.whole(job, name)
        if isinstance(rows, list) or not len(rows):
            return len(rows)
        fields = [rows[field] for field in rows.dtype.names] if rows.dtype.names else [rows]
        return list(map(functools.partial(np.sort, axis=0), fields))

    def _lists(self) -> dict[str, Share]:
        return {name: share for name, share in self.items() if isinstance(share, list)}

    def summarize(self) -> str:
        return str([label(name, share) for name, share in self.items()]) if self else ""

    def reconcile(self, job: _core.Job, summary: str, occasion: str) -> None:
        for name, share in self.items():
            self[name] = agree_on_type(job, occasion, name, share)

    def introduce(self, summary: str) -> bytes:
        types = {name: row_type(share) for name, share in self.items()}
        return dumps_by_value((types, self._owned)) if self else b""

    def join(self, introduction: bytes) -> None:
        types, self._owned = loads(introduction) if introduction else ({}, set())
        for name, kind in types.items():
            self[name] = kind.allocate(0) if kind else []

    def move(self, job: _core.Job, outbox: Outbox) -> None:
        weighed, self._weights = self._weights, {}
        for name, share in self.items():
            if name in self._owned and not job.has_leavers:
                continue  # they move once, when they are declared again
            if (weights := weighed.get(name)) is not None and len(weights) != len(share):
                weights = None  # a `finally` has changed the rows
            if kind := row_type(share):
                rows = np.ascontiguousarray(share)
                self[name] = job.move_rows(rows, len(rows), kind.nbytes, weights, kind.allocate)
                continue
            sends = outbox.setdefault(self.noun, {})
            for rank, items in Deal(job.transit, len(share), weights, job.size).split(share):
                sends.setdefault(job.place_of(rank), {})[name] = items
            self[name] = []

    def finish_move(self, received: list[dict[str, list[Any]]]) -> None:
        for lists in received:
            for name, items in lists.items():
                self[name] += items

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
    def manifest_form(file_form: Any) -> dict[str, Any]:
        spans = [{"file": file_form, "start": range(2**63), "stop": range(2**63)}]
        return {"rows": {str: {"kind": re.compile("array|list"), "parts": spans}}}

    @staticmethod
    def find_files(manifest: dict[str, Any]) -> parts.Shapes:
        shapes: parts.Shapes = {}
        for name, rows in manifest["rows"].items():
            _check_spans(name, rows["parts"], manifest["size"])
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
                for file, at, low, high in _overlaps(spans, start, stop):
                    items += source.files.unpickle(file)["rows"][name][low - at : high - at]
                continue
            first = spans[0]["file"]
            if (dtype := source.dtypes.get("rows", {}).get(name)) is None:
                dtype = source.files.dtype(first)
            rows = self[name] = RowType(source.files.shape(first)[1:], dtype).allocate(stop - start)
            for file, at, low, high in _overlaps(spans, start, stop):
                source.files.copy(
                    rows[low - start : high - start], file, slice(low - at, high - at)
                )
