"""Carries reports from a job's members to its status, and requests the other way.

One member, the world's asker, runs the reporter between steps. The status of a named run is in the
owner, which is that member unless it is parked. A cluster's status is in the calling process.
"""

import pickle
import time
from collections.abc import Callable
from typing import Any, Protocol

from dpm import _core
from dpm._base import networks, time_limits
from dpm._base.connections import Server
from dpm._base.errors import Error
from dpm._base.stderr import say
from dpm._control import status
from dpm._control.registry import Registration
from dpm._control.status import JobStatus, Position, Refusal, Report, ResizeRequest, View
from dpm._control.supervisor_link import SupervisorLink
from dpm._core import HAND_OVER, SAVE_AND_STOP
from dpm._data import history, room
from dpm._data.history import Change
from dpm._data.kinds.array.blocks import Blocks
from dpm._handover import post
from dpm._handover.messages import Brief, Terms
from dpm._world.entry import Entry
from dpm._world.loops import DECLINED, Loops

_FLAGS = {status.STOP: SAVE_AND_STOP, status.HAND_OVER: HAND_OVER}
_REPORT_SECONDS = 0.1
# A thread that waits for Python's global lock insists on it only after 5 ms without a release.
# Short steps release it more often, but too briefly for that thread to wake. This is long enough.
_TURN_SECONDS = 1e-4


class StatusLink(Protocol):
    def report(self, report: Report) -> None: ...

    def take_request(self) -> tuple[int, ResizeRequest] | None:
        """Return the next request, after the generation for which it is meant."""


class ParkedOwnerLink:
    """Reaches the status in a parked owner, by messages that travel among its orders."""

    def __init__(self, job: _core.Job) -> None:
        self._job = job

    def report(self, report: Report) -> None:
        self._job.send_note(pickle.dumps(report))

    def take_request(self) -> tuple[int, ResizeRequest] | None:
        message = self._job.take_note()
        return pickle.loads(message) if message else None


class ControlServer:
    """The owner's part in a named run: the status, its server and its name."""

    def __init__(self, name: str | None, must_match: bool) -> None:
        """A successor has no name yet."""
        self._status = JobStatus()
        self.take_request = self._status.take_request
        self._server = Server(self._status.serve, networks.chosen(with_port=name is not None))
        self._registration: Registration | None = None
        self._link: SupervisorLink | None = None
        self.has_moved = False
        self.ending = "failed"
        if name is None:
            return
        try:
            self._registration = Registration(name, self._server.address, must_match)
        except BaseException:
            self._server.close()
            raise
        self._status.name = self._registration.name
        if self._status.name != name:
            say(f"{name} is in use, so this job is {self._status.name}")

    @property
    def name(self) -> str:
        return self._status.name

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._status.started

    def decline_stops(self, reason: str | None) -> None:
        self._status.stop_obstacle = reason

    def inherit(self, name: str, seconds: float) -> None:
        """Take the old launch's name and age."""
        self._status.name, self._status.started = name, time.monotonic() - seconds
        try:
            self._registration = Registration(name, self._server.address, True, is_inherited=True)
        except (Error, OSError) as error:
            say(f"the job goes on, but the shell cannot find it: {error}")

    def link_to_supervisor(
        self,
        terms: Terms,
        brief: Callable[[], Brief],
        obstacle: str | None,
        saves: bool,
        protection: Any,
    ) -> None:
        self._link = SupervisorLink(post.reach(terms.post), terms, self._status, brief)
        self._link.obstacle, self._link.saves = obstacle, saves
        self._link.protection = protection
        self._link.start()

    def report(self, report: Report) -> None:
        known = self._status.view.hosts
        self._status.hear(report)
        if self._link and isinstance(report, View) and known not in ((), report.hosts):
            self._link.report()  # at once, for a relaunch must keep off a drained host

    def relay(self, job: _core.Job) -> None:
        """In a parked owner, pass on a request, sleep for a moment, and take in any reports."""
        if taken := self.take_request():
            job.send_note(pickle.dumps(taken))
        job.wait(_REPORT_SECONDS)
        while message := job.take_note():
            self.report(pickle.loads(message))

    def close(self) -> None:
        if self._link:
            self._link.close()
        if self._registration:
            if self.has_moved:
                self._registration.await_heir(time_limits.grace_seconds())
            else:
                self._registration.leave_status(self._status.describe(False), self.ending)
            self._registration.close()
        self._server.close()
        self._status.end("the job has ended", self.has_moved)


class Reporter:
    """Follows the loops, to report on them and to hand requests to the job between steps."""

    def __init__(self, job: _core.Job, link: StatusLink) -> None:
        self._job = job
        self._link = link
        self._position = Position()
        self._reported_at = 0.0
        self._generation = -1  # at the last entry
        self._process_count = self._ticket = 0
        self._marks = (0, 0), (0, 0)  # of the changes and spells that this process has reported

    def enter(self, entry: Entry, loops: Loops) -> None:
        store = entry.store
        self._entry, self._store, self._loops = entry, store, loops
        self._job.take_reply()  # drops a stale refusal: the request is passed on again
        if self._job.generation == self._generation:
            self._link.report(status.Reentry())
        self._generation = self._job.generation
        if store.left_loop is None:  # otherwise the pause is not over
            self.report_view()

    def report_view(self) -> None:
        job, store = self._job, self._store
        self._process_count = job.process_count
        first_change, changes = history.tail(store.history, self._marks[:1])
        first_spell, spells = history.tail(store.spells, self._marks[1:])
        self._marks = history.mark(store.history), history.mark(store.spells)
        view = View(
            generation=job.generation,
            size=job.size,
            processes=tuple(job.processes()),
            history=changes,
            spells=spells,
            hosts=tuple(job.hosts()),
            ticket=job.ticket,
            size_limit=job.size_limit,
            clock=job.now(),
            starts=(first_change, first_spell),
        )
        self._link.report(view)

    def _report_step(self, step: int) -> None:
        self._reported_at = time.monotonic()
        outline = room.outline(self._store.data[Blocks])
        spell = next(iter(self._loops.running_spell()), None)
        self._link.report(self._position._replace(step=step, spell=spell, outline=outline))

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        self._position = Position(name, step, count)
        self.report_view()
        self._report_step(step)

    def update(self, step: int, flags: int) -> None:
        job = self._job
        if flags & DECLINED and flags & HAND_OVER:
            self._link.report(status.Reentry())
        elif flags & DECLINED:
            self._link.report(Refusal(self._ticket, _core.ERR_USAGE, self._entry.declined))
        if reply := job.take_reply():
            self._link.report(Refusal(self._ticket, *reply))
        while taken := self._link.take_request():
            generation, request = taken
            if request.refit in _FLAGS:
                job.raise_flags(_FLAGS[request.refit])
            elif generation == job.generation:
                self._ticket = request.ticket
                job.pass_on_request(*request)
        if job.process_count != self._process_count:
            self.report_view()
        if time.monotonic() - self._reported_at > _REPORT_SECONDS:
            self._report_step(step)
            time.sleep(_TURN_SECONDS)  # for the threads that take requests

    def close(self, step: int, resumes: bool) -> None:
        if not resumes:
            self._report_step(step)
            self.report_view()
