"""Between a job's members and its board.

One member, the world's asker, is the liaison: between steps it reports, and passes wishes on as
requests. The board of a named run is in the owner, which is the liaison itself unless it is parked.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import time
from typing import TYPE_CHECKING, Protocol

from dpm._base.connections import Server
from dpm._base.errors import Error
from dpm._control import next_launch
from dpm._control.registry import Registration
from dpm._control.status import SAVE_AND_RELAUNCH, Board, Position, Refusal, Report, Target, View
from dpm._data import history
from dpm._world.loops import SAVE_AND_STOP

if TYPE_CHECKING:
    from dpm import _core
    from dpm._base.host_lists import Hosts
    from dpm._data.history import Change
    from dpm._data.store import Store
    from dpm._world.loops import Loops

_REPORT_SECONDS = 0.1


class Link(Protocol):
    def report(self, report: Report) -> None: ...

    def take_wish(self) -> tuple[int, Target] | None:
        """A generation, and the target in it."""


class NoteLink:
    """To the board in a parked owner."""

    def __init__(self, job: _core.Job) -> None:
        self._job = job

    def report(self, report: Report) -> None:
        self._job.send_note(pickle.dumps(report))

    def take_wish(self) -> tuple[int, Target] | None:
        note = self._job.take_note()
        return pickle.loads(note) if note else None


class Office:
    """The owner's part in a named run: the board, its server and its name."""

    def __init__(
        self, name: str, must_match: bool, word_file: str | None, checkpoint: str | None
    ) -> None:
        """``word_file`` is that of a ``dpm run`` that has launched the job."""
        self._board = Board()
        self.take_wish = self._board.take_wish
        self._word_file = word_file
        if word_file and checkpoint:
            self._board.relaunch = functools.partial(self._ask_for_relaunch, word_file, checkpoint)
        self._server = Server(self._board.serve)
        try:
            self._registration = Registration(name, self._server.address, must_match)
        except BaseException:
            self._server.close()
            raise
        self._board.name = self._registration.name
        if self._board.name != name:
            print(f"dpm: {name} is in use, so this job is {self._board.name}", file=sys.stderr)

    def _ask_for_relaunch(self, path: str, checkpoint: str, size: int, hosts: Hosts) -> str:
        view = self._board.view
        try:
            next_launch.leave(
                path, next_launch.Word(view.open_hosts(), view.size, (hosts, size), checkpoint)
            )
        except OSError as error:
            raise Error(f"a relaunch needs DPM_DIR to be shared with `dpm run`: {error}") from None
        self._word_file = None  # that was the last
        return path

    def report(self, report: Report) -> None:
        known = self._board.view.hosts
        if self._word_file and isinstance(report, View) and known not in ((), report.hosts):
            with contextlib.suppress(OSError):
                next_launch.leave(
                    self._word_file, next_launch.Word(report.open_hosts(), report.size)
                )
        self._board.hear(report)

    def wait_parked(self, job: _core.Job) -> None:
        """Relay between the board and the liaison, and sleep for a moment."""
        if wish := self.take_wish():
            job.send_note(pickle.dumps(wish))
        job.wait(_REPORT_SECONDS)
        while note := job.take_note():
            self.report(pickle.loads(note))

    def close(self) -> None:
        self._registration.close()
        self._server.close()
        self._board.end("the job has ended")


class Liaison:
    """An observer of the loops."""

    def __init__(self, job: _core.Job, link: Link) -> None:
        self._job = job
        self._link = link
        self._position = Position()
        self._reported_at = 0.0
        self._process_count = self._ticket = 0
        self._marks = (0, 0), (0, 0)  # of the changes and spells that this process has reported

    def enter(self, store: Store, loops: Loops) -> None:
        self._store, self._loops = store, loops
        self._job.take_reply()  # to a wish that has been passed on again since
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
        while wish := self._link.take_wish():
            generation, target = wish
            if target.refit == SAVE_AND_RELAUNCH:
                job.raise_flags(SAVE_AND_STOP)
            elif generation == job.generation:
                self._ticket = target.ticket
                job.pass_on_request(*target)
        if job.process_count != self._process_count:
            self.report_view()
        if time.monotonic() - self._reported_at > _REPORT_SECONDS:
            self._report_step(step)

    def close(self, step: int, resumes: bool) -> None:
        if not resumes:
            self._report_step(step)
            self.report_view()
