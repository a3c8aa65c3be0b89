"""Running tasks in one process: its definitions, its initializer, and the calls."""

import contextlib
import io
import os
import pickle
import socket
import sys
import time
import weakref
from typing import Any

from dpm import _core
from dpm._base import payloads
from dpm._base.errors import users_traceback
from dpm._cluster import shipping
from dpm._executor import parcels, references
from dpm._run import module_changes
from dpm._run.initializer import globals_of

Result = tuple[list[Any], parcels.Failure | None, float]

_callers_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


class _Returner(payloads.ByValue):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in _callers_classes:
            return references.shipped_class, (_callers_classes[obj],)
        return super().reducer_override(obj)


def _seal(value: Any) -> Any:
    if parcels.is_plain(value):
        return value
    buffers = parcels.Buffers()
    with contextlib.suppress(Exception):  # what has no name takes the slower way
        return parcels.sealed(
            pickle.dumps(value, 5, buffer_callback=buffers.take_if_large), buffers
        )
    buffers.clear()
    _Returner(file := io.BytesIO(), 5, buffers.take_if_large).dump(value)
    return parcels.sealed(file.getvalue(), buffers)


def flush_output() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except (OSError, ValueError, AttributeError):  # a task has closed or replaced them
        pass


class Runner:
    def __init__(self, worker: int, rank: int = 0, size: int = 1) -> None:
        self._rank = rank
        self._where = f"in worker {worker} on {socket.gethostname()}"
        if size > 1:
            self._where = f"on rank {rank} of {size} {self._where}"
        self._packed: dict[int, Any] = {}  # definitions that no task has used yet
        self._definitions: dict[int, Any] = {}
        self._state = 0
        self._initialised: tuple[str, dict[str, Any]] = "", {}  # a module, and its new globals
        self._pid = os.getpid()
        references.find_definition = self._find

    def _open(self, sealed: Any) -> Any:
        shipment = parcels.unseal(sealed)
        if type(shipment) is not parcels.Shipment:
            return shipment
        _callers_classes.update({kind: number for number, kind in shipment.classes.items()})
        for filename, lines in shipment.sources.items():
            shipping.remember_source(filename, lines)
        module, initialised = self._initialised
        # Each function brings the caller's globals, which no initializer has touched.
        for namespace in shipment.namespaces.values():
            if namespace.get("__name__") == module:
                namespace.update(initialised)
        return shipment.value

    def _find(self, number: int) -> Any:
        if number not in self._definitions:
            self._definitions[number] = self._open(parcels.unpack(self._packed[number]))
            del self._packed[number]
        return self._definitions[number]

    def set_up(self, setup: bytes) -> str | None:
        """Return the traceback, if it fails."""
        try:
            state, call = pickle.loads(setup)
            pickle.loads(state)
            initializer, arguments = self._open(call)
            if initializer is not None:
                self._initialise(initializer, arguments)
        except BaseException as error:
            return f"{self._where}:\n{users_traceback(error).rstrip()}"
        finally:
            flush_output()
        return None

    def _initialise(self, initializer: Any, arguments: tuple[Any, ...]) -> None:
        variables = globals_of(initializer)
        module = variables.get("__name__", "")
        is_copy = variables is not getattr(sys.modules.get(module), "__dict__", None)
        own = dict(variables) if is_copy else {}
        sums = {name: module_changes.checksum(value) for name, value in own.items()}
        initializer(*arguments)
        if is_copy:
            changed = {
                name: value
                for name, value in variables.items()
                if name not in own
                or own[name] is not value
                or sums[name] != module_changes.checksum(value)
            }
            self._initialised = module, changed

    def note(self, kind: int, number: int, payload: Any) -> None:
        """Take a frame that is not a task."""
        if kind == _core.DEFINE:
            self._packed[number] = payload
        else:
            self._packed.pop(number, None)
            self._definitions.pop(number, None)

    def _describe(self, error: BaseException) -> parcels.Failure:
        sealed = None
        with contextlib.suppress(Exception):
            sealed = _seal(error)
        text = f"the task failed {self._where}:\n{users_traceback(error).rstrip()}"
        return parcels.Failure(sealed, text, self._rank)

    def run(self, payload: Any) -> Result:
        values, failure, size = list[Any](), None, 0
        now, numbers = time.perf_counter, parcels.NUMBERS
        started = now()
        try:
            state, function, items, style, seconds = parcels.unpack(payload)
            if state != self._state:
                self._state = 0
                pickle.loads(self._find(state))
                self._state = state
            fn = self._find(function) if type(function) is int else parcels.unseal(function)
            deadline = (started := now()) + seconds
            for item in items:
                if type(item) is list:
                    item = parcels.unseal(item)
                if style == parcels.ONE_ARGUMENT:
                    value = fn(item)
                else:
                    value = fn(*item) if style == parcels.ARGUMENTS else fn(*item[0], **item[1])
                if type(value) not in numbers:
                    value = _seal(value) if self._rank == 0 else None
                    size += parcels.count_bytes(value)
                    # A large array has not been copied, and the next call might change it.
                    if size >= parcels.BATCH_BYTES or (type(value) is list and len(value) > 1):
                        deadline = 0
                values.append(value)
                if now() > deadline:
                    break
        except BaseException as error:
            failure = self._describe(error)
        flush_output()
        if os.getpid() != self._pid:  # the task has forked, and this is the child
            os._exit(bool(failure))
        return values, failure, now() - started
