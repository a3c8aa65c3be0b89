"""A task's future, and turning what comes back into results or an error."""

from __future__ import annotations

import contextlib
import pickle
from concurrent.futures import Future
from typing import Any, Protocol

from dpm import _core
from dpm._base.errors import MemberError
from dpm._cluster.caller.ipython import name_cells
from dpm._executor import parcels


class Queue(Protocol):
    def is_waiting(self, task: TaskFuture) -> bool: ...
    def withdraw(self, task: TaskFuture) -> bool: ...


def _error_from(failure: parcels.Failure) -> BaseException:
    """Return the task's own exception, caused by one with its traceback, or else only that."""
    remote = MemberError(name_cells(failure.text), failure.rank)
    with contextlib.suppress(Exception):
        if isinstance(error := pickle.loads(failure.error or b""), BaseException):
            object.__setattr__(error, "__cause__", remote)  # its class may be frozen
            return error
    return remote


def open_result(result: parcels.Result) -> tuple[list[Any], BaseException | None]:
    """Return the values, and the error of the call after those."""
    buffers = iter(result.buffers)
    classes = pickle.loads(result.classes) if result.classes else []
    values, error = _core.unpack_items(
        result.values, classes, lambda sealed: pickle.loads(sealed, buffers=buffers)
    )
    return values, _error_from(result.failure) if error is None and result.failure else error


class TaskFuture(Future[Any]):
    """Only the dispatcher knows whether a task has started, so this asks when somebody cares."""

    number = 0
    is_withdrawn = False
    held: Any = None  # until the task is over
    appending: int | None = None  # the call that had begun to append when its worker died

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._queue = queue

    def running(self) -> bool:
        return not (self.done() or self._queue.is_waiting(self) or self.done())

    def cancel(self) -> bool:
        if self._queue.withdraw(self):
            super().cancel()
            self.set_running_or_notify_cancel()  # which wakes wait() and as_completed()
        return self.is_withdrawn and super().cancel()

    def deliver(self, result: parcels.Result) -> None:
        try:
            values, error = open_result(result)
        except BaseException as problem:
            error = problem
        self.set_exception(error) if error is not None else self.set_result(values[0])
