"""The manager: an executor's supervisor, whose event loop also runs the dispatcher.

It is a process of its own so that tasks keep flowing while the caller holds Python's global lock,
and so that the caller needs no descriptor for a worker.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from dpm import _core
from dpm._base import connections, host_lists, networks, size_limit, time_limits, usage
from dpm._base.errors import Error, UsageError, to_code
from dpm._base.stderr import say
from dpm._executor import messages
from dpm._executor.manager.early_foreman import EarlyForeman
from dpm._executor.manager.foremen import describe_status
from dpm._executor.manager.sizer import Sizer
from dpm._executor.manager.staff import ACTIVE, LEAVING, STARTING, Staff
from dpm._link import frames
from dpm._link.frames import Data, Done, Frame
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.link_end import ConnectedEnd, LinkEnd
from dpm._supervisor.supervisor import Hear, Resize, Supervisor

_TURN_SECONDS = 0.05


class Manager(Supervisor):
    def __init__(self, sockets: list[int], control: Connection[Any, Any], first: Frame) -> None:
        self._settings: messages.Settings = first.message
        super().__init__(networks.chosen(self._settings.may_span_hosts))
        self._control, self._caller, self._setup = control, os.getppid(), first.data
        self._callers_end = ConnectedEnd(0, control)
        self._dispatcher = _core.create_dispatcher(sockets[0], sockets[1], self.events.wakeup)
        self._tally = messages.Tally(0, 0)
        self._began = time.monotonic()
        self._source: HostSource | None = None
        self._start: Future[None] | None = None  # until the first workers are there
        self._told_most, self._told_wait = self._settings.most, ""
        self._is_urgent = False

    def tell(self, message: Any, data: Data = b"") -> None:
        """At once, since this process may be about to exit."""
        with contextlib.suppress(OSError):
            frames.send(self._control, message, data)

    def run(self, early: EarlyForeman | None) -> None:
        settings, address = self._settings, self.server.address
        with contextlib.ExitStack() as owned:
            owned.callback(self.close)
            if settings.sbatch_args is not None:
                from dpm._supervisor.slurm.nodes import SlurmNodes

                self._source = SlurmNodes(settings.sbatch_args)
                owned.callback(self._source.close)
            self._staff = Staff(settings, self._dispatcher, address, self.tell, early)
            self._sizer = Sizer(settings, self._staff, self._source)
            owned.callback(self._sizer.close)
            try:
                name = self.take_name(settings.name, settings.is_name_chosen)
                self._settings = settings._replace(name=name)
            except (UsageError, OSError) as error:
                say(f"the shell will not find this executor: {error}")
            owned.callback(self._leave_status)
            self.tell(messages.Opened(self._settings.name, address))
            threading.Thread(target=self.attend, args=[self._callers_end], daemon=True).start()
            self._start = self._sizer.watch()
            while not (self._sizer.is_closing and not self._staff.foremen):
                self._tend()

    def _leave_status(self) -> None:
        self.give_up_name("stopped" if self._is_urgent else "finished", self._describe)

    def _tend(self) -> None:
        staff, sizer = self._staff, self._sizer
        if not staff.turn() or os.getppid() != self._caller:
            self._shut_down(is_urgent=True)
        try:
            sizer.turn()
            self._report()
        except (Error, OSError) as error:
            self._break(str(error), _core.ERR_SPAWN)
        # Launches end without a sound, and a shutdown or a resize may be waiting for that.
        is_eager = any(not it.is_available for it in staff.foremen.values())
        is_eager |= sizer.is_closing or any(not it.task for it in staff.having(LEAVING))
        self._dispatcher.run(_TURN_SECONDS / 25 if is_eager else _TURN_SECONDS)
        self.turn(0)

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
            self.tell(messages.Staffed())
        elif self._source and (text := self._source.describe_wait()) and text != self._told_wait:
            self._told_wait = text
            say(text)

    def _shut_down(self, is_urgent: bool) -> None:
        self._sizer.is_closing = True
        if is_urgent and not self._is_urgent:
            self._is_urgent = True
            for worker in list(self._staff.workers.values()):
                self._staff.kill(worker)
        for foreman in self._staff.foremen.values():
            if is_urgent or (foreman.is_users and not foreman.workers & self._staff.workers.keys()):
                foreman.dismiss()

    def _break(self, reason: str, code: int = 0) -> None:
        if not self._is_urgent:
            self.tell(messages.Broken(reason, code))
        self._shut_down(is_urgent=True)

    # ---- Links ----

    def hear(self, end: LinkEnd, frame: Frame) -> None:
        staff, foreman = self._staff, self._staff.foremen.get(end.launch)
        match frame.message:
            case messages.Tally() as tally:
                self._tally = tally
            case messages.Abandon(tasks):
                staff.abandon(tasks)
            case messages.Close(is_urgent):
                self._shut_down(is_urgent)
            case messages.Present() if foreman:
                foreman.attach(end)
            case messages.Present():
                end.hang_up()
            case messages.Ended(number, status) if foreman:
                staff.bury(foreman, number, describe_status(status))
            case messages.Appending() as appending:
                staff.note_appending(appending)
                end.send(frame.id, Done())
            case messages.Unprepared(problem):
                self._break(f"the initializer failed {problem}")
            case messages.Stuck(number, task) if worker := staff.workers.get(number):
                staff.turn()
                if worker.task == task:
                    staff.kill(worker)
                    self.tell(frame.message, frame.data)

    def hear_of_end(self, end: LinkEnd) -> None:
        if end is self._callers_end:
            self._shut_down(is_urgent=True)
        elif (foreman := self._staff.foremen.get(end.launch)) and foreman.end is end:
            self._staff.note_hangup(foreman)

    def serve(self, connection: Connection[Any, Any], request: connections.Request) -> None:
        if request["ask"] in ("link", "work"):
            connections.expect_answers(connection, time_limits.grace_seconds())
        if request["ask"] != "work":
            super().serve(connection, request)
            return
        with connection:  # which the dispatcher takes over once the worker is ready
            if self.events.ask(self._staff.note_contact, request["worker"]):
                connection.send_bytes(self._setup)
                if isinstance((frame := frames.receive(connection)).message, messages.Prepared):
                    self.events.ask(self._staff.admit, request["worker"], frame.message, connection)
                else:
                    self.events.ask(self.hear, self._callers_end, frame)

    # ---- Requests from outside ----

    def stop(self, hear: Hear) -> None:
        self._break("the executor was ended by `dpm stop`")
        hear(Done())

    def resize(self, resize: Resize) -> None:
        sizer, before = self._sizer, self._sizer.size
        if sizer.is_closing:
            raise Error("the resize came too late: the executor has been shut down")
        if resize.refit == _core.FIT_HOSTS and (far := host_lists.far(resize.hosts)):
            connections.require_reach(far)
            if not self._settings.may_span_hosts:
                raise Error(
                    f"this executor was made for one host, and cannot use {far[0]}. Name that in "
                    "hosts=, or set DPM_LISTEN=all, before you make it"
                )
        sizer.resize(*resize[:3]).add_done_callback(
            lambda reached: resize.hear(
                reached.exception() or messages.Resized((before, sizer.size))
            )
        )
        self._report()

    def describe(self, with_usage: bool) -> dict[str, Any]:
        facts = self.events.ask(self._describe)
        if with_usage:
            usage.add_usage(facts["members"])
        return facts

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
            "name": self._settings.name,
            "state": "running",
            "host": self.server.address.host,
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


def manage(descriptors: list[int], early: EarlyForeman | None) -> None:
    *sockets, descriptor = descriptors
    control = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):  # the caller has died
        try:
            Manager(sockets, control, frames.receive(control)).run(early)
        except (Error, ValueError) as error:
            if not control.closed:
                frames.send(control, messages.Broken(str(error), to_code(error)[0]))
