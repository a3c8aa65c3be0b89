"""One process's way through a run: parked, moving, or inside the user's function."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import current, mpi_library
from dpm._base.errors import (
    Abandoned,
    MemberError,
    MemberLost,
    Unwinding,
    UsageError,
    is_refusal,
    printable,
    users_traceback,
)
from dpm._checkpoint.saver import Saver
from dpm._control.reporter import Liaison, NoteLink, Office
from dpm._data.move import Fields, Move, prepare
from dpm._data.store import Store
from dpm._protocols.rollup import rollup
from dpm._recovery import lifeline
from dpm._recovery.guard import Guard
from dpm._run.outcome import Outcome, share
from dpm._run.program import Program, read_only
from dpm._run.progress import Bar
from dpm._run.watchdog import Watchdog
from dpm._world import swaps
from dpm._world.entry import SWALLOWED, Entry, issue_warnings
from dpm._world.loops import SAVE_AND_STOP, Loops, Observer
from dpm._world.world import World

_ACTIVE, _PARKED, _MOVING, _EXITED = range(4)  # dpm_state
_SIGNAL_SECONDS = 0.5  # how often a parked process lets Python handle signals
_INTERRUPT_SECONDS = 3.0


class Ending(NamedTuple):
    """How the members left the user's code. Alike on all, but for the value."""

    value: Any
    resizing: bool
    verdict: BaseException | None  # why the world stopped, if it did


def _concerns_all(error: BaseException) -> bool:
    """Whether every caller gets the error as it is, not as a MemberError."""
    return is_refusal(error) or type(error) is KeyboardInterrupt


