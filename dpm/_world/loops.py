"""``world.steps``: loops that resume, and the points at which the function is left."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from dpm._base import checks
from dpm._base.errors import SpawnError, UnequalLoops, UsageError
from dpm._core import STEP_DUE, STEP_FLAGS_SHIFT
from dpm._data.history import Change, Spell
from dpm._data.kinds.array import Blocks
from dpm._data.store import Loop
from dpm._world import swaps
from dpm._world.entry import Entry, issue_warnings

STOP, SAVE, SAVE_AND_STOP, SNAPSHOT = 1, 2, 4, 8  # the flags that a member can raise
LEAVING = 16  # added to those flags for observers, if a change comes before the step
_ENDLESS = 2**63 - 1
_DIFFERENT_ARGUMENTS = "members passed different arguments"  # as in csrc/core/world/votes.c


class Observer(Protocol):
    """What follows the loops of a member. The calls come at the same steps on all members."""

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        """A loop starts at ``step``, or resumes there after ``change``."""

    def update(self, step: int, flags: int) -> None:
        """``step`` is about to begin, and some member raised ``flags``. Not at every step."""

    def close(self, step: int, resumes: bool) -> None:
        """The loop has stopped before ``step``."""


class Loops:
    """The loops of one entry."""

    def __init__(self, entry: Entry, save_every: int | None = None) -> None:
        self._entry = entry
        self._save_every = save_every
        self.observers: Sequence[Observer] = ()
        self._used: set[str] = set()
        self._name: str | None = None  # of the latest loop, until it is finished
        self._variables: swaps.Variables = {}
        self._views: swaps.Views = {}
        self._opened = (0.0, 0, 0.0)  # when, at which step, and when by the job's clock
        self._running: Loop | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def running_spell(self) -> list[Spell]:
        """The steps so far of the running loop, if there are any."""
        loop, (opened_at, first, start) = self._running, self._opened
        if loop is None or loop.next_step == first:
            return []
        end = start + time.perf_counter() - opened_at
        if self._entry.unwinding:
            end = max(start, min(end, self._entry.store.paused_at))
        return [(start, end, loop.next_step - first, self._entry.size)]

    def mean_step_seconds(self) -> float | None:
        """Return the mean over the running loop, or None outside one. Any thread may call it."""
        loop, (opened_at, first, _) = self._running, self._opened
        if loop is None:
            return None
        return (time.perf_counter() - opened_at) / max(loop.next_step - first, 1)

    def open(self, count: Any, name: Any) -> Iterator[int]:
        entry, job, store = self._entry, self._entry.job, self._entry.store
        if not entry.ok:
            raise UsageError("world.steps() cannot start while the function is being left")

        def parse() -> int:
            if checks.text(name, "a loop's name") in self._used:
                raise UsageError(
                    f"world.steps() was called twice with the name {name!r}. Loops cannot nest, "
                    "and each needs a name of its own: world.steps(n, name=...)"
                )
            if self._name not in (None, name):
                swaps.check(self._variables)
            return _ENDLESS if count is None else checks.integer(count, "n", 0, _ENDLESS)

        stop = checks.checked(job, "steps", parse)
        if self._running is not None:
            job.report_break()
        if self._name not in (None, name):
            self._finish()
        self._used.add(name)
        loop = store.loops.get(name) or store.loops.setdefault(name, Loop())
        length = None if count is None else stop
        if loop.finished and entry.explain_mismatch and loop.steps != length:
            raise entry.explain_mismatch(f"its loop {name!r} had {loop.steps} steps, not {length}")
        if loop.finished:
            return iter(())
        loop.steps = length
        resuming = store.left_loop == name
        if not resuming:
            self.require_resumed()
        call = f"steps({length}, name={name!r})"
        try:
            # The vote tells every member the time at which the last one got here.
            now = job.open_loop(call, loop.next_step, resuming, job.now())
        except ValueError as error:
            if not str(error).startswith(_DIFFERENT_ARGUMENTS):
                raise  # another member's argument is bad by itself
            raise UnequalLoops(str(error)) from None
        if resuming:
            step, old_size, new_size, _, bytes_moved, since = store.history[-1]
            store.history[-1] = step, old_size, new_size, now - since, bytes_moved, since
            store.left_loop = None
        self._name, self._running = name, loop
        self._opened = time.perf_counter(), loop.next_step, now
        for observer in self.observers:
            observer.open(
                name, loop.next_step, length, Change(*store.history[-1]) if resuming else None
            )
        self._variables = swaps.find_variables(sys._getframe(2))
        blocks = entry.data[Blocks]
        self._views = swaps.find_views(sys._getframe(2), blocks) if loop.next_step == 0 else {}
        return self._iterate(name, loop, stop)

    def require_resumed(self) -> None:
        if (name := self._entry.store.left_loop) is not None:
            if explain := self._entry.explain_mismatch:
                raise explain(
                    f"it is in the loop {name!r}, which the function did not open in turn"
                )
            raise UsageError(
                f"after a resize the function did not come back to the loop {name!r}. Every entry "
                "must open the same loops in the same order, and loops cannot nest"
            )

    def _stop(self) -> None:
        if loop := self._running:
            self._entry.store.spells += self.running_spell()
            self._running = None
            for observer in self.observers:
                observer.close(loop.next_step, resumes=self._entry.unwinding is not None)

    def _finish(self) -> None:
        self._stop()
        if self._name is not None:
            self._entry.store.loops[self._name].finished = True
        self._name = None

    def close(self) -> None:
        """The function has been left."""
        self._stop()
        self._name, self._variables = None, {}
        self._used.clear()

    def _next_marked(self, name: str, step: int, first: int) -> int:
        """The first step from this one on with a scheduled resize or a checkpoint, or -1."""
        steps = [at for loop, at in self._entry.store.schedule if loop == name and at >= step]
        if every := self._save_every:
            steps.append(-(-max(step, first + 1) // every) * every)
        return min(steps, default=-1)

    def _begin_marked(self, name: str, step: int, first: int) -> int:
        job = self._entry.job
        if size := self._entry.store.schedule.pop((name, step), None):
            job.resize(size, True)
        saves = self._save_every and step > first and step % self._save_every == 0
        return job.step() | (SAVE << STEP_FLAGS_SHIFT if saves else 0)

    def _iterate(self, name: str, loop: Loop, stop: int) -> Iterator[int]:
        entry, job = self._entry, self._entry.job
        begin_step, first = job.step, loop.next_step
        has_marks = entry.store.schedule or self._save_every
        marked = self._next_marked(name, first, first) if has_marks else -1
        try:
            for step in range(first, stop):
                if not entry.ok or self._running is not loop:
                    self._refuse_stale(name)
                if step == marked:
                    marked = self._next_marked(name, step + 1, first)
                    signal = self._begin_marked(name, step, first)
                else:
                    signal = begin_step()
                if signal:
                    self._pause(name, step, step == first + 1, signal)
                loop.next_step = step + 1
                yield step
            if not entry.ok or self._running is not loop:
                self._refuse_stale(name)
        except SpawnError:
            self._used.discard(name)  # the job is intact, so the loop may be opened again
            self._stop()
            raise
        except GeneratorExit:
            # Only a hint, which lets a lone break be found while others are blocked.
            if entry.ok and self._running is loop:
                job.report_break()
                self._stop()
            raise
        self._stop()

    def _refuse_stale(self, name: str) -> None:
        self._entry.check(f"the loop {name!r}")
        raise UsageError(
            f"the loop {name!r} went on after another had started. Loops of world.steps() cannot "
            "nest; use a plain range() for the inner one"
        )

    def _pause(self, name: str, step: int, after_first: bool, signal: int) -> None:
        """Do what is too costly for every step."""
        issue_warnings(self._entry.job)
        leaving = signal & STEP_DUE
        if after_first and self._views:
            now = swaps.find_views(sys._getframe(2), self._entry.data[Blocks])
            swaps.check_views(self._views, now)
        if leaving or after_first or signal >> STEP_FLAGS_SHIFT:
            swaps.check(self._variables)
        for observer in self.observers:
            observer.update(step, signal >> STEP_FLAGS_SHIFT | (LEAVING if leaving else 0))
        if leaving:
            self._entry.store.left_loop = name
            self._entry.unwind()
