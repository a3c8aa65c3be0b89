"""Showing a command's output and progress as it runs, and the future of a submitted job."""

import contextlib
import queue
import time
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any

from dpm._base.errors import MemberError
from dpm._cluster import wire
from dpm._cluster.caller.dispatcher import Dispatcher
from dpm._cluster.caller.ipython import ipython_shell, name_cells, shorten_traceback
from dpm._cluster.caller.output import OutputMerger, Remark
from dpm._cluster.caller.screen import Screen
from dpm._cluster.caller.task import Task

_LOOK_SECONDS = 0.1
_BAR_SECONDS = 0.5  # that a command runs before it gets a progress bar, or is said to wait


class Follower:
    """Shows a task's output and progress, in the thread that waits for it."""

    def __init__(self, dispatcher: Dispatcher, task: Task) -> None:
        self._status, self._task = dispatcher.status, task
        self.screen = Screen(len(dispatcher.status.view.history))
        self._merger = OutputMerger(self.screen)
        self._started = self._drawn = time.monotonic()
        self._later: Remark | None = None

    def follow(self) -> None:
        task = self._task
        while not (task.is_over and task.events.empty()):
            with contextlib.suppress(queue.Empty):
                event = task.events.get(timeout=_LOOK_SECONDS)
                if isinstance(event, Remark) and not event.is_urgent:
                    self._later = event
                elif isinstance(event, Remark):
                    self._tell(event)
                elif event:
                    self._merger.add(*event)
            if task.events.empty() or time.monotonic() - self._drawn > _LOOK_SECONDS:
                self._draw()
        self._merger.flush(0, is_final=True)
        self.screen.flush()
        if task.last_position:
            self.screen.draw_progress(task.last_position, self._status.view, is_final=True)

    def _tell(self, remark: Remark) -> None:
        self._merger.end_line()
        self.screen.write("stderr", f"dpm: {remark.text}\n")

    def _draw(self) -> None:
        task, now = self._task, time.monotonic()
        self._merger.flush(self._status.view.size)
        is_long = now - self._started > _BAR_SECONDS
        if self._later and is_long and not task.has_started:
            self._tell(self._later)
            self._later = None
        self.screen.flush()
        if now - self._drawn >= _LOOK_SECONDS:
            self._drawn, position = now, self._status.position
            if is_long and task.has_started and not task.is_over:
                self.screen.draw_progress(position, self._status.view)


def error_of(task: Task) -> BaseException | None:
    if isinstance(task.error, MemberError):
        return MemberError(name_cells(str(task.error)), task.error.rank)
    return task.error


class JobFuture(Future[Any]):
    """Unlike other futures, it can be cancelled while it runs. So it stays pending to its end."""

    def __init__(self, dispatcher: Dispatcher, task: Task) -> None:
        super().__init__()
        self._dispatcher, self._task = dispatcher, task
        self._follower = Follower(dispatcher, task)
        self._follower.screen.reserve_bar()

    def running(self) -> bool:
        return self._task.has_started and not self.done()

    def cancel(self) -> bool:
        """Stop the job at the end of a step, without waiting for that."""
        if is_cancelled := super().cancel():
            self._dispatcher.cancel(self._task)
        return is_cancelled

    def _follow(self, owner: object) -> None:
        """The thread's argument keeps the ``owner`` alive until the job has ended."""
        try:
            self._follower.follow()
            error = error_of(self._task)
            value = None if error else wire.loads(self._task.values[0])
        except BaseException as problem:
            error = problem.with_traceback(None)
        if error and not isinstance(error, CancelledError) and ipython_shell():
            # In a notebook, nobody may ever ask the future.
            self._follower.screen.write("stderr", f"dpm: the submitted job failed: {error}\n")
            self._follower.screen.flush()
        with contextlib.suppress(InvalidStateError):
            self.set_exception(shorten_traceback(error)) if error else self.set_result(value)
        if self.cancelled():
            self.set_running_or_notify_cancel()  # which wakes wait() and as_completed()
