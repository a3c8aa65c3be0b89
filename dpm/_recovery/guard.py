"""One process's part in recovering in place: when to take snapshots, and the repair."""

import math
import time
from typing import NamedTuple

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
_PARKED_SECONDS = 10.0  # for which a leaver keeps its snapshot, while the new world takes its first


class _Setback(NamedTuple):
    """A recovery, with its steps counted over all loops."""

    in_a_row: int = 0  # of those that have got no further than the one before
    restored_steps: int = -1
    reached_steps: int = -1  # by the time of the death

    def followed_by(self, restored_steps: int, reached_steps: int) -> "_Setback":
        has_advanced = restored_steps > self.restored_steps and reached_steps != self.reached_steps
        return _Setback(1 if has_advanced else self.in_a_row + 1, restored_steps, reached_steps)


class _Timing:
    """When the next snapshot is due.

    Deaths that come faster than snapshots would leave nothing gained. So after ``hurry`` the
    interval starts at nothing, and doubles until it is the usual one.
    """

    def __init__(self) -> None:
        self.due_at = 0.0  # by time.monotonic()
        self.is_hurried = False
        self._computed_seconds = 0.0  # since the hurry began
        self._taken_at: float | None = None

    def hurry(self) -> None:
        self.is_hurried, self._computed_seconds, self._taken_at = True, 0.0, None

    def note_snapshot(self, started: float) -> None:
        now = time.monotonic()
        usual_seconds = max(_LEAST_SECONDS, (now - started) / _MOST_SHARE)
        self._computed_seconds += started - (self._taken_at or started)
        self.is_hurried &= self._computed_seconds < usual_seconds
        self._taken_at = now
        self.due_at = now + (self._computed_seconds if self.is_hurried else usual_seconds)


class Guard:
    """Observes the loops to take snapshots, and rebuilds the job from one after a death."""

    def __init__(self, job: _core.Job, lifeline: Lifeline) -> None:
        self._job = job
        self._lifeline = lifeline
        self._snapshots = snapshots.Snapshots(job)
        self._timing = _Timing()
        self._has_snapshot = self._has_restored = False  # in this entry
        self._setback = _Setback()  # the owner's counts, since it has seen them all
        self._reached = 0, 0  # as a loop last stopped: the steps of all loops, and its own next
        self._forget_at = math.inf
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
        self._entry, self._loops, self._has_snapshot = entry, loops, False
        self._hosts = [member.host for member in members_of(self._job)]
        self._lifeline.tell(rank=entry.rank)

    def park(self) -> None:
        self._forget_at = time.monotonic() + _PARKED_SECONDS
        if self._job.state != _core.PARKED or self._job.is_drained:
            self._snapshots.keep_only(None)
        self._lifeline.tell(rank=None)

    def stay_parked(self) -> None:
        if time.monotonic() > self._forget_at:
            self._snapshots.keep_only(None)

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        if self._has_restored and self._job.rank == 0:
            self._lifeline.tell(restored=step)
        self._has_restored = False
        if not self._has_snapshot:
            self._take_snapshot()

    def update(self, step: int, flags: int) -> None:
        if flags & LEAVING:  # No snapshot now: one is taken right after the resize.
            return
        if flags & SNAPSHOT:
            self._take_snapshot()
        elif self._job.rank == 0 and time.monotonic() > self._timing.due_at:
            self._job.raise_flags(SNAPSHOT)

    def close(self, step: int, resumes: bool) -> None:
        self._reached = self._entry.store.count_steps(), step

    def _take_snapshot(self) -> None:
        job, store, started = self._job, self._entry.store, time.monotonic()
        self._entry.prepare_to_save("snapshot")
        self.certify()
        store.snapshot_number, store.awaited_size = store.snapshot_number + 1, job.awaited_size
        self._snapshots.take(store.at(self._entry.position), self._hosts)
        self.certify()
        self._snapshots.keep_only(store.snapshot_number)
        self._has_snapshot = True
        self._timing.note_snapshot(started)
        if job.rank == 0:
            self._lifeline.tell(pace=self._loops.mean_step_seconds())

    def _count_setback(self, last: _Setback, restored_steps: int, reached: tuple[int, int]) -> None:
        self._setback, self._reached = last.followed_by(restored_steps, reached[0]), (0, 0)
        if self._setback.in_a_row > _MOST_SETBACKS:
            step = max(reached[1] - 1, 0)
            raise MemberLost(
                f"the last {_MOST_SETBACKS} recoveries got no further than step {step}"
            )
        if self._setback.in_a_row > 1 or self._timing.is_hurried:
            self._timing.hurry()

    def repair(self) -> tuple[Store, int]:
        """Rebuild the pool and the world, or else wait to be relaunched. Collective.

        Returns a store to be restored, and the size that this needs.
        """
        job = self._job
        before, noticed_at = job.processes(), job.now()
        self._lifeline.tell(is_repairing=True)
        try:
            job.regroup()
            own = self._snapshots.offers(), self._setback, self._reached, noticed_at, job.is_drained
            offers, setbacks, reached, times, drained = zip(
                *mpi_library.wrap(job.pool).allgather(own), strict=True
            )
            if (number := snapshots.choose(list(offers))) is None:
                raise MemberLost("no whole snapshot is left")
            parts = [own.get(number) for own in offers]
            part = next(filter(None, parts))
            self._count_setback(setbacks[0], part.steps, max(reached))
            ranks = snapshots.assign_ranks(parts, part.size, drained)
            job.reopen(np.array(ranks, np.intc))
            if job.rank >= 0 and 1 < job.size < part.size:  # so a spawn comes first, which is slow
                by_rank = {rank: offer for rank, offer in zip(ranks, parts, strict=True) if offer}
                hosts = [member.host for member in members_of(job)]
                self._snapshots.copy_again(number, by_rank, hosts)
        except Exception as error:
            self._lifeline.give_up(str(error))
        self._snapshots.keep_only(number)
        lost = {row[3:] for row in before} - {row[3:] for row in job.processes()}
        self._lifeline.note_recovery(sorted(lost) if job.id == 0 else [])
        return Store(snapshot_number=number, restores="snapshot", paused_at=min(times)), part.size

    def restore(self) -> None:
        job, store = self._job, self._entry.store
        paused_at = store.paused_at
        bytes_moved = self._snapshots.restore(store.snapshot_number, store)
        store.paused_at = paused_at
        self._entry.files.cut_back(next(iter(store.outputs.journals()), None))
        if store.awaited_size:
            job.resize(store.awaited_size, False)
        store.record_change(job.size, job.size, job.now(), bytes_moved)
        self._has_restored = True
