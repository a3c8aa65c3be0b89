"""A task's future, and turning what comes back into a result or an error."""

from __future__ import annotations

import contextlib
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol

from dpm._base.errors import MemberError
from dpm._cluster.caller.ipython import name_cells
from dpm._executor import parcels

if TYPE_CHECKING:
    from dpm._executor.caller.packing import Definition


class Queue(Protocol):
    def is_waiting(self, task: TaskFuture) -> bool: ...
    def withdraw(self, task: TaskFuture) -> bool: ...


def error_from(failure: parcels.Failure) -> BaseException:
    """Return the task's own exception, caused by one with its traceback, or else only that."""
    remote = MemberError(name_cells(failure.text), failure.rank)
    with contextlib.suppress(Exception):  # many exceptions cannot be made again from their args
        if isinstance(error := parcels.unseal(failure.error), BaseException):
            error.__cause__ = remote
            return error
    return remote


class TaskFuture(Future[Any]):
    """Only the dispatcher knows whether a task has started, so this asks when somebody cares."""

    number = 0
    is_withdrawn = False
    definitions: list[Definition] | None = None  # held until the task is over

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

    def deliver(self, values: list[Any], failure: parcels.Failure | None, seconds: float) -> None:
        if failure:
            self.set_exception(error_from(failure))
            return
        try:
            value = parcels.unseal(values[0])
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(value)
