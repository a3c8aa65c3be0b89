"""What a policy is told."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dpm._policies.notes import Notes


@dataclass(frozen=True)
class Progress:
    """How far the job has come in its outermost running loop, and how fast."""

    size: int
    step: int
    steps: int | None  # None in an endless loop
    seconds: float  # since the run began
    step_seconds: dict[int, float]  # the recent mean at each size seen
    _notes: Notes = field(repr=False, compare=False)


Policy = Callable[[Progress], int | None]


def explain(notes: Notes, topic: object, text: str) -> None:
    """Say why a size was chosen, unless the last line had the same topic."""
    if topic != notes.last_topic:
        notes.last_topic = topic
        notes.unsaid.append(text)


def spell_seconds(seconds: float) -> str:
    for unit, length, least in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1)):
        if seconds >= least:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds * 1e3:.3g} ms"
