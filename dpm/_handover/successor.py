"""The new launch's part: fetching the job, and waiting for the word that it may compute."""

import os
import pickle
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from dpm import _core
from dpm._base import checks, mpi_library, time_limits
from dpm._base.errors import Error
from dpm._base.stderr import say
from dpm._data import datum, move
from dpm._data.history import Change
from dpm._data.room import Pieces, Room
from dpm._data.store import Store
from dpm._handover import post
from dpm._handover.messages import (
    SUPERVISOR,
    Brief,
    Failed,
    Holding,
    Parcel,
    Ready,
    Started,
    Terms,
)
from dpm._world.job import count_neighbours

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Successor:
    """Each of the launch's processes has one. Only rank 0's talks to the supervisor."""

    def __init__(self, terms: Terms) -> None:
        self._terms, self._post, self._inbox = terms, post.reach(terms.post), post.new_inbox()
        self._outline: dict[str, Any] = {}
        self._parcel: Parcel | None = None  # until its data has been fetched
        self._room: Pieces = {}
        self.has_the_job = False
        self.on_verdict: Callable[[], None] = lambda: None

    def _ask(self, message: Any) -> Any:
        try:
            self._post.send(SUPERVISOR, message)
            return post.wait_for(self._post, self._inbox, None, is_urgent=True, is_patient=True)
        except Error as error:
            say(f"the new launch cannot reach its supervisor: {error}")
            mpi_library.abort(1)
            raise

    def fail(self, reason: str | None) -> NoReturn:
        """Wait to be ended, since the script must not go on. One process gives the reason."""
        if reason:
            self._post.send(SUPERVISOR, Failed(self._terms.number, reason))
        time.sleep(time_limits.spawn_seconds())
        os._exit(1)

    def get_brief(self, comm: "Intracomm") -> tuple[Brief, float]:
        """Return it, and how far the job's clock is ahead of rank 0's own. Collective."""
        briefing = self._ask_for_brief() if comm.rank == 0 else None
        brief, ahead = mpi_library.large(comm.py2f()).bcast(briefing)
        self._outline = brief.outline
        return brief, ahead

    def _ask_for_brief(self) -> tuple[Brief, float]:
        asked_at = time.monotonic()
        brief: Brief = self._ask(Started(self._terms.number, self._inbox))
        now = time.monotonic()
        # The hosts' wall clocks are believed only as far as the message's own journey allows.
        age = min(max(time.time() - brief.wall_clock, 0), now - asked_at)
        return brief, brief.clock + age - now

    def receive(self, job: _core.Job, store: Store) -> None:
        """Have the old launch stop, and fill an empty store but for its data. Collective."""
        room = Room(self._outline, job.size, count_neighbours(job, has_parked=False))
        room.is_ready.wait()
        self._room = room.take(job.size)
        if isinstance(self._post, post.RemotePost) and self._post.address.tcp:
            _core.prepare_cipher()
        comm = mpi_library.large(job.inner)
        comm.allreduce(comm.bcast(0))  # which makes MPI's connections
        ready = self._ask(Ready(self._terms.number)) if job.rank == 0 else None
        checks.agree(job, "resume()")  # unlike the broadcast, this sleeps while it waits
        self._parcel = parcel = pickle.loads(comm.bcast(ready))
        vars(store).update(parcel.store, data=store.data, restores=store.restores)

    def fetch(self, job: _core.Job, store: Store) -> None:
        """Fill in the declared data. Collective."""
        if self._parcel is None:
            self.receive(job, store)
        assert self._parcel
        parcel, self._parcel = self._parcel, None
        key = self._post.address.key if isinstance(self._post, post.RemotePost) else ""
        data, bytes_moved = job.fetch_store(parcel.offer, key, self._room)
        self._room = {}
        checks.checked(job, "resume", lambda: move.unpack(job, store, datum.by_kind(data)))
        checks.agree(job, "resume()")
        time.sleep(max(parcel.sent_at - job.now(), 0))  # so that the clock never goes back
        store.record_change(parcel.size, job.size, job.now(), bytes_moved)

    def take_over(self, job: _core.Job, store: Store) -> int:
        """Return once the job is this launch's, with any size to ask for. Collective."""
        size = 0
        if job.rank == 0:
            size = self._ask(Holding(self._terms.number, Change(*store.history[-1]))).size
        now = job.agree("resume(verdict)", 0, job.now())
        step, old_size, new_size, _, bytes_moved, since = store.history[-1]
        store.history[-1] = step, old_size, new_size, now - since, bytes_moved, since
        self.has_the_job = True
        self.on_verdict()
        return size
