"""``Executor.map``: calls go in batches, whose size follows from how long a call takes."""

from __future__ import annotations

import collections
import heapq
import itertools
import math
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from concurrent.futures import TimeoutError as ResultTimeout
from typing import TYPE_CHECKING, Any, NamedTuple

from dpm._base.errors import MemberLost
from dpm._base.stderr import say
from dpm._executor import parcels
from dpm._executor.caller import bar
from dpm._executor.caller.futures import TaskFuture, open_result

if TYPE_CHECKING:
    from dpm._executor.caller.ledger import Ledger
    from dpm._executor.caller.packing import Items

_BATCH_SECONDS = 2e-3  # that a batch should take
_BUDGET_SECONDS = 10e-3  # after which a worker hands the rest of a batch back
_FEWEST_PACKED, _MOST_IN_BATCH = 64, 1 << 15
_NUMBER_BYTES = 9  # as an item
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
    """Calls that follow one another."""

    start: int  # among all of the map's
    items: Items
    calls: range  # among those items
    is_suspect: bool = False  # they were in a batch when its worker died

    def cut(self, first: int, stop: int | None = None) -> _Run:
        return self._replace(start=self.start + first, calls=self.calls[first:stop])


class _Batch(TaskFuture):
    def __init__(self, ledger: Ledger, run: _Run) -> None:
        super().__init__(ledger)
        self.run = run

    def deliver(self, result: parcels.Result) -> None:
        self.set_result(result)


class _Outcome(NamedTuple):
    result: parcels.Result | BaseException
    covered: int  # the number of calls that it stands for


class _Results(itertools.chain[Any]):
    """Like a generator, but no Python runs for each value."""

    batches: Generator[Iterable[Any], None, None]

    def close(self) -> None:
        self.batches.close()
        collections.deque(self, 0)


