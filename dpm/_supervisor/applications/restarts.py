"""Moves an application to another launch.

The successor's launcher starts while the program still computes, which proves its hosts and
shortens the pause. The old hosts are held until the successor has made progress.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from dpm._base import host_lists
from dpm._data.history import Change
from dpm._link.messages import Answer
from dpm._supervisor.applications.launch import ApplicationLaunch
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.relocations import FIRST_REST_SECONDS, Job, Relocations, Request
from dpm._supervisor.sizing import Target

_GATHERING_SECONDS = 5.0  # for the next of the wanted nodes, since each resize costs a restart


class _Arrival(NamedTuple):
    old: ApplicationLaunch
    request: Request | None
    is_met: bool
    stopped_at: float


class Restarts(Relocations[ApplicationLaunch]):
    _NOUN, _SHRINKS_IN_PLACE = "resize", False

    def __init__(
        self,
        job: Job,
        first: ApplicationLaunch,
        start_successor: Callable[[Target], ApplicationLaunch],
        source: HostSource | None,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(job, first, start_successor, source, say)
        self.doing: str | None = None  # for which the supervisor waits
        self._successor: ApplicationLaunch | None = None
        self._cause: Request | None = None  # of the successor
        self._arrival: _Arrival | None = None
        self._dropped: list[ApplicationLaunch] = []
        self._gathered, self._gathered_at = 0, -math.inf

    @property
    def is_due(self) -> bool:
        """Whether a successor waits for the program to stop."""
        return self._successor is not None and self._successor.is_waiting

    @property
    def old_target(self) -> Target | None:
        """Where the job was, while those hosts are still held."""
        return self._arrival.old.target if self._arrival else None

    def launches(self) -> list[ApplicationLaunch]:
        others = [self._successor, self._arrival.old if self._arrival else None]
        return [self.current, *filter(None, others), *self._dropped]

    def _drop_successor(self) -> None:
        if self._successor:
            self._successor.end()
            self._dropped.append(self._successor)
            self._successor = None

    def call_off(self, reason: str) -> None:
        self._drop_successor()
        self._answer(self._request, Answer(reason, is_fault=False))

    def refuse(self, reason: str) -> None:
        """The program has not stopped."""
        if self._successor:
            self._drop_successor()
            self._refuse(self._cause, reason)

    def close(self, reason: str) -> None:
        self.call_off(reason)
        if self._arrival and self._arrival.is_met:
            self._answer(self._arrival.request, Answer(reason, is_fault=False))

    def turn(self, may_move: bool) -> None:
        if any(it.has_ended() for it in self._dropped):
            self._dropped = [it for it in self._dropped if not it.has_ended()]
            self._give_back()
        if successor := self._successor:
            has_ended = successor.has_ended()
            successor.read_notes()
            if has_ended:
                self._retire_new_hosts(successor.target)
                self.refuse(f"the new launch {successor.describe_end()}")
        elif may_move and (target := self._find_target(self._job.status.view)):
            self._begin(target)
        self._tell_of_wait()

    def _begin(self, target: Target) -> None:
        running, request = self.current.target, self._heeded_request()
        if target[:2] == running[:2] and request:
            self._answer(request, Answer(None))
        elif not self._is_gathering(target):
            self._successor, self._cause = self._try_to_start(target), request

    def _is_gathering(self, target: Target) -> bool:
        if not self.current.target.size < target.size < self._wish:
            return False
        if target.size != self._gathered:
            self._gathered, self._gathered_at = target.size, time.monotonic()
        return time.monotonic() < self._gathered_at + _GATHERING_SECONDS

    def _describe_wait(self) -> str | None:
        if self._successor and not self.doing:
            return f"starting {self._successor.target.size} on {self._successor.target.where}"
        return self.doing or super()._describe_wait()

    def advance(self, stopped_at: float) -> bool:
        """The program has saved and ended. Return whether there was a successor to go on."""
        old, successor, self._successor = self.current, self._successor, None
        if successor:
            met = self._move_to(successor, self._cause)
            self._arrival = _Arrival(old, self._cause, met is not None, stopped_at)
        return successor is not None

    def launch_again(self, target: Target) -> None:
        self._drop_successor()
        self.replace(self._start_successor(target))

    def arrive(self, step: int, saved_bytes: int, running_at: float) -> Change | None:
        """The current launch is under way. Return the change, if that has made one."""
        if not (arrival := self._arrival):
            return None
        self._arrival, self._rest_seconds = None, FIRST_REST_SECONDS
        self._give_back()
        target, since = self.current.target, arrival.stopped_at
        sizes = arrival.old.target.size, target.size
        change = Change(step, *sizes, running_at - since, saved_bytes, since)
        if arrival.is_met:
            self._answer(arrival.request, Answer(None, change, target.hosts))
        return change

    def go_back(self, target: Target, reason: str) -> None:
        """The current launch has failed before it made progress."""
        failed, arrival, self._arrival = self.current.target, self._arrival, None
        self.launch_again(target)
        if not host_lists.not_among(target.hosts, failed.hosts):
            self._followed = failed.hosts  # which are not tried again until the list changes
        self._refuse(arrival.request if arrival else None, reason)
