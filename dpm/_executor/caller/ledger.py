"""The tasks that are not over yet, and the two threads that hear what becomes of them."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import pickle
import select
import threading
import time
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, CancelledError, InvalidStateError
from typing import Any, Protocol

from dpm import _core
from dpm._base import environment
from dpm._base.connections import Address
from dpm._base.errors import MemberLost, UsageError
from dpm._executor import parcels
from dpm._executor.arena import Arena
from dpm._executor.caller.futures import TaskFuture
from dpm._executor.caller.manager_link import ManagerLink
from dpm._executor.caller.packing import Items, TaskPacker
from dpm._executor.messages import (
    Abandon,
    Broken,
    Close,
    Limit,
    Lost,
    Opened,
    Settings,
    Staffed,
    Stuck,
    Tally,
)
from dpm._link import frames
from dpm._shipping.definitions import Definition

_TALLY_SECONDS = 0.1


class Source(Protocol):
    """What sends its tasks a few at a time."""

    def count_held(self) -> int: ...
    def cancel(self, error: BaseException) -> None: ...


class Ledger:
    """``lock`` guards the sending and the books. No callback runs under it."""

    def __init__(
        self, link: ManagerLink, settings: Settings, packer: TaskPacker, shares_cores: bool
    ) -> None:
        self.lock = threading.RLock()
        self._packer: TaskPacker | None = packer
        self._forgotten = packer.sender.catalogue.forgotten
        self.most, self._threads_each, self._ranks = settings.most, 0, settings.ranks
        self._shares_cores = shares_cores
        self.sources: set[Source] = set()
        self.done_count = 0
        self.is_closing = False
        self.pid = os.getpid()
        self.opened, self.started = threading.Event(), threading.Event()
        self.broken: Broken | None = None
        self.link = link
        is_all_here = not (settings.may_span_hosts or settings.launched)
        self._arena = Arena.open() if is_all_here else None
        self._numbers = itertools.count(1)
        self._pending: dict[int, TaskFuture] = {}
        self._is_cut_off = self._has_said_close = False
        self._ended = threading.Event()
        self._threads = [
            threading.Thread(target=target, name="dpm executor", daemon=True)
            for target in (self._read_results, self._read_control)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_idle(self) -> bool:
        return not (self._pending or self.sources)

    def require_open(self) -> TaskPacker:
        if self.pid != os.getpid():
            raise UsageError("an executor cannot be used in a fork of the process that made it")
        if self.broken:
            raise BrokenExecutor(self.broken.reason)
        if (packer := self._packer) is None or self.is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        return packer

    # Sending, under the lock.

    def _send(
        self,
        kind: int,
        number: int,
        retries: int,
        needs: bytes,
        parts: list[Any],
        may_wait: bool = False,
    ) -> None:
        if not self._is_cut_off:
            try:
                self.link.tasks.send(kind, number, retries, needs, parts, may_wait)
            except EOFError:  # the control thread fails all that is pending
                self._is_cut_off = True

    def define(self, definitions: Iterable[Definition]) -> None:
        """Send those that the dispatcher lacks. An array's bytes are read here."""
        for each in definitions:
            for it in () if each.is_sent else (*each.uses, each):
                if not it.is_sent:
                    self._forget(may_wait=True)
                    is_array = isinstance(it.data, pickle.PickleBuffer)
                    stored = is_array and self._arena and self._arena.store(it.number, it.data)  # type: ignore[arg-type]
                    self._send(_core.DEFINE, it.number, 0, b"", [stored or it.data], may_wait=True)
                    it.is_sent, it.data = True, b""

    def _forget(self, may_wait: bool = False) -> None:
        while self._forgotten:
            self._send(_core.FORGET, number := self._forgotten.popleft(), 0, b"", [], may_wait)
            if self._arena:
                self._arena.free(number)

    def enter(
        self, future: TaskFuture, items: Items, calls: range, retries: int, *options: Any
    ) -> None:
        """Send some of the items. ``options`` are a task's style, first index and seconds."""
        needed = items.definitions
        if items.arrays and calls.stop == items.length:
            needed = needed + items.arrays
        self.define(needed)
        data = items.data[items.starts[calls.start] : items.starts[calls.stop]]
        task = tuple(items.function), data, items.classes, *options, self._threads_each
        needs = b"".join([it.needs for it in needed])
        number = future.number = next(self._numbers)
        future.held = needed, items.keeps
        try:
            self._pending[number] = future
            self._send(_core.TASK, number, retries, needs, [pickle.dumps(task, 5)])
        except BaseException:  # an interrupt, after which nobody has the future
            self._strike(number)
            raise

    def _strike(self, number: int) -> TaskFuture | None:
        """Whoever gets the future must settle it."""
        if future := self._pending.pop(number, None):
            future.held = None
        return future

    # Questions about a task.

    def _ask(self, kind: int, task: TaskFuture) -> bool:
        if task.number not in self._pending or self._is_cut_off or self.pid != os.getpid():
            return False
        try:
            return self.link.tasks.ask(kind, task.number)
        except EOFError:
            return False

    def is_waiting(self, task: TaskFuture) -> bool:
        with self.lock:
            return self._ask(_core.INQUIRE, task)

    def withdraw(self, task: TaskFuture) -> bool:
        """Return whether this very call has taken it out of the queue."""
        with self.lock:
            if not (self._ask(_core.WITHDRAW, task) and self._strike(task.number)):
                return False
            task.is_withdrawn = True
            return True

    def abandon(self, tasks: Iterable[TaskFuture]) -> None:
        """Cancel those that wait, and end the workers that run the others."""
        running = [task.number for task in tasks if not task.cancel() and not task.done()]
        self.link.tell(Abandon(running))
        for number in running:
            self._fail(number, CancelledError("the task was interrupted"))

    # Closing.

    def cancel_waiting(self) -> None:
        for source in list(self.sources):
            source.cancel(CancelledError())
        for task in list(self._pending.values()):
            task.cancel()

    def close(self) -> None:
        """Close once all is done. This takes no lock, because the garbage collector calls it."""
        self.is_closing = True

    def abort(self) -> None:
        self.close()
        self.link.tell(Close(is_urgent=True))

    def wait(self) -> None:
        self._close_if_idle()
        if threading.current_thread() not in self._threads:
            self._ended.wait()

    def _close_if_idle(self) -> None:
        if self.is_closing and not self._pending:
            with self.lock:
                if self.is_idle and not self._has_said_close:
                    self._has_said_close = True
                    self.link.tell(Tally(0, self.done_count))
                    self.link.tell(Close(is_urgent=False))

    # The threads.

    def _fail(self, number: int, error: BaseException, appending: int | None = None) -> None:
        if future := self._strike(number):
            self.done_count += 1
            future.appending = appending
            with _settling():
                future.set_exception(error)

    def _deliver(self, number: int, result: parcels.Result) -> None:
        if future := self._strike(number):
            self.done_count += result.length + bool(result.failure)
            try:
                future.deliver(result)
            except BaseException:
                with _settling():
                    raise

    def _read_results(self) -> None:
        results, output = self.link.results, self.link.output
        with contextlib.suppress(EOFError):
            while True:
                _, number, payload = results.receive()
                output.show()
                try:
                    self._deliver(number, parcels.unpack(payload))
                except MemoryError as error:
                    self._fail(number, error)
                del payload
                if self.is_closing:
                    self._close_if_idle()

    def _hear(self, frame: frames.Frame) -> None:
        self.link.output.show()
        match frame.message:
            case Opened(name, address):
                self.link.name, self.link.address = name, Address(*address)
                self.opened.set()
            case Staffed():
                self.started.set()
            case Limit(most):
                self.most = most
                if self._shares_cores:
                    self._threads_each = environment.share_threads({}, most * self._ranks)
            case Lost(task, reason, appending):
                self._fail(task, MemberLost(reason), appending)
            case Stuck(_, task):
                self._deliver(task, parcels.Result(failure=pickle.loads(frame.data)))
            case Broken():
                self.broken = frame.message

    def _listen(self) -> None:
        control, poller = self.link.control, select.poll()
        for descriptor in control.fileno(), *self.link.output.descriptors:
            poller.register(descriptor, select.POLLIN)
        told, told_at = Tally(0, 0), 0.0
        while True:
            if control.fileno() in dict(poller.poll(_TALLY_SECONDS * 1e3)):
                self._hear(frames.receive(control))
            self.link.output.show()
            self._close_if_idle()
            if time.monotonic() >= told_at + _TALLY_SECONDS:
                with self.lock:
                    self._forget()
                    held = sum(it.count_held() for it in self.sources)
                if (tally := Tally(held, self.done_count)) != told:
                    self.link.tell(told := tally)
                told_at = time.monotonic()

    def _read_control(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                self._listen()
        finally:
            self._end()

    def _end(self) -> None:
        status = self.link.wait()
        if status and not self.broken:
            reason = f"the executor's manager ended with status {status}"
            self.broken = Broken(reason, _core.ERR_SPAWN)
        self.opened.set()
        self.started.set()
        self._threads[0].join()
        with self.lock:
            self._is_cut_off = self.is_closing = True
            self.link.close()
            self._arena = self._packer = None  # it holds the user's values

        def error() -> Exception:
            return BrokenExecutor(self.broken.reason) if self.broken else CancelledError()

        for source in list(self.sources):
            source.cancel(error())
        for number in list(self._pending):
            self._fail(number, error())
        self._ended.set()


@contextlib.contextmanager
def _settling() -> Any:
    """A future logs what its callbacks raise, but not a SystemExit, which would end the thread."""
    try:
        yield
    except InvalidStateError:  # the user has given it a result
        pass
    except BaseException:
        logging.getLogger("concurrent.futures").exception("exception calling a future's callback")
