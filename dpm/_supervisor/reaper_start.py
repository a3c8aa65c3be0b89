"""Starting reapers. ``dpm run`` starts its first before it loads the rest, so both load at once."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys

from dpm._supervisor import reaper

# As a script it would be compiled each time. The working directory must not be searched.
_START = (
    "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; "
    "import reaper; reaper.main()"
)

_early: list[tuple[subprocess.Popen[bytes], int]] = []


def wrap_in_reaper(command: list[str]) -> list[str]:
    """Have a launch end, to its last process, at SIGTERM or when this process does."""
    folder = os.path.dirname(reaper.__file__)
    return [sys.executable, "-c", _START, folder, str(os.getpid()), *command]


def _start(stdin: int | None) -> tuple[subprocess.Popen[bytes], int]:
    theirs, orders = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, reaper.SIGNALS)  # until it can hear them
    try:
        command = wrap_in_reaper([reaper.AWAIT_ORDERS, str(theirs)])
        return subprocess.Popen(command, stdin=stdin, pass_fds=[theirs]), orders
    except BaseException:
        os.close(orders)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(theirs)


def _dismiss_early() -> None:
    while _early:
        process, orders = _early.pop()
        os.close(orders)
        process.wait()


def start_early() -> None:
    _early.append(_start(None))
    atexit.register(_dismiss_early)


def take(stdin: int | None) -> tuple[subprocess.Popen[bytes], int]:
    """Return a reaper that waits for ``reaper.send_launch``, and the pipe for its orders."""
    if _early and stdin is None and _early[0][0].poll() is None:
        return _early.pop()
    _dismiss_early()
    return _start(stdin)
