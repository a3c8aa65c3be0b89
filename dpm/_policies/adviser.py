"""Follows the loops, and asks the policy for a size."""

from collections.abc import Callable
from typing import Any

from dpm import _core
from dpm._data.history import Change
from dpm._world.entry import Entry
from dpm._world.loops import Loops


class Adviser:
    def __init__(self, job: _core.Job, policy: Callable[[Any], Any]) -> None:
        pass

    def enter(self, entry: Entry, loops: Loops) -> None:
        pass

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        pass

    def update(self, step: int, flags: int) -> None:
        pass

    def close(self, step: int, resumes: bool) -> None:
        pass
