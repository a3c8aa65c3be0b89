"""What a job knows of its own speed and resizes.

The supervisor keeps it for a built-in policy. For the user's function it is ``store.policy_notes``.
"""

from dataclasses import dataclass, field
from typing import Any

from dpm._policies.timing import Meter

YIELD_SECONDS = 60.0  # for which a size that someone else has chosen is left alone
_QUEUE_SECONDS = 300.0  # the least that a growth is awaited, before a smaller one is tried
_RETRY_SECONDS = 60.0  # until a refused size is asked for again; it doubles each time


@dataclass
class Notes:
    started_at: float
    size: int
    now: float = 0.0
    loop: tuple[str, int | None] | None = None  # the name and length of the outermost
    loop_count: int = 0
    meter: Meter = field(default_factory=Meter)
    step_seconds: dict[int, float] = field(default_factory=dict)

    size_limit: int = 2**31 - 1  # that the arrays allow
    slots: int = 0  # the most that the job has had
    pause: float = 0.0  # for which a resize stops the job
    wait: float = 0.0  # for which the job computed on before its last growth came
    total_wait: float = 0.0
    changed_at: float = 0.0
    yields_until: float = 0.0

    wish: int | None = None  # the size that has been asked for, and has not come
    wished_at: float = 0.0
    asked: list[int] = field(default_factory=list)  # lately, and in order; any may still come
    refused: dict[int, float] = field(default_factory=dict)  # each size, and until when
    retry_seconds: float = _RETRY_SECONDS

    memory: dict[str, Any] = field(default_factory=dict)  # of each built-in policy
    last_topic: object = None  # of what was last said
    unsaid: list[str] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)

    def note_change(self, size: int, last_pause: float) -> None:
        """The job has resumed after a resize or a handover, whoever asked for it."""
        is_on_the_way = self.size < size <= (self.wish or 0)  # nodes may come one by one
        if is_on_the_way:
            self.wait = max(self.now - last_pause - self.wished_at, 0.0)
            self.total_wait += self.wait
        if size != self.size:
            is_own = is_on_the_way or size in self.asked
            # Before the policy's first choice, the job may still be growing to its starting size.
            self.yields_until = self.now + YIELD_SECONDS if self.memory and not is_own else 0.0
            self.wish = self.wish if is_own and size != self.wish else None
            self.asked, self.changed_at, self.wished_at = self.asked[-1:], self.now, self.now
        self.refused = {each: until for each, until in self.refused.items() if each > size}
        self.size, self.meter = size, Meter()

    def note_wish(self, size: int) -> None:
        if size != self.wish:
            self.wish, self.wished_at = None if size == self.size else size, self.now
        self.asked = [*(each for each in self.asked if each != size), size]

    def note_refusal(self) -> None:
        assert self.wish is not None
        if self.wish in self.refused:
            self.retry_seconds *= 2
        self.refused[self.wish] = self.now + self.retry_seconds
        self.wish = None

    def is_refused(self, size: int) -> bool:
        return self.refused.get(size, -1.0) > self.now

    def within_reach(self, sizes: list[int]) -> list[int]:
        """Return those of the sorted sizes that are worth asking for.

        Below a size that was refused or is overdue, those go half way up from what the job has had.
        """
        sizes = [size for size in sizes if size <= self.size_limit] or [self.size_limit]
        larger = next((size for size in sizes if size > self.size), self.size)
        patience = max(_QUEUE_SECONDS, 3 * self.wait)
        if self.wish and self.wish > larger and self.now > self.wished_at + patience:
            self.refused[self.wish] = self.now + 10 * patience
        barred = [size for size in self.refused if size > self.size and self.is_refused(size)]
        if not barred:
            return sizes
        below = [size for size in sizes if size < min(barred)]
        had = max(size for size in (self.size, *self.step_seconds) if size < min(barred))
        tried = sum(size <= had for size in below)
        return below[: (tried + len(below) + 1) // 2] or [self.size]
