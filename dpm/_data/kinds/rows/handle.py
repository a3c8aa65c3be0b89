"""``world.rows`` itself, and the handle that it returns."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library, tensors
from dpm._base.payloads import loads
from dpm._data.kind import Scope
from dpm._data.kinds.rows.dealing import Deal, Rule, check_owners, check_ranks
from dpm._data.kinds.rows.share import (
    Share,
    agree_on_type,
    at_home,
    check_share,
    label,
    on_host,
    row_type,
)
from dpm._data.kinds.rows.shares import Shares
from numpy.typing import NDArray


def _exchange_items(job: _core.Job, groups: dict[int, Any]) -> list[Any]:
    kept = {job.rank: groups.pop(job.rank, [])}
    payloads = {rank: exact_pickles.Payload(items, loads) for rank, items in groups.items()}
    arrived = _core.exchange(payloads, job.inner, 0) | kept
    return [item for source in sorted(arrived) for item in arrived[source]]


def _row_bytes(share: Share) -> int:
    return kind.nbytes if (kind := row_type(share)) else 0


class Rows:
    """A handle to distributed rows, valid until the function is left."""

    __slots__ = ("_name", "_scope")

    def __init__(self, scope: Scope, name: str) -> None:
        self._scope = scope
        self._name = name

    def __repr__(self) -> str:
        return f"<dpm rows {self._name!r}>"

    @property
    def local(self) -> Any:
        """This member's share: an array, a tensor or a list. It may be replaced by any other."""
        scope = self._scope
        if not scope.ok:
            scope.check(f"rows {self._name!r}")
        share = scope.data[Shares].place(self._name)
        if scope.on_use:
            scope.on_use(scope.data[Shares], self._name)
        return share

    @local.setter
    def local(self, share: Any) -> None:
        checked = check_share(self._name, share, self.local)
        self._scope.data[Shares][self._name] = checked

    def migrate(self, destinations: Any) -> None:
        """Send row ``i`` to rank ``destinations[i]``. Collective.

        Rows arrive in the order of their sources, and then in their own order.
        """
        with self._rearranging():
            self._send_to("migrate", lambda: destinations)

    def rebalance(self) -> None:
        """Send the rows to their ``owner``, or else deal them out in order. Collective.

        Each member then has an equal part of their ``weight``, or without one of their number.
        """
        with self._rearranging():
            self._rebalance()

    def _rearranging(self) -> contextlib.AbstractContextManager[None]:
        self._scope.check(f"rows {self._name!r}")
        return self._scope.rearranging(self._scope.data[Shares], self._name)

    def _send_to(self, call: str, find_destinations: Callable[[], Any]) -> NDArray[np.int64]:
        share, name, job = self.local, self._name, self._scope.job
        shares, ranks = self._scope.data[Shares], None

        def find() -> NDArray[np.int64]:
            found = check_ranks(name, find_destinations(), len(share), job.rank, call)
            if call == "owner":
                check_owners(name, found, job.rank, job.size)
            return found

        with contextlib.suppress(ValueError):  # raised on every member, and below if it persists
            checked = checks.checked(job, call, find)
            checks.agree(job, f"{call}({label(name, share)})")
            ranks = checked
        if ranks is None:  # an empty share may be all that differs
            ranks = checks.checked(job, call, find)
            share = agree_on_type(job, call, name, share)
        if kind := row_type(share):
            rows = on_host(share)
            rows = _core.migrate(job.inner, rows, len(rows), kind.nbytes, ranks, kind.allocate)
            shares[name] = at_home(rows, share)
            return ranks
        groups: dict[int, list[Any]] = {}
        for item, rank in zip(share, ranks.tolist(), strict=True):
            groups.setdefault(rank, []).append(item)
        shares[name] = _exchange_items(job, groups)
        return ranks

    def _rebalance(self, counts_all: bool = False) -> int:
        """Returns the number of rows that moved; by owner only with ``counts_all``."""
        share, name, job = self.local, self._name, self._scope.job
        shares: Shares = self._scope.data[Shares]
        if owner := shares.bound.get(name, Rule()).owner:
            ranks = self._send_to("owner", lambda: owner(share) if len(share) else ())
            comm = mpi_library.wrap(job.inner)
            return int(comm.allreduce(np.count_nonzero(ranks != job.rank))) if counts_all else 0
        if self._scope.is_rehearsal:  # whose variables are to fit the shares as they are
            return 0
        weights = shares.weigh(job, name)
        share = agree_on_type(job, "rebalance", name, share)
        deal = Deal(job.inner, len(share), weights, job.size)
        if not (moving := deal.count_moving()):
            return 0
        if kind := row_type(share):
            rows = job.move_rows(on_host(share), len(share), kind.nbytes, weights, kind.allocate)
            shares[name] = at_home(rows, share)
        else:
            shares[name] = _exchange_items(job, dict(deal.split(share)))
        return moving


def declare(scope: Scope, name: Any, init: Any, rule: Rule) -> Rows:
    """Create the rows, or find those that have moved here."""
    job, shares = scope.job, scope.data[Shares]
    is_known = isinstance(name, str) and name in shares
    given = {key: fn for key, fn in rule._asdict().items() if fn is not None}
    if is_known:
        with scope.rearranging(shares, name):
            shares.place(name)
    if is_known and (not given or scope.will_repeat_drop(name)):
        return scope.handle(Shares.noun, name, Rows)

    def parse() -> None:
        for key, fn in ({"init": init} | given).items():
            checks.function(fn, f"{key} of rows {checks.text(name, 'the name of rows')!r}")
        if len(given) > 1:
            raise ValueError(f"rows {name!r} can have weight= or owner=, but not both")

    checks.checked(job, "rows", parse)
    checks.agree(job, f"rows({name!r}{''.join(f', {key}=...' for key in given)})")
    if not is_known:
        made = init()
        share = checks.checked(job, "init", lambda: check_share(name, made))
        share = agree_on_type(job, "init", name, share)
        framework = tensors.framework_of(share)  # init may return an argument or a global
        shares[name] = framework.copy(share, share.device) if framework else share.copy()
        shares.placed.add(name)
    rows = scope.handle(Shares.noun, name, Rows)
    if given:
        shares.bound[name] = rule
        try:
            with scope.rearranging(shares, name):
                moved = rows._rebalance(counts_all=is_known)
        except (TypeError, ValueError):
            shares.drop(name, is_replayed=is_known)  # so that the declaration has changed nothing
            raise
        scope.note_move(moved * _row_bytes(shares[name]) if is_known else 0)
    return rows
