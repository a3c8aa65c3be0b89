"""What is known of a running job, and the resizes that people outside it wait for."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import host_lists, request_forms, size_limit
from dpm._base.connections import Request, send_json
from dpm._base.errors import Error, from_code
from dpm._data.history import Change, History, RawChange, Spell, extend

_SAMPLE_SECONDS = 0.2  # over which CPU use is measured
STOP, HAND_OVER = -1, -2  # in place of a refit


class Position(NamedTuple):
    """Where the job is in its loops."""

    loop: str | None = None
    step: int = 0
    steps: int | None = None
    spell: Spell | None = None  # of a loop that is running
    outline: dict[str, Any] = {}  # noqa: RUF012 (of the store, and never changed)


class View(NamedTuple):
    """What changes only with the job's processes, or from one loop to the next."""

    generation: int = -1
    size: int = 0
    processes: tuple[tuple[int, str, int, str, int], ...] = ()  # as job.processes()
    history: list[RawChange] = []  # noqa: RUF012 (an empty list is never extended)
    spells: list[Spell] = []  # noqa: RUF012
    hosts: tuple[tuple[str, int], ...] = ()  # as job.hosts()
    ticket: int = 0  # of the last request with hosts that was reached
    size_limit: int = 0  # that the arrays allow
    clock: float = 0.0  # the job's, as this was sent
    starts: tuple[int, int] = (0, 0)  # in a report, history and spells are tails from these

    def updated(self, report: View) -> View:
        """Return the report made whole. It takes over this view's lists, and extends them."""
        history = extend(self.history, (report.starts[0], report.history))
        spells = extend(self.spells, (report.starts[1], report.spells))
        return report._replace(history=history, spells=spells, starts=(0, 0))

    def open_hosts(self) -> host_lists.Hosts:
        return {name: slots for name, slots in self.hosts if slots}

    def lacks(self, hosts: host_lists.Hosts) -> list[str]:
        known = {name for name, _ in self.hosts} | {row[3] for row in self.processes}
        return host_lists.not_among(hosts, known)


class ResizeRequest(NamedTuple):
    """What somebody outside wants of the job. The fields are those of job.refit."""

    size: int  # 0: as follows from the hosts
    refit: int = _core.KEEP_HOSTS
    ticket: int = 0
    hosts: str = ""

    def is_reached(self, view: View) -> bool:
        return (
            self.size == view.size if self.refit == _core.KEEP_HOSTS else self.ticket == view.ticket
        )


class Refusal(NamedTuple):
    ticket: int
    code: int
    text: str


class Reentry(NamedTuple):
    """The same world goes on after a handover has failed, and has forgotten its requests."""


Report = Position | View | Refusal | Reentry


class Moved(Error):
    """The job has been handed over, so the request must go to its successor."""


class PendingRequest:
    def __init__(self, request: ResizeRequest, events: Any = None) -> None:
        self.request = request
        self.events = events  # a cluster's queue for the output during the resize
        self.outcome: Future[Change | None] = Future()  # None: the job had that size
        self.passed_on: object = None  # the generation and occasion when it was last taken


def add_usage(members: list[dict[str, Any]]) -> None:
    """Fill in the CPU use, in percent of a core, and the resident bytes of those on this host."""
    import psutil

    watched = []
    for member in [it for it in members if it["host"] == socket.gethostname()]:
        with contextlib.suppress(psutil.Error):
            watched.append((member, process := psutil.Process(member["pid"])))
            process.cpu_percent()
    time.sleep(_SAMPLE_SECONDS)
    for member, process in watched:
        with contextlib.suppress(psutil.Error):
            member.update(cpu_percent=process.cpu_percent(), memory_bytes=process.memory_info().rss)


