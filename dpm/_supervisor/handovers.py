"""The supervisor's part in handovers: it starts each successor, and decides who has the job.

``_link/messages.py`` shows the protocol. One thread makes all the calls.
"""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from dpm import _core
from dpm._base import host_lists, time_limits
from dpm._data.history import Change, describe
from dpm._link import messages
from dpm._link.frames import Done, Frame
from dpm._link.messages import Answer, ResizeRequest, Verdict, View, Wish
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.relocations import FIRST_REST_SECONDS, Job, Launch, Relocations, Request
from dpm._supervisor.sizing import Target
from dpm._supervisor.status import PendingRequest
from dpm._supervisor.supervisor import Waiting

Reply = Callable[..., None]  # to a frame: with a message, and any data

_REMINDER_SECONDS = 30.0  # in case the old launch could not say that it had stopped


_L = TypeVar("_L", bound=Launch)


class _Attempt(Generic[_L]):
    ready: Reply | None = None  # once the successor has said so
    ready_at: float = 0.0
    is_ready: bool = False  # and the old launch has been told
    go: PendingRequest | None = None  # by which it was told
    stopped: Reply | None = None  # once the old launch waits for the verdict
    stopped_size: int = 0
    failure: Answer | None = None  # once the successor is being ended

    def __init__(
        self, successor: _L, request: Request | None, old_size: int, deadline: float
    ) -> None:
        self.successor, self.deadline = successor, deadline
        self.request = request  # None if nobody has asked for it
        self.old_size = old_size  # as it began


class _Leaver(Generic[_L]):
    def __init__(
        self, launch: _L, deadline: float, request: Request | None, change: Change
    ) -> None:
        self.launch, self.deadline, self.change = launch, deadline, change
        self.request = request  # to be answered once it is gone


