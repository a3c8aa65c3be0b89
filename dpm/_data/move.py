"""Carrying the store from the old world to the new one."""

from __future__ import annotations

import bisect
import collections
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library, payloads
from dpm._base.errors import UsageError, is_refusal
from dpm._data import history
from dpm._data.array import Block, Spec, unpickle_spec
from dpm._data.rows import RowType, agree_on_type, describe, row_type
from dpm._data.store import Store
from dpm._world.entry import Entry

Fields = dict[str, bytes]  # of world.state, pickled

# The changes and spells that this process knew as it last left a world.
_remembered: tuple[list[history.RawChange], list[history.Spell]] = [], []


def _name_differing_field(
    job: _core.Job, store: Store, pickled: dict[str, bytes], occasion: str
) -> None:
    roots = mpi_library.large(job.inner).bcast(pickled)
    problem = None
    for name in {**roots, **pickled}:
        if name not in roots or name not in pickled:
            problem = f"only one of ranks 0 and {job.rank} has it"
        elif roots[name] != pickled[name] and not payloads.matches(store.fields[name], roots[name]):
            first, own = f"{payloads.loads(roots[name])!r:.200}", f"{store.fields[name]!r:.200}"
            problem = f"rank 0 has {first}, but rank {job.rank} has {own}"
            if first == own:
                problem = f"ranks 0 and {job.rank} have different values that both begin {own}"
        if problem:
            break

    def check() -> None:
        if problem:
            raise UsageError(
                f"members disagree on the field {name!r} of world.state: {problem}. State must "
                "be the same everywhere; keep per-member values in a tally or in rows"
            )

    checks.checked(job, occasion, check)  # the caller's agreement follows


def prepare(job: _core.Job, store: Store, strays: str | None, occasion: str = "resize") -> Fields:
    """Check that the old world's store can move. Collective over the old world."""

    def pickle_fields() -> dict[str, bytes]:
        if strays:
            raise UsageError(f"{strays}. Messages must be received within their step")
        return {
            name: exact_pickles.dumps(value, f"the field {name!r} of world.state")
            for name, value in store.fields.items()
        }

    fields = checks.checked(job, occasion, pickle_fields)
    kinds = [describe(name, share) for name, share in store.shares.items()]
    store.has_tallies = bool(store.tally_names or store.tallies)
    summary = checks.digest(pickle.dumps((sorted(fields.items()), str(kinds), store.has_tallies)))
    # All record the same start of the pause: the time at which the last member stopped.
    try:
        store.paused_at = job.agree(f"{occasion}()", summary, store.paused_at)
        return fields
    except ValueError:
        store.has_tallies = True  # that may be all that differs
    for name, share in store.shares.items():
        store.shares[name] = agree_on_type(job, occasion, name, share)
    _name_differing_field(job, store, fields, occasion)
    store.paused_at = job.agree(f"{occasion}()", 0, store.paused_at)
    return fields


def prepare_in_step(entry: Entry, occasion: str) -> Fields:
    """The same checks between two steps, without leaving the function."""
    checks.agree(entry.job, f"{occasion}()")
    comms = [thing for thing in entry.owned if isinstance(thing, mpi_library.load().Comm)]
    strays = next(filter(None, map(mpi_library.drop_strays, comms)), None)
    return prepare(entry.job, entry.store, strays, occasion)


def _move_blocks(job: _core.Job, store: Store, specs: dict[str, Spec]) -> None:
    for name, spec in specs.items():
        new = None
        if job.rank >= 0:
            try:  # noqa: SIM105 (contextlib would lengthen the pause)
                new = Block(spec, job.size, job.rank)
            except MemoryError:
                pass  # the core reports it, on every rank
        job.move(
            spec.layout,
            store.blocks[name].padded if name in store.blocks else None,
            new.padded if new else None,
        )
        # The old block goes before the next array's new one is made.
        if new:
            store.blocks[name] = new
        else:
            del store.blocks[name]


def _move_rows(job: _core.Job, store: Store, row_types: dict[str, RowType | None]) -> list[str]:
    """Move those that are arrays, and return the names of the lists."""
    for name, kind in row_types.items():
        if kind is None:
            store.shares.setdefault(name, [])
            continue
        rows = np.ascontiguousarray(
            store.shares[name] if name in store.shares else kind.allocate(0)
        )
        store.shares[name] = job.move_rows(rows, len(rows), kind.nbytes, kind.allocate)
    return [name for name, kind in row_types.items() if kind is None]


class _Parcel(NamedTuple):
    items: dict[str, list[Any]]
    tallies: dict[str, Any]


def _deal(items: Any, first: int, total: int, size: int) -> Iterator[tuple[int, list[Any]]]:
    """Give each rank that gets some of the items from ``first`` on, with those."""
    rank = bisect.bisect(range(size), first, key=lambda rank: _core.block(total, size, rank)[1])
    for taker in range(rank, size):
        start, stop = _core.block(total, size, taker)
        if start >= first + len(items):
            return
        if share := items[max(start - first, 0) : stop - first]:
            yield taker, share


