"""``world.state``, ``world.tally`` and ``world.once``: the small things that survive."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from dpm._base import checks, exact_pickles, mpi_library, payloads
from dpm._base.errors import MemberError, refusal
from dpm._protocols.rollup import rollup

if TYPE_CHECKING:
    from dpm._world.entry import Entry

_ADDING = threading.RLock()  # a signal handler may add too


class State:
    """A handle to the replicated values, which are its attributes."""

    __slots__ = ("__entry",)
    __entry: Entry

    def __init__(self, entry: Entry, name: str) -> None:
        object.__setattr__(self, "_State__entry", entry)

    def __fields(self) -> dict[str, Any]:
        self.__entry.check("world.state")
        return self.__entry.store.fields

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_State__")) or name not in self.__fields():
            raise AttributeError(f"world.state has no field {name!r}")
        return self.__fields()[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.__fields()[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        del self.__fields()[name]

    def __dir__(self) -> list[str]:
        return list(self.__fields())

    def __repr__(self) -> str:
        return f"<dpm state {self.__entry.store.fields if self.__entry.ok else ''}>"


def declare_state(entry: Entry, initial: dict[str, Any]) -> State:
    for name, value in initial.items():
        if name not in entry.store.fields:
            entry.store.fields[name] = _unshared(value)
    return entry.handle(State, "")


def _unshared(value: Any) -> Any:
    """Copy a first value, which may be an argument, where it can be copied."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value  # it cannot move either, which a resize will report


def _begin(zero: Any, value: Any) -> Any:
    """Return a first share, as wide as ``zero + value``: NumPy's booleans and bytes would clip."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        if type(zero) in (int, float, complex):
            return value + type(zero)()
        if isinstance(zero, (np.ndarray, np.generic)) and zero.dtype.kind in "biufc":
            return value.astype(np.promote_types(zero.dtype, value.dtype))
    return copy.deepcopy(value)  # the caller may reuse its buffer


class Tally:
    """A handle to a sum that each member adds to by itself."""

    __slots__ = ("_entry", "_name", "_zero")
    _zero: Any

    def __init__(self, entry: Entry, name: str) -> None:
        self._entry = entry
        self._name = name

    def __repr__(self) -> str:
        return f"<dpm tally {self._name!r}>"

    def add(self, value: Any) -> None:
        """Add to this member's share. Any thread may."""
        entry, name = self._entry, self._name
        if not entry.ok:
            entry.check(f"tally {name!r}")
        shares = entry.store.tallies
        with _ADDING:
            shares[name] = shares[name] + value if name in shares else _begin(self._zero, value)

    def total(self) -> Any:
        """Return ``zero`` plus every share, past members' too. Collective."""
        entry, job = self._entry, self._entry.job
        entry.check(f"tally {self._name!r}")
        own = [entry.store.tallies[self._name]] if self._name in entry.store.tallies else []
        checks.agree(job, f"total({self._name!r})")
        comm, failure, shares = mpi_library.wrap(job.inner), None, None
        try:
            shares = rollup(own, comm, combine=_add_shares)
        except MemberError as error:
            failure = f"the shares of tally {self._name!r} cannot be sent or added: {error}"
        failure, shares = comm.bcast((failure, payloads.dumps(shares)))
        if failure:
            raise refusal(TypeError(failure))
        total = copy.deepcopy(self._zero)
        for share in payloads.loads(shares):
            total = total + share
        return total


def _add_shares(left: list[Any], right: list[Any]) -> list[Any]:
    return [left[0] + right[0]] if left and right else left or right


def declare_tally(entry: Entry, name: Any, zero: Any) -> Tally:
    with _ADDING:  # so that threads get one handle, with its zero
        tally = entry.handle(Tally, checks.text(name, "a tally's name"))
        tally._zero = zero
    entry.store.tally_names.add(name)
    return tally


def once(entry: Entry, name: Any, fn: Callable[[], Any]) -> Any:
    job, store = entry.job, entry.store
    if not (isinstance(name, str) and name in store.once):

        def parse() -> None:
            checks.function(fn, f"fn of once({checks.text(name, 'the name of once')!r})")

        checks.checked(job, "once", parse)
        checks.agree(job, f"once({name!r})")
        value = fn()
        kept = value if entry.rank == 0 else None
        pickled = checks.checked(
            job, "once", lambda: exact_pickles.dumps(kept, f"the value of once({name!r})")
        )
        checks.agree(job, f"once({name!r})")
        store.once[name] = mpi_library.large(job.inner).bcast(pickled)
    # A fresh copy each time, so that survivors and newcomers see the same.
    return payloads.loads(store.once[name])
