"""A supervisor's event loop: descriptors with their handlers, and calls from other threads."""

import collections
import functools
import os
import select
import threading
from collections.abc import Callable
from typing import Any


class Events:
    """Any thread may ``post``. All else is for one thread."""

    def __init__(self) -> None:
        self._readers: dict[int, Callable[[], object]] = {}
        self._poller = select.poll()
        self._posted = collections.deque[Callable[[], object]]()
        self._posting = threading.RLock()
        self._wakeup: int | None = (wakeup := os.eventfd(0))
        self.watch(wakeup, lambda: os.eventfd_read(wakeup))

    def post(self, act: Callable[..., object], *args: Any) -> bool:
        """Have the loop make that call, and return whether it will."""
        with self._posting:
            if self._wakeup is None:
                return False
            self._posted.append(functools.partial(act, *args))
            os.eventfd_write(self._wakeup, 1)
        return True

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
            wakeup, self._wakeup = self._wakeup, None
        if wakeup is not None:
            self.unwatch(wakeup)
            os.close(wakeup)
            self.run_posted()
