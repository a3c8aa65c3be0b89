"""Naming the remedy for an import in the function that waits for all of MPI.COMM_WORLD.

Such an import may hold Python's global lock, so the core's thread keeps the time.
"""

import importlib
import weakref
from collections.abc import Callable
from typing import Any

from dpm import _core

_PATIENCE_SECONDS = 3  # in which no module's import begins or ends


class StuckImports:
    """A finder that finds nothing."""

    def __init__(self, job: _core.Job, find_suspect_rank: Callable[[], int | None]) -> None:
        self._job, self._find_suspect_rank = job, find_suspect_rank
        self._notices: dict[str, str] = {}  # for the running imports, with the innermost last

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # Python has no hook for the end of an import, but the module's lock lasts just as long.
        lock = getattr(importlib._bootstrap, "_module_locks", {}).get(name, lambda: None)()
        if lock is None or (rank := self._find_suspect_rank()) is None:
            return
        weakref.finalize(lock, self._end, name)
        self._notices[name] = (
            f"rank {rank} has been importing {name} for {_PATIENCE_SECONDS} s. If that import is "
            "collective over MPI.COMM_WORLD it will never end, because not all of those processes "
            "enter the function together. Import the module in an initializer= instead"
        )
        self._job.say_later(_PATIENCE_SECONDS, self._notices[name])

    def _end(self, name: str) -> None:
        self._notices.pop(name, None)
        self._job.say_later(_PATIENCE_SECONDS, next(reversed(self._notices.values()), ""))
