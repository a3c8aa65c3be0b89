"""One command as the cluster sees it: what the members have answered, and what that comes to."""

import math
import pickle
import queue
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from dpm._base.errors import MemberError
from dpm._cluster.caller.output import Event, Remark
from dpm._cluster.caller.processes import Peer
from dpm._cluster.messages import Command, Done, Dropped, Failed, Resize, Work
from dpm._control.formatting import spell_ranks
from dpm._control.status import PendingRequest, Position

_MOST_TRACEBACKS = 3


class Task:
    def __init__(self, number: int, work: Work) -> None:
        self.number = number
        self.kind = type(work)
        self.pickled = pickle.dumps(Command(number, work), pickle.HIGHEST_PROTOCOL)
        self.update = b""  # the pickled Update that the members must have by then, if any
        self.pending: PendingRequest | None = None  # the request that this task carries out
        self.may_start: Callable[[], bool] = lambda: True
        # For the thread that follows it. None only wakes that thread.
        self.events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self.was_next = False  # as it was queued; if so, no later resize goes before it
        self.has_started = self.is_over = False
        self.values: dict[int, bytes | None] = {}
        self.error: BaseException | None = None
        self.last_position: Position | None = None

        self.failures: list[Failed] = []
        self.dropped: dict[Dropped, None] = {}
        self.done: dict[Peer, Done] = {}
        self.interrupts = 0
        self.stopping_since = self.nudge_at = math.inf
        self.has_explained_wait = False

    def begin_stopping(self, nudge_in_seconds: float) -> None:
        now = time.monotonic()
        self.stopping_since = min(self.stopping_since, now)
        self.nudge_at = min(self.nudge_at, now + nudge_in_seconds)

    def finish(self, error: BaseException | None) -> None:
        self.error, self.is_over = error, True
        self.events.put(None)

    def member_error(self, postscript: str = "") -> MemberError | None:
        """Report each different traceback once."""
        groups: dict[str, list[Failed]] = {}
        for failure in sorted(self.failures, key=lambda failure: failure.rank):
            if not failure.is_interrupt:
                groups.setdefault(failure.traceback, []).append(failure)
        if not groups:
            return None
        reports = [
            f"rank{'s' * (len(group) > 1)} {spell_ranks([f.rank for f in group])} of "
            f"{group[0].size} failed:\n{text}"
            for text, group in list(groups.items())[:_MOST_TRACEBACKS]
        ]
        first = next(iter(groups.values()))[0]
        return MemberError("\n\n".join(filter(None, [*reports, postscript])), first.rank)

    def verdict(self) -> BaseException | None:
        """The error, once every member is done."""
        errors = [failure for failure in self.failures if not failure.is_interrupt]
        if errors and all(failure.refusal for failure in errors):
            return min(errors, key=lambda failure: failure.rank).refusal
        if errors:
            return self.member_error()
        if self.failures:
            return CancelledError(f"the members were interrupted {self.failures[0].traceback}")
        if self.dropped and self.kind is Resize:
            reports = (dropped.report for dropped in self.dropped)
            return MemberError("\n\n".join(reports), next(iter(self.dropped)).rank)
        return next(iter(self.done.values())).verdict

    def go_on_without(self, dropped: Dropped, rank: int | None) -> None:
        """That member's failure was in set-up code, and is dealt with."""
        self.failures = [failure for failure in self.failures if failure.rank != rank]
        if not self.interrupts:
            self.stopping_since = self.nudge_at = math.inf
        if dropped not in self.dropped and self.kind is not Resize:
            self.events.put(Remark(dropped.report))
        self.dropped[dropped] = None
