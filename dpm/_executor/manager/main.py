"""The manager's process. One thread runs the dispatcher and keeps the staff; the rest only listen.

It is a process of its own so that tasks keep flowing while the caller holds Python's global lock,
and so that the caller needs no descriptor for a worker.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from dpm import _core
from dpm._base import (
    connections,
    host_lists,
    networks,
    request_forms,
    size_limit,
    time_limits,
    usage,
)
from dpm._base.errors import Error, SpawnError, UsageError
from dpm._base.stderr import say
from dpm._executor import messages
from dpm._executor.manager.early_foreman import EarlyForeman
from dpm._executor.manager.foremen import describe_status
from dpm._executor.manager.sizer import Sizer
from dpm._executor.manager.staff import ACTIVE, LEAVING, STARTING, Staff
from dpm._supervisor import registry
from dpm._supervisor.host_source import HostSource

_TURN_SECONDS = 0.05
_HANGUPS = EOFError, OSError


class Manager:
    def __init__(self, sockets: list[int], control: Connection[Any, Any]) -> None:
        self._control, self._caller = control, os.getppid()
        self._settings: messages.Settings = control.recv()
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._dispatcher = _core.create_dispatcher(sockets[0], sockets[1], self._woken)
        self._tally = messages.Tally(0, 0)
        self._began = time.monotonic()
        self._name = self._settings.name
        self._source: HostSource | None = None
        self._start: Future[None] | None = None  # until the first workers are there
        self._told_most, self._told_wait = self._settings.most, ""
        self._is_urgent = False

    def tell(self, message: Any) -> None:
        with contextlib.suppress(OSError):
            self._control.send(message)

    def _post(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        """Have the main thread make a call."""
        outcome: Future[Any] = Future()

        def call() -> None:
            try:
                outcome.set_result(fn(*args))
            except (Error, ValueError) as error:
                outcome.set_exception(error)

        self._inbox.put(call)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b".")
        return outcome

    # In the main thread.

    def run(self, early: EarlyForeman | None) -> None:
        settings = self._settings
        with contextlib.ExitStack() as owned:
            self._server = connections.Server(self._serve, networks.chosen(settings.may_span_hosts))
            owned.callback(self._server.close)
            address = self._server.address
            if settings.sbatch_args is not None:
                from dpm._supervisor.slurm.nodes import SlurmNodes

                self._source = SlurmNodes(settings.sbatch_args)
                owned.callback(self._source.close)
            self._staff = Staff(settings, self._dispatcher, address, self.tell, early)
            self._sizer = Sizer(settings, self._staff, self._source)
            try:
                entry = registry.Registration(settings.name, address, settings.is_name_chosen)
                owned.callback(entry.close)
                owned.callback(self._leave_status, entry)
                self._name = entry.name
            except (UsageError, OSError) as error:
                say(f"the shell will not find this executor: {error}")
            self.tell(messages.Opened(self._name, address))
            threading.Thread(target=self._hear_caller, daemon=True).start()
            self._start = self._sizer.watch()
            self._loop()

    def _leave_status(self, entry: registry.Registration) -> None:
        entry.leave_status(self._describe(), "stopped" if self._is_urgent else "finished")

    def _loop(self) -> None:
        staff, sizer = self._staff, self._sizer
        while not (sizer.is_closing and not staff.foremen):
            if not staff.turn() or os.getppid() != self._caller:
                self._close(is_urgent=True)
            try:
                sizer.turn()
                self._report()
            except (Error, OSError) as error:
                self._break(str(error), SpawnError(str(error)))
            # Launches end without a sound, and a shutdown or a resize may be waiting for that.
            is_eager = any(not it.is_available for it in staff.foremen.values())
            is_eager |= sizer.is_closing or any(not it.task for it in staff.having(LEAVING))
            self._dispatcher.run(_TURN_SECONDS / 25 if is_eager else _TURN_SECONDS)
            with contextlib.suppress(BlockingIOError):
                os.read(self._woken, 4096)
            while not self._inbox.empty():
                self._inbox.get()()

    def _report(self) -> None:
        if self._sizer.most != self._told_most:
            self._told_most = self._sizer.most
            self.tell(messages.Limit(self._told_most))
        if not self._start or self._sizer.is_closing:
            return
        if self._start.done():
            self._start.result()
        # Tasks need not wait until Slurm has granted all.
        if self._start.done() or (self._source and self._sizer.size):
            self._start = None
            self.tell(messages.Started())
        elif self._source and (text := self._source.describe_wait()) and text != self._told_wait:
            self._told_wait = text
            say(text)

    def _close(self, is_urgent: bool) -> None:
        self._sizer.is_closing = True
        if is_urgent and not self._is_urgent:
            self._is_urgent = True
            for worker in list(self._staff.workers.values()):
                self._staff.kill(worker)
        for foreman in self._staff.foremen.values():
            if is_urgent or (foreman.is_users and not foreman.workers & self._staff.workers.keys()):
                foreman.dismiss()

    def _break(self, reason: str, error: Exception | None = None) -> None:
        if not self._is_urgent:
            self.tell(messages.Broken(reason, error))
        self._close(is_urgent=True)

    def _fail_initializer(self, problem: str) -> None:
        self._break(f"the initializer failed {problem}")

    def _give_up(self, number: int, stuck: messages.Stuck) -> None:
        if not stuck.task:
            self._fail_initializer(stuck.failure)
        elif worker := self._staff.workers.get(number):
            self._staff.turn()
            if worker.task == stuck.task:
                self._staff.kill(worker)
                self.tell(stuck)

    def _resize(self, request: connections.Request) -> tuple[int, Future[None]]:
        size, refit, hosts = request_forms.read_resize(request)
        if self._sizer.is_closing:
            raise Error("the resize came too late: the executor has been shut down")
        if refit == _core.FIT_HOSTS and (far := host_lists.far(hosts)):
            connections.require_reach(far)
            if not self._settings.may_span_hosts:
                raise Error(
                    f"this executor was made for one host, and cannot use {far[0]}. Name that in "
                    "hosts=, or set DPM_LISTEN=all, before you make it"
                )
        before, reached = self._sizer.size, self._sizer.resize(size, refit, hosts)
        self._report()
        return before, reached

    def _describe(self) -> dict[str, Any]:
        self._staff.turn()
        hosts, workers = self._sizer.hosts(), self._staff.having(STARTING, ACTIVE, LEAVING)
        members = [
            {"id": worker.number, "name": f"worker-{worker.number}", "rank": rank}
            | {"state": ("idle", "busy")[bool(worker.task)] if worker.state == ACTIVE else LEAVING}
            | {"host": host, "pid": pid, "cpu_percent": None, "memory_bytes": None}
            for worker in workers
            for rank, (host, pid) in enumerate(worker.processes)
        ]
        return {
            "name": self._name,
            "state": "running",
            "host": self._server.address.host,
            "pid": self._caller,
            "seconds": time.monotonic() - self._began,
            "cores": size_limit.count_cores() * max(len(hosts), 1),
            "hosts": hosts,
            "size": self._sizer.size,
            **dict.fromkeys(["loop", "step", "steps"]),
            "may_queue": self._source is not None,
            "waiting": self._source and self._source.describe_wait(),
            "members": members,
            "history": [],
            "ranks": self._settings.ranks,
            "queue": {
                "waiting": self._staff.waiting_count + self._tally.held,
                "running": sum(bool(worker.task) for worker in workers),
                "done": self._tally.done,
            },
        }

    # In other threads.

    def _hear_caller(self) -> None:
        with contextlib.suppress(*_HANGUPS):
            while True:
                match self._control.recv():
                    case messages.Tally() as tally:
                        self._tally = tally
                    case messages.Abandon(tasks):
                        self._post(self._staff.abandon, tasks)
                    case messages.Close(is_urgent):
                        self._post(self._close, is_urgent)
        self._post(self._close, True)

    def _hear_foreman(self, connection: Connection[Any, Any], number: int) -> None:
        if not (foreman := self._staff.foremen.get(number)):
            return
        self._post(foreman.attach, connection)
        with contextlib.suppress(*_HANGUPS):
            while True:
                worker, code = connection.recv()
                self._post(self._staff.bury, foreman, worker, describe_status(code))
        self._post(self._staff.note_hangup, foreman).result()
        self._post(connection.close).result()

    def _greet_worker(self, connection: Connection[Any, Any], number: int) -> None:
        if self._post(self._staff.note_contact, number).result():
            connection.send_bytes(self._settings.setup)
            ready = connection.recv()
            if ready.problem:
                self._post(self._fail_initializer, ready.problem).result()
            else:
                self._post(self._staff.admit, number, ready, connection).result()

    def _answer(self, request: connections.Request) -> dict[str, Any]:
        if request["ask"] == "status":
            facts: dict[str, Any] = self._post(self._describe).result()
            if request.get("with_usage"):
                usage.add_usage(facts["members"])
            return facts
        if request["ask"] == "stop":
            self._post(self._break, "the executor was ended by `dpm stop`").result()
            return {}
        before, reached = self._post(self._resize, request).result()
        reached.result()
        return {"sizes": [before, self._post(lambda: self._sizer.size).result()]}

    def _serve(self, connection: Connection[Any, Any], request: connections.Request) -> None:
        with connection:
            if request.get("ask") != "work":
                try:
                    connections.send_json(connection, {"answer": self._answer(request)})
                except (Error, ValueError) as error:
                    connections.send_json(connection, {"error": str(error)})
                return
            connections.expect_answers(connection, time_limits.grace_seconds())
            if request["role"] == "foreman":
                self._hear_foreman(connection, request["number"])
            elif request["role"] == "worker":
                self._greet_worker(connection, request["number"])
            elif request["role"] == "appending":
                self._post(
                    self._staff.note_appending, request["number"], connection.recv()
                ).result()
                connection.send(None)
            else:
                self._post(self._give_up, request["number"], connection.recv())


def manage(descriptors: list[int], early: EarlyForeman | None) -> None:
    *sockets, control = descriptors
    with contextlib.suppress(EOFError):  # the caller has died
        manager = Manager(sockets, Connection(control))
        try:
            manager.run(early)
        except (Error, ValueError) as error:
            manager.tell(messages.Broken(str(error), error))
