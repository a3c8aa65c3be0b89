"""``Executor.map``: calls go in batches, whose size follows from how long a call takes."""

from __future__ import annotations

import heapq
import itertools
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from concurrent.futures import TimeoutError as ResultTimeout
from typing import Any, NamedTuple

from dpm._base.errors import MemberLost
from dpm._executor import parcels
from dpm._executor.caller import bar
from dpm._executor.caller.futures import TaskFuture, error_from
from dpm._executor.caller.ledger import Ledger
from dpm._executor.caller.packing import Definition

_BATCH_SECONDS = 2e-3  # that a batch should take
_BUDGET_SECONDS = 10e-3  # after which a worker hands the rest of a batch back
_MOST_IN_BATCH = 8192
_BATCHES_PER_WORKER = 4  # that are sent and not answered


class Options(NamedTuple):
    style: int  # of the items, as in parcels.py
    retries: int
    chunksize: int | None
    buffersize: int | None
    is_ordered: bool
    shows_progress: bool
    deadline: float  # by time.monotonic()


class _Run(NamedTuple):
    """Items that follow one another, and have yet to be sent."""

    start: int  # among all of the map's items
    items: list[Any]
    first: int = 0  # in the list; those before have gone
    is_suspect: bool = False  # they were in a batch when its worker died


class _Batch(TaskFuture):
    def __init__(self, ledger: Ledger, start: int, items: list[Any]) -> None:
        super().__init__(ledger)
        self.start, self.items = start, items

    def deliver(self, values: list[Any], failure: parcels.Failure | None, seconds: float) -> None:
        error = error_from(failure) if failure else None
        covered = len(values) + bool(failure)
        if list in map(type, values):
            for index, value in enumerate(values):
                try:
                    values[index] = parcels.unseal(value)
                except BaseException as problem:
                    values, error = values[:index], problem
                    break
        self.set_result((_Outcome(values, error, covered), seconds))


class _Outcome(NamedTuple):
    values: list[Any]
    error: BaseException | None  # of the item after those
    covered: int  # the number of items that it stands for


