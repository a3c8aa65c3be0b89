"""The new launch's part: fetching the job, and waiting for the word that it may compute."""

import os
import pickle
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from dpm import _core
from dpm._base import checks, mpi_library, time_limits
from dpm._base.connections import Address
from dpm._base.errors import Error
from dpm._base.stderr import say
from dpm._data import datum, move
from dpm._data.room import Pieces, Room
from dpm._data.store import Store
from dpm._link import link
from dpm._link.messages import Failed, Holding, Started, Terms
from dpm._world.job import count_neighbours

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Successor:
    """Each of the launch's processes has one. Only rank 0's talks to the supervisor."""

    def __init__(self, terms: Terms) -> None:
        self._terms, self._address = terms, Address(*terms.address)
        self._outline: dict[str, str] = {}
        self._parcel: tuple[bytes, int, float] | None = None  # the offer, the old size, and when
        self._room: Pieces = {}
        self.has_the_job = False
        self.on_verdict: Callable[[], None] = lambda: None

    def reach(self) -> link.Link:
        """The script must not go on without it."""
        try:
            return link.reach(self._terms)
        except Error as error:
            say(f"the new launch cannot reach its supervisor: {error}")
            _core.abort()
            raise

    def fail(self, reason: str | None) -> NoReturn:
        """Wait to be ended, since the script must not go on. One process gives the reason."""
        if reason:
            self.reach().tell(Failed(reason))
        time.sleep(time_limits.spawn_seconds())
        os._exit(1)

    def get_brief(self, comm: "Intracomm") -> tuple[bytes, float]:
        """Return its data, and how far the job's clock is ahead of rank 0's own. Collective."""
        briefing = self._ask_for_brief() if comm.rank == 0 else None
        self._outline, data, ahead = mpi_library.large(comm.py2f()).bcast(briefing)
        return data, ahead

    def _ask_for_brief(self) -> tuple[dict[str, str], bytes, float]:
        asked_at = time.monotonic()
        _, brief, data = self.reach().ask(Started())
        now = time.monotonic()
        # The hosts' wall clocks are believed only as far as the message's own journey allows.
        age = min(max(time.time() - brief.wall_clock, 0), now - asked_at)
        return brief.outline, bytes(data), brief.clock + age - now

    def receive(self, job: _core.Job, store: Store) -> None:
        """Have the old launch stop, and fill an empty store but for its data. Collective."""
        room = Room(self._outline, job.size, count_neighbours(job, has_parked=False))
        room.is_ready.wait()
        self._room = room.take(job.size)
        if self._address.tcp:
            _core.prepare_cipher()
        comm = mpi_library.large(job.inner)
        comm.allreduce(comm.bcast(0))  # which makes MPI's connections
        offer, rest = job.await_parcel(self.reach().core if job.rank == 0 else None)
        fields, old_size, sent_at = pickle.loads(rest)
        self._parcel = offer, old_size, sent_at
        vars(store).update(fields, data=store.data, restores=store.restores)

    def fetch(self, job: _core.Job, store: Store) -> None:
        """Fill in the declared data. Collective."""
        if self._parcel is None:
            self.receive(job, store)
        assert self._parcel
        (offer, old_size, sent_at), self._parcel = self._parcel, None
        data, bytes_moved = job.fetch_store(offer, self._address.key, self._room)
        self._room = {}
        checks.checked(job, "resume", lambda: move.unpack(job, store, datum.by_kind(data)))
        checks.agree(job, "resume()")
        time.sleep(max(sent_at - job.now(), 0))  # so that the clock never goes back
        store.record_change(old_size, job.size, job.now(), bytes_moved)

    def take_over(self, job: _core.Job, store: Store) -> int:
        """Return once the job is this launch's, with any size to ask for. Collective."""
        size = 0
        if job.rank == 0:
            size = self.reach().ask(Holding(store.history[-1])).message.size
        now = job.agree("resume(verdict)", 0, job.now())
        step, old_size, new_size, _, bytes_moved, since = store.history[-1]
        store.history[-1] = step, old_size, new_size, now - since, bytes_moved, since
        self.has_the_job = True
        self.on_verdict()
        return size
