"""Gives signals to the core. Python's handler follows the core's, and raises KeyboardInterrupt."""

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from dpm import _core

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_earlier: dict[int, Any] = {}  # the handler of each signal that a run has taken


def _heed(number: int, _: object) -> None:
    if not _core.heed_signal(number):
        raise KeyboardInterrupt


def _miss(number: int, _: object) -> None:
    """A newcomer's, while the members act on the signal."""


def _take(number: int) -> bool:
    """Take only a signal that the program has left at its default."""
    present = signal.getsignal(number)
    if present is _miss or number == signal.SIGINT:
        is_free = present in (_miss, signal.default_int_handler)
    else:
        is_pythons = callable(present) and present is not _heed
        is_free = not is_pythons and _core.is_signal_free(number)
    if not (is_free and threading.current_thread() is threading.main_thread()):
        return False
    signal.signal(number, _heed)
    _core.catch_signal(number)
    return True


def keep_warnings() -> None:
    """From now on, keep a scheduler's SIGUSR1 for the next run that can save."""
    is_new = signal.getsignal(signal.SIGUSR1) is not _heed
    if _take(signal.SIGUSR1) and is_new:  # Python drops its handlers before MPI has finalised
        atexit.register(signal.signal, signal.SIGUSR1, signal.SIG_IGN)


def keep_shield() -> None:
    """A newcomer of a job that saves starts with these ignored, which its children must not."""
    for number in _DEFAULTS:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, _miss)


def _give_back() -> None:
    while _earlier:
        number, earlier = _earlier.popitem()
        if signal.getsignal(number) is _heed:
            signal.signal(number, earlier or signal.SIG_DFL)


def _leave_to_parent() -> None:
    """mpiexec sends SIGUSR1 to the whole process group, and so to programs that a child becomes."""
    if signal.SIGUSR1 in _earlier:
        _earlier[signal.SIGUSR1] = signal.SIG_IGN
    _give_back()
    for number, default in _DEFAULTS.items():
        if signal.getsignal(number) is _miss:
            signal.signal(number, default)


os.register_at_fork(after_in_child=_leave_to_parent)


@contextlib.contextmanager
def taken(saves: bool) -> Iterator[None]:
    if saves:
        keep_warnings()
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGURG, *[signal.SIGUSR1] * saves
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
    _earlier.update(own := {number: it for number, it in handlers.items() if _take(number)})
    try:
        yield
    finally:
        if signal.SIGTERM in own and _core.is_warned_by(signal.SIGTERM):  # see link/signals.h
            _earlier[signal.SIGTERM] = signal.SIG_IGN
        if own:
            _give_back()
