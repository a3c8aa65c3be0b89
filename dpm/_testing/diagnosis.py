"""Finding which declared data first differed between two trials, and saying what that suggests."""

from collections.abc import Callable

from dpm._testing import trials as trial_runs
from dpm._testing.comparison import Tolerance, find_difference
from dpm._testing.trials import Look, Trials

_UNDECLARED = (
    "state that dpm cannot see, as in a library, or that world.scratch or world.cached hides: keep "
    "it in world.state, world.keep, world.tally or world.array"
)
_RANDOM = (
    "Random numbers are the same at every size only by world.rng(seed, key), with a key for each "
    "piece of work"
)
_SET_UP = (
    "The likely cause is code before the loop, which runs again: fill data by init=, world.once "
    "or world.phase"
)
NUMBERING = (
    "The same values have come in another order, so the likely cause is a numbering that depends "
    "on the size, as one by rank or a library's own does: use global indices, or sort by an id"
)
FILES = (
    "Code before the loop runs again at each entry, and the steps since a checkpoint run again at "
    "a resume. Name in ignore_files a file that may differ, such as one of timings or one that "
    "another program writes"
)
_STALE = (
    "Resizes gave the right result, so the likely cause is state that stays in a process and is "
    "not saved: use buffer=, world.keep or world.before_save"
)


def _look(trials: Trials, attempt: Callable[[], object]) -> list[Look]:
    trials.is_looking = True
    attempt()
    found, trial_runs.looks[:] = list(trial_runs.looks), []
    return found


def explain(
    trials: Trials, attempt: Callable[[], object], tolerance: Tolerance, is_resumed: bool
) -> str:
    """Repeat the attempt and the run at a fixed size. Collective; the text is rank 0's."""
    expected = {look.place: look.data for look in _look(trials, trials.at_fixed_size)}
    cause = _STALE if is_resumed else f"The likely cause is {_UNDECLARED}. {_RANDOM}"
    for place, is_on_entry, data in _look(trials, attempt):
        for what, value in expected.get(place, {}).items():
            if what in data and (found := find_difference(value, data[what], tolerance, what)):
                when = f"before step {place[1]} of loop {place[0]!r}" if place else "at the end"
                if is_on_entry and not is_resumed:
                    when, cause = f"{when}, right after a resize", _SET_UP
                cause = NUMBERING if found.is_reordering else cause
                return f"The first data to differ was {what}, {when}. {cause}"
    return f"No declared data differed. {cause}"
