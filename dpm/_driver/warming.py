"""Having the processes outside the world import, while it computes, what its members have."""

import pickle

from dpm import _core
from dpm._core import ENTER_AGAIN
from dpm._data.history import Change
from dpm._driver import imports
from dpm._world.entry import Entry
from dpm._world.loops import DECLINED, Loops

_WARM_UP = 2 * DECLINED  # a flag: the asker has news for the parked
_LEAST_SECONDS = 0.005  # of imports; less is not worth a meeting of the members


class Warming:
    """One for each process. It observes a member's loops."""

    def __init__(self, job: _core.Job) -> None:
        self._job, self.imports = job, imports.Imports()
        self.pending: list[str] = []  # the notes that this process has yet to repeat
        self._told = 0.0, 0  # the imports' seconds and the job's processes, when the parked were

    def hear(self, lines: list[str]) -> None:
        self.pending = lines
        for line in lines:
            imports.add_line(line)

    def enter(self, entry: Entry, loops: Loops) -> None:
        self._store, self._loops = entry.store, loops

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        self._count = count

    def update(self, step: int, flags: int) -> None:
        job = self._job
        if job.is_asker:
            self.imports.judge()
        if flags & ENTER_AGAIN:
            return
        if flags & _WARM_UP:
            self._told = self.imports.seconds, job.process_count
            job.forecast(job.process_count, pickle.dumps(imports.read_lines(imports.notes)))
        elif job.is_asker and self._has_news() and self._is_worthwhile(step):
            job.raise_flags(_WARM_UP)

    def close(self, step: int, resumes: bool) -> None:
        pass

    def _has_news(self) -> bool:
        seconds = self._told[0] if self._told[1] == self._job.process_count else 0
        return self._job.process_count > self._job.size and (
            self.imports.seconds > seconds + _LEAST_SECONDS
        )

    def _is_worthwhile(self, step: int) -> bool:
        """The end of the run would wait for an import that outlasts it."""
        if self._count is None or max(self._store.schedule.values(), default=0) > self._job.size:
            return True
        return (self._count - step) * (self._loops.mean_step_seconds() or 0) > self.imports.seconds
