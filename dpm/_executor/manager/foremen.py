"""The manager's side of a foreman: its launch, and its link."""

from __future__ import annotations

import contextlib
import json
import math
import signal
import subprocess
import time
from typing import Any

from dpm import _core
from dpm._base import connections, entry_points, host_lists, time_limits
from dpm._base.environment import for_new_job
from dpm._base.host_lists import Hosts
from dpm._executor.manager.early_foreman import EarlyForeman
from dpm._executor.messages import VARIABLE, Kill
from dpm._supervisor import launcher
from dpm._supervisor.link_end import LinkEnd
from dpm._supervisor.reaper_start import wrap_in_reaper


def describe_status(status: int) -> str:
    """A launcher gives 128 and more for a signal, and a foreman a negative number."""
    with contextlib.suppress(ValueError):
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
        if status > 128:
            return f"exited with status {status} ({signal.Signals(status - 128).name})"
    return f"exited with status {status}"


class Foreman:
    """One that ``forks`` serves a host. Any other is rank 0 of a group, which is one worker."""

    def __init__(self, number: int, layout: Hosts, forks: bool) -> None:
        self.number, self.layout, self.forks = number, layout, forks
        self.workers: set[int] = set()
        self.is_available = True
        self.has_hung_up = False
        self.end: LinkEnd | None = None
        self._unsent: list[Any] = []
        self._launch: subprocess.Popen[bytes] | EarlyForeman | None = None
        self._end_at = math.inf

    @property
    def is_users(self) -> bool:
        """Whether the user's launcher started it, so that it cannot be ended or replaced."""
        return self._launch is None

    def launch(self, address: connections.Address, route: launcher.Route) -> None:
        module = "foreman" if self.forks else "group"
        command = entry_points.python_command(f"dpm._executor.worker.{module}")
        own = {VARIABLE: json.dumps([address, self.number])}
        if self.forks and not host_lists.far(self.layout):
            environment = for_new_job() | own
        else:
            environment = launcher.launch_environment(self.layout, route) | own
            if _core.may_yield():  # groups may share cores, and each launcher knows only its own
                yielding = {"OMPI_MCA_mpi_yield_when_idle": "1"}
                environment = launcher.with_settings(environment, yielding)
            count = sum(self.layout.values())
            command, environment, _ = launcher.prepare(count, command, environment, route)
        self._launch = subprocess.Popen(wrap_in_reaper(command), env=environment)

    def adopt(self, early: EarlyForeman, address: connections.Address) -> None:
        self._launch = early
        early.begin(json.dumps([address, self.number]))

    def attach(self, end: LinkEnd) -> None:
        self.end = end
        for message in self._unsent:
            self.send(message)
        if not self.is_available:
            self.dismiss()

    def send(self, message: Any) -> None:
        if self.end is None:
            self._unsent.append(message)
        else:
            self.end.send(_core.UNASKED, message)

    def kill(self, worker: int) -> None:
        if self.forks and self.end:
            self.send(Kill(worker))
        elif self._launch and not (self.forks and len(self.workers) > 1):
            self.dismiss(0)

    def dismiss(self, seconds: float | None = None) -> None:
        """Hang up, and end the launch if it has not ended by itself within that time."""
        self.is_available = False
        if self.end:
            self.end.hang_up()
            seconds = time_limits.grace_seconds() if seconds is None else seconds
        self._end_at = min(self._end_at, time.monotonic() + (seconds or 0))

    def poll(self) -> int | None:
        """Return the exit status, once it has one."""
        if self._launch is None:
            return 0 if self.has_hung_up or not self.is_available else None
        if time.monotonic() >= self._end_at:
            self._launch.terminate()
            self._end_at = math.inf
        return self._launch.poll()

    def close(self) -> None:
        if self.end:
            self.end.hang_up()
