"""Signals during a run.

Python runs a handler only between bytecodes, which never come in a blocked MPI call. So the
watchdog's thread hears of each signal too, through the wake-up descriptor.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from dpm import _core
from dpm._base import early_warning, mpi_library


def _is_caught_by_a_library(number: int) -> bool:
    address = early_warning.handler_of(number)
    return bool(
        address and address != early_warning.own_address and not mpi_library.owns_handler(address)
    )


_started: set[Signals] = set()
_has_heard_sigterm = False  # if so, it is ignored between runs


def _leave_to_parent() -> None:
    """A forked child, as of multiprocessing, must not pass its signals off as the parent's."""
    while _started:
        signals = _started.pop()
        signals.close()
        if signal.SIGUSR1 in signals._taken:  # mpiexec sends it to the whole process group
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)


os.register_at_fork(after_in_child=_leave_to_parent)


class Signals:
    """Takes over only the signals that the program has left at their defaults."""

    def __init__(
        self,
        on_warning: Callable[[], None] | None,
        on_terminate: Callable[[], None],
        put_off_interrupt: Callable[[], bool],
    ) -> None:
        self._put_off_interrupt = put_off_interrupt  # returns whether it has
        self._is_interrupt_put_off = False  # the latest
        self._on_warning = on_warning  # of a scheduler
        self._on_terminate = on_terminate  # before the process dies
        self._hearing = threading.RLock()
        self._unhandled: dict[int, float] = {}  # since when, by time.monotonic()
        self._taken: set[int] = set()
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        undo = self._undo
        self._heard, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        undo.callback(os.close, self._heard)
        undo.callback(os.close, self._wakeup)
        _core.report_crashes(True)
        undo.callback(_core.report_crashes, False)
        if not faulthandler.is_enabled():
            faulthandler.enable(2, all_threads=False)
            undo.callback(faulthandler.disable)
        if threading.current_thread() is not threading.main_thread():
            return
        if (other := signal.set_wakeup_fd(self._wakeup)) != -1:
            signal.set_wakeup_fd(other)  # an event loop's
        else:
            undo.callback(signal.set_wakeup_fd, -1)
        _started.add(self)
        undo.callback(_started.discard, self)
        self._take(signal.SIGINT, signal.default_int_handler)
        if self._on_warning or other == -1:
            self._take(signal.SIGTERM, signal.SIG_DFL, *[signal.SIG_IGN] * _has_heard_sigterm)
        self._take(signal.SIGURG, signal.SIG_DFL)  # from a member that has crashed
        if self._on_warning:
            self._take(signal.SIGUSR1, signal.SIG_DFL, signal.SIG_IGN, early_warning.note)
        self.act_on_pending()  # from before the run

    def act_on_pending(self) -> None:
        for number in list(early_warning.pending) if self._on_warning else ():
            self._act(number)

    def close(self) -> None:
        self._undo.close()

    def _take(self, number: int, *defaults: object) -> None:
        def give_back() -> None:
            global _has_heard_sigterm
            if signal.getsignal(number) != self._handle:
                return
            # A scheduler sends SIGTERM to every process, and `dpm run` passes its own on. The
            # second must not kill a process that has saved and is on its way out.
            is_ending = number == signal.SIGTERM and number in early_warning.pending
            _has_heard_sigterm |= is_ending
            signal.signal(number, signal.SIG_IGN if is_ending else earlier)

        earlier = signal.getsignal(number)
        if earlier in defaults and (number == signal.SIGINT or not _is_caught_by_a_library(number)):
            signal.signal(number, self._handle)
            self._taken.add(number)
            self._undo.callback(give_back)

    def _act(self, number: int) -> None:
        if number == signal.SIGURG:
            self._on_terminate()
        elif number == signal.SIGINT:
            self._is_interrupt_put_off = self._put_off_interrupt()
        elif self._on_warning:
            early_warning.pending.add(number)
            self._on_warning()
        elif number == signal.SIGTERM:
            self._on_terminate()
            ctypes.CDLL(None).signal(number, None)  # unlike Python's, this works in any thread
            os.kill(os.getpid(), number)

    def _hear(self) -> None:
        with self._hearing, contextlib.suppress(BlockingIOError):
            for number in set(os.read(self._heard, 4096)) & self._taken:
                if signal.getsignal(number) == self._handle:
                    self._unhandled.setdefault(number, time.monotonic())
                    self._act(number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        with self._hearing:
            self._hear()
            if self._unhandled.pop(number, None) is None:
                self._act(number)
        if number == signal.SIGINT and not self._is_interrupt_put_off:
            raise KeyboardInterrupt

    def is_overdue(self, number: int, seconds: float) -> bool:
        """Whether that signal came that long ago, and Python has yet to act on it."""
        since = self._unhandled.get(number, math.inf)
        is_put_off = number == signal.SIGINT and self._is_interrupt_put_off
        return time.monotonic() - since > seconds and not is_put_off

    def wake(self) -> None:
        os.write(self._wakeup, b"\0")

    def listen(self, timeout_seconds: float) -> None:
        """Sleep until a signal or ``wake``. For the watching thread."""
        poller = select.poll()
        poller.register(self._heard, select.POLLIN)
        if poller.poll(timeout_seconds * 1e3):
            self._hear()
