"""The thread that reports, and ends the job, where the main thread is stuck and cannot."""

import contextlib
import functools
import linecache
import math
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from dpm import _core
from dpm._base import loading, mpi_library, time_limits
from dpm._base.errors import PACKAGE_FOLDER
from dpm._base.procfs import birth_of
from dpm._base.stderr import say
from dpm._core import INTERRUPT, SAVE_AND_STOP
from dpm._watchdog.handled import HandledErrors
from dpm._watchdog.signals import Signals
from dpm._world.loops import Loops

_LOOK_SECONDS = 0.2
_REPORT_SECONDS = 1.0  # for every member to say where it waits, before the first aborts
_NOTICE_SECONDS = 2.0  # after Ctrl-C, before saying what the job waits for
_SHORT_STEP_SECONDS = 0.1  # Ctrl-C waits for the end of such a step even if nothing is saved
_PUT_OFF_SECONDS = 1.0  # but no longer than this
_IS_SINGLETON = loading.is_singleton()
_ENDING_SIGNALS: dict[int, str] = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM"}
_REPORTING_RANKS = 8
_WAITING_CALL = re.compile(
    r"\.(all(gather|reduce|toall)\w*|barrier|bcast|gatherv?|scatterv?|reduce\w*|(ex)?scan"
    r"|recv|s?send\w*|wait\w*|update_halo|exchange)\(",
    re.IGNORECASE,
)


