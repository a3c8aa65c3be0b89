"""Keeps a scheduler's SIGUSR1 that comes while no run can save, for the next run that can."""

import atexit
import ctypes
import signal
import threading

pending: set[int] = set()  # the signals' numbers
own_address: int | None = None  # of the C function through which Python calls `note`


def note(number: int, _: object) -> None:
    pending.add(number)


def handler_of(number: int) -> int | None:
    """Return the address of a signal's handler. Python does not know of a C library's."""
    action = (ctypes.c_void_p * 32)()  # room for a struct sigaction, which starts with the handler
    ctypes.CDLL(None).sigaction(number, None, action)
    address: int | None = action[0]
    return None if address == signal.SIG_IGN else address


def start_noting() -> None:
    global own_address
    if threading.current_thread() is threading.main_thread() and not handler_of(signal.SIGUSR1):
        signal.signal(signal.SIGUSR1, note)
        own_address = handler_of(signal.SIGUSR1)
        # Python drops its handlers before MPI has finalised.
        atexit.register(signal.signal, signal.SIGUSR1, signal.SIG_IGN)
