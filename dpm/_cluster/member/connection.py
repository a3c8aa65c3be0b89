"""A member's connections to its cluster, and the stopping of a command."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import pickle
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from dpm import _core
from dpm._base import connections
from dpm._base.errors import Abandoned, Error, is_dpms
from dpm._cluster import wire
from dpm._cluster.member import joining
from dpm._cluster.messages import PICKLED, Bye, Command, Stop, Update
from dpm._core import STOP
from dpm._data.history import Change
from dpm._driver.observer import Observer
from dpm._link import link
from dpm._link.messages import Terms
from dpm._world.entry import Entry
from dpm._world.frames import call_function
from dpm._world.loops import Loops

_ALERT_SECONDS = 2e-3  # before sleeping: commands come in bursts, and waking a core is slow
# These work on the user's communicator, which is replaced after a stop.
_INTERRUPTIBLE = {
    "dpm._protocols.exchange",
    "dpm._protocols.exchanger",
    "dpm._protocols.rollup",
    "dpm._protocols.clock",
}


class Interrupted(KeyboardInterrupt):
    """The cluster's user has stopped the command."""


def _is_users_code(frame: FrameType | None) -> bool:
    """Whether an exception here would leave dpm's own state whole."""
    while frame is not None and frame.f_code is not call_function.__code__:
        if is_dpms(frame) and frame.f_globals["__name__"] not in _INTERRUPTIBLE:
            return False
        frame = frame.f_back
    return frame is not None


class ClusterConnection(Observer):
    """It has this process's link, and is an observer that stops the loops when told to."""

    def __init__(self, terms: Terms, job: _core.Job) -> None:
        self._job = job
        self._lock = threading.Lock()
        self._sending = threading.Lock()  # the user's threads may show figures
        self.number: int | None = None  # of the command that can be stopped now
        self.handlers: dict[type, Callable[[Any], None]] = {Stop: self._begin_stop}  # of signals
        self._stop: Stop | None = None
        self._has_raised = False
        self._held: list[Any] = []
        self._loops: Loops | None = None

        address = connections.Address(*terms.address)
        stdout, stderr, signals, self._messages = joining.join(address, terms.number)
        with signals:
            self.link = link.current = link.Link(signals.fileno(), self._messages.fileno())
        # The descriptors themselves, so that C's output and a crash's last words get there too.
        for connection, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
            os.dup2(connection.fileno(), stream.fileno())
            connection.close()
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
        self._poller = select.poll()
        self._poller.register(self._messages, select.POLLIN)
        faulthandler.enable()
        signal.signal(signal.SIGINT, self._on_signal)
        atexit.register(self._say_bye, os.getpid())
        threading.Thread(target=self._listen, name="dpm signals", daemon=True).start()

    def _say_bye(self, pid: int) -> None:
        if os.getpid() == pid:
            with contextlib.suppress(Error):
                self.send(Bye())

    def hold(self, message: Any) -> None:
        """Send it along with the next, so that the cluster need not wake for it."""
        self._held.append(message)

    def send(self, *messages: Any) -> None:
        with self._sending:
            held, self._held = self._held, []
            if held or messages:
                self.link.core.send(PICKLED, wire.view(wire.dumps([*held, *messages])))

    def receive(self) -> Command | Update:
        alert_until = time.monotonic() + _ALERT_SECONDS
        while not self._poller.poll(0) and time.monotonic() < alert_until:
            os.sched_yield()
        try:
            command: Command | Update = wire.loads(wire.receive(self._messages.fileno()))
        except (EOFError, OSError):
            os._exit(1)  # the cluster's process is gone
        return command

    def allow_stop(self, number: int | None) -> None:
        with self._lock:
            if number != self.number:
                self.number, self._has_raised = number, False
                self._job.be_patient(False)
                self._job.set_occasion(number or 0)

    def _listen(self) -> None:
        while True:
            try:
                received = pickle.loads(self.link.wait_for(_core.SIGNALS).data)
            except Error:
                os._exit(1)  # the cluster's process is gone
            if handle := self.handlers.get(type(received)):
                handle(received)

    def _begin_stop(self, stop: Stop) -> None:
        """The cluster repeats it until the command is over."""
        with self._lock:
            if stop.number != self.number or self._has_raised:
                return
            self._stop = stop
            if stop.by_person:
                self._job.be_patient(True)
                self._job.raise_flags(STOP)
            if stop.is_forced and not (stop.by_person and self._loops and self._loops.is_running):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        stop = self._stop
        if stop and stop.number == self.number and not self._has_raised and _is_users_code(frame):
            self._has_raised = True
            raise Interrupted("outside a loop") if stop.by_person else Abandoned()

    # ---- As an observer ----

    def enter(self, entry: Entry, loops: Loops) -> ClusterConnection:
        self._loops = loops
        return self

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        pass

    def update(self, step: int, flags: int) -> None:
        if flags & STOP:
            self._has_raised = True
            raise Interrupted(f"before step {step}")

    def close(self, step: int, resumes: bool) -> None:
        pass