class Watchdog:
    def __init__(self, job: _core.Job, saves: bool) -> None:
        self._job = job
        self._saves, self._is_first_interrupt = saves, True
        self._notice_at = self._interrupt_at = math.inf
        self._stopped_at = -math.inf  # when all stopped together for a Ctrl-C
        self.can_stop_together = False  # whether this entry's members heed INTERRUPT without saving
        self.owes_interrupt = False  # whether a Ctrl-C was put off to the end of a step
        self._grace_seconds = time_limits.grace_seconds()
        self._can_listen = mpi_library.has_threads()
        self._main = threading.get_ident()
        self._stopping = False
        on_warning = functools.partial(job.raise_flags, SAVE_AND_STOP) if saves else None
        self._signals = Signals(on_warning, self._report_termination, self._put_off_interrupt)
        self._has_reported = False
        self._spawned: list[tuple[int, int]] = []  # ranks and pids
        self.before_abort: Callable[[], None] = lambda: None
        self.on_stall: Callable[[bool], None] = lambda is_stalled: None  # in making a communicator
        self._is_stalled = False
        self._thread = threading.Thread(target=self._watch, name="dpm watchdog", daemon=True)
        self._places: dict[str, tuple[object, float]] = {}  # for _is_stuck, each with its deadline
        self.handled = HandledErrors()
        self.loops: Loops | None = None  # set from an entry's start until all have left it
        self.rank = -1
        self.own_failure: str | None = None  # why this member has stopped the others
        self.has_arrived = False  # whether this member has left the user's code
        self.is_supervised = False  # whether `dpm run --recover` hears of each death
        self.is_protected = False  # whether the job outlives a member's death
        self.is_patient = False  # a person decides how long to wait

    def start(self) -> None:
        if self._thread.ident is None:
            self._signals.start()
            self._thread.start()

    def close(self) -> None:
        self._stopping = True
        self._signals.wake()
        self._thread.join()
        self._signals.close()

    def note_world(self) -> None:
        job = self._job
        self.rank = job.rank
        job.name_in_crashes(not self.is_protected)
        # Open MPI 4 leaves a singleton waiting when a spawned process dies, and Hydra may any job.
        is_left_to_hydra = not (mpi_library.is_for_open_mpi() or self.is_supervised)
        if _IS_SINGLETON or (self.rank == 0 and is_left_to_hydra):
            here = os.uname().nodename  # a pid means nothing on another host
            self._spawned = [
                (rank, pid)
                for id_, _, rank, host, pid in job.processes()
                if id_ and rank >= 0 and host == here
            ]

    def repeat_warning(self) -> None:
        """The job has forgotten its flags."""
        self._signals.act_on_pending()
        if self.owes_interrupt:
            self._job.raise_flags(INTERRUPT)

    def _put_off_interrupt(self) -> bool:
        """Have the first Ctrl-C wait for a step, if one will come. Return whether it does.

        Otherwise one member may stop before a collective call in which another then waits.
        """
        is_first, self._is_first_interrupt = self._is_first_interrupt, False
        now, self._interrupt_at = time.monotonic(), math.inf
        if is_first and now < self._stopped_at + _PUT_OFF_SECONDS:  # another member heard it sooner
            return True
        self.owes_interrupt = is_first and self._is_step_worth_waiting_for()
        if self.owes_interrupt:
            self._job.raise_flags(INTERRUPT)
            if self._saves:
                self._notice_at = now + _NOTICE_SECONDS
            else:
                self._interrupt_at = now + _PUT_OFF_SECONDS
        return self.owes_interrupt

    def _is_step_worth_waiting_for(self) -> bool:
        loops, is_alone_to_hear = self.loops, _IS_SINGLETON and self.rank < 0
        if self._saves:
            return loops.will_step if loops else not is_alone_to_hear
        seconds = loops.mean_step_seconds() if loops and self.can_stop_together else None
        return seconds is not None and seconds < _SHORT_STEP_SECONDS

    def note_stop_together(self) -> None:
        self.owes_interrupt, self._interrupt_at = False, math.inf
        self._stopped_at = time.monotonic()

    def _main_frame(self) -> FrameType:
        return sys._current_frames()[self._main]

    def _watch(self) -> None:
        deadline = None
        while not self._stopping:
            self._signals.listen(_LOOK_SECONDS)
            self._check_signals()
            loops, reason = self.loops, self.own_failure
            if loops is not None:
                self._check_deaths(loops)
            self._check_handled_error()
            self._check_stall()
            if loops is not None and self._can_listen:
                self._check_lone_break(loops)
                reason = reason or self._job.watch()
            if loops is None or reason is None or self.is_patient:
                deadline = None
            elif deadline is None:
                deadline = time.monotonic() + self._grace_seconds
            elif time.monotonic() > deadline:
                self._end_job(
                    f"not every member came back to dpm within {self._grace_seconds:g} s "
                    f"(DPM_GRACE) of this: {reason}"
                )

    def _check_signals(self) -> None:
        loops = self.loops
        if self.rank == 0 and loops and loops.is_running and time.monotonic() > self._notice_at:
            self._notice_at = math.inf
            say("saving at the end of a step. Press Ctrl-C again to stop without that")
        if time.monotonic() > self._interrupt_at:
            self._interrupt_at = math.inf
            signal.pthread_kill(self._main, signal.SIGINT)
        if self._signals.is_overdue(signal.SIGTERM, _LOOK_SECONDS):
            self._report_termination()
        for number, name in _ENDING_SIGNALS.items():
            if self._signals.is_overdue(number, self._grace_seconds):
                cause = f"{name} had no effect for {self._grace_seconds:g} s"
                self._end_job(f"{cause} (DPM_GRACE)", 128 + number)

    def _check_deaths(self, loops: Loops) -> None:
        for rank, pid in self._spawned:
            if birth_of(pid) is None and self.loops is loops:
                self._end_job(f"rank {rank} (pid {pid}) has died")

    def _handled_error(self) -> BaseException | None:
        is_in_function = self.loops is not None and not self.has_arrived and not self.own_failure
        return self.handled.in_thread(self._main) if is_in_function else None

    def _is_stuck(self, check: str, place: object, patience_seconds: float) -> bool:
        """Whether that check has passed the same place, other than None, for that long."""
        if check not in self._places or self._places[check][0] != place:
            self._places[check] = place, time.monotonic() + patience_seconds
        return place is not None and time.monotonic() > self._places[check][1]

    def _check_handled_error(self) -> None:
        """Show an exception that a blocked ``finally`` holds up, since nobody else knows of it."""
        place = None
        if (error := self._handled_error()) is not None:
            frame = self._main_frame()
            place = id(error), frame.f_code, frame.f_lasti
        if self._is_stuck("handling", place, self._grace_seconds):
            self.handled.show(error, self.rank)

    def _check_stall(self) -> None:
        is_stalled = self._is_stuck("stall", self._job.is_making_comm() or None, _LOOK_SECONDS / 2)
        if is_stalled != self._is_stalled:
            self._is_stalled = is_stalled
            self.on_stall(is_stalled)

    def _check_lone_break(self, loops: Loops) -> None:
        """A neighbour has left the loop in this step. Is this member slow, or stuck?

        Stuck means that it sits in one communicating call for far longer than a step takes.
        """
        step_seconds, place = loops.mean_step_seconds(), None
        if step_seconds is not None and self._job.is_left_behind():
            frame = self._main_frame()
            if _WAITING_CALL.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
                place = frame.f_code, frame.f_lasti
        patience = self._grace_seconds + time_limits.SLOW_STEP_FACTOR * (step_seconds or 0)
        if self._is_stuck("left behind", place, patience):
            self._job.give_up_waiting()

    def _whereabouts(self) -> str:
        if self.has_arrived or self.loops is None:
            return ""
        own = PACKAGE_FOLDER + os.sep, "<string>"  # dpm starts its processes by `python -c`
        stack = traceback.extract_stack(self._main_frame())
        users = [frame for frame in stack if not frame.filename.startswith(own)]
        lines = "".join(traceback.format_list(users[-3:]))
        return f"dpm: rank {self.rank} was waiting here:\n{lines}"

    def _report_termination(self) -> None:
        """The job is being ended, most likely because another member has died."""
        self.handled.show(self._handled_error(), self.rank)
        if not self._has_reported and self.rank < _REPORTING_RANKS:
            self._has_reported = True
            with contextlib.suppress(OSError):
                os.write(2, self._whereabouts().encode(errors="backslashreplace"))

    def _end_job(self, reason: str, status: int = 1) -> None:
        who = "a parked process" if self.rank < 0 else f"rank {self.rank}"
        try:
            self._has_reported = True
            self.handled.show(self._handled_error(), self.rank)
            say(f"{who} ends the job, because {reason}\n{self._whereabouts()}")
            sys.stdout.flush()
        finally:
            time.sleep(_REPORT_SECONDS)
            self.before_abort()
            mpi_library.abort(status)
