"""One command as the cluster sees it: what the members have answered, and what that comes to."""

import contextlib
import math
import queue
import sys
import time
import types
from concurrent.futures import CancelledError

from dpm._base.errors import MemberError
from dpm._checkpoint import loading
from dpm._cluster import wire
from dpm._cluster.caller.output import Event, Remark
from dpm._cluster.caller.processes import Peer
from dpm._cluster.messages import Call, Command, Done, Dropped, Failed, Resize, Work
from dpm._cluster.wire import Packed
from dpm._link.messages import Position
from dpm._supervisor.formatting import spell_ranks
from dpm._supervisor.status import PendingRequest

_MOST_TRACEBACKS = 3


def _advise(name: str) -> str:
    """Say how the members can get a variable that they lack."""
    variables = vars(sys.modules["__main__"])
    if name not in variables:
        return (
            f'To send a value to the members, use cluster["{name}"] = value. After a resize or a '
            "restart, new members have only such values and what set-up cells make."
        )
    if isinstance(variables[name], types.ModuleType):
        return f"{name} is imported here, but not on the members. Import it in a set-up cell."
    return f'{name} is a variable here, but not on the members. Send it: cluster["{name}"] = {name}'


class Task:
    def __init__(self, number: int, work: Work) -> None:
        self.number = number
        self.work = work
        self.update = b""  # the pickled Update that the members must have by then, if any
        self.pending: PendingRequest | None = None  # the request that this task carries out
        self.peeked_in: object = None  # for a Get, the job and generation that were last asked
        self.has_follower = True
        self._held = contextlib.ExitStack()
        # For the thread that follows it. None only wakes that thread.
        self.events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self.was_next = False  # as it was queued; if so, no later resize goes before it
        self.has_started = self.is_over = False
        self.values: dict[int, Packed | None] = {}
        self.error: BaseException | None = None
        self.last_position: Position | None = None

        self.failures: list[Failed] = []
        self.dropped: dict[Dropped, None] = {}
        self.done: dict[Peer, Done] = {}
        self.interrupts = 0
        self.stopping_since = self.nudge_at = math.inf
        self.has_explained_wait = False

    def start(self) -> Packed:
        """Return the pickled command. Raises if a job cannot have its checkpoints' directory."""
        if isinstance(self.work, Call) and self.work.checkpoints:
            self._held.enter_context(loading.claim(self.work.checkpoints.root))
        self.has_started = True
        return wire.dumps(Command(self.number, self.work))

    def begin_stopping(self, nudge_in_seconds: float) -> None:
        now = time.monotonic()
        self.stopping_since = min(self.stopping_since, now)
        self.nudge_at = min(self.nudge_at, now + nudge_in_seconds)

    def finish(self, error: BaseException | None) -> None:
        self._held.close()
        self.work, self.error, self.is_over = None, error, True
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
        advice = _advise(first.missing_name) if first.missing_name else ""
        return MemberError("\n\n".join(filter(None, [*reports, advice, postscript])), first.rank)

    def verdict(self) -> BaseException | None:
        """The error, once every member is done."""
        errors = [failure for failure in self.failures if not failure.is_interrupt]
        if errors and all(failure.refusal for failure in errors):
            return min(errors, key=lambda failure: failure.rank).refusal
        if errors:
            return self.member_error()
        if self.failures:
            return CancelledError(f"the members were interrupted {self.failures[0].traceback}")
        if self.dropped and isinstance(self.work, Resize):
            reports = (dropped.report for dropped in self.dropped)
            return MemberError("\n\n".join(reports), next(iter(self.dropped)).rank)
        return next(iter(self.done.values())).verdict

    def go_on_without(self, dropped: Dropped, rank: int | None) -> None:
        """That member's failure was in set-up code, and is dealt with."""
        self.failures = [failure for failure in self.failures if failure.rank != rank]
        if not self.interrupts:
            self.stopping_since = self.nudge_at = math.inf
        if dropped not in self.dropped and not isinstance(self.work, Resize):
            self.events.put(Remark(dropped.report))
        self.dropped[dropped] = None