class Handovers(Relocations[_L]):
    _NOUN = "handover"

    def __init__(
        self,
        job: Job,
        first: _L,
        start_successor: Callable[[Target], _L],
        source: HostSource | None,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(job, first, start_successor, source, say)
        self._attempt: _Attempt[_L] | None = None
        self._leaver: _Leaver[_L] | None = None

    @property
    def is_busy(self) -> bool:
        """Whether there is a second launch."""
        return self._attempt is not None or self._leaver is not None

    @property
    def is_deciding(self) -> bool:
        """Whether the job has stopped for a successor, which could now outlive it."""
        return bool(self._attempt and self._attempt.stopped)

    def launches(self) -> list[_L]:
        successors = [self._attempt.successor] if self._attempt else []
        return [self.current, *successors, *([self._leaver.launch] if self._leaver else [])]

    def find(self, number: int) -> _L | None:
        return next((it for it in self.launches() if it.terms.number == number), None)

    def end_run(self) -> None:
        self.current.run = None
        self.call_off("the run has ended")

    def withdraw(self, is_from_outside: bool) -> None:
        """There is a resize in place. The job's own leaves another's wish for hosts standing."""
        request = self._request
        if request and (is_from_outside or not (request.wish.hosts and request.hear)):
            self.call_off("a later resize has replaced this one")

    def call_off(self, reason: str) -> None:
        """Drop any wish, and any handover that is not decided yet."""
        answer = Answer(reason, is_fault=False)
        if self._attempt:
            self._fail(answer)
        if not (self._attempt and self._attempt.request is self._request):
            self._answer(self._request, answer)
        self._request = None

    def turn(self) -> None:
        """Do what has become due."""
        if self._attempt:
            self._tend_attempt(self._attempt)
        if self._leaver:
            self._tend_leaver(self._leaver)
        run, view = self.current.run, self._job.status.view
        if run and run.may_hand_over and view.generation >= 0 and not self.current.has_ended():
            if not self.is_busy and (target := self._find_target(view)):
                self._begin(target, view)
            self._tell_of_wait()

    # ---- Messages ----

    def _is_successor(self, number: int) -> bool:
        attempt = self._attempt
        return bool(attempt and not attempt.failure and attempt.successor.terms.number == number)

    def admit_successor(self, number: int) -> bool:
        """It has started. Return whether it is to be briefed."""
        if self._is_successor(number) and self.current.run and self.current.run.obstacle:
            self.fail_successor(number, self.current.run.obstacle)
        return self._is_successor(number)

    def fail_successor(self, number: int, reason: str) -> None:
        if self._is_successor(number):
            self._fail(Answer(f"the new launch cannot take the job: {reason}"))

    def hear(self, number: int, frame: Frame, reply: Reply) -> None:
        message, attempt = frame.message, self._attempt
        if number == self.current.terms.number:
            self._hear_from_job(frame, reply)
        elif isinstance(message, messages.Failed):
            self.fail_successor(number, message.reason)
        elif attempt and self._is_successor(number) and isinstance(message, messages.Ready):
            attempt.ready, attempt.ready_at = reply, time.monotonic()
        elif attempt and self._is_successor(number) and isinstance(message, messages.Holding):
            self._commit(attempt, Change(*message.change), reply)

    def _hear_from_job(self, frame: Frame, reply: Reply) -> None:
        message, attempt = frame.message, self._attempt

        def pass_on(news: Any) -> None:
            is_refusal = isinstance(news, Answer) and news.refusal and news.is_fault
            if is_refusal or (message.is_awaited and not isinstance(news, Waiting)):
                reply(news)

        if isinstance(message, Wish):
            self.ask(message, None if frame.id == _core.UNASKED else pass_on)
        elif isinstance(message, messages.Withdrawal):
            self.withdraw(is_from_outside=False)
        elif isinstance(message, messages.Stopped) and not (attempt and attempt.is_ready):
            reply(Verdict("the handover was called off"))
        elif isinstance(message, messages.Stopped) and attempt and attempt.ready:
            attempt.stopped, attempt.stopped_size = reply, message.size
            attempt.deadline = time.monotonic() + time_limits.spawn_seconds()
            if message.refusal:
                self._fail(Answer(message.refusal))
            elif not attempt.failure:
                attempt.ready(Done(), frame.data)

    # ---- A handover ----

    def _begin(self, target: Target, view: View) -> None:
        if successor := self._try_to_start(target):
            deadline = time.monotonic() + time_limits.spawn_seconds()
            self._attempt = _Attempt(successor, self._request, view.size, deadline)

    def _fail(self, answer: Answer) -> None:
        if (attempt := self._attempt) and not attempt.failure:
            attempt.failure = answer
            attempt.successor.end()
            if attempt.go:
                self._job.status.withdraw(attempt.go)

    def _tell_to_stop(self, attempt: _Attempt[_L]) -> None:
        attempt.deadline = time.monotonic() + _REMINDER_SECONDS
        if not self._job.status.is_pending(attempt.go):
            attempt.go = self._job.status.ask(ResizeRequest(0, messages.HAND_OVER))

    def _go_if_due(self, attempt: _Attempt[_L]) -> None:
        """The hosts that nobody has asked for may have become wrong while the successor started."""
        request, hosts = attempt.request, attempt.successor.target.hosts
        source = None if request else self._source
        is_sure = attempt.ready and not (source and not source.has_looked_since(attempt.ready_at))
        if source and source.is_followed and (gone := host_lists.not_among(hosts, source.hosts())):
            self._fail(Answer(f"{', '.join(gone)} is no longer listed", is_fault=False))
        elif source and not source.is_followed and self._has_outgrown(attempt):
            self._fail(Answer("the job has grown again", is_fault=False))
        elif is_sure and not attempt.is_ready:
            attempt.is_ready, attempt.deadline = True, time.monotonic() + _REMINDER_SECONDS
            if request and request.hear and request.wish.is_awaited:
                request.hear(messages.Go())
            else:
                self._tell_to_stop(attempt)

    def _has_outgrown(self, attempt: _Attempt[_L]) -> bool:
        """Whether the job has taken up again the hosts that the handover was to give back."""
        size = self._job.status.view.size
        return size != attempt.old_size and size > sum(attempt.successor.target.hosts.values())

    def _tend_attempt(self, attempt: _Attempt[_L]) -> None:
        successor = attempt.successor
        if not attempt.failure:
            self._go_if_due(attempt)
        if successor.has_ended():
            self._fail(Answer(f"the new launch {successor.describe_end()}"))
            self._conclude_failure(attempt)
        elif not attempt.stopped and self.current.has_ended():
            self.call_off("the launch that had the job has ended")
        elif time.monotonic() < attempt.deadline or attempt.failure:
            return
        elif attempt.is_ready and not attempt.stopped:  # a step may take any time
            self._tell_to_stop(attempt)
        else:
            late = "take the data" if attempt.stopped else "reach its dpm.run"
            limit = f"{time_limits.spawn_seconds():g} s (DPM_SPAWN_TIMEOUT)"
            self._fail(Answer(f"the new launch did not {late} within {limit}"))

    def _conclude_failure(self, attempt: _Attempt[_L]) -> None:
        """Only now, with the successor gone, may the old launch go on."""
        assert attempt.failure and attempt.failure.refusal
        self._attempt = None
        if attempt.stopped:
            attempt.stopped(Verdict(attempt.failure.refusal))
        if attempt.failure.is_fault:
            self._retire_new_hosts(attempt.successor.target)
            self._refuse(attempt.request, attempt.failure.refusal)
        else:
            self._answer(attempt.request, attempt.failure)
        self._give_back()

    def _commit(self, attempt: _Attempt[_L], change: Change, reply: Reply) -> None:
        assert attempt.stopped
        size, request = attempt.stopped_size, attempt.request
        was_resized = request is None and size != attempt.old_size
        reply(Verdict(None, size * was_resized))
        attempt.stopped(Verdict(None))
        old, deadline = self.current, time.monotonic() + time_limits.spawn_seconds()
        met = self._move_to(attempt.successor, request, was_resized)
        self._leaver, self._attempt = _Leaver(old, deadline, met, change), None
        self._rest_seconds = FIRST_REST_SECONDS
        self._say(f"handed over to {self.current.target.where} at {describe(change)}")

    def _tend_leaver(self, leaver: _Leaver[_L]) -> None:
        if leaver.launch.has_ended():
            self._leaver = None
            self._give_back()
            hosts = self.current.target.hosts or {socket.gethostname(): 1}
            if leaver.request and leaver.request.hear:
                leaver.request.hear(Answer(None, leaver.change, hosts))
        elif time.monotonic() > leaver.deadline:
            self._say("the old launch has not exited within DPM_SPAWN_TIMEOUT, and is ended")
            leaver.deadline = math.inf
            leaver.launch.end()

    def _describe_wait(self) -> str | None:
        if not self._attempt:
            return super()._describe_wait()
        target = self._attempt.successor.target
        if self._attempt.is_ready:
            return f"ready on {target.where}, and waiting for the end of a step"
        return f"starting {target.size} on {target.where}"
