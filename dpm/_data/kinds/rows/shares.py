"""All of one member's rows, as a kind of declared data."""

import functools
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import (
    checks,
    copies,
    devices,
    exact_pickles,
    footprints,
    frameworks,
    mpi_library,
    tensors,
)
from dpm._base.payloads import loads
from dpm._data import datum
from dpm._data.datum import Datum
from dpm._data.kind import Kind, Outbox
from dpm._data.kinds.rows.dealing import Deal, Weights, check_weights
from dpm._data.kinds.rows.share import Share, agree_on_type, at_home, label, on_host, row_type

_LIST = datum.make_spec("rows", datum.PICKLE, [], is_list=True)


class Shares(Kind[Share]):
    """This member's share of each set of rows. ``bound`` has the Rule of those that have one."""

    noun, is_split = "rows", True

    def __init__(self) -> None:
        super().__init__()
        self.placed: set[str] = set()  # whose tensors this entry has given their device
        # For the next move:
        self._weights: dict[str, Weights] = {}
        self._owned: set[str] = set()  # those that have an owner=

    def place(self, name: str) -> Share:
        """Return the share, after bringing what has arrived as tensors to the current device."""
        share = self[name]
        if type(share) is np.ndarray and share.dtype.metadata:
            share = self[name] = at_home(share)
        elif name not in self.placed and type(share) is list and frameworks.is_any_in_use():
            found = footprints.survey(share)
            chosen = devices.choose(found.residents, ())
            share = self[name] = copies.relocate(share, found, chosen)
        self.placed.add(name)
        return share

    def unbind(self) -> None:
        super().unbind()
        self.placed.clear()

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
        own = exact_pickles.Payload(own, loads) if isinstance(own, list) else on_host(own)
        gathered = mpi_library.large(job.inner).gather(own) or ()
        shares = [share for share in gathered if len(share)] or [
            [] if isinstance(self[name], list) else own
        ]
        if any(isinstance(share, list) for share in shares):
            return [row for share in shares for row in share]
        framework, whole = tensors.framework_of(self[name]), np.concatenate(shares)
        return framework.on_host(whole) if framework else whole

    def comparable(self, job: _core.Job, name: str) -> Any:
        """The rows' order may depend on the size. So give their number, or their sorted values."""
        rows = self.whole(job, name)
        if isinstance(rows, list) or not len(rows):
            return len(rows)
        rows = tensors.as_array(rows) if tensors.framework_of(rows) else rows
        fields = [rows[field] for field in rows.dtype.names] if rows.dtype.names else [rows]
        return list(map(functools.partial(np.sort, axis=0), fields))

    def _find_weights(self, name: str) -> Weights | None:
        """They are of no use if a ``finally`` has changed the rows since."""
        weights = self._weights.get(name)
        return weights if weights is not None and len(weights) == len(self[name]) else None

    def pack(self, is_for_move: bool) -> list[Datum]:
        """Rows that have an owner= move once, when they are declared again."""
        data: list[Datum] = []
        for name, share in self.items():
            if kind := row_type(share):
                spec = datum.make_spec(self.noun, kind.dtype, kind.shape)
                detail = (name in self._owned or self._find_weights(name)) if is_for_move else None
                data.append((_core.ROWS, spec, name, on_host(share), detail))
            elif not is_for_move:
                pickled = exact_pickles.dumps(share, "an item of rows, or a tally,")
                data.append((_core.SHARE, _LIST, name, pickled, len(share)))
        return data

    def summarize(self, packed: list[Datum]) -> str:
        return str([label(name, share) for name, share in self.items()]) if self else ""

    def reconcile(self, job: _core.Job, packed: list[Datum], occasion: str) -> None:
        for name, share in self.items():
            self[name] = agree_on_type(job, occasion, name, share)

    def unpack(self, job: _core.Job, data: list[Datum]) -> None:
        for form, _, name, content, (start, stop) in data:
            if form == _core.ROWS:
                self[name] = content
            else:
                self[name] = self.get(name, []) + (loads(content)[start:stop] if content else [])

    def introduce(self) -> tuple[dict[str, bool], set[str]]:
        return {name: isinstance(share, list) for name, share in self.items()}, self._owned

    def join(self, introduction: tuple[dict[str, bool], set[str]]) -> None:
        """The arrays come later, but all members must have the names in one order."""
        are_lists, self._owned = introduction
        self.update({name: [] if is_list else np.empty(0) for name, is_list in are_lists.items()})

    def send_objects(self, job: _core.Job, outbox: Outbox) -> None:
        for name, share in self.items():
            if isinstance(share, list) and (job.has_leavers or name not in self._owned):
                sends = outbox.setdefault(self.noun, {})
                deal = Deal(job.transit, len(share), self._find_weights(name), job.size)
                for rank, items in deal.split(share):
                    sends.setdefault(job.place_of(rank), {})[name] = items
                self[name] = []
        self._weights = {}

    def receive_objects(self, lists: dict[str, list[Any]]) -> None:
        for name, items in lists.items():
            self[name] += items
