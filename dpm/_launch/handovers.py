"""The supervisor's part in handovers: it starts each successor, and decides who has the job.

``_handover/messages.py`` shows the protocol. One thread makes all the calls.
"""

from __future__ import annotations

import collections
import contextlib
import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from dpm._base import host_lists, time_limits
from dpm._base.errors import Error
from dpm._data.history import Change, describe
from dpm._handover import messages
from dpm._handover.messages import SUPERVISOR, Answer, Request, Standing, Verdict, Waiting
from dpm._handover.post import FolderError, Post
from dpm._launch import sizing
from dpm._launch.host_source import HostSource
from dpm._launch.sizing import Target

_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 5.0, 600.0  # before trying again unasked
_REMINDER_SECONDS = 30.0  # in case the old launch could not say that it had stopped
_RETRY_SECONDS = 1.0  # once that is known
_LAST_WORDS_KEPT = 64


class Launch(Protocol):
    number: int
    target: Target

    def has_ended(self) -> bool:
        """Whether its last process is gone."""

    def end(self) -> None:
        """Begin to end it, without waiting."""

    def describe_end(self) -> str: ...


_L = TypeVar("_L", bound=Launch)


@dataclass
class _Attempt(Generic[_L]):
    successor: _L
    request: Request | None  # None if nobody has asked for it
    old_size: int  # as it began
    deadline: float
    inbox: str | None = None  # the successor's, once it has started
    ready_at: float | None = None  # when the successor has said so
    is_ready: bool = False  # and the old launch has been told
    stopped: messages.Stopped | None = None  # once the old launch waits for the verdict
    failure: Answer | None = None  # once the successor is being ended


@dataclass
class _Leaver(Generic[_L]):
    launch: _L
    deadline: float
    request: Request | None  # to be answered once it is gone
    change: Change


