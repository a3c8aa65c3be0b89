"""Adds what only Python knows to the core's reports: the loops, the history and the arrays."""

import json
import time

from dpm import _core
from dpm._base.errors import printable
from dpm._core import POSITION_IS_DUE, VIEW_IS_DUE
from dpm._data import history, room
from dpm._data.history import Change
from dpm._data.kinds.array.blocks import Blocks
from dpm._link.link import Link
from dpm._link.messages import Position, Terms
from dpm._world.entry import Entry
from dpm._world.loops import DECLINED, Loops

REPORT_SECONDS, _FOLDER_SECONDS = 0.1, 1.0  # between two positions
# A thread that waits for Python's global lock insists on it only after 5 ms without a release.
# Short steps release it more often, but too briefly for that thread to wake. This is long enough.
_TURN_SECONDS = 1e-4


class Reporter:
    """It follows the loops of the world's asker. Without a ``link``, it needs the owner's."""

    def __init__(self, job: _core.Job, link: Link | None, terms: Terms | None) -> None:
        self._job = job
        self._position = Position()
        self._marks = (0, 0), (0, 0)  # of the changes and spells that this process has reported
        seconds = _FOLDER_SECONDS if terms and terms.folder else REPORT_SECONDS
        job.start_reports(link.core if link else None, seconds)

    def enter(self, entry: Entry, loops: Loops) -> None:
        self._entry, self._store, self._loops = entry, entry.store, loops
        self._job.report_entry()
        if entry.store.left_loop is None:  # otherwise the pause is not over
            self.report_view()

    def report_view(self) -> None:
        job, store = self._job, self._store
        first_change, changes = history.tail(store.history, self._marks[:1])
        first_spell, spells = history.tail(store.spells, self._marks[1:])
        self._marks = history.mark(store.history), history.mark(store.spells)
        facts = {"history": changes, "spells": spells, "starts": (first_change, first_spell)}
        job.report_view(json.dumps(facts | {"clock": job.now()}))

    def _report_step(self, step: int) -> None:
        outline = room.outline(self._store.data[Blocks])
        spell = next(iter(self._loops.running_spell()), None)
        position = self._position._replace(
            step=step, spell=spell, outline=outline, clock=self._job.now()
        )
        self._job.report_position(json.dumps(position._asdict()))

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        self._position = Position(name, step, count, opened=(step, self._job.now()))
        self.report_view()
        self._report_step(step)

    def update(self, step: int, flags: int) -> None:
        if flags & DECLINED:
            self._job.report_decline(flags, printable(self._entry.declined))
        if flags & VIEW_IS_DUE:
            self.report_view()
        if flags & POSITION_IS_DUE:
            self._report_step(step)
            time.sleep(_TURN_SECONDS)  # for a supervisor's threads in this process

    def close(self, step: int, resumes: bool) -> None:
        if not resumes:
            self._position = self._position._replace(opened=None)
            self._report_step(step)
            self.report_view()
