"""``world.steps``: loops that resume, and the points at which the function is left."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _checks, _swaps
from ._entry import Entry, issue_warnings
from ._errors import SpawnError, UsageError
from ._store import Change, Loop

if TYPE_CHECKING:
    from ._progress import Progress

_CHANGE_DUE = 2
_ENDLESS = 2**63 - 1


class Loops:
    """The loops of one entry."""

    def __init__(self, entry: Entry, progress: Progress | None) -> None:
        self._entry = entry
        self._progress = progress
        self._used: set[str] = set()
        self._name: str | None = None  # of the latest loop, until it is finished
        self._holders: _swaps.Holders = {}
        self._opened = (0.0, 0)  # when, and at which step
        self._running: Loop | None = None

    def mean_step_seconds(self) -> float | None:
        """Over the running loop, or None outside one. For the watching thread."""
        loop, (opened_at, first) = self._running, self._opened
        if loop is None:
            return None
        return (time.perf_counter() - opened_at) / max(loop.next_step - first, 1)

    def open(self, count: Any, name: Any) -> Iterator[int]:
        entry, job, store = self._entry, self._entry.job, self._entry.store
        if not entry.ok:
            raise UsageError("world.steps() cannot start while the function is being left")

        def parse() -> int:
            if _checks.text(name, "a loop's name") in self._used:
                raise UsageError(
                    f"world.steps() was called twice with the name {name!r}. Loops cannot nest, "
                    "and each needs a name of its own: world.steps(n, name=...)"
                )
            if self._name not in (None, name):
                _swaps.check(self._holders)
            return _ENDLESS if count is None else _checks.integer(count, "n", 0, _ENDLESS)

        stop = _checks.checked(job, "steps", parse)
        if self._running is not None:
            job.report_break()
        if self._name not in (None, name):
            self._finish()
        self._used.add(name)
        loop = store.loops.setdefault(name, Loop())
        if loop.finished:
            return iter(())
        resuming = store.left_loop == name
        if not resuming:
            self.require_resumed()
        call = f"steps({'None' if count is None else stop}, name={name!r})"
        # The vote gives all the time at which the last member got here.
        now = job.open_loop(call, loop.next_step, resuming, job.clock().now())
        change = Change(*store.history[-1]) if resuming else None
        if change:
            change = change._replace(pause=now - change.time)
            store.left_loop, store.history[-1] = None, (*change,)
        if self._progress:
            self._progress.open(name, loop.next_step, count, change)
        self._name, self._running = name, loop
        self._opened = time.perf_counter(), loop.next_step
        self._holders = _swaps.find_holders(sys._getframe())
        return self._iterate(name, loop, stop)

    def require_resumed(self) -> None:
        if (name := self._entry.store.left_loop) is not None:
            raise UsageError(
                f"after a resize the function did not come back to the loop {name!r}. Every entry "
                "must open the same loops in the same order, and loops cannot nest"
            )

    def _finish(self) -> None:
        if self._name is not None:
            self._entry.store.loops[self._name].finished = True
        self._name = self._running = None

    def close(self) -> None:
        """The function has been left."""
        self._running = None
        self._holders = {}
        if self._progress:
            self._progress.close(keep=self._entry.unwinding is None)

    def _next_scheduled(self, name: str, step: int) -> int:
        steps = (at for loop, at in self._entry.store.schedule if loop == name and at >= step)
        return min(steps, default=-1)

    def _iterate(self, name: str, loop: Loop, stop: int) -> Iterator[int]:
        entry, job = self._entry, self._entry.job
        begin_step, first = job.step, loop.next_step
        scheduled = self._next_scheduled(name, first)
        try:
            for step in range(first, stop):
                if not entry.ok or self._running is not loop:
                    self._refuse_stale(name)
                if step == scheduled:
                    scheduled = self._next_scheduled(name, step + 1)
                    job.resize(entry.store.schedule.pop((name, step)), True)
                if signal := begin_step():
                    self._pause(name, step, step == first + 1, signal == _CHANGE_DUE)
                loop.next_step = step + 1
                yield step
            if not entry.ok or self._running is not loop:
                self._refuse_stale(name)
        except SpawnError:
            self._used.discard(name)  # the job is intact, so the loop may be opened again
            self._running = None
            raise
        except GeneratorExit:
            # Only a hint, which lets a lone break be found while others are blocked.
            if entry.ok and self._running is loop:
                job.report_break()
                self._running = None
            raise
        self._running = None
        if self._progress:
            self._progress.update(loop.next_step)
            self._progress.close(keep=True)

    def _refuse_stale(self, name: str) -> None:
        self._entry.check(f"the loop {name!r}")
        raise UsageError(
            f"the loop {name!r} went on after another had started. Loops of world.steps() cannot "
            "nest; use a plain range() for the inner one"
        )

    def _pause(self, name: str, step: int, after_first: bool, leaving: bool) -> None:
        """Do what is too costly for every step."""
        issue_warnings(self._entry.job)
        if self._progress:
            self._progress.update(step)
        if leaving or after_first:
            _swaps.check(self._holders)
        if leaving:
            self._entry.store.left_loop = name
            self._entry.unwind()
