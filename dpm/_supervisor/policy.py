"""A built-in policy in the supervisor, where it outlasts every resize, handover and relaunch."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Protocol

from dpm import _core
from dpm._data.history import Change
from dpm._link.messages import Position, Report, View
from dpm._policies import descriptions
from dpm._policies.consultant import PAUSES, Consultant
from dpm._policies.notes import Notes
from dpm._supervisor.status import JobStatus
from dpm._supervisor.supervisor import Resize, Waiting


class Job(Protocol):
    status: JobStatus

    def resize(self, resize: Resize) -> None: ...
    def withdraw(self, resize: Resize) -> None: ...


class JobPolicy:
    """Times a run by its reports. Its notes go by this process's clock."""

    def __init__(
        self, described: dict[str, Any], job: Job, say: Callable[[str], None], seconds: float
    ) -> None:
        """The run has taken ``seconds`` so far."""
        self._policy, self._job, self._say = descriptions.make_policy(described), job, say
        self._notes = Notes(time.monotonic() - seconds, job.status.view.size)
        self._consultant: Consultant | None = None  # from one change to the next
        self._world: object = None  # what tells that a change has come
        self._opened: object = None  # the running loop
        self._clock_behind = 0.0  # the job's
        self._sought: Resize | None = None
        self._is_relaunched = False  # since the last consultant began

    def note_relaunch(self) -> None:
        """It has the size of a checkpoint or of the start, which is nobody's choice."""
        self._world, self._is_relaunched = None, True

    def hear(self, report: Report) -> None:
        view = self._job.status.view
        if (world := (view.size, len(view.history))) != self._world:
            self._world, self._consultant, self._opened = world, None, None
            self.withdraw()  # the policy may now have to leave the size alone
        if isinstance(report, Position) and report.opened and report.loop is not None:
            self._consult(report, report.loop, report.opened, view)

    def _consult(self, at: Position, loop: str, opened: tuple[int, float], view: View) -> None:
        notes, is_new = self._notes, opened != self._opened
        if is_new:
            self._opened, self._clock_behind = opened, time.monotonic() - at.clock
        opened_at = opened[1] + self._clock_behind
        if self._consultant is None:
            notes.size = notes.size or view.size
            self._consultant = Consultant(self._policy, notes, self, self._say)
            pauses = [Change(*each).pause for each in view.history[-PAUSES:]]
            self._consultant.resume(view.size, opened_at, pauses)
            if self._is_relaunched:
                notes.yields_until, self._is_relaunched = 0.0, False
        notes.slots = max(notes.slots, view.size, sum(view.hosts.values()))
        notes.size_limit = view.size_limit
        if is_new:
            self._consultant.open(loop, opened[0], at.steps, opened_at)
        self._consultant.update(at.step, at.clock + self._clock_behind)

    def withdraw(self) -> None:
        if sought := self._sought:
            self._sought = None
            self._job.withdraw(sought)

    def seek(self, size: int) -> None:
        def hear(news: Any) -> None:
            if self._sought is resize and not isinstance(news, Waiting):
                self._sought = None
                if isinstance(news, BaseException):
                    self._say(f"the policy's size {size} was refused: {news}")

        self.withdraw()
        resize = self._sought = Resize(size, _core.KEEP_HOSTS, {}, hear, is_from_outside=False)
        self._job.resize(resize)

    def is_seeking(self) -> bool:
        return self._sought is not None
