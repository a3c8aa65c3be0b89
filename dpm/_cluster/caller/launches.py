"""A cluster's launches: the first, those after a restart, and the successors in handovers."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

from dpm._base import connections, host_lists
from dpm._base.errors import SpawnError, UsageError
from dpm._cluster.caller.processes import LaunchSettings, Peer, Processes, Readers
from dpm._control.status import JobStatus
from dpm._control.supervisor_link import SupervisorLink
from dpm._handover.messages import SUPERVISOR, Brief, Failed, Terms
from dpm._handover.post import MemoryPost
from dpm._launch import launcher, sizing
from dpm._launch.handovers import Handovers
from dpm._launch.host_source import HostSource
from dpm._launch.sizing import Target

_BUSY_SECONDS, _SOURCE_SECONDS = 0.02, 0.25  # between two turns


class Launches:
    """For the dispatcher's thread alone, but for its ``post``."""

    def __init__(
        self,
        settings: LaunchSettings,
        first: Target,
        source: HostSource | None,
        address: connections.Address,
        post: MemoryPost,
        status: JobStatus,
        hear: Callable[[Processes, Peer, Any], None],
        say: Callable[[str], None],
    ) -> None:
        self.readers, self.post = Readers(), post
        self._settings, self._source, self._address = settings, source, address
        self._status, self._hear = status, hear
        self._numbers = itertools.count()
        self._generation = 0  # DPM_LAUNCH of the current launch
        self._link: SupervisorLink | None = None
        self.handovers = Handovers(
            post, self._start(first), lambda target: self._start(target, True), source, say
        )
        self._link_status()

    @property
    def current(self) -> Processes:
        return self.handovers.current

    def find(self, number: int) -> Processes | None:
        return next((it for it in self.handovers.launches() if it.number == number), None)

    def _start(self, target: Target, is_successor: bool = False) -> Processes:
        if (far := host_lists.far(target.hosts)) and self._address.tcp is None:
            raise UsageError(
                f"processes on {far[0]} must reach this one by TCP. Name that host in hosts=, or "
                "set DPM_LISTEN=all, before you make the cluster"
            )
        source = self._source
        room = max(sum(target.hosts.values()), target.size) if source else None
        terms = Terms(self._address, next(self._numbers), is_successor, room, True, bool(source))
        route = launcher.Route(slurm_jobs=dict(source.slurm_jobs()) if source else {})
        generation = self._generation + is_successor
        return Processes(terms, generation, target, route, self._settings, self.readers, self._hear)

    def _brief(self) -> Brief:
        clock = time.monotonic() + self._status.clock_ahead
        return Brief(self._status.name, 0, clock, time.time(), None, [])

    def _link_status(self) -> None:
        if self._link:
            self._link.close()
        self._link = SupervisorLink(self.post, self.current.terms, self._status, self._brief)
        self._link.start()

    def turn(self) -> None:
        before = self.current
        self.handovers.turn(0)
        if self.current is not before:
            self._generation += 1
            self._status.follow_successor()
            self._link_status()

    def seconds_to_next_turn(self) -> float:
        if self.handovers.is_busy:
            return _BUSY_SECONDS
        return _SOURCE_SECONDS if self._source else math.inf

    def fail_successor(self, successor: Processes, reason: str) -> None:
        self.post.send(SUPERVISOR, Failed(successor.number, reason))

    def stop(self, patience_seconds: float, reason: str) -> None:
        """Give the current launch that long to end by itself, and then end all."""
        self.handovers.call_off(reason)
        for launch in self.handovers.launches():
            launch.stop(patience_seconds if launch is self.current else 0)
        self.handovers.turn(0)

    def restart(self, size: int) -> None:
        """Launch again, after ``stop``."""
        target = Target(size, self.current.target.hosts)
        if self._source and not (target := sizing.fewest_hosts(self._source.hosts(), size)).hosts:
            raise SpawnError("Slurm has taken back the last of its nodes")
        self._generation += 1
        self.handovers.replace(self._start(target))
        self._link_status()

    def close(self) -> None:
        if self._link:
            self._link.close()
