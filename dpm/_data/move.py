"""Carrying the store from the old world to the new one."""

import io
import math
import pickle
from types import SimpleNamespace
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library, payloads
from dpm._base.errors import UsageError, is_refusal
from dpm._data import history, sharing
from dpm._data.kind import Outbox
from dpm._data.room import Pieces
from dpm._data.store import Store

Summaries = dict[str, Any]  # by each kind's noun, and sharing.KEY

_SHORT_HISTORY = 128  # changes, which take less time to send than to ask about
_CHUNK_BYTES = 1 << 22  # of a broadcast

# The changes and spells that this process knew as it last left a world.
_remembered: tuple[list[history.RawChange], list[history.Spell]] = [], []


def _pickle_in_pieces(value: Any) -> list[bytes]:
    """A long string of bytes within the value becomes a piece of its own, without a copy."""
    pieces: list[bytes] = []
    pickle.dump(value, SimpleNamespace(write=pieces.append), 5)
    return pieces


def _broadcast(job: _core.Job, pieces: list[bytes], keeps: bool) -> bytes:
    """Send the old rank 0's pieces in chunks, each after a byte that says whether more follow."""
    views = [memoryview(piece) for piece in pieces]
    chunks = [it[at : at + _CHUNK_BYTES] for it in views for at in range(0, len(it), _CHUNK_BYTES)]
    chunks.reverse()
    whole, has_more = io.BytesIO(), True
    while has_more:
        message = job.broadcast(bytes([len(chunks) > 1]) + chunks.pop() if chunks else b"")
        has_more = bool(message[0])
        if keeps:
            whole.write(memoryview(message)[1:])
    return whole.getvalue()


def _agree_on_pause(job: _core.Job, store: Store, occasion: str, digest: int) -> None:
    """All record the same start of the pause: the time at which the last member stopped.

    The same vote tells whether any member has news of its files, which takes another.
    """
    call, outputs = f"{occasion}()", store.outputs
    latest = job.agree(call, digest, math.inf if outputs.has_news else store.paused_at)
    outputs.share(job, has_any_news := latest == math.inf)
    store.paused_at = job.agree(call, 0, store.paused_at) if has_any_news else latest


def prepare(
    job: _core.Job, store: Store, strays: str | None, occasion: str = "resize"
) -> Summaries:
    """Check that the store can move or be saved. Collective over the old world."""

    def summarize() -> Summaries:
        if strays:
            raise UsageError(f"{strays}. Messages must be received within their step")
        own = {kind.noun: kind.summarize() for kind in store.kinds}
        return own | {sharing.KEY: sharing.summarize(store.kinds)}

    summaries = checks.checked(job, occasion, summarize)
    digest = checks.digest(*_pickle_in_pieces(list(summaries.values())))
    try:
        _agree_on_pause(job, store, occasion, digest)
        return summaries
    except ValueError:
        pass  # the digests differ
    problems = [kind.reconcile(job, summaries[kind.noun], occasion) for kind in store.kinds]

    def refuse_first() -> None:
        if problem := next(filter(None, problems), None):
            raise UsageError(problem)

    checks.checked(job, occasion, refuse_first)
    _agree_on_pause(job, store, occasion, 0)
    return summaries


def _gather_marks(job: _core.Job, changes: list[Any], spells: list[Any]) -> list[Any]:
    """Tell the old rank 0 how much of the history each process has, unless it is short."""
    if job.generation < _SHORT_HISTORY:
        return [[history.mark([])]] * 2
    transit = mpi_library.wrap(job.transit)
    marks = np.empty((transit.size if transit.rank == 0 else 0, 2, 2), np.int64)
    transit.Gather(np.array([history.mark(changes), history.mark(spells)], np.int64), marks)
    return marks.swapaxes(0, 1).tolist()


def _introduce(job: _core.Job, store: Store, summaries: Summaries, old_rank: int) -> None:
    """On the old members, send the joiners what they need to make a store."""
    marks, pieces = _gather_marks(job, store.history, store.spells), []
    if old_rank == 0:
        tails = history.tail(store.history, marks[0]), history.tail(store.spells, marks[1])
        introductions = [kind.introduce(summaries[kind.noun]) for kind in store.kinds]
        pieces = _pickle_in_pieces(
            (store.replicated(), tails, introductions, summaries[sharing.KEY])
        )
    _broadcast(job, pieces, keeps=False)


def _join(job: _core.Job) -> tuple[Store, bytes | None]:
    """On a joiner, return a store and what its values share, from what ``_introduce`` sends."""
    global _remembered
    (changes, spells), _remembered = _remembered, ([], [])
    _gather_marks(job, changes, spells)
    replicated, tails, introductions, shared = pickle.loads(_broadcast(job, [], keeps=True))
    store = Store.from_replicated(replicated)
    store.history = history.extend(changes, tails[0])
    store.spells = history.extend(spells, tails[1])
    for kind, introduction in zip(store.kinds, introductions, strict=True):
        kind.join(introduction)
    return store, shared


class Move:
    """One process's part in a change. A joiner has no ``old`` store, summaries and rank."""

    def __init__(
        self, job: _core.Job, old: tuple[Store, Summaries, int] | None, room: Pieces
    ) -> None:
        global _remembered
        if old and job.has_joiners:
            _introduce(job, *old)
        store, self._shared = (old[0], None) if old else _join(job)
        self.store = store
        self._parcels: dict[int, Any] = {}  # by sender; pickled, but for this process's own
        self._error: Exception | None = None
        outbox: Outbox = {}
        object_bytes = 0
        try:
            for kind in store.kinds:
                if kind.noun in room:
                    kind.use_room(room.pop(kind.noun))
                kind.move(job, outbox)
            if outbox:
                object_bytes = self._exchange(job, outbox)
        except (ValueError, TypeError, MemoryError) as error:
            if not is_refusal(error):
                raise
            self._error = error  # every process of the change has it
        bytes_moved = job.commit() + object_bytes
        if job.rank < 0:
            _remembered = store.history, store.spells
        else:
            store.record_change(job.old_size, job.size, job.now(), bytes_moved)

    def _exchange(self, job: _core.Job, outbox: Outbox) -> int:
        """Send one parcel to each receiver, and return the bytes that all processes sent."""
        transit = mpi_library.wrap(job.transit)
        parcels: dict[int, dict[str, Any]] = {}
        for noun, sends in outbox.items():
            for place, objects in sends.items():
                parcels.setdefault(place, {})[noun] = objects
        kept = parcels.pop(transit.rank, {})
        sealed = {place: exact_pickles.Payload(parcel, bytes) for place, parcel in parcels.items()}
        arrived = _core.exchange(sealed, job.transit, 0)
        self._parcels = arrived | {transit.rank: kept}
        moved = np.array(sum(map(len, arrived.values())), np.int64)
        transit.Allreduce(mpi_library.load().IN_PLACE, moved)
        return int(moved)

    def finish(self) -> None:
        """Unpickle the user's values, now that a failure is one member's like any other."""
        if self._error:
            raise self._error
        received: dict[str, list[Any]] = {}
        for _, parcel in sorted(self._parcels.items()):
            opened = parcel if isinstance(parcel, dict) else payloads.loads(parcel)
            for noun, objects in opened.items():
                received.setdefault(noun, []).append(objects)
        for kind in self.store.kinds:
            kind.finish_move(received.get(kind.noun, []))
        sharing.restore(self.store.kinds, self._shared)
        self._shared = None
