"""Connects a job's status to the supervisor that can hand the job over."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from dpm import _core
from dpm._base import host_lists, size_limit
from dpm._base.errors import Error
from dpm._base.host_lists import Hosts
from dpm._base.request_forms import RELEASE_HOSTS
from dpm._control.status import HAND_OVER, JobStatus, PendingRequest, ResizeRequest, View
from dpm._handover import messages, post
from dpm._handover.messages import SUPERVISOR, Brief, Request, Standing, Terms

_LOOK_SECONDS = 0.2  # between two reports at most, and before the first
_RETRY_SECONDS = 2.0
_MOST_PER_CORE = 64  # a launch far beyond that could bring its hosts down


def _without(view: View, released: Hosts, size: int) -> tuple[int, Hosts]:
    """Return the size and the hosts that are left."""
    if unknown := view.lacks(released):
        raise Error(f"the job is not on {', '.join(unknown)}")
    hosts = view.open_hosts()
    hosts = {name: hosts[name] for name in host_lists.not_among(hosts, released)}
    members = [host for _, _, rank, host, _ in view.processes if rank >= 0]
    size = size or sum(bool(host_lists.not_among({host: 1}, released)) for host in members)
    if not (hosts and size):
        raise Error(
            "that would release every member. Give a size too, or with --hosts somewhere to go"
        )
    return size, hosts


class SupervisorLink:
    def __init__(
        self, through: post.Post, terms: Terms, status: JobStatus, brief: Callable[[], Brief]
    ) -> None:
        """``brief`` is called in this link's thread."""
        self._post, self._terms, self._status, self._brief = through, terms, status, brief
        self._inbox = post.new_inbox()
        self._reported: Standing | None = None
        self._reporting = threading.Lock()
        self._go: PendingRequest | None = None
        self._has_asked = False
        self._is_closed = False
        self.obstacle: str | None = None  # why this run cannot be handed over
        self.saves = False
        self.protection: Any = None
        status.divert, status.may_queue = self._divert, terms.may_queue

    def start(self) -> None:
        threading.Thread(target=self._listen, name="dpm supervisor link", daemon=True).start()

    def report(self) -> None:
        """Tell the supervisor of any change."""
        with self._reporting, contextlib.suppress(Error):
            view, inbox = self._status.view, None if self._is_closed else self._inbox
            terms, hosts = self._terms, view.open_hosts()
            limits = view.size_limit, terms.can_spawn
            now = Standing(
                terms.number, inbox, view.size, hosts, *limits, self.saves, self.protection
            )
            if now != self._reported and view.generation >= 0:
                self._post.send(SUPERVISOR, now)
                self._reported = now

    def close(self) -> None:
        self._is_closed = True
        if self._reported:
            self.report()

    def _listen(self) -> None:
        while not self._is_closed:
            try:
                message = self._post.receive(self._inbox, _LOOK_SECONDS)
                if not self._is_closed:
                    self._hear(message)
                    self.report()
            except Error:  # a request from the shell will say so
                time.sleep(_RETRY_SECONDS)

    def _hear(self, message: Any) -> None:
        status = self._status
        if isinstance(message, messages.Started) and self.obstacle:
            self._post.send(SUPERVISOR, messages.Failed(message.number, self.obstacle))
        elif isinstance(message, messages.Started):
            self._post.send(message.inbox, self._brief()._replace(outline=status.position.outline))
        elif isinstance(message, messages.Go) and (not self._go or self._go.outcome.done()):
            self._post.prepare()
            self._go = status.ask(ResizeRequest(0, HAND_OVER))
        elif isinstance(message, messages.CalledOff) and self._go:
            status.answer(self._go, None)
        elif isinstance(message, messages.Waiting):
            status.waiting = message.text
        elif isinstance(message, messages.Refit):
            hosts = host_lists.spell(message.hosts)
            status.ask(ResizeRequest(message.size, _core.FIT_HOSTS, hosts=hosts))

    def _needs_a_launch(self, size: int, refit: int, hosts: Hosts) -> bool:
        if refit == _core.FIT_HOSTS:
            return bool(self._status.view.lacks(hosts)) or not self._terms.can_spawn
        if refit == _core.DRAIN_HOSTS:
            return size > 0 and not self._terms.can_spawn
        return refit == RELEASE_HOSTS or size > (self._terms.room or math.inf)

    def _divert(self, size: int, refit: int, hosts: Hosts) -> tuple[Any, str] | None:
        view, terms = self._status.view, self._terms
        if not self._needs_a_launch(size, refit, hosts):
            if self._has_asked or self._status.waiting or terms.may_queue:
                self._has_asked = False
                with contextlib.suppress(Error):
                    self._post.send(SUPERVISOR, messages.Withdrawal(terms.number, True))
            return None
        if self.obstacle:
            raise Error(f"the job goes on as it is, because {self.obstacle}")
        if refit in (RELEASE_HOSTS, _core.DRAIN_HOSTS):
            size, hosts = _without(view, hosts, size)
        size = size or sum(hosts.values())
        if size > view.size_limit > 0:
            raise ValueError(f"the job's arrays allow {view.size_limit} members, not {size}")
        if hosts and size > (most := _MOST_PER_CORE * size_limit.count_cores() * len(hosts)):
            raise ValueError(f"a launch on those hosts starts at most {most} members, not {size}")
        inbox, self._has_asked = post.new_inbox(), True
        self._post.send(SUPERVISOR, Request(terms.number, size, hosts or None, inbox=inbox))
        return terms.post, inbox
