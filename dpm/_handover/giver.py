"""The old launch's part: asking for a handover, and passing the data once the function is left."""

import collections
import contextlib
import math
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from dpm import _core
from dpm._base import checks, host_lists, mpi_library, networks
from dpm._base.errors import Error, SpawnError, refusal
from dpm._base.host_lists import Hosts
from dpm._base.networks import Endpoint
from dpm._base.stderr import say
from dpm._core import HAND_OVER
from dpm._data import move
from dpm._data.store import Store
from dpm._handover import post
from dpm._handover.messages import (
    LOST,
    SUPERVISOR,
    Answer,
    Parcel,
    Request,
    Stopped,
    Terms,
    Verdict,
    Waiting,
    Withdrawal,
)
from dpm._world.job import members_of
from dpm._world.loops import Loops
from dpm._world.steering import Steering

_REPEAT_SECONDS = 10.0  # for which the same wish is not sent again
_LOOK_SECONDS = 0.25  # between two looks for the answer to a wish


class Giver(Steering):
    """Takes the function's wishes that this launch has no room for."""

    def __init__(self, job: _core.Job, terms: Terms) -> None:
        super().__init__(job)
        self._terms, self._post = terms, post.reach(terms.post)
        self._sent: tuple[Any, float] = None, 0.0  # the last wish, and when
        # Of a handover for which the members had waited, with the count of steps by then.
        self._refusal: tuple[str, int] | None = None
        self._was_awaited = False
        self._sought: str | None = None  # the inbox of a wish that has not been refused
        self._looked_at = 0.0
        self.has_the_job = True  # or it is still a successor
        self.deferred_size = 0  # to be asked for once it has
        self.is_giving = False
        if isinstance(self._post, post.RemotePost) and self._post.address.tcp:
            _core.prepare_cipher()

    def enter(self, store: Store, loops: Loops) -> None:
        self._store, self._loops = store, loops

    # ---- Wishes ----

    def _exceeds_room(self, size: int) -> bool:
        """The core has the better words for a size that the arrays do not allow."""
        return (self._terms.room or math.inf) < size <= self._job.size_limit

    def _tell(self, wish: Request | Withdrawal) -> None:
        last, sent_at = self._sent
        if wish != last or time.monotonic() > sent_at + _REPEAT_SECONDS:
            self._sent = wish, time.monotonic()
            try:
                self._post.send(SUPERVISOR, wish)
            except Error as error:
                say(f"the job cannot grow beyond this launch: {error}")

    def withdraw(self) -> None:
        if self.has_the_job and (self._terms.may_queue or isinstance(self._sent[0], Request)):
            self._tell(Withdrawal(self._terms.number))

    def request(self, size: int) -> None:
        if not self._exceeds_room(size):
            super().request(size)
            self.withdraw()
        elif self.has_the_job:
            self._tell(Request(self._terms.number, size))
        else:
            self.deferred_size = size

    def seek(self, size: int) -> None:
        self._sought = post.new_inbox() if self._exceeds_room(size) else None
        if self._sought:
            self._tell(Request(self._terms.number, size, inbox=self._sought))
        else:
            self.request(size)

    def is_seeking(self) -> bool:
        if self._sought and time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            with contextlib.suppress(Error):  # a launch does not outlive its supervisor
                while self._sought and (reply := self._post.receive(self._sought, 0)):
                    if isinstance(reply, Answer) and reply.refusal and reply.is_fault:
                        self._sought = None
        return self._sought is not None or super().is_seeking()

    def resize(self, size: int, wait: bool) -> None:
        if self._exceeds_room(size):
            self._ask_together(f"resize({size})", Request(self._terms.number, size), wait)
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
        request = Request(self._terms.number, size, *(self._add(by, named) if named else ()))
        self._ask_together(f"grow({by}, hosts={hosts!r})", request, wait)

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

    def _ask_together(self, call: str, request: Request, wait: bool) -> None:
        """With ``wait`` the job is handed over when this step ends, unless hosts may take long."""
        job = self._job
        checks.agree(job, call)
        if not self.has_the_job:
            self.deferred_size = 0 if request.hosts else request.size
        elif wait and not self._terms.may_queue:
            self._await_successor(call, request)
        elif job.rank == 0:
            self._tell(request)

    def _await_successor(self, call: str, request: Request) -> None:
        job, reply = self._job, None
        last, self._refusal = self._refusal, None
        if last and last[1] == self._store.count_steps():  # or a call before the loop never ends
            reply = Answer(last[0])
        elif job.rank == 0:
            try:
                inbox = post.new_inbox()
                self._post.send(SUPERVISOR, request._replace(inbox=inbox, is_awaited=True))
                while isinstance(reply := post.wait_for(self._post, inbox, Answer(LOST)), Waiting):
                    pass
            except Error as error:
                reply = Answer(str(error))
        checks.agree(job, call)
        if not isinstance(reply := mpi_library.wrap(job.inner).bcast(reply), Answer):
            self._was_awaited = True
            self._loops.flag_next_step(HAND_OVER)
        elif reply.is_fault:
            raise refusal(SpawnError(reply.refusal))

    # ---- The stop ----

    def decline_handover(self, reason: str) -> None:
        self._from_first(lambda: self._await_verdict(reason))

    def give(self, store: Store, strays: str | None) -> bool:
        """Return whether the successor has taken the job. Collective, outside the function."""
        job, self.is_giving = self._job, True
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()  # before the successor's first lines
        data = move.prepare(job, store, strays, "resize")
        verdict: Verdict | str
        try:
            offer = job.offer_store(data, *self._find_way())
        except OSError as error:
            verdict = f"the data could not be passed on: {error}"
        else:
            verdict = self._from_first(lambda: self._send_parcel(store, offer))
        finally:
            job.withdraw_store()
        if isinstance(reason := verdict, str):  # the files are gone now, which may have made room
            checks.agree(job, "resize(withdrawn)")
            verdict = self._from_first(lambda: self._await_verdict(reason))
        if isinstance(verdict, str):
            verdict = Verdict(verdict)
            if job.rank == 0:
                say(f"no handover, so the job goes on as it is: {reason}")
        if self._was_awaited and verdict.refusal:
            self._refusal = verdict.refusal, store.count_steps()
        self._was_awaited, self.is_giving = False, verdict.refusal is None
        return self.is_giving

    def _from_first(self, ask: Callable[[], Verdict | str]) -> Verdict | str:
        own = ask() if self._job.rank == 0 else None
        checks.agree(self._job, "resize(answered)")
        answer: Verdict | str = mpi_library.wrap(self._job.inner).bcast(own)
        return answer

    def _find_way(self) -> tuple[bytes | None, str | None, str]:
        """Return a shared folder, or else where to serve other hosts and with which key."""
        if isinstance(self._post, post.FolderPost):
            return os.fsencode(self._post.folder), None, ""
        supervisor = self._post.address
        where = networks.towards(Endpoint(*supervisor.tcp)) if supervisor.tcp else None
        return None, where, supervisor.key

    def _send_parcel(self, store: Store, offer: bytes) -> Verdict | str:
        """Return the verdict, or why no parcel has gone out."""
        rest = store.replicated() | {"history": store.history, "spells": store.spells}
        return self._await_verdict(
            pickle.dumps(Parcel(rest, offer, self._job.size, self._job.now()))
        )

    def _await_verdict(self, parcel: bytes | str) -> Verdict | str:
        inbox, size = post.new_inbox(), self._job.awaited_size or self._job.size
        try:
            self._post.send(SUPERVISOR, Stopped(self._terms.number, inbox, parcel, size))
        except Error as error:
            return str(error)
        # Without a verdict the successor may be computing, so an error here ends this launch.
        verdict: Verdict = post.wait_for(self._post, inbox, Verdict(LOST), is_patient=True)
        return verdict