def _move_objects(job: _core.Job, store: Store, lists: list[str]) -> tuple[Callable[[], None], int]:
    """Deal out the lists, and pass leavers' tallies to the new rank 0.

    Returns the function that unpickles what came, and the bytes moved.
    """
    transit = mpi_library.wrap(job.transit)
    parcels: dict[int, _Parcel] = collections.defaultdict(lambda: _Parcel({}, {}))
    here, counts = transit.rank, np.array([len(store.shares[name]) for name in lists], np.int64)
    ends, totals = counts.copy(), counts.copy()
    if lists:
        transit.Scan(counts, ends)
        transit.Allreduce(counts, totals)
    for name, first, total in zip(lists, (ends - counts).tolist(), totals.tolist(), strict=True):
        for rank, items in _deal(store.shares[name], first, total, job.size):
            parcels[job.place_of(rank)].items[name] = items
    if job.rank < 0 and store.tallies:
        parcels[job.place_of(0)].tallies.update(store.tallies)
    kept = parcels.pop(here, _Parcel({}, {}))
    sealed = {place: exact_pickles.Payload(parcel, bytes) for place, parcel in parcels.items()}
    arrived = _core.exchange(sealed, job.transit, 0)

    def unpack() -> None:
        opened = {place: payloads.loads(data) for place, data in arrived.items()} | {here: kept}
        in_order = [opened[place] for place in sorted(opened)]
        for name in lists:
            store.shares[name] = [
                item for parcel in in_order for item in parcel.items.get(name, [])
            ]
        for parcel in in_order:
            store.merge_tallies(parcel.tallies)

    moved = np.array(sum(map(len, arrived.values())), np.int64)
    transit.Allreduce(mpi_library.load().IN_PLACE, moved)
    return unpack, int(moved)


def _any_leaver_has_tallies(job: _core.Job, store: Store) -> bool:
    mpi, found = mpi_library.load(), bytearray([job.rank < 0 and bool(store.tallies)])
    mpi_library.wrap(job.transit).Allreduce(mpi.IN_PLACE, found, mpi.BOR)
    return bool(found[0])


def _gather_marks(job: _core.Job, changes: list[Any], spells: list[Any]) -> list[Any]:
    """Tell the old rank 0 how much of the history each process has."""
    transit = mpi_library.wrap(job.transit)
    marks = np.empty((transit.size if transit.rank == 0 else 0, 2, 2), np.int64)
    transit.Gather(np.array([history.mark(changes), history.mark(spells)], np.int64), marks)
    return marks.swapaxes(0, 1).tolist()


class Move:
    """One process's part in a change. A joiner has no ``old`` store, fields and rank."""

    def __init__(self, job: _core.Job, old: tuple[Store, Fields, int] | None) -> None:
        self._fields: Fields = {}
        self._unpack: Callable[[], None] | None = None
        self._error: Exception | None = None
        global _remembered
        if old is None:
            (changes, spells), _remembered = _remembered, ([], [])
            _gather_marks(job, changes, spells)
            # The user's values stay pickled until the move is over.
            replicated, tails, self._fields, pickled, kinds = pickle.loads(job.broadcast(b""))
            store = Store.from_replicated(replicated)
            store.history = history.extend(changes, tails[0])
            store.spells = history.extend(spells, tails[1])
            row_types = pickle.loads(kinds) if kinds else {}
            specs = {name: unpickle_spec(spec) for name, spec in pickled.items()}
        else:
            store, fields, old_rank = old
            specs = {name: block.spec for name, block in store.blocks.items()}
            row_types = {name: row_type(share) for name, share in store.shares.items()}
            marks = _gather_marks(job, store.history, store.spells) if job.has_joiners else []
            if job.has_joiners and old_rank == 0:
                tails = (
                    history.tail(store.history, marks[0]),
                    history.tail(store.spells, marks[1]),
                )
                pickled = {name: spec.pickled for name, spec in specs.items()}
                kinds = payloads.dumps_by_value(row_types) if row_types else b""
                job.broadcast(pickle.dumps((store.replicated(), tails, fields, pickled, kinds)))
            elif job.has_joiners:
                job.broadcast(b"")
        self.store = store

        object_bytes = 0
        try:
            _move_blocks(job, store, specs)
            lists = _move_rows(job, store, row_types) if row_types else []
            if lists or (
                store.has_tallies and job.has_leavers and _any_leaver_has_tallies(job, store)
            ):
                self._unpack, object_bytes = _move_objects(job, store, lists)
        except (ValueError, TypeError, MemoryError) as error:
            if not is_refusal(error):
                raise
            self._error = error  # every process of the change has it
        bytes_moved = job.commit() + object_bytes
        if job.rank < 0:
            _remembered = store.history, store.spells
        else:
            store.record_change(job.old_size, job.size, job.now(), bytes_moved)

    def finish(self) -> None:
        """Unpickle the user's values, now that a failure is one member's like any other."""
        if self._error:
            raise self._error
        for name, pickled in self._fields.items():
            self.store.fields[name] = payloads.loads(pickled)
        if self._unpack:
            self._unpack()
