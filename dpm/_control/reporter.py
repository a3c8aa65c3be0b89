"""Carries reports from a job's members to its status, and requests the other way.

One member, the world's asker, runs the reporter between steps. The status of a named run is in the
owner, which is that member unless it is parked. A cluster's status is in the calling process.
"""

import contextlib
import functools
import pickle
import time
from typing import Protocol

from dpm import _core
from dpm._base.connections import Server
from dpm._base.errors import Error
from dpm._base.host_lists import Hosts
from dpm._base.stderr import say
from dpm._control import next_launch, status
from dpm._control.next_launch import Plan
from dpm._control.registry import Registration
from dpm._control.status import JobStatus, Position, Refusal, Report, ResizeRequest, View
from dpm._data import history
from dpm._data.history import Change
from dpm._data.store import Store
from dpm._world.loops import SAVE_AND_STOP, Loops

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

    def __init__(
        self, name: str, must_match: bool, plan_file: str | None, checkpoint: str | None
    ) -> None:
        """``plan_file`` is that of a ``dpm run`` that has launched the job."""
        self._status = JobStatus()
        self.take_request = self._status.take_request
        self._plan_file = plan_file
        if plan_file and checkpoint:
            self._status.relaunch = functools.partial(self._ask_for_relaunch, plan_file, checkpoint)
        self._server = Server(self._status.serve)
        try:
            self._registration = Registration(name, self._server.address, must_match)
        except BaseException:
            self._server.close()
            raise
        self._status.name = self._registration.name
        if self._status.name != name:
            say(f"{name} is in use, so this job is {self._status.name}")

    def _ask_for_relaunch(self, path: str, checkpoint: str, size: int, hosts: Hosts) -> str:
        view = self._status.view
        try:
            next_launch.write(path, Plan(view.open_hosts(), view.size, (hosts, size), checkpoint))
        except OSError as error:
            raise Error(f"a relaunch needs DPM_DIR to be shared with `dpm run`: {error}") from None
        self._plan_file = None  # so that no later report overwrites this plan
        return path

    def report(self, report: Report) -> None:
        known = self._status.view.hosts
        if self._plan_file and isinstance(report, View) and known not in ((), report.hosts):
            with contextlib.suppress(OSError):
                next_launch.write(self._plan_file, Plan(report.open_hosts(), report.size))
        self._status.hear(report)

    def relay(self, job: _core.Job) -> None:
        """In a parked owner, pass on a request, sleep for a moment, and take in any reports."""
        if taken := self.take_request():
            job.send_note(pickle.dumps(taken))
        job.wait(_REPORT_SECONDS)
        while message := job.take_note():
            self.report(pickle.loads(message))

    def close(self) -> None:
        self._registration.close()
        self._server.close()
        self._status.end("the job has ended")


class Reporter:
    """Follows the loops, to report on them and to hand requests to the job between steps."""

    def __init__(self, job: _core.Job, link: StatusLink) -> None:
        self._job = job
        self._link = link
        self._position = Position()
        self._reported_at = 0.0
        self._process_count = self._ticket = 0
        self._marks = (0, 0), (0, 0)  # of the changes and spells that this process has reported

    def enter(self, store: Store, loops: Loops) -> None:
        self._store, self._loops = store, loops
        self._job.take_reply()  # drops a stale refusal: the request is passed on again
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
            starts=(first_change, first_spell),
        )
        self._link.report(view)

    def _report_step(self, step: int) -> None:
        self._reported_at = time.monotonic()
        spell = next(iter(self._loops.running_spell()), None)
        self._link.report(self._position._replace(step=step, spell=spell))

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        self._position = Position(name, step, count)
        self.report_view()
        self._report_step(step)

    def update(self, step: int, flags: int) -> None:
        job = self._job
        if reply := job.take_reply():
            self._link.report(Refusal(self._ticket, *reply))
        while taken := self._link.take_request():
            generation, request = taken
            if request.refit == status.SAVE_AND_RELAUNCH:
                job.raise_flags(SAVE_AND_STOP)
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
