"""A cluster's supervisor, with its launches: the first, those after a restart, and successors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from concurrent.futures import CancelledError
from multiprocessing.connection import Connection
from typing import Any

from dpm._base import host_lists, networks
from dpm._base.connections import Request, send_json
from dpm._base.errors import SpawnError, UsageError
from dpm._cluster.caller.processes import LaunchSettings, Peer, Processes
from dpm._link.messages import Claim, Terms
from dpm._supervisor import launcher, sizing
from dpm._supervisor.handovers import Handovers
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.job_supervisor import JobSupervisor
from dpm._supervisor.sizing import Target
from dpm._supervisor.status import JobStatus

_BUSY_SECONDS, _SOURCE_SECONDS = 0.02, 0.25  # between two turns


class Launches(JobSupervisor):
    """The dispatcher's thread runs it. It closes the ``source``."""

    REFUSALS = *JobSupervisor.REFUSALS, CancelledError
    handovers: Handovers[Processes]

    def __init__(
        self,
        settings: LaunchSettings,
        first: Target,
        source: HostSource | None,
        hear: Callable[[Processes, Peer, Any], None],
        say: Callable[[str], None],
        close_cluster: Callable[[], None],
    ) -> None:
        self._settings, self._source = settings, source
        self._hear, self._close_cluster = hear, close_cluster
        self._numbers = itertools.count()
        with contextlib.ExitStack() as undo:
            if source:
                undo.callback(source.close)
            super().__init__(networks.chosen(bool(source or host_lists.far(first.hosts))), say)
            undo.callback(super().close)
            try:
                self.claim(Claim("cluster", must_match=False))
            except (UsageError, OSError):  # it works without a name too
                self.status = JobStatus("cluster")
            self.status.may_queue = bool(source)
            successors = functools.partial(self._start, is_successor=True)
            self.handovers = Handovers(self, self._start(first), successors, source, say)
            undo.pop_all()

    def serve(self, connection: Connection[Any, Any], request: Request) -> None:
        def join() -> None:
            if launch := self.handovers.find(request["launch"]):
                launch.join(connection, request)

        if request["ask"] in ("join", "relay"):
            self.events.post(join)
        elif request["ask"] == "stop":
            self._close_cluster()
            with connection:
                send_json(connection, {"answer": {}})
        else:
            super().serve(connection, request)

    def _start(self, target: Target, is_successor: bool = False) -> Processes:
        source, address = self._source, self.server.address
        if (far := host_lists.far(target.hosts)) and address.tcp is None:
            raise UsageError(
                f"processes on {far[0]} must reach this one by TCP. Name that host in hosts=, or "
                "set DPM_LISTEN=all, before you make the cluster"
            )
        room = max(sum(target.hosts.values()), target.size) if source else None
        terms = Terms(address, next(self._numbers), is_successor, room, True, bool(source))
        route = launcher.Route(slurm_jobs=dict(source.slurm_jobs()) if source else {})
        generation = self.handovers.generation + 1 if terms.number else 0
        return Processes(terms, generation, target, route, self._settings, self.events, self._hear)

    def seconds_to_next_turn(self) -> float:
        if self.handovers.is_busy:
            return _BUSY_SECONDS
        return _SOURCE_SECONDS if self._source else math.inf

    def end_all(self, patience_seconds: float, reason: str) -> None:
        """Give the current launch that long to end by itself, and then end all."""
        self.handovers.call_off(reason)
        for launch in self.handovers.launches():
            launch.stop(patience_seconds if launch is self.handovers.current else 0)
        self.handovers.turn()

    def restart(self, size: int) -> None:
        """Launch again, after ``end_all``."""
        target = Target(size, self.handovers.current.target.hosts)
        if self._source and not (target := sizing.fewest_hosts(self._source.hosts(), size)).hosts:
            raise SpawnError("Slurm has taken back the last of its nodes")
        self.handovers.replace(self._start(target))

    def close(self, reason: str = "the cluster is closed") -> None:
        super().close(reason)
        if self._source:
            self._source.close()
