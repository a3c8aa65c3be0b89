"""Times the steps, calls the policy now and then, and checks its answer. It needs no MPI."""

import time
import traceback
from collections.abc import Callable, Sequence
from typing import Protocol

from dpm._base import checks
from dpm._base.stderr import say
from dpm._base.warning import warn
from dpm._policies.notes import Notes
from dpm._policies.progress import Policy, Progress

PAUSES = 4  # how many of the latest tell what the next will be
_CALL_SECONDS = 0.1
_CALL_SHARE = 0.01  # of the job's time, that a slow policy may take
# A request needs two votes to become a plan, and may have to travel to the supervisor.
_ANSWER_TURNS, _ANSWER_SECONDS = 4, 1.0


class Pool(Protocol):
    def seek(self, size: int) -> None: ...

    def is_seeking(self) -> bool:
        """Whether that is still being worked on."""


class Consultant:
    """Lasts from one change to the next."""

    def __init__(
        self, policy: Policy, notes: Notes, pool: Pool, say: Callable[[str], None] = say
    ) -> None:
        self._policy, self.notes, self._pool, self._say = policy, notes, pool, say
        self._mark = self._opened = 0, 0.0  # a step, and when it began
        self._call_at: float | None = None
        self._call_seconds = 0.0  # that the last call took
        self._has_asked = False  # a change may have ended the request, so it is made again
        self._unsought = 0, 0.0  # for how many turns nobody has worked on the wish, and since when

    def resume(self, size: int, now: float, pauses: Sequence[float]) -> None:
        """The job goes on after a change. ``pauses`` are those of the latest changes."""
        self.notes.now = now
        self.notes.pause = sorted(pauses)[len(pauses) // 2] if pauses else 0.0
        self.notes.note_change(size, pauses[-1] if pauses else 0.0)

    def open(self, name: str, step: int, count: int | None, now: float) -> None:
        notes = self.notes
        if notes.loop != (name, count):
            notes.loop, notes.loop_count = (name, count), notes.loop_count + 1
        self._mark = self._opened = step, now
        if self._call_at is None:
            self._call_at = now + _CALL_SECONDS

    def update(self, step: int, now: float) -> None:
        """``step`` is about to begin, or is under way if it holds a loop."""
        notes, (marked, marked_at) = self.notes, self._mark
        notes.now = now
        if step > marked:
            notes.meter.add(step - marked, now - marked_at, now)
            self._mark = step, now
        if notes.wish and self._has_asked:
            self._watch_wish()
        if self._call_at is None or now < self._call_at:
            return
        began = time.perf_counter()
        size = self._call(self._describe(step))
        while notes.unsaid:
            self._say(notes.unsaid.pop(0))
        # One slow call may have been an import, or bad luck.
        earlier, self._call_seconds = self._call_seconds, time.perf_counter() - began
        self._call_at = now + max(_CALL_SECONDS, min(earlier, self._call_seconds) / _CALL_SHARE)
        is_old = size == notes.wish and self._has_asked if notes.wish else size == notes.size
        if size and not is_old and not notes.is_refused(size):
            notes.note_wish(size)
            self._has_asked, self._unsought = True, (0, now)
            self._pool.seek(size)

    def _watch_wish(self) -> None:
        turns, since = self._unsought
        self._unsought = (0, self.notes.now) if self._pool.is_seeking() else (turns + 1, since)
        if self._unsought[0] >= _ANSWER_TURNS and self.notes.now > since + _ANSWER_SECONDS:
            self.notes.note_refusal()

    def _describe(self, step: int) -> Progress:
        notes, (first, opened_at) = self.notes, self._opened
        so_far = (notes.now - opened_at) / max(step - first, 1)
        notes.step_seconds[notes.size] = notes.meter.recent_mean() or so_far
        steps, seconds = notes.loop[1] if notes.loop else None, notes.now - notes.started_at
        return Progress(notes.size, step, steps, seconds, dict(notes.step_seconds), notes)

    def _call(self, progress: Progress) -> int | None:
        try:
            answer = self._policy(progress)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            summary = traceback.format_exception_only(error)[-1].strip()
            text = f"raised {summary} ({place.filename}, line {place.lineno})"
            self._warn_once(f"raised {type(error).__name__}", f"{text}. The job goes on as it is")
            return None
        if answer is None:
            return None
        try:
            size = checks.integer(answer, "a size", 1)
        except (TypeError, ValueError) as error:
            text = f"must return a size or None, and {error!s:.200}. The job goes on as it is"
            self._warn_once("nonsense", text)
            return None
        if size > (limit := self.notes.size_limit):
            self._warn_once("limit", f"asked for {size} members, but the arrays allow {limit}")
        return min(size, limit)

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self.notes.warned:
            self.notes.warned.add(kind)
            warn(f"the policy {text}")
