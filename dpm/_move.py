"""Carrying the store from the old world to the new one."""

from __future__ import annotations

import collections
import contextlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import _checks, _core, _mpi, _payloads, _rows
from ._array import Block, Spec
from ._entry import Entry
from ._errors import UsageError, is_refusal
from ._store import Store


class Manifest(NamedTuple):
    """What a joiner must know. The user's values stay pickled until the move is over."""

    replicated: Store
    fields: dict[str, bytes]
    specs: dict[str, Spec]
    row_types: dict[str, _rows.RowType | None]
    old_rank: int
    old_size: int


def _name_differing_field(
    job: _core.Job, store: Store, pickled: dict[str, bytes], occasion: str
) -> None:
    roots = _mpi.large(job.inner).bcast(pickled)
    problem = None
    for name in {**roots, **pickled}:
        if name not in roots or name not in pickled:
            problem = f"only one of ranks 0 and {job.rank} has it"
        elif roots[name] != pickled[name] and not _payloads.matches(
            store.fields[name], roots[name]
        ):
            problem = (
                f"rank 0 has {_payloads.loads(roots[name])!r:.200}, "
                f"but rank {job.rank} has {store.fields[name]!r:.200}"
            )
        if problem:
            break

    def check() -> None:
        if problem:
            raise UsageError(
                f"members disagree on the field {name!r} of world.state: {problem}. State must "
                "be the same everywhere; keep per-member values in a tally or in rows"
            )

    _checks.checked(job, occasion, check)  # the caller's agreement follows


def prepare(job: _core.Job, store: Store, strays: str | None, occasion: str = "resize") -> Manifest:
    """Check that the old world's store can move. Collective over the old world."""

    def pickle_fields() -> dict[str, bytes]:
        if strays:
            raise UsageError(f"{strays}. Messages must be received within their step")
        return {
            name: _payloads.dumps_or_refuse(value, f"the field {name!r} of world.state")
            for name, value in store.fields.items()
        }

    fields = _checks.checked(job, occasion, pickle_fields)
    kinds = [_rows.describe(name, share) for name, share in store.shares.items()]
    summary = _checks.digest(pickle.dumps((sorted(fields.items()), str(kinds))))
    # All record the same start of the pause: the time at which the last member stopped.
    try:
        store.paused_at = job.agree(f"{occasion}()", summary, store.paused_at)
    except ValueError:
        for kind in kinds:
            _checks.agree(job, f"{occasion}({kind})")
        _name_differing_field(job, store, fields, occasion)
        store.paused_at = job.agree(f"{occasion}()", 0, store.paused_at)
    return Manifest(
        store.replicated(),
        fields,
        {name: block.spec for name, block in store.blocks.items()},
        {name: _rows.row_type(share) for name, share in store.shares.items()},
        job.rank,
        job.size,
    )


def prepare_in_step(entry: Entry, occasion: str) -> Manifest:
    """The same checks between two steps, without leaving the function."""
    _checks.agree(entry.job, f"{occasion}()")
    comms = [thing for thing in entry.owned if isinstance(thing, _mpi.load().Comm)]
    strays = next(filter(None, map(_mpi.drop_strays, comms)), None)
    return prepare(entry.job, entry.store, strays, occasion)


def _move_blocks(job: _core.Job, store: Store, specs: dict[str, Spec]) -> None:
    for name, spec in specs.items():
        new = None
        if job.rank >= 0:
            with contextlib.suppress(MemoryError):  # the core reports it, on every rank
                new = Block(spec, job.size, job.rank)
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


def _move_rows(job: _core.Job, store: Store, row_types: dict[str, _rows.RowType | None]) -> None:
    for name, kind in row_types.items():
        if kind is None:
            store.shares.setdefault(name, [])
            continue
        rows = np.ascontiguousarray(
            store.shares[name] if name in store.shares else kind.allocate(0)
        )
        store.shares[name] = job.move_rows(rows, len(rows), kind.nbytes, kind.allocate)


class _Parcel(NamedTuple):
    items: dict[str, list[Any]]
    tallies: dict[str, Any]


def _move_objects(job: _core.Job, store: Store, lists: list[str]) -> tuple[Callable[[], None], int]:
    """Deal out the lists, and pass leavers' tallies to the new rank 0.

    Returns the function that unpickles what came, and the bytes moved.
    """
    transit = _mpi.wrap(job.transit)
    here = transit.rank
    views = transit.allgather((job.rank, [len(store.shares[name]) for name in lists]))
    places = {rank: place for place, (rank, _) in enumerate(views) if rank >= 0}
    parcels: dict[int, _Parcel] = collections.defaultdict(lambda: _Parcel({}, {}))
    for i, name in enumerate(lists):
        counts = [lengths[i] for _, lengths in views]
        first, total = sum(counts[:here]), sum(counts)
        for rank, place in places.items():
            start, stop = _core.block(total, job.size, rank)
            if items := store.shares[name][max(start - first, 0) : max(stop - first, 0)]:
                parcels[place].items[name] = list(items)
    if job.rank < 0 and store.tallies:
        parcels[places[0]].tallies.update(store.tallies)
    kept = parcels.pop(here, _Parcel({}, {}))
    sealed = {place: _payloads.Sealed(parcel) for place, parcel in parcels.items()}
    arrived = _core.exchange(sealed, job.transit, 0)

    def unpack() -> None:
        opened = {place: _payloads.loads(data) for place, data in arrived.items()} | {here: kept}
        in_order = [opened[place] for place in sorted(opened)]
        for name in lists:
            store.shares[name] = [
                item for parcel in in_order for item in parcel.items.get(name, [])
            ]
        for parcel in in_order:
            for name, share in parcel.tallies.items():
                store.add_to_tally(name, share)

    return unpack, sum(transit.allgather(sum(map(len, arrived.values()))))


def _any_leaver_has_tallies(job: _core.Job, store: Store) -> bool:
    mpi, found = _mpi.load(), bytearray([job.rank < 0 and bool(store.tallies)])
    _mpi.wrap(job.transit).Allreduce(mpi.IN_PLACE, found, mpi.BOR)
    return bool(found[0])


class Move:
    """One process's part in a change. ``manifest`` is None on a joiner."""

    def __init__(self, job: _core.Job, store: Store, manifest: Manifest | None) -> None:
        self._fields: dict[str, bytes] = {}
        self._unpack: Callable[[], None] | None = None
        self._error: Exception | None = None
        if manifest is None:
            manifest = pickle.loads(job.broadcast(b""))
            store, self._fields = manifest.replicated, manifest.fields
        elif job.has_joiners:
            job.broadcast(pickle.dumps(manifest) if manifest.old_rank == 0 else b"")
        self.store = store

        object_bytes = 0
        try:
            _move_blocks(job, store, manifest.specs)
            _move_rows(job, store, manifest.row_types)
            lists = [name for name, kind in manifest.row_types.items() if kind is None]
            if lists or (job.has_leavers and _any_leaver_has_tallies(job, store)):
                self._unpack, object_bytes = _move_objects(job, store, lists)
        except (ValueError, TypeError, MemoryError) as error:
            if not is_refusal(error):
                raise
            self._error = error  # every process of the change has it
        bytes_moved = job.commit() + object_bytes
        store.record_change(manifest.old_size, job.size, job.clock().now(), bytes_moved)

    def finish(self) -> None:
        """Unpickle the user's values, now that a failure is one member's like any other."""
        if self._error:
            raise self._error
        for name, pickled in self._fields.items():
            self.store.fields[name] = _payloads.loads(pickled)
        if self._unpack:
            self._unpack()