class Handovers(Generic[_L]):
    def __init__(
        self,
        post: Post,
        first: _L,
        start_successor: Callable[[Target], _L],
        source: HostSource | None,
        say: Callable[[str], None],
    ) -> None:
        self.current = first  # the launch that has the job
        self.standing: Standing | None = None  # its latest
        self.exit_status: int | None = None  # that it has passed on
        self.finishes = collections.Counter[int]()  # by launch, as its processes report them
        self._post, self._start_successor = post, start_successor
        self._source, self._say = source, say
        self._unsent = collections.deque[tuple[str, Any]]()
        self._last_words = collections.deque[tuple[str, Any]](maxlen=_LAST_WORDS_KEPT)
        self._request: Request | None = None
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

    def replace(self, launch: _L) -> None:
        """The job has been launched again, after its last launch had ended."""
        self.current, self.standing, self._followed = launch, None, launch.target.hosts
        self.exit_status = None
        self._give_back()

    def ask(self, request: Request) -> None:
        """Take a request, in place of any earlier one."""
        if request.inbox is None and self._request and request[1:4] == self._request[1:4]:
            return  # the function or a policy repeats itself
        self.call_off("a later resize has replaced this one")
        self._request = request

    def call_off(self, reason: str) -> None:
        """Drop any request, and any handover that is not decided yet."""
        answer = Answer(reason, is_fault=False)
        if self._attempt:
            self._fail(answer)
        if not (self._attempt and self._attempt.request is self._request):
            self._answer(self._request, answer)
        self._request = None

    def turn(self, seconds: float) -> None:
        """Wait that long for messages, and do what has become due."""
        try:
            self._flush()
            message = self._post.receive(SUPERVISOR, seconds, is_urgent=self._attempt is not None)
            while message is not None:
                self._hear(message)
                message = self._post.receive(SUPERVISOR, 0)
        except FolderError as error:  # which is no reason to end a job
            self._fail(Answer(str(error)))
            self._post.mend()
            time.sleep(seconds)
        if self._attempt:
            self._tend_attempt(self._attempt)
        if self._leaver:
            self._tend_leaver(self._leaver)
        if self.standing and self.standing.inbox and not self.current.has_ended():
            self._tell_of_wait(self.standing.inbox)
            if not self.is_busy and (target := self._find_target(self.standing)):
                self._begin(target, self.standing)

    def _send(self, inbox: str | None, message: Any) -> None:
        if inbox:
            self._unsent.append((inbox, message))
            if isinstance(message, (Answer, Verdict)):
                self._last_words.append((inbox, message))
            with contextlib.suppress(FolderError):  # the next turn tries again
                self._flush()

    def _flush(self) -> None:
        while self._unsent:
            self._post.send(*self._unsent[0])
            self._unsent.popleft()

    def _answer(self, request: Request | None, answer: Answer) -> None:
        self._send(request and request.inbox, answer)
        if request is self._request:
            self._request = None

    # ---- Messages ----

    def _hear(self, message: Any) -> None:
        attempt = self._attempt
        if isinstance(message, messages.Reminder):
            self._hear_reminder(message)
        elif isinstance(message, messages.Finished):
            self.finishes[message.number] += 1
        elif message.number == self.current.number:
            self._hear_from_job(message)
        elif attempt and not attempt.failure and message.number == attempt.successor.number:
            self._hear_from_successor(attempt, message)
        elif isinstance(message, Request) and message.inbox:  # sent just before a handover
            self._send(message.inbox, Answer(messages.OVERTAKEN))

    def _hear_reminder(self, reminder: messages.Reminder) -> None:
        attempt, leaver = self._attempt, self._leaver
        askers: list[Any] = [self._request, leaver and leaver.request]
        askers += [attempt.request, attempt.stopped] if attempt else []
        is_open = any(asker and asker.inbox == reminder.inbox for asker in askers)
        reply = dict(self._last_words).get(reminder.inbox, None if is_open else reminder.if_unknown)
        if reply is not None:
            self._send(reminder.inbox, reply)
        if reply == Verdict(messages.LOST) and attempt and attempt.is_ready:
            attempt.deadline = time.monotonic() + _RETRY_SECONDS

    def _hear_from_job(self, message: Any) -> None:
        attempt = self._attempt
        if isinstance(message, Standing):
            self.standing = message
            if message.inbox is None:
                self.call_off("the run has ended")
            elif attempt and not attempt.request and self._has_outgrown(attempt, message):
                self._fail(Answer("the job has grown again", is_fault=False))
        elif isinstance(message, messages.Exiting):
            self.exit_status = message.status
        elif isinstance(message, Request):
            self.ask(message)
        elif isinstance(message, messages.Withdrawal) and self._request:
            if message.is_from_outside or not (self._request.hosts and self._request.inbox):
                self.call_off("a later resize has replaced this one")
        elif isinstance(message, messages.Stopped) and not (attempt and attempt.is_ready):
            self._send(message.inbox, Verdict("the handover was called off"))
        elif isinstance(message, messages.Stopped) and attempt:
            attempt.stopped = message
            attempt.deadline = time.monotonic() + time_limits.spawn_seconds()
            if isinstance(message.parcel, str):
                self._fail(Answer(message.parcel))
            elif not attempt.failure:
                self._send(attempt.inbox, message.parcel)

    def _has_outgrown(self, attempt: _Attempt[_L], standing: Standing) -> bool:
        """Whether the job has taken up again the hosts that the handover was to give back."""
        room = sum(attempt.successor.target.hosts.values())
        return bool(self._source and not self._source.is_followed) and standing.size > room

    def _hear_from_successor(self, attempt: _Attempt[_L], message: Any) -> None:
        owner = self.standing and self.standing.inbox
        if isinstance(message, messages.Started):
            attempt.inbox = message.inbox
            self._send(owner, message)
        elif isinstance(message, messages.Ready):
            attempt.ready_at = time.monotonic()
        elif isinstance(message, messages.Failed):
            self._fail(Answer(f"the new launch cannot take the job: {message.reason}"))
        elif isinstance(message, messages.Holding):
            self._commit(attempt, message.change)

    # ---- A handover ----

    def _begin(self, target: Target, standing: Standing) -> None:
        try:
            successor = self._start_successor(target)
        except (Error, OSError, ValueError) as error:
            self._refuse(self._request, f"the new launch could not start: {error}")
            return
        deadline = time.monotonic() + time_limits.spawn_seconds()
        self._attempt = _Attempt(successor, self._request, standing.size, deadline)

    def _fail(self, answer: Answer) -> None:
        if self._attempt and not self._attempt.failure:
            self._attempt.failure = answer
            self._attempt.successor.end()
            self._send(self.standing and self.standing.inbox, messages.CalledOff())

    def _go_if_due(self, attempt: _Attempt[_L]) -> None:
        """A source that the job follows may have dropped a host while the successor started."""
        source = self._source if self._source and not attempt.request else None
        is_sure = attempt.ready_at and not (
            source and not source.has_looked_since(attempt.ready_at)
        )
        hosts = attempt.successor.target.hosts
        if source and source.is_followed and (gone := host_lists.not_among(hosts, source.hosts())):
            self._fail(Answer(f"{', '.join(gone)} is no longer listed", is_fault=False))
        elif is_sure and not attempt.is_ready:
            attempt.is_ready, attempt.deadline = True, time.monotonic() + _REMINDER_SECONDS
            request, owner = attempt.request, self.standing and self.standing.inbox
            self._send(request.inbox if request and request.is_awaited else owner, messages.Go())

    def _tend_attempt(self, attempt: _Attempt[_L]) -> None:
        successor = attempt.successor
        if not attempt.failure:
            self._go_if_due(attempt)
        if successor.has_ended():
            self._fail(Answer(f"the new launch {successor.describe_end()}"))
            self._conclude_failure(attempt)
        elif not attempt.stopped and self.current.has_ended():
            self.call_off("the job has ended")
        elif time.monotonic() < attempt.deadline or attempt.failure:
            return
        elif attempt.is_ready and not attempt.stopped:  # a step may take any time
            attempt.deadline = time.monotonic() + _REMINDER_SECONDS
            self._send(self.standing and self.standing.inbox, messages.Go())
        else:
            late = "take the data" if attempt.stopped else "reach its dpm.run"
            limit = f"{time_limits.spawn_seconds():g} s (DPM_SPAWN_TIMEOUT)"
            self._fail(Answer(f"the new launch did not {late} within {limit}"))

    def _conclude_failure(self, attempt: _Attempt[_L]) -> None:
        """Only now, with the successor gone, may the old launch go on."""
        assert attempt.failure and attempt.failure.refusal
        self._attempt = None
        self._send(attempt.stopped and attempt.stopped.inbox, Verdict(attempt.failure.refusal))
        if attempt.failure.is_fault:
            new = host_lists.not_among(attempt.successor.target.hosts, self.current.target.hosts)
            if self._source and not self._source.is_followed:
                self._source.retire(new)
            self._refuse(attempt.request, attempt.failure.refusal)
        else:
            self._answer(attempt.request, attempt.failure)
        self._give_back()

    def _refuse(self, request: Request | None, reason: str) -> None:
        goes_on = "" if self.current.has_ended() else ", so the job goes on as it is"
        self._say(f"no handover{goes_on}: {reason}")
        self._answer(request, Answer(reason))
        self._rest_until = time.monotonic() + self._rest_seconds
        self._rest_seconds = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)

    def _commit(self, attempt: _Attempt[_L], change: Change) -> None:
        assert attempt.stopped
        size, request = attempt.stopped.size, attempt.request
        was_resized = request is None and size != attempt.old_size
        self._send(attempt.inbox, Verdict(None, size * was_resized))
        self._send(attempt.stopped.inbox, Verdict(None))
        if request and attempt.successor.target.size < request.size:
            request = None  # it stands, until the rest of its hosts have come
        else:
            self._request = None
        deadline = time.monotonic() + time_limits.spawn_seconds()
        self._leaver, self._attempt = _Leaver(self.current, deadline, request, change), None
        self.current, self.standing = attempt.successor, None
        if attempt.request is None:
            self._followed = self.current.target.hosts
            if self.current.target.size < self._wish and not was_resized:  # a node had to be left
                self._request = Request(self.current.number, self._wish)
        self._rest_seconds = _FIRST_REST_SECONDS
        self._say(f"handed over to {self.current.target.where} at {describe(change)}")

    def _tend_leaver(self, leaver: _Leaver[_L]) -> None:
        if leaver.launch.has_ended():
            self._leaver = None
            self._give_back()
            here = socket.gethostname()
            answer = Answer(None, leaver.change, self.current.target.hosts or {here: 1}, here)
            self._send(leaver.request and leaver.request.inbox, answer)
        elif time.monotonic() > leaver.deadline:
            self._say("the old launch has not exited within DPM_SPAWN_TIMEOUT, and is ended")
            leaver.deadline = math.inf
            leaver.launch.end()

    # ---- Where to go ----

    def _give_back(self) -> None:
        if self._source:
            self._source.keep_only([name for it in self.launches() for name in it.target.hosts])

    def _tell_of_wait(self, owner: str) -> None:
        text = self._source.describe_wait() if self._source else None
        if self._attempt:
            target = self._attempt.successor.target
            text = f"starting {target.size} on {target.where}"
            if self._attempt.is_ready:
                text = f"ready on {target.where}, and waiting for the end of a step"
        asker = self._request and self._request.inbox
        if (text, owner, asker) != self._told:
            self._told = text, owner, asker
            self._send(owner, Waiting(text))
            self._send(asker if text else None, Waiting(text))

    def _heeded_request(self) -> Request | None:
        """After a failure, a request that nobody waits for must wait itself."""
        is_resting = time.monotonic() < self._rest_until
        return None if is_resting and self._request and not self._request.inbox else self._request

    def _find_target(self, standing: Standing) -> Target | None:
        request, source = self._heeded_request(), self._source
        if source and not source.is_followed:
            return self._fit_to_wish(source, standing)
        if request:
            hosts = request.hosts or (standing.hosts if self.current.target.hosts else {})
            return Target(request.size, hosts, request.layout)
        if source and source.hosts() != self._followed and time.monotonic() > self._rest_until:
            return self._follow(source.hosts(), standing)
        return None

    def _follow(self, hosts: host_lists.Hosts, standing: Standing) -> Target | None:
        size = min(sum(hosts.values()), standing.size_limit)
        if sizing.has_same_hosts(hosts, standing.hosts) and standing.can_spawn:
            self._followed = hosts
            self._send(standing.inbox, messages.Refit(size, hosts))
            return None
        return Target(size, hosts)

    def _fit_to_wish(self, source: HostSource, standing: Standing) -> Target | None:
        """Keep the job on the fewest hosts that have room for the size that it wants."""
        request, running = self._heeded_request(), self.current.target
        if request and request.hosts:
            if foreign := host_lists.not_among(request.hosts, source.hosts()):
                self._refuse(request, f"the job has no allocation on {', '.join(foreign)}")
                return None
            source.retire(host_lists.not_among(running.hosts, request.hosts))
            return Target(request.size, request.hosts, request.layout)
        if drained := host_lists.not_among(running.hosts, standing.hosts):
            source.retire(drained)
        is_resting = request is None and time.monotonic() < self._rest_until
        wish = request.size if request else standing.size
        if wish != self._wish:
            self._wish = wish
            source.want(wish)
            self._give_back()
        target = sizing.fewest_hosts(source.hosts(), wish)
        has_grown = request is not None and target.size > max(running.size, standing.size)
        is_elsewhere = not sizing.has_same_hosts(target.hosts, running.hosts)
        if not has_grown and (refusal := source.take_refusal()):  # it first takes what has come
            self._refuse(request, refusal)
            return None
        if request and not (has_grown or is_elsewhere) and standing.size == request.size:
            self._answer(request, Answer(None, None, running.hosts))
        return target if target.hosts and (has_grown or is_elsewhere) and not is_resting else None
