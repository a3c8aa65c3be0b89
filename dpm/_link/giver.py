"""The old launch's part: asking for a handover, and passing the data once the function is left."""

import collections
import contextlib
import math
import pickle
import sys
import time
from typing import Any

from dpm import _core
from dpm._base import checks, host_lists, mpi_library
from dpm._base.connections import Address
from dpm._base.errors import Error, SpawnError, printable, refusal
from dpm._base.host_lists import Hosts
from dpm._base.stderr import say
from dpm._core import HAND_OVER, REFUSALS, UNASKED
from dpm._data import move
from dpm._data.store import Store
from dpm._link import link
from dpm._link.messages import Answer, Terms, Wish, Withdrawal
from dpm._world.job import members_of
from dpm._world.loops import Loops
from dpm._world.steering import Steering

_REPEAT_SECONDS = 10.0  # for which the same wish is not sent again


class Giver(Steering):
    """Takes the function's wishes that this launch has no room for."""

    def __init__(self, job: _core.Job, terms: Terms) -> None:
        super().__init__(job)
        self._terms = terms
        self._sent: tuple[Any, float] = None, 0.0  # the last wish, and when
        # Of a handover for which the members had waited, with the count of steps by then.
        self._refusal: tuple[str, int] | None = None
        self._was_awaited = False
        self._is_sought = False  # whether there is a wish that has not been refused
        self.has_the_job = True  # or it is still a successor
        self.deferred_size = 0  # to be asked for once it has
        self.is_giving = False
        if Address(*terms.address).tcp:
            _core.prepare_cipher()

    def enter(self, store: Store, loops: Loops) -> None:
        self._store, self._loops = store, loops

    # ---- Wishes ----

    def _exceeds_room(self, size: int) -> bool:
        """The core has the better words for a size that the arrays do not allow."""
        return (self._terms.room or math.inf) < size <= self._job.size_limit

    def _tell(self, wish: Wish | Withdrawal, id_: int = UNASKED) -> None:
        last, sent_at = self._sent
        if id_ != UNASKED or wish != last or time.monotonic() > sent_at + _REPEAT_SECONDS:
            self._sent = wish, time.monotonic()
            try:
                link.reach(self._terms).tell(wish, id_=id_)
            except Error as error:
                say(f"the job cannot grow beyond this launch: {error}")

    def withdraw(self) -> None:
        if self.has_the_job and (self._terms.may_queue or isinstance(self._sent[0], Wish)):
            self._tell(Withdrawal())

    def request(self, size: int) -> None:
        if not self._exceeds_room(size):
            super().request(size)
            self.withdraw()
        elif self.has_the_job:
            self._tell(Wish(size))
        else:
            self.deferred_size = size

    def seek(self, size: int) -> None:
        self._take_refusals()
        self._is_sought = self._exceeds_room(size)
        if self._is_sought:
            self._tell(Wish(size), REFUSALS)
        else:
            self.request(size)

    def _take_refusals(self) -> None:
        with contextlib.suppress(Error):  # a launch does not outlive its supervisor
            while link.current and link.current.look_for(REFUSALS):
                self._is_sought = False

    def is_seeking(self) -> bool:
        if self._is_sought:
            self._take_refusals()
        return self._is_sought or super().is_seeking()

    def resize(self, size: int, wait: bool) -> None:
        if self._exceeds_room(size):
            self._ask_together(f"resize({size})", Wish(size), wait)
            return
        super().resize(size, wait)
        if self._job.rank == 0:
            self.withdraw()

    def grow(self, by: int, hosts: str, wait: bool) -> None:
        job, named = self._job, host_lists.parse(hosts or ())
        size, known = job.size + by, [name for name, _ in job.hosts()]
        is_elsewhere = named and host_lists.not_among(named, known + self._process_hosts())
        if by < 1 or size > job.size_limit or not (is_elsewhere or self._exceeds_room(size)):
            super().grow(by, hosts, wait)
            if job.rank == 0:
                self.withdraw()
            return
        wish = Wish(size, *self._add(by, named)) if named else Wish(size)
        self._ask_together(f"grow({by}, hosts={hosts!r})", wish, wait)

    def _process_hosts(self) -> list[str]:
        return [host for _, _, _, host, _ in self._job.processes()]

    def _add(self, count: int, named: Hosts) -> tuple[Hosts, Hosts]:
        """Return the hosts and the layout with that many more members, shared among those named."""
        places = [name for name, slots in named.items() for _ in range(min(slots, count))]
        added = collections.Counter(places[index % len(places)] for index in range(count))
        present = collections.Counter(member.host for member in members_of(self._job))
        layout = host_lists.parse(
            f"{name}:{n}" for it in (present, added) for name, n in it.items()
        )
        hosts = {name: slots for name, slots in self._job.hosts() if slots}
        return hosts | {name: named[name] for name in host_lists.not_among(named, hosts)}, layout

    def _ask_together(self, call: str, wish: Wish, wait: bool) -> None:
        """With ``wait`` the job is handed over when this step ends, unless hosts may take long."""
        job = self._job
        checks.agree(job, call)
        if not self.has_the_job:
            self.deferred_size = 0 if wish.hosts else wish.size
        elif wait and not self._terms.may_queue:
            self._await_successor(call, wish)
        elif job.rank == 0:
            self._tell(wish)

    def _await_successor(self, call: str, wish: Wish) -> None:
        job, reply = self._job, None
        last, self._refusal = self._refusal, None
        if last and last[1] == self._store.count_steps():  # or a call before the loop never ends
            reply = Answer(last[0])
        elif job.rank == 0:
            try:
                reply = link.reach(self._terms).ask(wish._replace(is_awaited=True)).message
            except Error as error:
                reply = Answer(str(error))
        checks.agree(job, call)
        if not isinstance(reply := mpi_library.wrap(job.inner).bcast(reply), Answer):
            self._was_awaited = True
            self._loops.flag_next_step(HAND_OVER)
        elif reply.is_fault:
            raise refusal(SpawnError(reply.refusal))

    # ---- The stop ----

    def _reach(self) -> tuple[_core.Link | None, str]:
        """Return rank 0's link, or why it has none."""
        try:
            return link.reach(self._terms).core if self._job.rank == 0 else None, ""
        except Error as error:
            return None, printable(str(error))

    def decline_handover(self, reason: str) -> None:
        self._job.keep(self._reach()[0], printable(reason))

    def give(self, store: Store, strays: str | None) -> bool:
        """Return whether the successor has taken the job. Collective, outside the function."""
        job, self.is_giving = self._job, True
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()  # before the successor's first lines
        data, rest = move.prepare(job, store, strays, "resize"), b""
        if job.rank == 0:
            fields = store.replicated() | {"history": store.history, "spells": store.spells}
            rest = pickle.dumps((fields, job.size, job.now()))
        key = Address(*self._terms.address).key
        reason = job.give(*self._reach(), key, self._terms.patience_seconds, data, rest)
        if self._was_awaited and reason:
            self._refusal = reason, store.count_steps()
        self._was_awaited, self.is_giving = False, reason is None
        return self.is_giving
