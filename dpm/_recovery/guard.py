"""One process's part in recovering in place: when to take snapshots, and the repair."""

import time

import numpy as np
from dpm import _core
from dpm._base import mpi_library
from dpm._base.errors import Error, MemberLost
from dpm._data.history import Change
from dpm._data.store import Store
from dpm._recovery import snapshots
from dpm._recovery.lifeline import Lifeline
from dpm._world.entry import Entry
from dpm._world.job import members_of
from dpm._world.loops import LEAVING, SNAPSHOT, Loops

_LEAST_SECONDS = 1.0  # between snapshots
_MOST_SHARE = 0.02  # of the run's time; slower snapshots lengthen the interval
_MOST_SETBACKS = 3  # recoveries in a row that got no further
_NEWS_SECONDS = 1.0  # for the news of a death to follow an error of MPI's


class Guard:
    """Observes the loops to take snapshots, and rebuilds the job from one after a death."""

    def __init__(self, job: _core.Job, lifeline: Lifeline) -> None:
        self._job = job
        self._lifeline = lifeline
        self._snapshots = snapshots.Snapshots(job)
        self._due_at = 0.0  # by time.monotonic(); 0 for at once
        self._setbacks = 0
        lifeline.hold_output()

    def is_loss(self, error: BaseException) -> bool:
        """Whether a death is behind the error. With a peer gone, MPI can return wrong data."""
        if mpi_library.tells_of_a_death(error):
            return True
        is_mpis = isinstance(error, mpi_library.load().Exception) or type(error) is Error
        deadline = time.monotonic() + _NEWS_SECONDS * is_mpis
        while not self._job.has_lost():
            if time.monotonic() >= deadline:
                return False
            time.sleep(1e-3)
        return True

    def certify(self) -> None:
        """Raise unless all members are alive, and none knows of a death. Collective."""
        job, count = self._job, np.ones(1, np.int64)
        if not job.has_lost():
            mpi_library.wrap(job.inner).Allreduce(mpi_library.load().IN_PLACE, count)
        if count[0] != job.size or job.has_lost():
            raise MemberLost("a process of the job has died")

    def enter(self, entry: Entry, loops: Loops) -> None:
        self._entry, self._loops, self._due_at = entry, loops, 0.0
        self._hosts = [member.host for member in members_of(self._job)]
        self._lifeline.tell(rank=entry.rank)

    def park(self) -> None:
        self._snapshots.keep_only(None)
        self._lifeline.tell(rank=None)

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        pass

    def update(self, step: int, flags: int) -> None:
        job, store = self._job, self._entry.store
        if flags & LEAVING:  # No snapshot now: one is taken right after the resize.
            return
        if self._due_at and not flags & SNAPSHOT:
            if job.rank == 0 and time.monotonic() > self._due_at:
                job.raise_flags(SNAPSHOT)
            return
        started = time.monotonic()
        self._entry.prepare_to_save("snapshot")
        self.certify()
        store.snapshot_number, store.awaited_size = store.snapshot_number + 1, job.awaited_size
        self._snapshots.take(store.at(self._entry.position), self._hosts)
        self.certify()
        self._snapshots.keep_only(store.snapshot_number)
        if self._due_at:
            self._setbacks = 0
        now = time.monotonic()
        self._due_at = now + max(_LEAST_SECONDS, (now - started) / _MOST_SHARE)
        if job.rank == 0:
            self._lifeline.tell(pace=self._loops.mean_step_seconds())

    def close(self, step: int, resumes: bool) -> None:
        pass

    def repair(self) -> tuple[Store, int]:
        """Rebuild the pool and the world, or else wait to be relaunched. Collective.

        Returns a store to be restored, and the size that this needs.
        """
        job = self._job
        before, noticed_at = job.processes(), job.now()
        self._lifeline.tell(is_repairing=True)
        try:
            job.regroup()
            own = self._snapshots.offers(), self._setbacks, noticed_at, job.is_drained
            offers, setbacks, times, drained = zip(
                *mpi_library.wrap(job.pool).allgather(own), strict=True
            )
            self._setbacks = max(setbacks) + 1
            if self._setbacks > _MOST_SETBACKS:
                raise MemberLost(f"the last {_MOST_SETBACKS} recoveries got no further")
            if (number := snapshots.choose(list(offers))) is None:
                raise MemberLost("no whole snapshot is left")
            parts = [own.get(number) for own in offers]
            size = next(part.size for part in parts if part)
            job.reopen(np.array(snapshots.assign_ranks(parts, size, drained), np.intc))
        except Exception as error:
            self._lifeline.give_up(str(error))
        self._snapshots.keep_only(number)
        lost = {row[3:] for row in before} - {row[3:] for row in job.processes()}
        self._lifeline.note_recovery(sorted(lost) if job.id == 0 else [])
        return Store(snapshot_number=number, restores="snapshot", paused_at=min(times)), size

    def restore(self) -> None:
        job, store = self._job, self._entry.store
        paused_at = store.paused_at
        bytes_moved = self._snapshots.restore(store.snapshot_number, store)
        store.paused_at = paused_at
        if store.awaited_size:
            job.resize(store.awaited_size, False)
        store.record_change(job.size, job.size, job.now(), bytes_moved)
        if job.rank == 0:
            self._lifeline.tell(restored=store.history[-1][0])
