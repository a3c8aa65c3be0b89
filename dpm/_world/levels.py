"""The loops and phases that are open within each other, and the check that they can be replayed.

An outer step's code up to an inner loop runs again after a resize, so it must not change declared
data. Checksums tell. They are taken in each replay, a rehearsal's too. Where there can be no
rehearsal, they are also taken in one early step of each outer loop.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from dpm._base.errors import UsageError
from dpm._data.store import Loop, Path
from dpm._world import frames
from dpm._world.entry import Entry


@dataclass(slots=True)
class Callbacks:
    """The calls of ``world.due`` in one pass through a loop's body."""

    marked: int  # the next step with a resize or a checkpoint
    may_stop: bool  # or the library might never get past its first call
    count: int = 0
    is_due: bool = False
    overdue: int = 0  # the calls since it has been
    error: BaseException | None = None  # which the loop raises when the pass ends


@dataclass(eq=False)
class Level:
    """A loop or a phase that this entry has opened. The outermost level is the function."""

    path: Path
    loop: Loop
    is_phase: bool
    is_named: bool = True  # whether a schedule means it by its name, and not a loop round it
    is_running: bool = False
    used: set[str] = field(default_factory=set)  # the names opened within its present step
    save_every: int | None = None
    places: frames.Places = field(default_factory=dict)  # of the frames that iterate over it
    holds_loops: bool = False
    is_watched: bool = False  # in its present step
    changed: str | None = None  # data that its own code has changed in this step
    first: int = 0  # the step at which this entry took it up
    callbacks: Callbacks | None = None  # once its body has called world.due

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def step(self) -> int:
        """The step that is under way if it holds a loop, or else the next."""
        return self.loop.next_step - bool(self.loop.inner)


class Levels:
    """A loop stays here after its end, and counts as finished when something else follows it."""

    def __init__(self, entry: Entry, stop: Callable[[Level], None]) -> None:
        self._entry, self._stop = entry, stop
        self._open = [Level((), Loop(), is_phase=True)]
        self._checked: set[Path] = set()  # the loops that have had their early check

    @property
    def top(self) -> Level:
        return self._open[0]

    def loops(self) -> list[Level]:
        return [level for level in self._open if not level.is_phase]

    def innermost_running(self) -> Level | None:
        return next((level for level in reversed(self._open) if level.is_running), None)

    def place(self) -> tuple[tuple[str, int], ...]:
        """Return each open phase and running loop, with its next step."""
        running = (it for it in self._open[1:] if it.is_phase or it.is_running)
        return tuple((level.name, level.loop.next_step) for level in running)

    def is_within_any(self) -> bool:
        return any(level.is_phase or level.is_running for level in self._open[1:])

    def close(self) -> None:
        for level in reversed(self._open):
            if level.is_running:
                self._stop(level)
        self._open = [Level((), Loop(), is_phase=True)]
        self._checked.clear()
        self._entry.watched = {}

    def make_way(self, call: str, name: str) -> None:
        """Finish the loops that the caller is not within, and check the name of the next."""
        depth = max(
            depth
            for depth, level in enumerate(self._open)
            if level.is_phase or (level.is_running and frames.is_in_body(level.places))
        )
        outer, ended = self._open[depth], self._open[depth + 1 :]
        if name in outer.used:
            raise UsageError(
                f"world.{call}() was called twice with the name {name!r}. Each loop and phase "
                "needs a name of its own: world.steps(n, name=...)"
            )
        if ended and ended[0].name == name:  # it is opened again after an error
            del self._open[depth + 1 :]
        self._finish_within(outer)

    def _finish_within(self, outer: Level) -> None:
        while (level := self._open[-1]) is not outer:
            if level.is_running:  # it was left by a break, and a variable holds its iterator
                self._entry.job.report_break()
                self._stop(level)
            level.loop.finished = True
            self._entry.store.forget_inner_loops(level.loop)
            self._open.pop()

    def push(self, name: str, is_phase: bool) -> Level:
        outer = self._open[-1]
        outer.used.add(name)
        known = outer.loop.inner if outer.path else self._entry.store.loops
        is_named = all(level.name != name for level in self.loops())
        level = Level((*outer.path, name), known.setdefault(name, Loop()), is_phase, is_named)
        if not level.loop.finished:
            outer.changed = outer.changed or self._entry.store.find_change(self._entry.watched)
            self._entry.watched = {}
        self._open.append(level)
        return level

    def skip(self) -> None:
        """The level that was just pushed has finished before."""
        self._open.pop()

    def end_phase(self, level: Level) -> None:
        if level not in self._open or not self._entry.ok:
            return
        depth = self._open.index(level)
        if level.loop.finished:
            self._finish_within(level)
            self._entry.store.forget_inner_loops(level.loop)
        else:
            self._open[depth - 1].used.discard(level.name)  # it may go on where it was
        del self._open[depth:]
        self.watch(self._open[-1])

    def allow_reopening(self) -> None:
        for outer, level in zip(self._open, self._open[1:], strict=False):
            outer.used.discard(level.name)

    def require_left(self, level: Level, complain: Callable[[], None]) -> None:
        """A step or a phase has ended, so a replay must have got to any loop within it."""
        if (self._entry.store.left_loop or ())[: len(level.path)] == level.path:
            complain()

    def start(self, level: Level) -> None:
        """A phase begins, or a step that is run again."""
        level.is_watched = (self._entry.store.left_loop or ())[: len(level.path)] == level.path
        self.watch(level)

    def watch(self, level: Level) -> None:
        """The level's own code is about to run."""
        self._entry.watched = self._entry.store.checksums() if level.is_watched else {}

    def end_step(self, level: Level, is_last: bool) -> None:
        self._finish_within(level)
        self._entry.store.forget_inner_loops(level.loop)
        level.used.clear()
        level.changed = None
        is_early = not is_last and level.holds_loops and level.path not in self._checked
        level.is_watched = is_early and self._entry.inspector.must_watch
        if level.is_watched:
            self._checked.add(level.path)
        self.watch(level)

    def end_loop(self, level: Level) -> None:
        self._stop(level)
        level.changed = None
        if level in self._open:
            self.watch(self._open[self._open.index(level) - 1])

    def require_repeatable(self) -> None:
        """A loop is about to run, so all that led to it in the outer levels may run again."""
        for level in self._open[1:-1]:
            level.holds_loops = True
            if level.changed:
                what = "the phase" if level.is_phase else "each step of the loop"
                raise UsageError(
                    f"{what} {level.name!r} changes {level.changed} before the loop "
                    f"{self._open[-1].name!r}. After a resize in that loop this code runs again, "
                    "and would change the data twice. Put it in a function, and call that by "
                    "world.phase(name, fn)"
                )
