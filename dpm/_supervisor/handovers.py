"""The supervisor's part in handovers: it starts each successor, and decides who has the job.

``_link/messages.py`` shows the protocol. One thread makes all the calls.
"""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from dpm import _core
from dpm._base import host_lists, time_limits
from dpm._base.errors import Error
from dpm._data.history import Change, describe
from dpm._link import messages
from dpm._link.frames import Done, Frame
from dpm._link.messages import Answer, Begin, ResizeRequest, Terms, Verdict, View, Wish
from dpm._supervisor import sizing
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.sizing import Target
from dpm._supervisor.status import JobStatus, PendingRequest
from dpm._supervisor.supervisor import Waiting

Reply = Callable[..., None]  # to a frame: with a message, and any data

_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 5.0, 600.0  # before trying again unasked
_REMINDER_SECONDS = 30.0  # in case the old launch could not say that it had stopped


class Launch(Protocol):
    terms: Terms
    target: Target
    run: Begin | None  # that is under way

    def has_ended(self) -> bool:
        """Whether its last process is gone."""

    def end(self) -> None:
        """Begin to end it, without waiting."""

    def describe_end(self) -> str: ...


class Job(Protocol):
    status: JobStatus

    def follow_new_launch(self) -> None: ...


_L = TypeVar("_L", bound=Launch)


@dataclass(eq=False)
class _Request:
    wish: Wish
    hear: Callable[[Any], object] | None  # of whoever waits: it gets Waiting, Go and the Answer


@dataclass
class _Attempt(Generic[_L]):
    successor: _L
    request: _Request | None  # None if nobody has asked for it
    old_size: int  # as it began
    deadline: float
    ready: Reply | None = None  # once the successor has said so
    ready_at: float = 0.0
    is_ready: bool = False  # and the old launch has been told
    go: PendingRequest | None = None  # by which it was told
    stopped: Reply | None = None  # once the old launch waits for the verdict
    stopped_size: int = 0
    failure: Answer | None = None  # once the successor is being ended


@dataclass
class _Leaver(Generic[_L]):
    launch: _L
    deadline: float
    request: _Request | None  # to be answered once it is gone
    change: Change