class Mapping:
    """It sends more from the callbacks of its batches, so it goes on while nobody reads."""

    def __init__(self, ledger: Ledger, fn: Any, items: Iterator[Any], options: Options) -> None:
        self._ledger, self._items, self._options = ledger, items, options
        self._packer = ledger.require_open()  # which also keeps the results' classes alive
        self._changed = threading.Condition(ledger.lock)
        self._waiting: list[_Run] = []  # a heap
        self._sent: set[_Batch] = set()
        self._outcomes: dict[int, _Outcome] = {}  # by the place of the first item
        self._taken_count = self._held_count = self._done_count = 0
        self._size = options.chunksize or 1
        self._most = options.chunksize or _MOST_IN_BATCH
        self._end: BaseException | None = None
        try:
            self._function = self._packer.pack_function(fn)
        except Exception as error:
            self._outcomes[0] = _Outcome(error, 1)
            self._taken_count = len(list(itertools.islice(items, 1)))
            return
        with ledger.lock:
            ledger.define(self._function.packed.definitions)
        try:
            self._take(options.buffersize or sys.maxsize)
        except BaseException:
            self.cancel(CancelledError())
            raise

    def count_held(self) -> int:
        return self._held_count + sum(len(batch.run.calls) - 1 for batch in self._sent)

    def cancel(self, error: BaseException) -> None:
        """Start no more. The reader gets the error where the results end."""
        with self._changed:
            self._end = self._end or error
            self._waiting.clear()
            self._held_count = 0
            sent = sorted(self._sent, key=lambda batch: batch.run.start)
            self._send_more()
        for batch in sent:
            batch.cancel()

    # Under the lock.

    def _hold(self, run: _Run) -> None:
        if run.calls and not self._end:
            heapq.heappush(self._waiting, run)
            self._held_count += len(run.calls)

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

    def _send_batch(self) -> None:
        ledger, options = self._ledger, self._options
        share = max(self._held_count // (2 * ledger.most), 1)  # so that all end together
        run = heapq.heappop(self._waiting)
        self._held_count -= len(run.calls)
        size = 1 if run.is_suspect else self._size if options.chunksize else min(self._size, share)
        self._hold(run.cut(size))
        batch = _Batch(ledger, run := run.cut(0, size))
        batch.add_done_callback(self._hear)
        budget = math.inf if options.chunksize else _BUDGET_SECONDS
        retries = options.retries - run.is_suspect if len(run.calls) == 1 else 0
        ledger.enter(batch, run.items, run.calls, retries, options.style, run.start, budget)
        self._sent.add(batch)

    def _finish(self, start: int, outcome: _Outcome) -> None:
        self._outcomes[start] = outcome
        self._done_count += outcome.covered

    def _hear_loss(self, run: _Run, error: MemberLost, appending: int | None) -> None:
        """The calls before the running one have written no file, or the batch had ended."""
        if appending is None:
            say(f"{str(error).partition(' in this task')[0]}, so its batch of calls runs again")
            self._ledger.done_count -= 1
            self._hold(run._replace(is_suspect=True))
        else:
            self._hold(run.cut(0, appending))
            self._finish(run.start + appending, _Outcome(error, 1))
            self._hold(run.cut(appending + 1))

    def _hear(self, batch: Any) -> None:
        with self._changed:
            self._sent.discard(batch)
            error, run = CancelledError() if batch.cancelled() else batch.exception(), batch.run
            if isinstance(error, MemberLost) and len(run.calls) > 1 and self._options.retries:
                self._hear_loss(run, error, batch.appending)
            elif error:
                self._finish(run.start, _Outcome(self._end or error, len(run.calls)))
            else:
                result = batch.result()
                covered = result.length + bool(result.failure)
                self._finish(run.start, _Outcome(result, covered))
                self._hold(run.cut(covered)._replace(is_suspect=False))
                fitting = int(_BATCH_SECONDS * covered / max(result.seconds, 1e-9))
                most = 1 if result.has_written else 2 * max(self._size, covered)
                most = min(most, 2 * covered) if covered < len(run.calls) else most
                self._size = max(min(self._options.chunksize or fitting, most, self._most), 1)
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

    def _take(self, count: int) -> None:
        """Pack items as they are now. The iterator is the user's code, so no lock is held."""
        while count:
            most = max(3 * self._taken_count, _FEWEST_PACKED)
            most = min(most, _MOST_IN_BATCH)
            most = min(most + -most % (self._options.chunksize or 1), count)
            items = self._packer.pack_items(self._function, self._items, most, may_fail=False)
            if not items.length:
                return
            with self._changed:
                self._ledger.require_open()
                self._ledger.define(items.definitions + items.arrays)
                self._hold(_Run(self._taken_count, items, range(items.length)))
                self._taken_count += items.length
                self._send_more()
            count -= items.length

    def _open(self, outcome: _Outcome) -> tuple[Iterable[Any], BaseException | None, int]:
        """Each value is let go of as it is yielded, unless all are as small as numbers."""
        if isinstance(result := outcome.result, BaseException):
            return (), result, outcome.covered
        values, error = open_result(result)
        if len(result.values) <= _NUMBER_BYTES * len(values):
            return values, error, outcome.covered
        values.reverse()
        return map(list.pop, itertools.repeat(values, len(values))), error, outcome.covered

    def results(self, owner: object) -> Iterator[Any]:
        """The iterator keeps its ``owner`` alive."""
        made: Any = _Results.from_iterable(batches := self._yield_batches(owner))
        made.batches = batches
        return made  # type: ignore[no-any-return]

    def _yield_batches(self, owner: object) -> Generator[Iterable[Any], None, None]:
        place, total = 0, None if self._options.buffersize else self._taken_count
        try:
            with bar.open_bar(self._options.shows_progress, total) as draw:
                while place < self._taken_count:
                    values, error, count = self._open(self._await_outcome(place, draw))
                    yield values
                    if error is not None:
                        raise error
                    place += count
                    if self._options.buffersize:
                        self._take(count)
        except KeyboardInterrupt:
            self.cancel(CancelledError())
            self._ledger.abandon(list(self._sent))
            raise
        finally:
            self.cancel(CancelledError())
