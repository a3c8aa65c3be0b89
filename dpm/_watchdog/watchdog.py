"""What Python adds to the core's watchdog: a thread that can see where the main thread is."""

import contextlib
import faulthandler
import linecache
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from dpm import _core
from dpm._base import loading, mpi_library, signals, time_limits
from dpm._base.errors import PACKAGE_FOLDER
from dpm._base.import_hooks import asking_first
from dpm._base.stderr import say
from dpm._watchdog.handled import HandledErrors
from dpm._watchdog.stuck_imports import StuckImports
from dpm._world.loops import Loops

_LOOK_SECONDS = 0.2
_ALERT_BYTES = 1 << 14
_REPORTING_RANKS = 8
_WAITING_CALL = re.compile(
    r"\.(all(gather|reduce|toall)\w*|barrier|bcast|gatherv?|scatterv?|reduce\w*|(ex)?scan"
    r"|recv|s?send\w*|wait\w*|update_halo|exchange)\(",
    re.IGNORECASE,
)


class Watchdog:
    def __init__(self, job: _core.Job, saves: bool) -> None:
        self._job, self._saves = job, saves
        self._grace_seconds = time_limits.grace_seconds()
        self._can_listen = mpi_library.has_threads()
        self._main = threading.get_ident()
        self._undo: contextlib.ExitStack | None = None
        self._has_reported = self._is_stalled = False
        self._places: dict[str, tuple[object, float]] = {}  # for _is_stuck, each with its deadline
        self._loops: Loops | None = None
        self._rank = -1
        self.before_abort: Callable[[], None] = lambda: None
        self.on_stall: Callable[[bool], None] = lambda is_stalled: None  # in making a communicator
        self.handled = HandledErrors()
        self.is_launch_split = False  # whether the members may differ from MPI.COMM_WORLD
        self.has_failed = False  # whether this member has stopped the others
        self.has_arrived = False  # whether this member has left the user's code
        self.is_supervised = False  # whether `dpm run --recover` hears of each death
        self.is_protected = False  # whether the job outlives a member's death

    def start(self) -> None:
        if self._undo is not None:
            return
        with contextlib.ExitStack() as undo:
            _core.report_crashes(True)
            undo.callback(_core.report_crashes, False)
            if not faulthandler.is_enabled():
                faulthandler.enable(2, all_threads=False)
                undo.callback(faulthandler.disable)
            own, cores = map(undo.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
            thread = threading.Thread(None, self._watch, "dpm watchdog", [own], daemon=True)
            thread.start()
            undo.callback(thread.join)
            undo.callback(cores.shutdown, socket.SHUT_WR)
            self._job.start_watchdog(
                self._saves, loading.is_singleton(), self.is_supervised, cores.fileno()
            )
            undo.callback(self._job.stop_watchdog)
            undo.enter_context(asking_first(StuckImports(self._job, self._find_suspect_rank)))
            undo.enter_context(signals.taken(self._saves))
            self._undo = undo.pop_all()

    def close(self) -> None:
        if self._undo is not None:
            self._undo.close()

    def follow(self, loops: Loops | None) -> None:
        """Those of an entry, from its start until all members have left it."""
        self._loops, self._rank = loops, self._job.rank
        self.has_arrived = self.has_failed = False
        self._job.note_stage(_core.BEFORE_STEPS if loops else _core.OUTSIDE)

    def _find_suspect_rank(self) -> int | None:
        """Return this member's, if the caller may be in an import that others stay out of."""
        is_in_function = self._loops is not None and threading.get_ident() == self._main
        return self._rank if is_in_function and self.is_launch_split else None

    def _watch(self, alerts: socket.socket) -> None:
        alerts.settimeout(_LOOK_SECONDS)
        while True:
            try:
                if not (alert := alerts.recv(_ALERT_BYTES)):
                    return
            except TimeoutError:
                self._look()
                continue
            with contextlib.suppress(OSError, ValueError):  # a stream may be closed
                self._heed(alert[0], alert[1:].decode(errors="replace"))
            alerts.send(b".")

    def _heed(self, alert: int, text: str) -> None:
        if alert == _core.ALERT_NOTICE:
            say(text)
        elif alert == _core.ALERT_ABORT:
            self.before_abort()
        else:
            has_reported, self._has_reported = self._has_reported, True
            self.handled.show(self._handled_error(), self._rank)
            if alert == _core.ALERT_ENDING:
                say(f"{text}\n{self._whereabouts()}")
                sys.stdout.flush()
            elif not has_reported and self._rank < _REPORTING_RANKS:
                os.write(2, self._whereabouts().encode(errors="backslashreplace"))

    def _look(self) -> None:
        self._check_handled_error()
        self._check_stall()
        if (loops := self._loops) is not None and self._can_listen:
            self._check_lone_break(loops)

    def _main_frame(self) -> FrameType:
        return sys._current_frames()[self._main]

    def _handled_error(self) -> BaseException | None:
        is_in_function = self._loops is not None and not self.has_arrived and not self.has_failed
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
            self.handled.show(error, self._rank)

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
        if self.has_arrived or self._loops is None:
            return ""
        own = PACKAGE_FOLDER + os.sep, "<string>"  # dpm starts its processes by `python -c`
        stack = traceback.extract_stack(self._main_frame())
        users = [frame for frame in stack if not frame.filename.startswith(own)]
        lines = "".join(traceback.format_list(users[-3:]))
        return f"dpm: rank {self._rank} was waiting here:\n{lines}"
