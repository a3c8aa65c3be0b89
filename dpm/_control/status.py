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
from typing import TYPE_CHECKING, Any, NamedTuple

from dpm._base import host_lists, request_forms, size_limit
from dpm._base.connections import Request, send_json
from dpm._base.errors import Error, from_code
from dpm._data.history import Change, History, RawChange, Spell, extend

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_SAMPLE_SECONDS = 0.2  # over which CPU use is measured
_MOST_PER_CORE = 64  # a launch that fails for its size would end the job
SAVE_AND_RELAUNCH = -1  # in place of a refit


class Position(NamedTuple):
    loop: str | None = None
    step: int = 0
    steps: int | None = None
    spell: Spell | None = None  # of a loop that is running


class View(NamedTuple):
    generation: int = -1
    size: int = 0
    processes: tuple[tuple[int, str, int, str, int], ...] = ()  # as job.processes()
    history: list[RawChange] = []  # noqa: RUF012 (an empty list is never extended)
    spells: list[Spell] = []  # noqa: RUF012
    hosts: tuple[tuple[str, int], ...] = ()  # as job.hosts()
    ticket: int = 0  # of the last target with hosts that was reached
    size_limit: int = 0  # that the arrays allow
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


class Target(NamedTuple):
    """What somebody outside wants of the job. The fields are those of job.refit."""

    size: int  # 0: as follows from the hosts
    refit: int = host_lists.KEEP
    ticket: int = 0
    hosts: str = ""

    def is_reached(self, view: View) -> bool:
        return (
            self.size == view.size if self.refit == host_lists.KEEP else self.ticket == view.ticket
        )


class Refusal(NamedTuple):
    ticket: int
    code: int
    text: str


Report = Position | View | Refusal


class Wish:
    def __init__(self, target: Target, listener: Any = None) -> None:
        self.target = target
        self.listener = listener  # the asker's own
        self.outcome: Future[Change | None] = Future()  # None: the job had that size
        self.passed_on: object = None  # the occasion on which it last was


