"""Moving a job to another launch: the wish that stands, and the hosts that it should get.

How the job gets there is for a subclass: by a handover, or through its restart files.
"""

from __future__ import annotations

import abc
import time
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from dpm import _core
from dpm._base import host_lists
from dpm._base.errors import Error
from dpm._link.messages import Answer, Begin, ResizeRequest, Terms, View, Wish
from dpm._supervisor import sizing
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.sizing import Target
from dpm._supervisor.status import JobStatus
from dpm._supervisor.supervisor import Waiting

FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 5.0, 600.0  # before trying again unasked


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


class Request:
    def __init__(self, wish: Wish, hear: Callable[[Any], object] | None) -> None:
        self.wish = wish
        self.hear = hear  # of whoever waits: it gets Waiting, Go and the Answer


class Relocations(abc.ABC, Generic[_L]):
    _NOUN: str  # for such a move
    _SHRINKS_IN_PLACE = True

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
        self._request: Request | None = None
        self._followed = first.target.hosts  # of a source that the job follows
        self._wish = 0  # that the source has
        self._told: tuple[Any, ...] = ()  # what was last said of the wait, and to whom
        self._rest_seconds, self._rest_until = FIRST_REST_SECONDS, 0.0

    @abc.abstractmethod
    def launches(self) -> list[_L]:
        """Return those whose hosts are needed."""

    @abc.abstractmethod
    def call_off(self, reason: str) -> None:
        """Drop any wish, and any move that is not decided yet."""

    def _pass_to(self, launch: _L) -> None:
        self.current, self.generation = launch, self.generation + 1
        self._job.follow_new_launch()

    def replace(self, launch: _L) -> None:
        """The job has been launched again, after its last launch had ended."""
        self._pass_to(launch)
        self._followed = launch.target.hosts
        self._give_back()

    def _move_to(
        self, successor: _L, request: Request | None, was_resized: bool = False
    ) -> Request | None:
        """Return the request if that meets it. Otherwise it stands, until more hosts have come."""
        is_partial = request is not None and successor.target.size < request.wish.size
        if not is_partial:
            self._request = None
        self._pass_to(successor)
        if request is None:
            self._followed = successor.target.hosts
            if successor.target.size < self._wish and not was_resized:  # a node had to be left
                self._request = Request(Wish(self._wish), None)
        return None if is_partial else request

    def _try_to_start(self, target: Target) -> _L | None:
        try:
            return self._start_successor(target)
        except (Error, OSError, ValueError) as error:
            self._refuse(self._request, f"the new launch could not start: {error}")
            return None

    def ask(self, wish: Wish, hear: Callable[[Any], object] | None = None) -> None:
        """Take a wish, in place of any earlier one."""
        if hear is None and self._request and wish[:3] == self._request.wish[:3]:
            return  # the function or a policy repeats itself
        self.call_off("a later resize has replaced this one")
        self._request = Request(wish, hear)

    def _answer(self, request: Request | None, answer: Answer) -> None:
        if request and request.hear:
            request.hear(answer)
        if request is self._request:
            self._request = None

    def _refuse(self, request: Request | None, reason: str) -> None:
        goes_on = "" if self.current.has_ended() else ", so the job goes on as it is"
        self._say(f"no {self._NOUN}{goes_on}: {reason}")
        self._answer(request, Answer(reason))
        self._rest_until = time.monotonic() + self._rest_seconds
        self._rest_seconds = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)

    # ---- Where to go ----

    def _give_back(self) -> None:
        if self._source:
            self._source.keep_only([name for it in self.launches() for name in it.target.hosts])

    def _retire_new_hosts(self, failed: Target) -> None:
        if self._source and not self._source.is_followed:
            self._source.retire(host_lists.not_among(failed.hosts, self.current.target.hosts))

    def _describe_wait(self) -> str | None:
        return self._source.describe_wait() if self._source else None

    def _tell_of_wait(self) -> None:
        text = self._describe_wait()
        self._job.status.waiting, request = text, self._request
        if (text, request) != self._told and text and request and request.hear:
            request.hear(Waiting(text))
        self._told = text, request

    def _heeded_request(self) -> Request | None:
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
        must_shrink = wish < view.size and not self._SHRINKS_IN_PLACE
        is_new = has_grown or is_elsewhere or must_shrink
        if request and not is_new and view.size == request.wish.size:
            self._answer(request, Answer(None, None, running.hosts))
        return target if target.hosts and is_new and not is_resting else None
