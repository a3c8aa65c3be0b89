"""Running tasks in one process: its initializer, and the calls."""

import contextlib
import functools
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from dpm import _core
from dpm._base import environment
from dpm._base.errors import users_traceback
from dpm._executor import arena, parcels
from dpm._executor.parcels import INDEX, IS_LAST, Result
from dpm._executor.worker.writes import Writes
from dpm._shipping import interpreter_settings, results
from dpm._shipping.receiver import Receiver
from dpm._shipping.watch import Watch

_listen = functools.cache(Writes)  # an audit hook is never removed


def flush_output() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except (OSError, ValueError, AttributeError):  # a task has closed or replaced them
        pass


class Runner:
    """``tell_of_append`` takes the index of a call in its batch, and the file."""

    def __init__(
        self, worker: int, tell_of_append: Callable[[int, str], None], rank: int = 0, size: int = 1
    ) -> None:
        self._rank, self._tell_of_append, self._pid = rank, tell_of_append, os.getpid()
        self._where = f"in worker {worker} on {socket.gethostname()}"
        if size > 1:
            self._where = f"on rank {rank} of {size} {self._where}"
        self._receiver = Receiver(has_own_modules=True)
        self._progress, self._fields = parcels.make_progress()
        self._writes = _listen()
        self._writes.on_write, self._writes.on_moving = self._note_write, self._note_move
        self._guards_appends = self._is_running = self._has_written = False
        self._lent: list[tuple[int, Watch]] = []  # what the next call must find as it was
        self._guard: list[Any] = []  # as make_calls takes it
        self._watches: dict[int, Watch] = {}  # of the functions
        self._states: dict[int, tuple[int, ...]] = {}  # in which each was unpickled
        self._buffers: list[memoryview] = []

    def set_up(self, setup: bytes) -> str | None:
        """Return the traceback, if it fails."""
        receiver = self._receiver
        try:
            self._guards_appends, packed = pickle.loads(setup)
            receiver.data, state, number, own = pickle.loads(packed)
            receiver.adopt(state)
            initializer, arguments = receiver.load(number)
            if initializer is not None:
                receiver.initialise(initializer, *arguments)
            for it in own:
                self.note(_core.FORGET, it, None)
            self._writes.forget_closed()
        except BaseException as error:
            return f"{self._where}:\n{users_traceback(error).rstrip()}"
        finally:
            flush_output()
        return None

    def note(self, kind: int, number: int, payload: Any) -> None:
        """Take a frame that is not a task."""
        if kind == _core.DEFINE:
            if number not in self._receiver.data:
                self._receiver.data[number] = arena.fetch(payload)
        else:
            self._receiver.forget(number)
            self._watches.pop(number, None)
            self._states.pop(number, None)

    # ---- What a call does, beside giving a value ----

    def _note_write(self, appended: str | None) -> None:
        if self._is_running and os.getpid() == self._pid:
            self._fields[IS_LAST] = self._has_written = True
            if appended and self._guards_appends:
                self._tell_of_append(self._fields[INDEX], appended)

    def _note_move(self) -> None:
        if self._is_running:
            self._fields[IS_LAST] = True
            self._receiver.disturb(interpreter_settings.DIRECTORY)

    def _note_loan(self, number: int, borrowed: Any) -> None:
        """An argument is also a global, or a part of the function."""
        if number not in self._watches:
            for it in self._receiver.with_borrowed({number}):
                self._receiver.keep_pristine(it)
            self._lent.append((number, Watch(borrowed)))
            self._guard.clear()

    def _undo_changes(self, function: parcels.Function) -> None:
        changed = {number for number, watch in self._lent if watch.has_changed()}
        self._lent.clear()
        if function.number in self._watches and self._watches[function.number].has_changed():
            changed.add(function.number)
            del self._watches[function.number]
        if changed:
            self._receiver.reload(self._receiver.with_borrowed(changed))

    def _prepare(self, task: parcels.Task) -> Any:
        """Return the function, with all as the next call must find it."""
        receiver, function = self._receiver, task.function
        if self._lent or function.can_change:
            self._undo_changes(function)
        receiver.streams, receiver.index = function.streams, task.first + self._fields[INDEX]
        receiver.on_borrow = None
        receiver.adopt(*function.states)
        if function.names_variables and self._states.get(function.number) != function.states:
            self._states[function.number] = function.states
            receiver.loaded.pop(function.number, None)
        is_new = function.number not in receiver.loaded
        (fn,) = receiver.load(function.number)
        for number in function.streams:
            receiver.restart_streams(number)
        if function.can_change and (is_new or function.number not in self._watches):
            self._watches[function.number] = Watch(fn)
            for number in receiver.with_borrowed({function.number}) - {function.number}:
                receiver.keep_pristine(number)
        receiver.on_borrow, watch = self._note_loan, self._watches.get(function.number)
        is_simple = not (function.streams or (watch and watch.has_probes))
        self._guard[:] = [watch.images if watch else []] if is_simple else []
        return fn

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _core.LARGE_BYTES:
            return True
        self._buffers.append(buffer.raw())
        self._fields[IS_LAST] = True  # it has not been copied, and the next call might change it
        return False

    def _seal(self, value: Any) -> bytes:
        return b"" if self._rank else results.Pickler(self._take_buffer).dumps(value)

    def _describe(self, error: BaseException) -> parcels.Failure:
        pickled = None
        with contextlib.suppress(Exception):
            pickled = results.Pickler().dumps(error)
        text = f"the task failed {self._where}:\n{users_traceback(error).rstrip()}"
        return parcels.Failure(pickled, text, self._rank)

    def _make_calls(self, task: parcels.Task) -> Result:
        unseal, writes = self._receiver.unseal, self._writes
        if task.threads:
            environment.limit_threads(task.threads)
        fn, self._is_running = self._prepare(task), True
        prepare = functools.partial(self._prepare, task)
        classes = unseal(task.classes) if task.classes else []
        if writes.open_for_appending:  # so any call may append unheard
            self._note_write(min(writes.open_for_appending))
        budget, started = -1 if self._has_written else task.seconds, time.perf_counter()
        limits = task.style, budget, writes.counts if task.seconds else -1, self._progress
        items = task.items, classes, unseal, results.is_plain, self._seal
        values, classes, error, has_written = _core.make_calls(
            *(fn, prepare, self._guard, *limits, *items)
        )
        seconds, self._is_running = time.perf_counter() - started, False
        flush_output()
        has_written |= self._has_written
        failure = None if error is None else self._describe(error)
        pickled = results.Pickler().dumps(classes) if classes else b""
        buffers = () if failure else self._buffers
        return Result(values, pickled, buffers, self._fields[INDEX], failure, seconds, has_written)

    def run(self, payload: Any) -> Result:
        self._fields[INDEX], self._has_written, self._buffers, task = 0, False, [], None
        try:
            if isinstance(payload, int):
                raise MemoryError(f"there is no memory for a task of {payload} bytes")
            function, *rest = pickle.loads(payload)
            task = parcels.Task(parcels.Function._make(function), *rest)
            result = self._make_calls(task)
        except BaseException as error:
            result = Result(failure=self._describe(error))
        if os.getpid() != self._pid:  # the task has forked, and this is the child
            os._exit(bool(result.failure))
        self._is_running = False
        if task and (self._lent or task.function.can_change):  # another function may be next
            self._undo_changes(task.function)
        if self._writes.open_for_appending:
            self._writes.forget_closed()
        return result
