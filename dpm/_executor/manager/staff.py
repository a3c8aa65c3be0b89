"""The workers, from their start to their end, and what their deaths mean for their tasks."""

from __future__ import annotations

import collections
import itertools
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from dpm import _core
from dpm._base import connections, host_lists, time_limits
from dpm._base.host_lists import Hosts
from dpm._base.stderr import say
from dpm._executor.manager.early_foreman import EarlyForeman
from dpm._executor.manager.foremen import Foreman, describe_status
from dpm._executor.messages import Appending, Lost, Prepared, Settings, Start
from dpm._supervisor import launcher

STARTING, ACTIVE, LEAVING, ENDING = "starting", "active", "leaving", "ending"


@dataclass
class Worker:
    number: int
    foreman: Foreman
    deadline: float  # to connect, or to be gone
    state: str = STARTING
    processes: list[tuple[str, int]] = field(default_factory=list)
    task: int = 0
    idle_seconds: float = 0.0
    appending: Appending | None = None

    @property
    def layout(self) -> Hosts:
        return self.foreman.layout

    @property
    def where(self) -> str:
        return ", ".join(self.layout)


class Staff:
    def __init__(
        self,
        settings: Settings,
        dispatcher: _core.Dispatcher,
        address: connections.Address,
        tell_caller: Callable[[Any], None],
        early: EarlyForeman | None,
    ) -> None:
        self._early = early
        self.workers: dict[int, Worker] = {}
        self.foremen = {
            number: Foreman(number, layout, forks=False)
            for number, layout in enumerate(settings.launched, 1)
        }
        self.waiting_count = 0
        # The starts that have failed on each host since one succeeded there, and why.
        self.failures: dict[str, list[str]] = collections.defaultdict(list)
        self._forks, self._most_tasks = settings.ranks == 1, settings.most_tasks
        self._dispatcher, self._address, self._tell_caller = dispatcher, address, tell_caller
        self._worker_numbers = itertools.count(1)
        self._foreman_numbers = itertools.count(len(self.foremen) + 1)
        self._abandoned: set[int] = set()

    def having(self, *states: str) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state in states]

    def start_under(self, foreman: Foreman) -> None:
        number = next(self._worker_numbers)
        deadline = time.monotonic() + time_limits.spawn_seconds()
        self.workers[number] = Worker(number, foreman, deadline)
        foreman.workers.add(number)
        foreman.send(Start(number))

    def start(self, layout: Hosts, route: launcher.Route) -> None:
        fitting = (it for it in self.foremen.values() if it.is_available and it.layout == layout)
        foreman = next(fitting, None) if self._forks else None
        if foreman is None:
            foreman = Foreman(next(self._foreman_numbers), layout, self._forks)
            if self._early and not host_lists.far(layout):
                foreman.adopt(self._early, self._address)
                self._early = None
            else:
                foreman.launch(self._address, route)
            self.foremen[foreman.number] = foreman
        self.start_under(foreman)

    def let_go(self, worker: Worker) -> None:
        if worker.state == STARTING:
            self.kill(worker)
        elif worker.state == ACTIVE:
            worker.state = LEAVING
            self._dispatcher.pause(worker.number, True)

    def keep(self, worker: Worker) -> None:
        worker.state = ACTIVE
        self._dispatcher.pause(worker.number, False)

    def _release(self, worker: Worker, may_retry: bool, seconds: float) -> None:
        worker.state, worker.task = ENDING, 0
        worker.deadline = time.monotonic() + seconds
        self._dispatcher.remove(worker.number, may_retry)

    def kill(self, worker: Worker) -> None:
        """End it now. Any task that it has is given up."""
        self._release(worker, False, math.inf)
        worker.foreman.kill(worker.number)
        if worker.foreman.is_users or not worker.processes:
            del self.workers[worker.number]  # its foreman stays busy until it reports the end
            if not worker.foreman.is_users and not worker.foreman.is_available:
                worker.foreman.workers.discard(worker.number)

    def abandon(self, tasks: list[int]) -> None:
        self._abandoned.update(tasks)

    # What foremen and workers report.

    def note_contact(self, number: int) -> bool:
        """An initializer may take as long as it likes."""
        worker = self.workers.get(number)
        if worker and worker.state == STARTING:
            worker.deadline = math.inf
        return worker is not None

    def admit(self, number: int, prepared: Prepared, connection: Connection[Any, Any]) -> None:
        worker = self.workers.get(number)
        if worker and worker.state == STARTING:
            worker.state, worker.processes = ACTIVE, prepared.processes
            self._dispatcher.add(number, os.dup(connection.fileno()), self._most_tasks)
            for host in worker.layout:
                self.failures.pop(host, None)

    def bury(self, foreman: Foreman, number: int, fate: str) -> None:
        foreman.workers.discard(number)
        if not (worker := self.workers.pop(number, None)):
            return
        if worker.state == STARTING:
            for host in worker.layout:
                self.failures[host].append(f"a new worker on {worker.where} {fate}")
        running = {it[0]: it[1] for it in self._dispatcher.describe()[2]}.get(number)
        own = worker.appending.note if worker.appending and worker.appending.task == running else ""
        task, is_repeated, note = self._dispatcher.remove(number, not own)
        death = f"worker {number} on {worker.where} {fate}"
        if is_repeated:
            say(f"{death}, so its task runs again")
        elif task:
            self._abandoned.discard(task)
            index, _, path = (own or note.decode(errors="replace")).partition(" ")
            reason = f"{death} in this task, which has no retry left"
            if path:
                reason = (
                    f"{death} in this task, which had begun to append to {path}. Running it again "
                    "could double that output: pass retries= to the executor if that does no harm"
                )
            self._tell_caller(Lost(task, reason, int(index) if path else None))

    def note_appending(self, appending: Appending) -> None:
        if worker := self.workers.get(appending.worker):
            worker.appending = appending

    def note_hangup(self, foreman: Foreman) -> None:
        foreman.has_hung_up = True
        # A group's launcher is about to say why, but a host may have gone silent.
        if foreman.is_available:
            foreman.dismiss(0 if foreman.forks else None)
        for number in list(foreman.workers) if foreman.forks else ():
            self.bury(foreman, number, "was lost with its host or with its foreman there")

    def turn(self) -> bool:
        """Catch up with the dispatcher and the launches. Return whether the caller is there."""
        has_caller, self.waiting_count, rows = self._dispatcher.describe()
        now, grace = time.monotonic(), time_limits.grace_seconds()
        for number, task, idle_seconds, has_gone in rows:
            worker = self.workers[number]
            worker.task, worker.idle_seconds = task, idle_seconds
            if task in self._abandoned:
                self._abandoned.discard(task)
                self.kill(worker)
            elif has_gone and worker.state != ENDING:  # it is buried when its status is known
                worker.state, worker.deadline = ENDING, now + grace if task else math.inf
            elif worker.state == LEAVING and not task:
                self._release(worker, True, math.inf)  # its threads may still be at work
        for worker in [it for it in self.workers.values() if now > it.deadline]:
            worker.foreman.kill(worker.number)
            limit = "did not start in time (DPM_SPAWN_TIMEOUT sets the limit)"
            fate = limit if worker.state == STARTING else "stopped answering"
            self.bury(worker.foreman, worker.number, fate)
        for foreman in list(self.foremen.values()):
            if (status := foreman.poll()) is not None:
                for number in list(foreman.workers):
                    self.bury(foreman, number, describe_status(status))
                self.foremen.pop(foreman.number).close()
        return has_caller
