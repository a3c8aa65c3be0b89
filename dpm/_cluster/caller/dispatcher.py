"""The thread that runs a cluster: one command at a time, stops, and restarts.

Other threads only post to it, so a KeyboardInterrupt can never cut a message in two.
"""

from __future__ import annotations

import collections
import itertools
import math
import os
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from dpm import _core
from dpm._base import host_lists, time_limits
from dpm._base.errors import Error, MemberLost, SpawnError, UsageError
from dpm._cluster import messages
from dpm._cluster.caller.launches import Launches
from dpm._cluster.caller.output import Event, Remark, Text
from dpm._cluster.caller.processes import LaunchSettings, Peer, Processes
from dpm._cluster.caller.task import Task
from dpm._cluster.messages import Call, Cell, Close, Get, Put, Resize, Shown, Stop, Work
from dpm._cluster.prelude import Prelude
from dpm._cluster.wire import Packed
from dpm._data.history import Change
from dpm._link.frames import Done, Frame
from dpm._link.messages import Answer, Position, Report, View
from dpm._supervisor import supervisor
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.sizing import Target
from dpm._supervisor.supervisor import Waiting

_NUDGE_SECONDS = 0.5  # that members get to reach a step, before they are stopped where they are
_EXPLAIN_SECONDS = 2.0
_LAUNCHER_SECONDS = 3.0  # for the launcher to say why a process died
_CLOSE_SECONDS = 5.0
_IDLE_EVENTS = 1000  # output between commands, kept for the next
_LOSS = (
    "The members were restarted, and run the set-up code again. Their other variables and the "
    "values of declared data were lost."
)


