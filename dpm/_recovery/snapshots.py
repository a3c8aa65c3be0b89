"""Snapshots: each member keeps a copy of its store, and gives one to a partner."""

import collections
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library
from dpm._data import sharing
from dpm._data.history import RawChange
from dpm._data.store import Store


def choose_partners(hosts: Sequence[str]) -> list[int]:
    """Return for each rank the one that keeps its copy: on another host, if there is one."""
    order = sorted(range(len(hosts)), key=hosts.__getitem__)
    crowded, most = collections.Counter(hosts).most_common(1)[0]
    elsewhere = [rank for rank in order if hosts[rank] != crowded]
    partners = [0] * len(hosts)
    for place, rank in enumerate(order):
        partner = order[(place + (most if elsewhere else 1)) % len(order)]
        if elsewhere and hosts[partner] == hosts[rank]:
            partner = elsewhere[place % len(elsewhere)]
        partners[rank] = partner
    return partners


class Offer(NamedTuple):
    """What one process has of a snapshot."""

    size: int
    rank: int
    steps: int  # of all loops
    held: frozenset[int]


@dataclass
class _Snapshot:
    size: int
    rank: int
    steps: int
    history: list[RawChange]  # the member's own list, which goes on growing
    change_count: int
    copies: dict[int, bytes] = field(default_factory=dict)  # by rank, this member's too


def choose(offers: list[dict[int, Offer]]) -> int | None:
    """Return the number of the newest snapshot of which those processes have every part."""
    for number in sorted({number for own in offers for number in own}, reverse=True):
        parts = [own[number] for own in offers if number in own]
        if len(frozenset().union(*(part.held for part in parts))) == parts[0].size:
            return number
    return None


def assign_ranks(offers: list[Offer | None], size: int, drained: Sequence[bool]) -> list[int]:
    """Return each process's rank or -1. Survivors keep theirs, and spares fill the gaps."""
    taken = {offer.rank for offer in offers if offer}
    gaps = (rank for rank in range(size) if rank not in taken)
    ranks = [
        offer.rank if offer else -1 if is_drained else next(gaps, -1)
        for offer, is_drained in zip(offers, drained, strict=True)
    ]
    closed_up = {rank: place for place, rank in enumerate(sorted(set(ranks) - {-1}))}
    return [closed_up.get(rank, -1) for rank in ranks]


class Snapshots:
    def __init__(self, job: _core.Job) -> None:
        self._job = job
        self._kept: dict[int, _Snapshot] = {}

    def offers(self) -> dict[int, Offer]:
        kept = self._kept.items()
        return {n: Offer(s.size, s.rank, s.steps, frozenset(s.copies)) for n, s in kept}

    def keep_only(self, number: int | None) -> None:
        self._kept = {n: snapshot for n, snapshot in self._kept.items() if n == number}

    def take(self, store: Store, hosts: Sequence[str]) -> None:
        """Add the snapshot ``store.snapshot_number``. Collective."""
        job = self._job
        content = replace(store, history=[], spells=[])
        spans = sharing.find_spans(store.kinds)
        copy = checks.checked(
            job, "snapshot", lambda: exact_pickles.dumps(content, "the declared data", spans)
        )
        checks.agree(job, "snapshot()")
        snapshot = _Snapshot(
            job.size, job.rank, store.count_steps(), store.history, len(store.history)
        )
        self._kept[store.snapshot_number] = snapshot
        snapshot.copies[job.rank] = copy
        if job.size > 1:
            partner = choose_partners(hosts)[job.rank]
            snapshot.copies |= _core.exchange({partner: copy}, job.inner, 0)

    def copy_again(self, number: int, offers: Mapping[int, Offer], hosts: Sequence[str]) -> None:
        """Give a second holder to each part that has lost one. Offers are by rank. Collective."""
        job, kept = self._job, self._kept.get(number)
        own = kept.copies if kept else {}
        holders = sorted(rank for rank, offer in offers.items() if offer.held)
        counts = collections.Counter(rank for offer in offers.values() for rank in offer.held)
        sends = {}
        if lone := {rank: copy for rank, copy in own.items() if counts[rank] == 1}:
            partners = choose_partners([hosts[rank] for rank in holders])
            sends[holders[partners[holders.index(job.rank)]]] = lone
        for copies in _core.exchange(sends, job.inner, 0).values():
            own.update(copies)

    def restore(self, number: int, store: Store) -> int:
        """Fill the store, in a world of the snapshot's size. Returns the bytes that moved."""
        job, comm = self._job, mpi_library.wrap(self._job.inner)
        kept = self._kept.get(number)
        own = kept.copies if kept else {}
        holdings = comm.allgather({rank: len(copy) for rank, copy in own.items()})
        sources = {rank: source for source, held in enumerate(holdings) for rank in held}
        moves = {rank: sources[rank] for rank in range(job.size) if rank not in holdings[rank]}
        sends = {rank: own[rank] for rank, source in moves.items() if source == job.rank}
        arrived = _core.exchange(sends, job.inner, 0)
        saved = pickle.loads(arrived[moves[job.rank]] if arrived else own[job.rank])
        store.data.update(saved.data)  # in place, since the entry shares this dict
        vars(store).update(vars(saved), data=store.data)
        store.history = comm.bcast(kept and kept.history[: kept.change_count], sources[0])
        for kind in store.kinds:
            kind.finish_load(job)
        return sum(holdings[source][rank] for rank, source in moves.items())