class JobStatus:
    """Any thread may use it. Requests are granted one by one, in order."""

    def __init__(self, on_request: Callable[[], object] = lambda: None) -> None:
        self.name = ""
        self.view, self.position = View(), Position()
        # Takes a resize that needs another launch, and returns the post and inbox of its answer.
        self.divert: Callable[[int, int, host_lists.Hosts], tuple[Any, str] | None] | None = None
        self.waiting: str | None = None  # what the supervisor waits for
        self.may_queue = False  # whether it can get more hosts from Slurm
        self.stop_obstacle: str | None = None
        self.clock_ahead = 0.0  # the job's clock, less this process's
        self._on_request = on_request
        self._tickets = itertools.count(1)
        self.started = time.monotonic()
        self._pending: collections.deque[PendingRequest] = collections.deque()
        self._ended: str | None = None
        self._has_moved = False
        self._lock = threading.RLock()
        self._answering = threading.Condition(self._lock)
        self._unanswered = 0  # clients in the middle of a resize

    def hear(self, report: Report) -> None:
        if isinstance(report, Position):
            self.position = report
            return
        with self._lock:
            if isinstance(report, View):
                if report.generation < self.view.generation:  # a late one, from an earlier reporter
                    return
                self.clock_ahead = report.clock - time.monotonic()
                report = self.view = self.view.updated(report)
            pending = self.first_pending()
            if pending is None or pending.passed_on is None:
                return
            if isinstance(report, Reentry):
                pending.passed_on = None
                if pending.request.refit == HAND_OVER:
                    self.answer(pending, None)
            elif isinstance(report, Refusal) and report.ticket == pending.request.ticket:
                self.answer(pending, from_code(report.code, report.text))
            elif isinstance(report, View) and pending.request.is_reached(report):
                self.answer(pending, Change(*report.history[-1]) if report.history else None)

    def ask(self, request: ResizeRequest, events: Any = None) -> PendingRequest:
        pending = PendingRequest(request._replace(ticket=next(self._tickets)), events)
        with self._lock:
            self._pending.append(pending)
            if self._ended:
                self.end(self._ended, self._has_moved)
        self._on_request()
        return pending

    def follow_successor(self) -> None:
        """A cluster's status outlives a handover. The next reports come from the new launch."""
        with self._lock:
            self.view = self.view._replace(generation=-1)
            for pending in list(self._pending):
                pending.passed_on = None
                if pending.request.refit == HAND_OVER:
                    self.answer(pending, None)

    def first_pending(self) -> PendingRequest | None:
        with self._lock:
            return self._pending[0] if self._pending else None

    def take_request(self, occasion: object = None) -> tuple[int, ResizeRequest] | None:
        """Return the generation and the first request, once for each generation and occasion."""
        with self._lock:
            while (pending := self.first_pending()) and pending.request.is_reached(self.view):
                self.answer(pending, None)
            generation = self.view.generation
            if pending is None or generation < 0 or pending.passed_on == (generation, occasion):
                return None
            pending.passed_on = generation, occasion
            return generation, pending.request

    def answer(self, pending: PendingRequest, outcome: Change | BaseException | None) -> None:
        with self._lock:
            if pending not in self._pending:
                return
            self._pending.remove(pending)
        if isinstance(outcome, BaseException):
            pending.outcome.set_exception(outcome)
        else:
            pending.outcome.set_result(outcome)

    def end(self, reason: str, has_moved: bool = False) -> None:
        """Refuse all requests, now and later, and give the refusals time to leave the process."""
        with self._lock:
            is_news, self._ended = self._ended is None, reason
            self._has_moved = has_moved
            while pending := self.first_pending():
                size = f" to {pending.request.size}" if pending.request.size else ""
                late = None if pending.request.refit == STOP else f"the resize{size} came too late"
                error = Error(f"{late}: {reason}") if late else None
                self.answer(pending, Moved() if has_moved else error)
            if is_news:
                self._answering.wait_for(lambda: self._unanswered == 0, 1.0)

    def history(self) -> History:
        view, running = self.view, self.position.spell
        return History(view.history[:], [*view.spells, *([running] if running else [])])

    def describe(self, with_usage: bool = True) -> dict[str, Any]:
        """Describe the job as ``dpm status --json`` does."""
        view, position, here = self.view, self.position, socket.gethostname()
        members = []
        for id_, name, rank, host, pid in sorted(view.processes, key=lambda p: (p[2] < 0, p[2])):
            members.append(
                {"id": id_, "name": name, "rank": rank if rank >= 0 else None}
                | {"state": "active" if rank >= 0 else "parked", "host": host, "pid": pid}
                | {"cpu_percent": None, "memory_bytes": None}
            )
        if with_usage:
            add_usage(members)
        return {
            "name": self.name,
            "state": "running",
            "host": here,
            "pid": os.getpid(),
            "seconds": time.monotonic() - self.started,
            "cores": size_limit.count_cores() * max(len(view.hosts), 1),
            "hosts": dict(view.hosts),
            "size": view.size,
            "loop": position.loop,
            "step": position.step if position.loop is not None else None,
            "steps": position.steps,
            "may_queue": self.may_queue,
            "waiting": self.waiting,
            "members": members,
            "history": [Change(*change)._asdict() for change in view.history[:]],
        }

    def _resize(self, message: Request) -> dict[str, Any]:
        size, refit, hosts = request_forms.read_resize(message)
        if self.divert and not self._ended and (answer_at := self.divert(size, refit, hosts)):
            return {"answer_at": answer_at}
        lacking = self.view.lacks(hosts) if refit == _core.FIT_HOSTS else []
        if not self._ended and (lacking or refit == request_forms.RELEASE_HOSTS):
            raise Error(
                f"this launch cannot {'use' if lacking else 'release'} "
                f"{', '.join(lacking or hosts)}, so the job goes on as it is. That takes a "
                "handover, for which `dpm run` must have launched it on all of MPI.COMM_WORLD"
            )
        request = ResizeRequest(size, refit, hosts=host_lists.spell(hosts))
        return {"change": self.ask(request).outcome.result()}

    def _stop(self) -> dict[str, Any]:
        if self.stop_obstacle:
            raise Error(f"the job goes on as it is, because {self.stop_obstacle}")
        self.ask(ResizeRequest(0, STOP)).outcome.result()
        return {}

    def serve(self, connection: Connection[Any, Any], request: Request) -> None:
        """Answer one of the shell's requests."""
        with connection:
            if request.get("ask") == "status":
                send_json(connection, {"answer": self.describe(request.get("with_usage", False))})
                return
            with self._lock:
                self._unanswered += 1
            try:
                is_stop = request.get("ask") == "stop"
                send_json(
                    connection, {"answer": self._stop() if is_stop else self._resize(request)}
                )
            except Moved:
                send_json(connection, {"moved": True})
            except Exception as error:
                send_json(connection, {"error": str(error)})
            finally:
                with self._lock:
                    self._unanswered -= 1
                    self._answering.notify_all()
