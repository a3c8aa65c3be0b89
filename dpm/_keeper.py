"""Runs a launcher, and sees to it that no process of its job outlives it.

As a script, ``_keeper.py PID COMMAND...``, it also ends the job when process PID, its parent,
is gone. So that it starts quickly, it needs nothing of dpm.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LOOK_SECONDS = 0.25
_LAUNCHER_SECONDS = 3.0  # for the launcher to end its job, before all is killed
_HANDLED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD}


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _descendants(pid: int, recursive: bool) -> list[Any]:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive)
    return []


def _signal_all(processes: list[Any], number: int) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _kill_the_rest() -> None:
    """Orphans become this process's children, so none can slip away."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _signal_all(_descendants(os.getpid(), recursive=True), signal.SIGKILL)
                time.sleep(0.01)


def _prepare_launcher() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    # A terminal's Ctrl-C would make mpiexec kill its ranks. It unblocks the signal for them.
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGINT})


def keep(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    grace_seconds: float = 0.0,
    parent: int | None = None,
) -> int:
    """Run the launcher and return its status as a shell would. Main thread only.

    A first SIGINT goes on to the ranks, which have ``grace_seconds`` to end by themselves.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    launcher = subprocess.Popen(command, env=environment, preexec_fn=_prepare_launcher)
    received = None
    terminate_at = kill_at = float("inf")
    while launcher.poll() is None and time.monotonic() < kill_at:
        news = signal.sigtimedwait(_HANDLED, _LOOK_SECONDS)
        number = news.si_signo if news and news.si_signo != signal.SIGCHLD else None
        now = time.monotonic()
        if number == signal.SIGINT and received is None:
            _signal_all(_descendants(launcher.pid, recursive=False), number)
            terminate_at = now + grace_seconds
        elif number or (parent and os.getppid() != parent):
            terminate_at = now
        received = received or number
        if now >= terminate_at and kill_at == float("inf"):
            launcher.terminate()
            kill_at = now + _LAUNCHER_SECONDS
    launcher.kill()
    status = launcher.wait()
    _kill_the_rest()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if received and (status != 0 or kill_at != float("inf")):
        return 128 + received
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(keep(sys.argv[2:], parent=int(sys.argv[1])))
