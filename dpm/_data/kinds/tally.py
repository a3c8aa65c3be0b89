"""``world.tally``: a sum that each member adds to by itself."""

import threading
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library, payloads, tensors
from dpm._base.copies import copy_together
from dpm._base.errors import MemberError, refusal
from dpm._base.footprints import SCALARS
from dpm._data import datum
from dpm._data.datum import Datum
from dpm._data.kind import Kind, Outbox, Scope
from dpm._protocols.rollup import rollup

_SPEC = datum.make_spec("tally", datum.PICKLE, [])
_ADDING = threading.RLock()  # a signal handler may add too


def _begin(zero: Any, value: Any) -> Any:
    """Return a first share, as wide as ``zero + value``: NumPy's booleans and bytes would clip."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        if type(zero) in (int, float, complex):
            return value + type(zero)()
        if isinstance(zero, (np.ndarray, np.generic)) and zero.dtype.kind in "biufc":
            return value.astype(np.promote_types(zero.dtype, value.dtype))
    return copy_together(value)  # the caller may reuse its buffer


def _beside(share: Any, model: Any) -> Any:
    """A share that is a tensor may have come from another member's device."""
    if (framework := tensors.framework_of(model)) and tensors.framework_of(share) is framework:
        return share if share.device == model.device else framework.copy(share, model.device)
    return share


def _is_true_anywhere(job: _core.Job, own: bool) -> bool:
    mpi, found = mpi_library.load(), bytearray([own])
    mpi_library.wrap(job.transit).Allreduce(mpi.IN_PLACE, found, mpi.BOR)
    return bool(found[0])


class Tallies(Kind[Any]):
    """This member's share of each tally that it has added to. Declaring one is not collective."""

    noun = "tally"

    def __init__(self) -> None:
        super().__init__()
        self.declared: set[str] = set()
        self._may_exist = False  # on any member, as of the last summary

    def names(self) -> set[str]:
        return self.declared

    def keep_only(self, names: set[str]) -> None:
        self.declared &= names
        super().keep_only(self.declared)

    def whole(self, job: _core.Job, name: str) -> Any:
        own = [self[name]] if name in self else []
        return _add_up(own, mpi_library.wrap(job.inner))

    def receive_objects(self, shares: dict[str, Any]) -> None:
        for name, share in shares.items():
            self[name] = _beside(self[name], share) + share if name in self else share

    def pack(self, is_for_move: bool) -> list[Datum]:
        if is_for_move:
            return []
        pickled = exact_pickles.dumps(dict(self), "an item of rows, or a tally,") if self else b""
        return [(_core.SHARE, _SPEC, "", pickled, 0)]

    def summarize(self, packed: list[Datum]) -> bool:
        self._may_exist = bool(self.declared or self)
        return self._may_exist

    def reconcile(self, job: _core.Job, packed: list[Datum], occasion: str) -> None:
        self._may_exist = True

    def unpack(self, job: _core.Job, data: list[Datum]) -> None:
        for _, _, _, pickled, _ in data:
            self.receive_objects(payloads.loads(pickled) if pickled else {})
            self.declared.update(self)

    def introduce(self) -> tuple[set[str], bool]:
        return self.declared, self._may_exist

    def join(self, introduction: tuple[set[str], bool]) -> None:
        self.declared, self._may_exist = introduction

    def send_objects(self, job: _core.Job, outbox: Outbox) -> None:
        """Pass the leavers' shares to the new rank 0, without an exchange if they have none."""
        gives = job.rank < 0 and bool(self)
        if outbox or (self._may_exist and job.has_leavers and _is_true_anywhere(job, gives)):
            outbox[self.noun] = {job.place_of(0): dict(self)} if gives else {}


KIND = Tallies


class Tally:
    """A handle to a sum that each member adds to by itself."""

    __slots__ = ("_name", "_scope", "_zero")
    _zero: Any

    def __init__(self, scope: Scope, name: str) -> None:
        self._scope = scope
        self._name = name

    def __repr__(self) -> str:
        return f"<dpm tally {self._name!r}>"

    def add(self, value: Any) -> None:
        """Add to this member's share. Any thread may."""
        scope, name = self._scope, self._name
        if not scope.ok:
            scope.check(f"tally {name!r}")
        shares = scope.data[Tallies]
        if scope.on_use:
            scope.on_use(shares, name)
        with _ADDING:
            if name not in shares:
                shares[name] = _begin(self._zero, value)
            else:
                share = shares[name] if type(value) in SCALARS else _beside(shares[name], value)
                shares[name] = share + value

    def total(self) -> Any:
        """Return ``zero`` plus every share, past members' too. Collective."""
        self._scope.check(f"tally {self._name!r}")
        scope, job = self._scope, self._scope.job
        if scope.on_use:
            scope.on_use(scope.data[Tallies], self._name)
        own = [scope.data[Tallies][self._name]] if self._name in scope.data[Tallies] else []
        checks.agree(job, f"total({self._name!r})")
        comm, failure, shares = mpi_library.wrap(job.inner), None, None
        try:
            shares = _add_up(own, comm)
        except MemberError as error:
            failure = f"the shares of tally {self._name!r} cannot be sent or added: {error}"
        failure, shares = comm.bcast((failure, exact_pickles.dumps(shares, "a tally")))
        if failure:
            raise refusal(TypeError(failure))
        total = copy_together(self._zero)
        for share in payloads.loads(shares):
            total = total + _beside(share, total)
        return total


def _add_up(own: list[Any], comm: Any) -> Any:
    """Return on rank 0 a list of the sum, which is empty if no member has a share. Collective."""

    def seal(shares: list[Any]) -> exact_pickles.Payload:
        return exact_pickles.Payload(shares, payloads.loads)

    def add(left: list[Any], right: list[Any]) -> exact_pickles.Payload:
        return seal([left[0] + _beside(right[0], left[0])] if left and right else left or right)

    return rollup(seal(own), comm, combine=add)


def declare(scope: Scope, name: Any, zero: Any) -> Tally:
    with _ADDING:  # so that threads get one handle, with its zero
        tally = scope.handle(Tallies.noun, checks.text(name, "a tally's name"), Tally)
        tally._zero = zero
    scope.data[Tallies].declared.add(name)
    return tally
