"""A supervisor's event loop: descriptors with their handlers, and calls from other threads."""

import collections
import functools
import os
import queue
import select
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from dpm._base.errors import Error

_T = TypeVar("_T")


class Events:
    """Any thread may ``post`` and ``ask``. All else is for one thread."""

    def __init__(self) -> None:
        self._readers: dict[int, Callable[[], object]] = {}
        self._poller = select.poll()
        self._posted = collections.deque[Callable[[], object]]()
        self._posting = threading.RLock()
        self._is_closed = False
        self.wakeup = wakeup = os.eventfd(0)  # readable once a call has been posted
        self.watch(wakeup, lambda: os.eventfd_read(wakeup))

    def post(self, act: Callable[..., object], *args: Any) -> bool:
        """Have the loop make that call, and return whether it will."""
        with self._posting:
            if self._is_closed:
                return False
            self._posted.append(functools.partial(act, *args))
            os.eventfd_write(self.wakeup, 1)
        return True

    def ask(self, act: Callable[..., _T], *args: Any) -> _T:
        """Wait for the loop to make that call, and return its value or raise its refusal."""
        outcome = queue.SimpleQueue[Any]()

        def call() -> None:
            try:
                outcome.put((act(*args), None))
            except (Error, ValueError) as error:
                outcome.put((None, error))

        if not self.post(call):
            raise Error("the request came too late: the job has ended")
        value, refusal = outcome.get()
        if refusal:
            raise refusal
        return cast("_T", value)

    def watch(self, descriptor: int, read: Callable[[], object]) -> None:
        self._readers[descriptor] = read
        self._poller.register(descriptor, select.POLLIN)

    def unwatch(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def listen(self, timeout_seconds: float | None) -> None:
        """Wait for a descriptor or a post, and handle the descriptors."""
        for descriptor, _ in self._poller.poll(timeout_seconds and timeout_seconds * 1e3):
            if read := self._readers.get(descriptor):
                read()

    def run_posted(self) -> None:
        """Make the calls so far. Later ones wake the next ``listen``."""
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    def close(self) -> None:
        """Make the last calls."""
        with self._posting:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self.unwatch(self.wakeup)
            os.close(self.wakeup)
            self.run_posted()
