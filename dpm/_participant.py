"""One process's way through a run: parked, moving, or inside the user's function."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from . import _core, _current, _move, _mpi, _payloads, _swaps
from ._control.liaison import Liaison, NoteLink, Office
from ._entry import SWALLOWED, Entry, issue_warnings
from ._errors import (
    Abandoned,
    MemberError,
    Unwinding,
    UsageError,
    is_refusal,
    printable,
    refusal,
    users_traceback,
)
from ._loops import Loops, Observer
from ._program import Program, read_only
from ._progress import Bar
from ._rollup import rollup
from ._store import Store
from ._watchdog import Watchdog
from ._world import World

_ACTIVE, _PARKED, _MOVING, _EXITED = range(4)  # dpm_state
_SIGNAL_SECONDS = 0.5  # how often a parked process lets Python handle signals


@dataclass
class Outcome:
    """How a run ended, for this process."""

    value: Any = None
    error: BaseException | None = None
    warnings: list[str] = field(default_factory=list)
    exited: bool = False


class Ending(NamedTuple):
    """How the members left the user's code. Alike on all, but for the value."""

    value: Any
    resizing: bool
    verdict: BaseException | None  # why the world stopped, if it did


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
        self._watchdog = Watchdog(job)
        self._cache: dict[str, Any] = {}
        self._move: _move.Move | None = None
        self._report: Outcome | None = None  # on the one member that tells the rest
        self._raised: BaseException | None = None
        self._warnings: list[str] = []

    def take_part(self, first: Store | None = None, size: int = 0) -> Outcome:
        """Stay until the run ends or this process exits. ``size`` is the size to start at."""
        job = self._job
        try:
            with self._watchdog:
                if job.state == _ACTIVE and first is not None:
                    self._start(first, size)
                while job.state <= _MOVING:
                    if job.state == _PARKED and self._office:
                        self._office.wait_parked(job)
                    elif job.state == _PARKED:
                        job.wait(_SIGNAL_SECONDS)
                    elif job.state == _MOVING:
                        self._finish_change(Store(), None)
                    else:
                        self._enter()
            outcome = Outcome(exited=True) if job.state == _EXITED else self._share_outcome()
            while (text := job.warning()) is not None:
                self._warnings.append(text)
            job.close()
        except BaseException:
            _mpi.abort_at_exit()  # the others are still waiting for this process
            raise
        outcome.warnings += self._warnings
        return outcome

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

    def _finish_change(self, store: Store, manifest: _move.Manifest | None) -> None:
        move = _move.Move(self._job, store, manifest)
        self._move = move if self._job.state == _ACTIVE else None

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
        _current.world = world = World(entry, loops, self._cache, self._context)
        return _swaps.call_function(self._program.fn, world, *self._args)

    def _announce(self, error: BaseException, is_first: bool) -> None:
        # One traceback is enough where one member's failure leads to the next.
        if is_first and not is_refusal(error):
            job = self._job
            sys.stderr.write(
                f"dpm: rank {job.rank} of {job.size} failed:\n{users_traceback(error)}"
            )
            sys.stderr.flush()

    def _fail(self, error: BaseException) -> None:
        """Tell the others at once: they may be waiting for this member."""
        job = self._job
        stopped_by = job.watch()
        if isinstance(error, UsageError) and stopped_by == str(error):
            return  # this member only saw that the members are out of step
        summary = "".join(traceback.format_exception_only(error)).strip()
        self._raised = error
        self._watchdog.own_failure = f"rank {job.rank} failed: {summary}"
        self._announce(error, is_first=not (stopped_by or "").startswith("rank "))
        job.fail(printable(summary))

    def _attempt(self, entry: Entry, loops: Loops, work: Callable[[], Any]) -> Ending:
        """Run the user's code, and wait until every member has left it."""
        watchdog = self._watchdog
        watchdog.rank, watchdog.has_arrived, watchdog.loops = entry.rank, False, loops
        value, resizing, verdict = None, False, None
        try:
            value = work()
            if entry.unwinding:
                raise UsageError(SWALLOWED)
            loops.require_resumed()
        except Abandoned:
            pass
        except Unwinding:
            resizing = True
        except BaseException as error:
            self._fail(error)
        _current.world = None
        loops.close()

        watchdog.has_arrived = True
        try:
            self._job.settle("a resize" if resizing else "the end of the function")
        except (Abandoned, UsageError) as error:
            resizing, verdict = False, error
        watchdog.loops = watchdog.own_failure = None
        return Ending(value, resizing, verdict)

    def _observers(self, entry: Entry, loops: Loops) -> list[Observer]:
        observers: list[Observer] = []
        if self._progress and entry.rank == 0:
            self._progress.members = entry.size
            observers.append(self._progress)
        if self._liaison and self._job.is_asker:
            self._liaison.enter(entry.store, loops)
            observers.append(self._liaison)
        return observers

    def _enter(self, first: Store | None = None) -> None:
        """Call the function once, and then make the change that it was left for, or end."""
        store = self._move.store if self._move else first
        assert store is not None
        entry = Entry(self._job, store)
        loops = Loops(entry)
        loops.observers = self._observers(entry, loops)
        ending = self._attempt(entry, loops, lambda: self._call(entry, loops))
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
            manifest = _move.prepare(self._job, store, strays)
            self._job.change()
        except (UsageError, TypeError, ValueError) as error:
            if not is_refusal(error):
                raise
            self._refuse_change(store, error)
        else:
            self._finish_change(store, manifest)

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
        comm = _mpi.wrap(job.inner)
        first = comm.bcast(rollup(job.size if error is None else job.rank, comm, combine=min))
        if first == job.size:
            self._end_with(verdict if isinstance(verdict, UsageError) else UsageError(SWALLOWED))
            return
        if error is not None and first == job.rank:
            if not is_refusal(error):
                text = f"rank {job.rank} of {job.size} failed:\n{users_traceback(error).rstrip()}"
                error = MemberError(text, job.rank)
            self._report = Outcome(error=error)
        job.end()

    def _pickle_report(self, report: Outcome, for_others: bool) -> tuple[bytes, bytes | None]:
        try:
            value = _payloads.dumps_or_refuse(report.value, "the result") if for_others else None
        except TypeError as error:
            report.error, value = refusal(error), None
        return _payloads.dumps((report.error, report.warnings)), value

    def _share_outcome(self) -> Outcome:
        """Bring the report to the callers. Collective over the pool, which is awake."""
        pool, report, to_all = _mpi.large(self._job.pool), self._report, self._program.result_to_all
        reporter = np.array(pool.rank if report else -1)
        pool.Allreduce(_mpi.load().IN_PLACE, reporter, _mpi.load().MAX)
        root, value = int(reporter), None
        sends = pool.size > 1 if to_all else root != 0
        head, pickled = self._pickle_report(report, sends) if report else (b"", None)
        error, warnings = _payloads.loads(pool.bcast(head, root))
        if error is None and sends:
            if to_all:
                pickled = pool.bcast(pickled, root)
            elif pool.rank == root:
                pool.send(pickled, 0)
            elif pool.rank == 0:
                pickled = pool.recv(source=root, tag=0)
        if error is not None:
            return Outcome(error=self._local_form(error))
        if to_all or pool.rank == 0:
            try:
                value = report.value if report else _payloads.loads(pickled or b"")
            except Exception as unpickling:
                return Outcome(error=unpickling)
        return Outcome(value, warnings=warnings if pool.rank == 0 else [])

    def _local_form(self, error: BaseException) -> BaseException:
        """Prefer this process's own exception, which has its traceback."""
        own = self._raised
        if isinstance(own, KeyboardInterrupt) or (
            type(own) is type(error) and str(own) == str(error)
        ):
            return own
        error.__cause__ = own if isinstance(error, MemberError) and self._report else None
        return error