def _usage(pids: list[int]) -> dict[int, tuple[float, int]]:
    """Each living process's CPU use in percent of a core, and its resident bytes."""
    import psutil

    watched, usage = [], {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            watched.append(psutil.Process(pid))
            watched[-1].cpu_percent()
    time.sleep(_SAMPLE_SECONDS)
    for process in watched:
        with contextlib.suppress(psutil.Error):
            usage[process.pid] = process.cpu_percent(), process.memory_info().rss
    return usage


class Board:
    """Any thread may use it. Wishes are granted one by one, in order."""

    def __init__(self, on_wish: Callable[[], object] = lambda: None) -> None:
        self.name = ""
        self.view, self.position = View(), Position()
        # Arranges a relaunch with that size and those hosts. Returns a file that lasts as long.
        self.relaunch: Callable[[int, host_lists.Hosts], str] | None = None
        self._on_wish = on_wish
        self._tickets = itertools.count(1)
        self._started = time.monotonic()
        self._wishes: collections.deque[Wish] = collections.deque()
        self._ended: str | None = None
        self._lock = threading.RLock()
        self._answering = threading.Condition(self._lock)
        self._unanswered = 0  # clients in the middle of a resize

    def hear(self, report: Report) -> None:
        if isinstance(report, Position):
            self.position = report
            return
        with self._lock:
            if isinstance(report, View):
                if report.generation < self.view.generation:  # from the liaison before
                    return
                report = self.view = self.view.updated(report)
            wish = self.first_wish()
            if wish is None or wish.passed_on is None:
                return
            if isinstance(report, Refusal) and report.ticket == wish.target.ticket:
                self.answer(wish, from_code(report.code, report.text))
            elif isinstance(report, View) and wish.target.is_reached(report):
                self.answer(wish, Change(*report.history[-1]) if report.history else None)

    def ask(self, target: Target, listener: Any = None) -> Wish:
        wish = Wish(target._replace(ticket=next(self._tickets)), listener)
        with self._lock:
            self._wishes.append(wish)
            if self._ended:
                self.end(self._ended)
        self._on_wish()
        return wish

    def first_wish(self) -> Wish | None:
        with self._lock:
            return self._wishes[0] if self._wishes else None

    def take_wish(self, occasion: object = None) -> tuple[int, Target] | None:
        """Return a generation and the target in it, once for each generation and occasion."""
        with self._lock:
            while (wish := self.first_wish()) and wish.target.is_reached(self.view):
                self.answer(wish, None)
            generation = self.view.generation
            if wish is None or generation < 0 or wish.passed_on == (generation, occasion):
                return None
            wish.passed_on = generation, occasion
            return generation, wish.target

    def answer(self, wish: Wish, outcome: Change | BaseException | None) -> None:
        with self._lock:
            if wish not in self._wishes:
                return
            self._wishes.remove(wish)
        if isinstance(outcome, BaseException):
            wish.outcome.set_exception(outcome)
        else:
            wish.outcome.set_result(outcome)

    def end(self, reason: str) -> None:
        """Refuse all wishes, now and later, and give the refusals time to leave the process."""
        with self._lock:
            is_news, self._ended = self._ended is None, reason
            while wish := self.first_wish():
                size = f" to {wish.target.size}" if wish.target.size else ""
                self.answer(wish, Error(f"the resize{size} came too late: {reason}"))
            if is_news:
                self._answering.wait_for(lambda: self._unanswered == 0, 1.0)

    def history(self) -> History:
        view, running = self.view, self.position.spell
        return History(view.history[:], [*view.spells, *([running] if running else [])])

    def check_size(self, size: int, hosts: host_lists.Hosts) -> None:
        size_limit.check_size(size, hosts or dict(self.view.hosts), len(self.view.processes))

    def status(self, with_usage: bool = True) -> dict[str, Any]:
        """Describe the job as ``dpm status --json`` does."""
        view, position, here = self.view, self.position, socket.gethostname()
        pids = [pid for _, _, _, host, pid in view.processes if host == here]
        usage = _usage(pids) if with_usage else {}
        members = []
        for id_, name, rank, host, pid in sorted(view.processes, key=lambda p: (p[2] < 0, p[2])):
            cpu, memory = usage.get(pid, (None, None)) if host == here else (None, None)
            members.append(
                {"id": id_, "name": name, "rank": rank if rank >= 0 else None}
                | {"state": "active" if rank >= 0 else "parked", "host": host, "pid": pid}
                | {"cpu_percent": cpu, "memory_bytes": memory}
            )
        return {
            "name": self.name,
            "host": here,
            "pid": os.getpid(),
            "seconds": time.monotonic() - self._started,
            "cores": size_limit.count_cores() * max(len(view.hosts), 1),
            "hosts": dict(view.hosts),
            "size": view.size,
            "loop": position.loop,
            "step": position.step if position.loop is not None else None,
            "steps": position.steps,
            "members": members,
            "history": [Change(*change)._asdict() for change in view.history[:]],
        }

    def _resize(self, request: Request) -> dict[str, Any]:
        size, refit, hosts = request_forms.read_resize(request)
        target = Target(size, refit, hosts=host_lists.spell(hosts))
        if target.refit == host_lists.FIT and (lacking := self.view.lacks(hosts)):
            if self.relaunch is None:
                raise Error(
                    f"this launch cannot use {', '.join(lacking)}, so the job goes on as it is. "
                    "Only a job under `dpm run` with checkpoint= can add a host, by a relaunch"
                )
            size = size or sum(hosts.values())
            if size > self.view.size_limit > 0:
                raise Error(f"the job's arrays allow {self.view.size_limit} members, not {size}")
            if size > (most := _MOST_PER_CORE * size_limit.count_cores() * len(hosts)):
                raise Error(f"a relaunch on those hosts starts at most {most} members, not {size}")
            lasting = self.relaunch(size, hosts)
            self.ask(Target(size, SAVE_AND_RELAUNCH))
            return {"relaunching": lasting}
        return {"change": self.ask(target).outcome.result()}

    def serve(self, connection: Connection[Any, Any], request: Request) -> None:
        """Answer one of the shell's requests."""
        with connection:
            if request.get("ask") == "status":
                send_json(connection, {"answer": self.status(request.get("with_usage", False))})
                return
            with self._lock:
                self._unanswered += 1
            try:
                send_json(connection, {"answer": self._resize(request)})
            except Exception as error:
                send_json(connection, {"error": str(error)})
            finally:
                with self._lock:
                    self._unanswered -= 1
                    self._answering.notify_all()