class Handovers(Generic[_L]):
    def __init__(
        self,
        job: Job,
        first: _L,
        start_successor: Callable[[Target], _L],
        source: HostSource | None,
        say: Callable[[str], None],
    ) -> None:
        self.current = first  # the launch that has the job
        self.generation = 0  # its DPM_LAUNCH
        self._job, self._start_successor = job, start_successor
        self._source, self._say = source, say
        self._request: _Request | None = None
        self._attempt: _Attempt[_L] | None = None
        self._leaver: _Leaver[_L] | None = None
        self._followed = first.target.hosts  # of a source that the job follows
        self._wish = 0  # that the source has
        self._told: tuple[Any, ...] = ()  # what was last said of the wait, and to whom
        self._rest_seconds, self._rest_until = _FIRST_REST_SECONDS, 0.0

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

    def _pass_to(self, launch: _L) -> None:
        self.current, self.generation = launch, self.generation + 1
        self._job.follow_new_launch()

    def replace(self, launch: _L) -> None:
        """The job has been launched again, after its last launch had ended."""
        self._pass_to(launch)
        self._followed = launch.target.hosts
        self._give_back()

    def end_run(self) -> None:
        self.current.run = None
        self.call_off("the run has ended")

    def ask(self, wish: Wish, hear: Callable[[Any], object] | None = None) -> None:
        """Take a wish, in place of any earlier one."""
        if hear is None and self._request and wish[:3] == self._request.wish[:3]:
            return  # the function or a policy repeats itself
        self.call_off("a later resize has replaced this one")
        self._request = _Request(wish, hear)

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

    def _answer(self, request: _Request | None, answer: Answer) -> None:
        if request and request.hear:
            request.hear(answer)
        if request is self._request:
            self._request = None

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
        try:
            successor = self._start_successor(target)
        except (Error, OSError, ValueError) as error:
            self._refuse(self._request, f"the new launch could not start: {error}")
            return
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
            new = host_lists.not_among(attempt.successor.target.hosts, self.current.target.hosts)
            if self._source and not self._source.is_followed:
                self._source.retire(new)
            self._refuse(attempt.request, attempt.failure.refusal)
        else:
            self._answer(attempt.request, attempt.failure)
        self._give_back()

    def _refuse(self, request: _Request | None, reason: str) -> None:
        goes_on = "" if self.current.has_ended() else ", so the job goes on as it is"
        self._say(f"no handover{goes_on}: {reason}")
        self._answer(request, Answer(reason))
        self._rest_until = time.monotonic() + self._rest_seconds
        self._rest_seconds = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)

    def _commit(self, attempt: _Attempt[_L], change: Change, reply: Reply) -> None:
        assert attempt.stopped
        size, request = attempt.stopped_size, attempt.request
        was_resized = request is None and size != attempt.old_size
        reply(Verdict(None, size * was_resized))
        attempt.stopped(Verdict(None))
        if request and attempt.successor.target.size < request.wish.size:
            request = None  # it stands, until the rest of its hosts have come
        else:
            self._request = None
        deadline = time.monotonic() + time_limits.spawn_seconds()
        self._leaver, self._attempt = _Leaver(self.current, deadline, request, change), None
        self._pass_to(attempt.successor)
        if attempt.request is None:
            self._followed = self.current.target.hosts
            if self.current.target.size < self._wish and not was_resized:  # a node had to be left
                self._request = _Request(Wish(self._wish), None)
        self._rest_seconds = _FIRST_REST_SECONDS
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

    # ---- Where to go ----

    def _give_back(self) -> None:
        if self._source:
            self._source.keep_only([name for it in self.launches() for name in it.target.hosts])

    def _tell_of_wait(self) -> None:
        text = self._source.describe_wait() if self._source else None
        if self._attempt:
            target = self._attempt.successor.target
            text = f"starting {target.size} on {target.where}"
            if self._attempt.is_ready:
                text = f"ready on {target.where}, and waiting for the end of a step"
        self._job.status.waiting, request = text, self._request
        if (text, request) != self._told and text and request and request.hear:
            request.hear(Waiting(text))
        self._told = text, request

    def _heeded_request(self) -> _Request | None:
        """After a failure, a request that nobody waits for must wait itself."""
        is_resting = time.monotonic() < self._rest_until
        return None if is_resting and self._request and not self._request.hear else self._request

    def _find_target(self, view: View) -> Target | None:
        request, source = self._heeded_request(), self._source
        if source and not source.is_followed:
            return self._fit_to_wish(source, view)
        if request:
            hosts = request.wish.hosts or (view.open_hosts() if self.current.target.hosts else {})
            return Target(request.wish.size, hosts, request.wish.layout)
        if source and source.hosts() != self._followed and time.monotonic() > self._rest_until:
            return self._follow(source.hosts(), view)
        return None

    def _follow(self, hosts: host_lists.Hosts, view: View) -> Target | None:
        size = min(sum(hosts.values()), view.size_limit)
        if sizing.has_same_hosts(hosts, view.open_hosts()) and self.current.terms.can_spawn:
            self._followed = hosts
            request = ResizeRequest(size, _core.FIT_HOSTS, hosts=host_lists.spell(hosts))
            self._job.status.ask(request)
            return None
        return Target(size, hosts)

    def _fit_to_wish(self, source: HostSource, view: View) -> Target | None:
        """Keep the job on the fewest hosts that have room for the size that it wants."""
        request, running = self._heeded_request(), self.current.target
        if request and (hosts := request.wish.hosts):
            if foreign := host_lists.not_among(hosts, source.hosts()):
                self._refuse(request, f"the job has no allocation on {', '.join(foreign)}")
                return None
            source.retire(host_lists.not_among(running.hosts, hosts))
            return Target(request.wish.size, hosts, request.wish.layout)
        if drained := host_lists.not_among(running.hosts, view.open_hosts()):
            source.retire(drained)
        is_resting = request is None and time.monotonic() < self._rest_until
        wish = request.wish.size if request else view.size
        if wish != self._wish:
            self._wish = wish
            source.want(wish)
            self._give_back()
        target = sizing.fewest_hosts(source.hosts(), wish)
        has_grown = request is not None and target.size > max(running.size, view.size)
        is_elsewhere = not sizing.has_same_hosts(target.hosts, running.hosts)
        if not has_grown and (refusal := source.take_refusal()):  # it first takes what has come
            self._refuse(request, refusal)
            return None
        if request and not (has_grown or is_elsewhere) and view.size == request.wish.size:
            self._answer(request, Answer(None, None, running.hosts))
        return target if target.hosts and (has_grown or is_elsewhere) and not is_resting else None