class Mapping:
    """It sends more from the callbacks of its batches, so it goes on while nobody reads."""

    def __init__(self, ledger: Ledger, fn: Any, items: Iterator[Any], options: Options) -> None:
        self._ledger, self._items, self._options = ledger, items, options
        self._changed = threading.Condition(ledger.lock)
        self._waiting: list[_Run] = []  # a heap
        self._sent: set[_Batch] = set()
        self._outcomes: dict[int, _Outcome] = {}  # by the place of the first item
        self._taken_count = self._held_count = self._done_count = 0
        self._size = options.chunksize or 1
        self._end: BaseException | None = None
        self._needed: list[Definition] = []
        self._function: Any = None
        first = list(itertools.islice(items, options.buffersize))
        with ledger.lock:
            ledger.require_open()
            try:
                ledger.packer.begin(is_thorough=True)
                self._function = ledger.packer.refer_to(fn, self._needed, is_shared=True)
                self._state = ledger.packer.refresh_state()
            except Exception as error:
                self._outcomes[0], self._taken_count = _Outcome([], error, 1), min(len(first), 1)
            else:
                self._add(first)

    def count_held(self) -> int:
        return self._held_count + sum(len(batch.items) - 1 for batch in self._sent)

    def cancel(self, error: BaseException) -> None:
        """Start no more. The reader gets the error where the results end."""
        with self._changed:
            self._end = self._end or error
            self._waiting.clear()
            self._held_count = 0
            sent = sorted(self._sent, key=lambda batch: batch.start)
            self._send_more()
        for batch in sent:
            batch.cancel()

    # Under the lock.

    def _add(self, items: list[Any]) -> None:
        self._hold(_Run(self._taken_count, items))
        self._taken_count += len(items)
        self._send_more()

    def _hold(self, run: _Run) -> None:
        if run.first < len(run.items) and not self._end:
            heapq.heappush(self._waiting, run)
            self._held_count += len(run.items) - run.first

    def _send_more(self) -> None:
        ledger = self._ledger
        ledger.sources.add(self)
        try:
            while self._waiting and len(self._sent) < _BATCHES_PER_WORKER * ledger.most:
                self._send_batch()
        except BaseException as error:  # an interrupt may have lost some items
            self._end = error
            self._waiting.clear()
            raise
        finally:
            if not self._sent:
                ledger.sources.discard(self)
            self._changed.notify_all()

    def _seal(self, items: list[Any], needed: list[Definition]) -> list[Any]:
        """Seal as many as make a batch. Raises if that is none."""
        if parcels.NUMBERS.issuperset(map(type, items)):
            return items
        sealed, size = list[Any](), 0
        for item in items:
            try:
                sealed.append(self._ledger.packer.seal(item, needed))
            except Exception:
                if sealed:
                    break
                raise
            size += parcels.count_bytes(sealed[-1])
            if size >= parcels.BATCH_BYTES and not self._options.chunksize:
                break
        return sealed

    def _send_batch(self) -> None:
        ledger, options = self._ledger, self._options
        share = max(self._held_count // (2 * ledger.most), 1)  # so that all end together
        run = heapq.heappop(self._waiting)
        self._held_count -= len(run.items) - run.first
        size = 1 if run.is_suspect else options.chunksize or min(self._size, share)
        items, needed = run.items[run.first : run.first + size], list[Definition]()
        try:
            ledger.packer.begin(is_thorough=False)
            sealed = self._seal(items, needed)
            state = ledger.packer.refresh_state() if needed else self._state
        except Exception as error:
            self._finish(run.start, _Outcome([], error, 1))
            sealed = []
        count = max(len(sealed), 1)
        run.items[run.first : run.first + count] = [None] * count
        self._hold(run._replace(start=run.start + count, first=run.first + count))
        if not sealed:
            return
        batch = _Batch(ledger, run.start, items[:count])
        batch.add_done_callback(self._hear)
        budget = math.inf if options.chunksize else _BUDGET_SECONDS
        task = state.number, self._function, sealed, options.style, budget
        retries = options.retries - run.is_suspect if count == 1 else 0
        ledger.enter(batch, task, [*{*needed, *self._needed, state}], retries)
        self._sent.add(batch)

    def _finish(self, start: int, outcome: _Outcome) -> None:
        self._outcomes[start] = outcome
        self._done_count += outcome.covered

    def _hear(self, batch: Any) -> None:
        with self._changed:
            self._sent.discard(batch)
            error = CancelledError() if batch.cancelled() else batch.exception()
            if isinstance(error, MemberLost) and len(batch.items) > 1 and self._options.retries:
                self._ledger.done_count -= 1
                self._hold(_Run(batch.start, batch.items, is_suspect=True))
            elif error:
                self._finish(batch.start, _Outcome([], self._end or error, len(batch.items)))
            else:
                outcome, seconds = batch.result()
                self._finish(batch.start, outcome)
                self._hold(_Run(batch.start + outcome.covered, batch.items, outcome.covered))
                fitting = int(_BATCH_SECONDS * outcome.covered / max(seconds, 1e-9))
                self._size = max(min(fitting, 2 * self._size, _MOST_IN_BATCH), 1)
            self._send_more()

    # In the reader's thread.

    def _await_outcome(self, place: int, draw: bar.Draw) -> _Outcome:
        while True:
            with self._changed:
                key = place if self._options.is_ordered else next(iter(self._outcomes), -1)
                outcome = self._outcomes.pop(key, None)
                if outcome is None:
                    if self._end and not self._sent:
                        raise self._end
                    left = self._options.deadline - time.monotonic()
                    if left <= 0:
                        raise ResultTimeout
                    self._changed.wait(min(left, bar.SECONDS))
            draw(self._done_count)
            if outcome:
                return outcome

    def _take_more(self, count: int) -> None:
        if items := list(itertools.islice(self._items, count)):
            with self._changed:
                self._ledger.require_open()
                self._add(items)

    def results(self, owner: object) -> Iterator[Any]:
        """The generator keeps its ``owner`` alive."""
        place, total = 0, None if self._options.buffersize else self._taken_count
        try:
            with bar.open_bar(self._options.shows_progress, total) as draw:
                while place < self._taken_count:
                    values, error, count = self._await_outcome(place, draw)
                    yield from values
                    if error:
                        raise error
                    del values
                    place += count
                    if self._options.buffersize:
                        self._take_more(count)
        except KeyboardInterrupt:
            self.cancel(CancelledError())
            self._ledger.abandon(list(self._sent))
            raise
        finally:
            self.cancel(CancelledError())