class Dispatcher:
    def __init__(self, settings: LaunchSettings, first: Target, source: HostSource | None) -> None:
        self._grace_seconds = time_limits.grace_seconds()
        self._start_seconds = time_limits.spawn_seconds()
        self._pid = os.getpid()
        self._numbers = itertools.count(1)
        self._queue: collections.deque[Task] = collections.deque()
        self._idle_events: collections.deque[Event] = collections.deque(maxlen=_IDLE_EVENTS)
        self._members: list[Peer] = []
        self._unreported: BaseException | None = None  # a loss that nobody was waiting to hear of
        self._prelude = Prelude()
        self._latest_update = b""
        self._completions: tuple[int, Future[list[str]]] | None = None  # the last asked for
        self._closing_at = math.inf
        self._generation = 0  # as the running command began
        self._moves: list[Task] = []  # each resize that waits for a handover
        self._waiting: str | None = None  # as the user was last told
        self.closed: str | None = None  # the reason, once it is

        self._launches = Launches(settings, first, source, self._hear, self._remark, self.close)
        self.status, self._post = self._launches.status, self._launches.events.post
        self.start = self._expect_start(first.size)
        self._thread = threading.Thread(target=self._run, name="dpm cluster", daemon=True)
        self._thread.start()

    # ---- For any thread ----

    def resize(self, size: int, refit: int, hosts: host_lists.Hosts, task: Task) -> None:
        def hear(news: Waiting | Answer | BaseException) -> None:
            if isinstance(news, Waiting):
                self._moves += [task] * (task not in self._moves)
                return
            self._moves = [it for it in self._moves if it is not task]
            if isinstance(news, Answer) and news.refusal:
                news = SpawnError(f"no handover: {news.refusal}")
            if not task.is_over:
                task.finish(None if isinstance(news, Answer) else news)

        resize = supervisor.Resize(size, refit, hosts, hear, task.events)
        if not self._post(self._launches.resize, resize):
            task.finish(UsageError(self.closed))

    def make_task(self, work: Work) -> Task:
        if os.getpid() != self._pid:
            raise UsageError("a cluster can be used only by the process that made it")
        if self.closed:
            raise UsageError(self.closed)
        return Task(next(self._numbers), work)

    def submit(self, task: Task) -> None:
        if not self._post(self._accept, task):
            task.finish(UsageError(self.closed))

    def interrupt(self, task: Task | None = None) -> None:
        """Stop that task, or else whichever is running."""
        self._post(lambda: self._interrupt(task or self._current))

    def cancel(self, task: Task) -> None:
        """Stop it, but never with the restart that a second interrupt brings."""
        self._post(lambda: None if task.interrupts else self._interrupt(task))

    def restart(self, task: Task) -> None:
        """The task is over once the new members have run the set-up code."""

        def act() -> None:
            if self.closed:
                task.finish(UsageError(self.closed))
                return
            self._restart(lambda: CancelledError("the cluster was restarted"), restoring=task)
            self._unreported = None

        if not self._post(act):
            task.finish(UsageError(self.closed))

    def list_names(self, path: list[str]) -> Future[list[str]]:
        """Ask rank 0, whatever it is doing. The answer may never come."""
        answer, ticket = Future[list[str]](), next(self._numbers)

        def ask() -> None:
            self._completions = ticket, answer
            for peer in self._processes.peers():
                if peer.rank == 0:
                    self._signal(messages.Complete(ticket, path), [peer])

        self._post(ask)
        return answer

    def interrupt_resize(self, resize: Task) -> bool:
        """Stop the resize if it is a command of its own, and return whether it is."""
        task = self._current
        if not (task and task.pending and task.pending.events is resize.events):
            return False
        self.interrupt(task)
        return True

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._post(self._begin_closing)
            if threading.current_thread() is not self._thread:
                self._thread.join()

    # ---- The dispatcher's thread ----

    @property
    def _processes(self) -> Processes:
        return self._launches.handovers.current

    def _expect_start(self, size: int) -> Task:
        self.status.view, self.status.position = View(size=size), Position()
        self._members, self._start_deadline = [], time.monotonic() + self._start_seconds
        self._update = b""  # the last that these members were sent
        start = Task(0, None)
        self._current: Task | None = start
        return start

    def _run(self) -> None:
        reason = "the cluster is closed"
        try:
            while self._turn():
                pass
        except BaseException as error:
            reason = f"the cluster is closed: {error}"
            if self._current and not self._current.is_over:
                self._current.finish(error)
        finally:
            self.closed = reason
            for task in self._moves:
                task.finish(CancelledError(reason))
            self._launches.end_all(0, reason)
            self._launches.end_run("finished", reason)
            self._launches.events.close()
            for task in filter(None, (self._current, *self._queue)):
                if not task.is_over:
                    task.finish(CancelledError(reason))
            self._launches.close(reason)

    def _turn(self) -> bool:
        task, processes = self._current, self._processes
        is_starting = task is not None and task.number == 0
        wake_at = min(
            self._closing_at,
            task.nudge_at if task else math.inf,
            self._start_deadline if is_starting else math.inf,
        )
        seconds = min(max(wake_at - time.monotonic(), 0), self._launches.seconds_to_next_turn())
        self._launches.events.listen(None if seconds == math.inf else seconds)
        if task and task.done and len(task.done) == next(iter(task.done.values())).size:
            self._complete(task)
        elif is_starting and time.monotonic() > self._start_deadline:
            raise SpawnError(
                f"the members did not start within {self._start_seconds:g} s; DPM_SPAWN_TIMEOUT "
                f"sets this limit\n{processes.take_log()}".rstrip()
            )
        elif task and time.monotonic() >= task.nudge_at:
            self._nudge(task)
        self._launches.events.run_posted()
        self._tend_handovers()
        is_broken = processes is self._processes and processes.is_broken
        is_broken &= not self._launches.handovers.is_deciding
        if self._closing_at < math.inf:
            if self._current is None:
                self._broadcast("messages", Task(0, Close()).start())
                self._processes.stop(_CLOSE_SECONDS)
            return not (self._current is None or is_broken or time.monotonic() > self._closing_at)
        if is_broken:
            self._handle_death()
        self._dispatch()
        return True

    def _tend_handovers(self) -> None:
        self._launches.tend()
        if self.status.waiting != self._waiting:
            self._waiting = self.status.waiting
            if self._waiting and self.status.may_queue and (self._current or self._moves):
                self._remark(self._waiting)

    def _remark(self, text: str) -> None:
        """Tell of hosts and launches in the cell that waits for them, if one does."""
        asker = next((it for it in reversed(self._moves) if it.has_follower), None)
        (asker.events.put if asker else self._show)(Remark(text))

    def _show(self, event: Event) -> None:
        task = self._current
        if task is None or (task.pending and not task.pending.events):
            task = next(reversed(self._moves), task)
        (task.events.put if task else self._idle_events.append)(event)

    def _broadcast(self, role: str, pickled: Packed) -> None:
        for peer in self._members:
            peer.send(role, pickled)

    def _signal(self, message: Any, peers: list[Peer] | None = None) -> None:
        pickled = pickle.dumps(message)
        for peer in peers or self._processes.peers():
            peer.link.send(_core.SIGNALS, Done(), pickled)

    def _accept(self, task: Task) -> None:
        if self._unreported:
            task.finish(self._unreported)
            self._unreported = None
            return
        if self._current and isinstance(self._current.work, Call):
            until = " to end; cluster.interrupt() stops it"
            if isinstance(task.work, Get):
                until = ", whose data can be read between steps by the name that it declares"
            task.events.put(Remark(f"waiting for the submitted job{until}", is_urgent=False))
        task.was_next = not self._queue and not (self._current and self._current.number)
        self._queue.append(task)

    def _dispatch(self) -> None:
        while self._current is None:
            pending = self.status.first_pending()
            if pending and not (self._queue and self._queue[0].was_next):
                task = Task(next(self._numbers), Resize(pending.request))
                task.pending, pending.passed_on = pending, None
                task.events = pending.events or task.events
                if pending.events and self._unreported:
                    self.status.answer(pending, self._unreported)
                    self._unreported = None
                    continue
            elif self._queue:
                task = self._queue.popleft()
            else:
                return
            self._begin(task)
        # A cell was not written to be entered again, so a resize waits for its end.
        if isinstance(self._current.work, Call):
            self._reach_into(self._current)

    def _begin(self, task: Task) -> None:
        try:
            pickled = task.start()
        except (Error, ValueError, OSError, Warning) as error:
            task.finish(error)
            return
        self._current, self._generation = task, self.status.view.generation
        if isinstance(task.work, Call):
            self._launches.begin_policy(task.work.built_in_policy)
        if task.update and task.update != self._update:
            self._update = self._latest_update = task.update
            self._broadcast("messages", task.update)
        self._broadcast("messages", pickled)
        task.update = b""
        while self._idle_events and task.has_follower:
            task.events.put(self._idle_events.popleft())

    def _reach_into(self, job: Task) -> None:
        """Pass on what a running job can do between two steps."""
        if request := self.status.take_request(job.number):
            for peer in self._processes.peers():
                peer.link.send(_core.REQUESTS, request)
        occasion = job.number, self.status.view.generation
        for task in self._queue:
            if isinstance(task.work, Get) and task.peeked_in != occasion:
                task.peeked_in = occasion
                self._signal(messages.Peek(job.number, task.number, task.work.name))

    def _hear(self, launch: Processes, peer: Peer, message: Any) -> None:
        task = self._current
        if isinstance(message, (Text, Shown)):
            self._show((peer.rank, message))
        elif isinstance(message, Frame) and isinstance(message.message, Report):
            self._launches.hear(peer.link, message)
        elif isinstance(message, Frame):  # later, since a handover may be reading this launch
            self._post(self._launches.hear, peer.link, message)
        elif launch is not self._processes:
            if isinstance(message, messages.Failed):
                self._launches.handovers.fail_successor(launch.terms.number, message.traceback)
        elif isinstance(message, messages.Completions):
            if self._completions and self._completions[0] == message.ticket:
                self._completions[1].set_result(message.names)
                self._completions = None
        elif isinstance(message, messages.Peeked):
            for asker in [it for it in self._queue if it.number == message.ticket]:
                self._queue.remove(asker)
                asker.values[messages.WHOLE] = message.pickled
                asker.finish(None)
        elif task is None:
            return
        elif isinstance(message, messages.Done):
            task.done[peer] = message
        elif isinstance(message, messages.Value):
            task.values[message.rank] = message.pickled
        elif isinstance(message, messages.Dropped):
            self._prelude.drop(message.key)
            task.go_on_without(message, peer.rank)
        elif isinstance(message, messages.Failed):
            task.failures.append(message)
            task.begin_stopping(min(_EXPLAIN_SECONDS, self._grace_seconds / 2))

    def _complete(self, task: Task) -> None:
        if self.status.view.generation != self._generation:
            self._processes.drain_messages()  # a leaver's last messages
        if any(failure.is_fatal for failure in task.failures):
            self._restart(lambda: task.member_error(_LOSS) or Error(_LOSS))
            return
        self._members = list(task.done)
        if log := self._processes.take_log():
            task.events.put(Remark(log))
        verdict = task.verdict()
        if verdict is None and isinstance(task.work, (Cell, Put)):
            self._prelude.add(task.work)
        self._finish(task, verdict)
        while not (task.has_follower or task.events.empty()):
            if isinstance(event := task.events.get(), Remark):
                self._idle_events.append(event)

    def _finish(self, task: Task, error: BaseException | None) -> None:
        view, self._current = self.status.view, None
        self._launches.end_policy()
        task.last_position = self.status.position
        self.status.position = Position(outline=task.last_position.outline)
        if task.pending:
            change = Change(*view.history[-1]) if view.generation > self._generation else None
            self.status.answer(task.pending, error or change)
        task.finish(error)

    def _interrupt(self, task: Task | None) -> None:
        if task and task in self._queue:
            self._queue.remove(task)
            task.finish(CancelledError("it had not started"))
        elif task is not None and task is self._current and task.number > 0:
            task.interrupts += 1
            if task.interrupts > 1:
                self._restart(lambda: CancelledError(f"interrupted again. {_LOSS}"))
                return
            task.begin_stopping(_NUDGE_SECONDS)
            self._signal(Stop(task.number, False, True))

    def _nudge(self, task: Task) -> None:
        """Repeat a stop that has not taken effect, with more force, and tell the user why."""
        waited = time.monotonic() - task.stopping_since
        task.nudge_at = time.monotonic() + min(_NUDGE_SECONDS, self._grace_seconds / 8)
        if task.interrupts or waited >= self._grace_seconds / 2:
            self._signal(Stop(task.number, True, task.interrupts > 0))
        if waited >= _EXPLAIN_SECONDS and not task.has_explained_wait:
            task.has_explained_wait = True
            text = "waiting for a step to end. A second interrupt restarts, and loses the data"
            if not task.interrupts:
                rank, cause = task.failures[0].rank, task.failures[0].traceback.splitlines()[-1]
                text = f"rank {rank} failed ({cause}); waiting for the others to stop"
            task.events.put(Remark(text))

    def _begin_closing(self) -> None:
        if self._closing_at == math.inf:
            self._closing_at = time.monotonic() + _CLOSE_SECONDS
            if self._current and not self._current.interrupts:
                self._interrupt(self._current)

    def _handle_death(self) -> None:
        task, processes = self._current, self._processes
        if task and task.number == 0:
            processes.stop(_LAUNCHER_SECONDS)
            raise SpawnError(f"the members could not start:\n{processes.take_log()}")

        def explain() -> BaseException:
            deadlock = f"The others did not stop within {self._grace_seconds:g} s (DPM_GRACE)."
            has_waited = task and time.monotonic() - task.stopping_since >= self._grace_seconds
            if task and has_waited and (error := task.member_error(f"{deadlock} {_LOSS}")):
                return error
            who = "the launcher"
            if processes.has_lost_relay:
                who = "a relay"
            elif processes.dead:
                peer = processes.dead[0]
                who = "a spare process" if peer.rank is None else f"rank {peer.rank}"
                who += f" (pid {peer.pid} on {peer.host})"
            return MemberLost(f"{who} died. {_LOSS}\n{processes.take_log()}".rstrip())

        self._restart(explain, _LAUNCHER_SECONDS)

    def _restart(
        self,
        explain: Callable[[], BaseException],
        patience_seconds: float = 0,
        restoring: Task | None = None,
    ) -> None:
        task = self._current
        self._launches.end_all(patience_seconds, _LOSS)
        error = explain()
        if task and isinstance(task.work, messages.Restore) and not restoring:  # or it would recur
            self._prelude = Prelude()
            error = MemberLost(f"the set-up code did not get through, and is dropped: {error}")
        waiting, self._queue = self._queue, collections.deque()
        is_followed = task and task.has_follower and (not task.pending or task.pending.events)
        if not is_followed and waiting and waiting[0].has_follower:
            waiting.popleft().finish(error)
            is_followed = True
        self._unreported = None if is_followed else error
        while pending := self.status.first_pending():
            is_running = task and pending is task.pending
            self.status.answer(pending, error if is_running else MemberLost(_LOSS))
        if task:
            self._finish(task, error)
        for queued in waiting:
            queued.finish(MemberLost(f"the command did not run. {_LOSS}"))
        size = self.status.view.size
        self._expect_start(size)
        if restoring is None:
            restoring = Task(next(self._numbers), None)
            restoring.update, restoring.has_follower = self._latest_update, False
        restoring.work = messages.Restore(self._prelude.steps[:], dict(self._prelude.definitions))
        restoring.was_next = True
        self._queue.append(restoring)
        self._launches.restart(size)
