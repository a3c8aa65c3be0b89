"""The owner's part in forking newcomers: whether to have a warm process, when, and its end."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from dpm import _core
from dpm._base import entry_points, loading, mpi_library, size_limit
from dpm._base.environment import is_own
from dpm._base.user_files import file_of, is_users_file
from dpm._driver.observer import Observer
from dpm._newcomers import likeness, warm
from dpm._world.entry import Entry
from dpm._world.loops import Loops

_DELAY_SECONDS = 1.0  # a shorter run does not pay for a warm process
_JOIN_SECONDS = 1.0
_ties: set[socket.socket] = set()


def _drop_ties() -> None:
    """A fork of the owner must not keep the warm process alive."""
    while _ties:
        _ties.pop().close()


os.register_at_fork(after_in_child=_drop_ties)


def _find_obstacle(is_singleton: bool) -> str | None:
    """Return why no newcomer of this process would be forked."""
    customisers = map(sys.modules.get, ("sitecustomize", "usercustomize"))
    obstacles = {
        "DPM_FORK is off": os.environ.get("DPM_FORK", "").lower() in ("off", "0"),
        "dpm forks only under Open MPI": not mpi_library.is_for_open_mpi(),
        "Open MPI 4 puts a singleton's spawns in another session": _core.library()[2] < 5
        and is_singleton,
        "srun cannot spawn": os.environ.get("PMIX_NAMESPACE", "").startswith("slurm."),
        "LD_PRELOAD is set": bool(os.environ.get("LD_PRELOAD")),
        "the interposer is off": not mpi_library.uses_workaround("interposer"),
        "each must run your sitecustomize": any(map(is_users_file, map(file_of, customisers))),
        "each must have its own hash seed": os.environ.get("PYTHONHASHSEED") in ("random", "")
        or bool(sys.flags.ignore_environment),
        f"{warm.STUB} cannot be run": not os.access(warm.STUB, os.X_OK),
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def describe_choice() -> str:
    """For a job under a launcher."""
    if obstacle := _find_obstacle(is_singleton=False):
        return f"always started afresh, because {obstacle}"
    return f"forked from a warm process on the owner's host, in runs of over {_DELAY_SECONDS:g} s"


class WarmOwner(Observer):
    """Starts the warm process once the run has lasted a while, if the job looks as if it may spawn.

    It does if its host has a free core, if it has spawned or lost a process, or if ``is_expected``.
    """

    def __init__(
        self,
        job: _core.Job,
        surroundings: tuple[Any, ...],
        list_imports: Callable[[], warm.Imports],
        is_expected: bool,
    ) -> None:
        self._job, self._surroundings, self._list_imports = job, surroundings, list_imports
        self._first_count, self._due_at = job.process_count, time.monotonic() + _DELAY_SECONDS
        self._is_expected = is_expected or job.process_count < size_limit.count_cores()
        self._name = (
            ""
            if _find_obstacle(loading.is_singleton())
            else f"dpm-warm-{os.getpid()}-{os.urandom(12).hex()}"
        )
        self._command = entry_points.python_command(warm.__name__) if self._name else []
        self._thread: threading.Thread | None = None
        self._tie: socket.socket | None = None  # with which the warm process dies
        self._has_ended = threading.Event()

    def wrap(self, command: list[str]) -> list[str]:
        """Return a newcomer's command that asks the warm process first."""
        return [warm.STUB, self._name, *command] if self._name else command

    def begin(self) -> None:
        is_wanted = self._is_expected or self._job.process_count != self._first_count
        if is_wanted and self._name and not self._thread:
            self._thread = threading.Thread(target=self._hold, name="dpm-warm", daemon=True)
            with contextlib.suppress(RuntimeError):  # there are too many threads
                self._thread.start()

    def enter(self, entry: Entry, loops: Loops) -> None:
        self.begin()

    def end(self) -> None:
        self._has_ended.set()
        if self._tie:
            with contextlib.suppress(OSError):
                self._tie.shutdown(socket.SHUT_RDWR)
        if self._thread and self._thread.is_alive():
            self._thread.join(_JOIN_SECONDS)

    def _hold(self) -> None:
        # The warm process inherits this thread's mask and cores. Signals are for the members.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if self._has_ended.wait(self._due_at - time.monotonic()):
            return
        with contextlib.suppress(OSError):  # then newcomers are started
            if not loading.is_singleton():
                os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
            self._tie, far_end = socket.socketpair()
            _ties.add(self._tie)
            try:
                with far_end:
                    self._start(far_end.fileno())
                self._has_ended.wait()
            finally:
                _ties.discard(self._tie)
                self._tie.close()

    def _start(self, tie: int) -> None:
        variables = likeness.read_environment("self")
        plan = warm.Plan(self._name, tie, self._surroundings, self._list_imports())
        subprocess.run(
            [warm.STUB, "--tie", str(tie), *self._command],
            input=pickle.dumps(plan),
            capture_output=True,  # Python notes at its start that its streams cannot seek
            pass_fds=[tie],
            env={name: it for name, it in variables.items() if not is_own(name, False)},
        )