class Participant:
    def __init__(
        self, job: _core.Job, program: Program, context: Any = None, office: Office | None = None
    ) -> None:
        self._job = job
        self._program = program
        self._args = tuple(map(read_only, program.args))
        self._context = context
        self._progress = Bar() if program.progress else None
        self._office = office
        self._liaison = Liaison(job, office or NoteLink(job)) if program.is_named else None
        self._guard: Guard | None = None
        self._lifeline = None
        self._saver = program.checkpoints and Saver(job, program.checkpoints, self._certify)
        on_warning = functools.partial(job.raise_flags, SAVE_AND_STOP) if self._saver else None
        self._watchdog = Watchdog(job, on_warning)
        if program.supervisor:
            self._lifeline = lifeline.connect(*program.supervisor, is_launched=False)
            self._watchdog.before_abort = functools.partial(
                self._lifeline.tell, status=1, aborts=True
            )
        self._entry: Entry | None = None
        self._interrupted_at: float | None = None  # while parked
        self._cache: dict[str, Any] = {}
        self._move: Move | None = None
        self._report: Outcome | None = None  # on the one member that tells the rest
        self._raised: BaseException | None = None
        self._warnings: list[str] = []

    def warm_up(self) -> None:
        """In a newcomer, do before its admission what would otherwise lengthen the pause."""
        self._watchdog.start()

    def take_part(self, first: Store | None = None, size: int = 0) -> Outcome:
        """Stay until the run ends or this process exits. ``size`` is the size to start at."""
        job = self._job
        if self._lifeline and job.protect():
            self._guard = Guard(job, self._lifeline)
            self._lifeline.tell(role=lifeline.PROTECTED if job.id else lifeline.FRAGILE)
        try:
            with self._watchdog:
                while restart := self._survive(first, size):
                    first, size = restart
            if self._lifeline:
                self._lifeline.end_run()
            outcome = Outcome(exited=True)
            if job.state != _EXITED:
                outcome = share(job, self._report, self._program.result_to_all, self._raised)
            while (text := job.warning()) is not None:
                self._warnings.append(text)
            job.close()
        except BaseException as error:
            # The others are still waiting for this process.
            mpi_library.abort_at_exit(130 if isinstance(error, KeyboardInterrupt) else 1)
            raise
        if self._interrupted_at is not None:
            outcome.error = KeyboardInterrupt()
        outcome.warnings += self._warnings
        return outcome

    def _survive(self, first: Store | None, size: int) -> tuple[Store, int] | None:
        """Go on to the end, or until a death. Then return how to start again."""
        job = self._job
        try:
            if job.state == _ACTIVE and first is not None:
                self._start(first, size)
            while job.state <= _MOVING:
                if job.state == _PARKED:
                    self._wait_parked()
                elif job.state == _MOVING:
                    self._finish_change(None)
                else:
                    self._enter()
        except Exception as error:
            if not (self._guard and self._guard.is_loss(error)):
                raise
            self._watchdog.loops = self._watchdog.own_failure = current.world = None
            self._move = self._report = self._raised = None
            restart = self._guard.repair()  # MPI may use the entry's buffers until then
            if self._entry:
                self._entry.invalidate()
            return restart
        return None

    def _wait_parked(self) -> None:
        """After Ctrl-C, give the members a moment to end the run in good order."""
        try:
            if self._office:
                self._office.wait_parked(self._job)
            else:
                self._job.wait(_SIGNAL_SECONDS)
        except KeyboardInterrupt:
            if self._interrupted_at is not None:
                raise
            self._interrupted_at = time.monotonic()
        if self._interrupted_at and time.monotonic() > self._interrupted_at + _INTERRUPT_SECONDS:
            raise KeyboardInterrupt

    def _certify(self) -> None:
        if self._guard:
            self._guard.certify()

    def _start(self, store: Store, size: int) -> None:
        if size <= self._job.size:
            self._enter(store)
            return
        try:
            self._job.resize(size, True)
        except Exception as error:
            self._end_with(error)
            return
        self._change(store, None)

    def _finish_change(self, old: tuple[Store, Fields, int] | None) -> None:
        move = Move(self._job, old)
        self._move = move if self._job.state == _ACTIVE else None
        if self._job.state != _ACTIVE:
            self._watchdog.rank = -1
            if self._guard:
                self._guard.park()

    def _end_with(self, shared: BaseException) -> None:
        """End the run with an error that every member has."""
        if self._job.rank == 0:
            self._report = Outcome(error=shared)
        self._raised = shared
        self._job.end()

    def _finish_move(self) -> None:
        move, self._move = self._move, None
        if move:
            move.finish()
        issue_warnings(self._job)

    def _call(self, entry: Entry, loops: Loops) -> Any:
        self._finish_move()
        source, entry.store.restores = entry.store.restores, None
        if source == "checkpoint" and self._saver:
            self._saver.resume()
        elif source == "snapshot" and self._guard:
            self._guard.restore()
        if source:
            entry.note_arrays()
        current.world = world = World(entry, loops, self._cache, self._context)
        return swaps.call_function(self._program.fn, world, *self._args)

    def _announce(self, error: BaseException, is_first: bool) -> None:
        """``is_first`` is false if another member is known to have failed with the same words."""
        if is_first and not _concerns_all(error):
            job = self._job
            text = f"dpm: rank {job.rank} of {job.size} failed:\n{users_traceback(error)}"
            with contextlib.suppress(OSError):  # a closed pipe may be the very error
                sys.stderr.write(text)
                sys.stderr.flush()

    def _fail(self, error: BaseException) -> None:
        """Tell the others at once: they may be waiting for this member."""
        job = self._job
        if self._guard and self._guard.is_loss(error):
            raise MemberLost("a process of the job has died")
        stopped_by = job.watch()
        if isinstance(error, UsageError) and stopped_by:
            self._watchdog.handled.show(error.__context__, job.rank)
        if isinstance(error, UsageError) and stopped_by == str(error):
            return  # this member only saw that the members are out of step
        summary = printable("".join(traceback.format_exception_only(error)).strip())
        self._raised = error
        self._watchdog.own_failure = f"rank {job.rank} failed: {summary}"
        self._announce(error, is_first=f" failed: {summary[:100]}" not in (stopped_by or ""))
        job.fail(summary)

    def _attempt(self, entry: Entry, loops: Loops, work: Callable[[], Any]) -> Ending:
        """Run the user's code, and wait until every member has left it."""
        watchdog = self._watchdog
        watchdog.has_arrived, watchdog.loops = False, loops
        value, resizing, verdict = None, False, None
        try:
            value = work()
            if entry.unwinding:
                raise UsageError(SWALLOWED)
            if not entry.is_setting_up:
                loops.require_resumed()
        except Abandoned as error:
            watchdog.handled.show(error, self._job.rank)
        except Unwinding:
            resizing = True
        except BaseException as error:
            self._fail(error)
        finally:
            current.world = None
            loops.close()

        watchdog.has_arrived = True
        try:
            self._job.settle("a resize" if resizing else "the end of the function")
        except (Abandoned, UsageError) as error:
            resizing, verdict = False, error
        watchdog.loops = watchdog.own_failure = None
        return Ending(value, resizing, verdict)

    def _observers(self, entry: Entry, loops: Loops) -> list[Observer]:
        """Tell all who follow this member of a new entry."""
        self._watchdog.meet(is_protected=self._guard is not None)
        observers: list[Observer] = []
        if self._progress and entry.rank == 0:
            self._progress.members = entry.size
            observers.append(self._progress)
        if self._liaison and self._job.is_asker:
            self._liaison.enter(entry.store, loops)
            observers.append(self._liaison)
        if self._saver:
            self._saver.enter(entry)
            observers.append(self._saver)
        if self._guard:
            self._guard.enter(entry, loops)
            observers.append(self._guard)
        return observers

    def _enter(self, first: Store | None = None) -> None:
        """Call the function once, and then make the change that it was left for, or end."""
        store = self._move.store if self._move else first
        assert store is not None
        entry = self._entry = Entry(self._job, store)
        loops = Loops(entry, self._program.checkpoints and self._program.checkpoints.every)
        loops.observers = self._observers(entry, loops)
        ending = self._attempt(entry, loops, lambda: self._call(entry, loops))
        if not ending.resizing:
            self._certify()
        entry.invalidate()
        strays = self._release(entry, in_step=ending.verdict is None)
        if ending.verdict:
            self._end_after_failure(ending.verdict)
        elif ending.resizing:
            self._change(store, strays)
        else:
            self._end(store, strays, ending.value)

    def _release(self, entry: Entry, in_step: bool, keep: int = 0) -> str | None:
        try:
            return entry.release(in_step, keep)
        except Exception as error:
            self._warnings.append(f"freeing an object given to world.own failed: {error!r}")
            return self._release(entry, in_step, keep)

    def _change(self, store: Store, strays: str | None) -> None:
        try:
            old = store, prepare(self._job, store, strays), self._job.rank
            self._job.change()
        except (UsageError, TypeError, ValueError) as error:
            if not is_refusal(error):
                raise
            self._refuse_change(store, error)
        else:
            self._finish_change(old)

    def _refuse_change(self, store: Store, error: Exception) -> None:
        self._end_with(error)

    def _end(self, store: Store, strays: str | None, value: Any) -> None:
        if strays:
            self._warnings.append(strays)
        if self._job.rank == 0:
            self._report = Outcome(value)
            if store.schedule:
                unfired = {
                    key[1] if key[0] == "main" else key: n for key, n in store.schedule.items()
                }
                self._report.warnings.append(f"these schedule entries never fired: {unfired}")
        self._job.end()

    def _end_after_failure(self, verdict: BaseException) -> None:
        job, error = self._job, self._raised
        comm = mpi_library.wrap(job.inner)
        first = comm.bcast(rollup(job.size if error is None else job.rank, comm, combine=min))
        if first == job.size:
            self._end_with(verdict if isinstance(verdict, UsageError) else UsageError(SWALLOWED))
            return
        if error is not None and first == job.rank:
            if not _concerns_all(error):
                text = f"rank {job.rank} of {job.size} failed:\n{users_traceback(error).rstrip()}"
                error = MemberError(text, job.rank)
            self._report = Outcome(error=error)
        job.end()
