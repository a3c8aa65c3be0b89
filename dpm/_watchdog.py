"""The thread that ends a job whose members cannot all reach dpm after a failure."""

from __future__ import annotations

import linecache
import os
import re
import sys
import threading
import time
import traceback
from types import FrameType
from typing import TYPE_CHECKING

from . import _core, _mpi, _settings

if TYPE_CHECKING:
    from ._loops import Loops

_LOOK_SECONDS = 0.2
_REPORT_SECONDS = 1.0  # for every member to say where it waits, before the first aborts
_SLOW_STEP_FACTOR = 10
_WAITING_CALL = re.compile(
    r"\.(all(gather|reduce|toall)\w*|barrier|bcast|gatherv?|scatterv?|reduce\w*|(ex)?scan"
    r"|recv|s?send\w*|wait\w*|update_halo|exchange)\(",
    re.IGNORECASE,
)


class Watchdog:
    def __init__(self, job: _core.Job) -> None:
        self._job = job
        self._grace_seconds = _settings.grace_seconds()
        self._can_listen = _mpi.has_threads()
        self._main = threading.get_ident()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="dpm watchdog", daemon=True)
        self._behind: tuple[object, float] | None = None  # a place, and the deadline there
        self.loops: Loops | None = None  # set from an entry's start until all have left it
        self.rank = -1
        self.own_failure: str | None = None  # what has not been printed yet
        self.has_arrived = False
        self.is_patient = False  # a person decides how long to wait

    def __enter__(self) -> Watchdog:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _main_frame(self) -> FrameType:
        return sys._current_frames()[self._main]

    def _watch(self) -> None:
        deadline = None
        while not self._stopping.wait(_LOOK_SECONDS):
            loops, reason = self.loops, self.own_failure
            if loops is not None and self._can_listen:
                self._notice_lone_break(loops)
                reason = reason or self._job.watch()
            if loops is None or reason is None or self.is_patient:
                deadline = None
            elif deadline is None:
                deadline = time.monotonic() + self._grace_seconds
            elif time.monotonic() > deadline:
                self._end_job(reason)

    def _notice_lone_break(self, loops: Loops) -> None:
        """A neighbour has left the loop in this step. Is this member slow, or stuck?

        Stuck means that it sits in one communicating call for far longer than a step takes.
        """
        step_seconds = loops.mean_step_seconds()
        place = None
        if step_seconds is not None and self._job.is_left_behind():
            frame = self._main_frame()
            if _WAITING_CALL.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
                place = frame.f_code, frame.f_lasti
        if place is None or step_seconds is None:
            self._behind = None
        elif self._behind is None or self._behind[0] != place:
            patience = self._grace_seconds + _SLOW_STEP_FACTOR * step_seconds
            self._behind = place, time.monotonic() + patience
        elif time.monotonic() > self._behind[1]:
            self._job.give_up_waiting()

    def _end_job(self, reason: str) -> None:
        report = (
            f"dpm: rank {self.rank} ends the job, because not every member came back to dpm within "
            f"{self._grace_seconds:g} s (DPM_GRACE) of this: {reason}\n"
        )
        if not self.has_arrived:
            own_folder = os.path.dirname(__file__) + os.sep
            stack = traceback.extract_stack(self._main_frame())
            users = [frame for frame in stack if not frame.filename.startswith(own_folder)]
            report += f"dpm: rank {self.rank} was waiting here:\n"
            report += "".join(traceback.format_list(users[-3:]))
        try:
            sys.stderr.write(report)
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            time.sleep(_REPORT_SECONDS)
            _mpi.abort()
