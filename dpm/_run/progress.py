"""The progress bar, drawn by whichever member is rank 0."""

import functools
import os
import sys
import threading
from typing import Any

from dpm._base import loading, stderr
from dpm._base.procfs import parent_of
from dpm._base.run_options import RUN_OPTIONS
from dpm._data.history import Change, describe
from dpm._driver.observer import Observer
from dpm._world.entry import Entry
from dpm._world.loops import Loops


def is_visible() -> bool:
    """Whether a terminal or a notebook shows this process's standard error."""
    if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
        return True
    if RUN_OPTIONS.tolerates_faults:  # the launcher's goes through a filter
        return RUN_OPTIONS.has_terminal
    # The launcher gives each rank a pipe, and copies from it to its own standard error.
    is_hydras = loading.is_under_hydra()
    try:
        launcher = os.getppid()
        if is_hydras:  # whose proxy is in between
            launcher = parent_of(launcher)
        launchers = os.readlink(f"/proc/{launcher}/fd/2")
        is_piped = os.readlink("/proc/self/fd/2").startswith("pipe:")
    except OSError:
        return False
    launched = is_hydras or "OMPI_COMM_WORLD_SIZE" in os.environ
    return launched and is_piped and launchers.startswith(("/dev/pts/", "/dev/tty"))


class Bar(Observer):
    """A bar on standard error for one loop after another."""

    def __init__(self) -> None:
        # Every process imports tqdm now, so that no resize has to wait for it.
        from tqdm import tqdm

        class Plain(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0

        Plain.set_lock(threading.RLock())  # the default imports multiprocessing
        self._kind = Plain
        self._bar: Any = None
        self.members = 0

    def enter(self, entry: Entry, loops: Loops) -> "Bar | None":
        self.members = entry.size
        return self if entry.rank == 0 else None

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        if change:
            print(describe(change), file=sys.stderr, flush=True)
        label = f"{name} on {self.members}"
        self._bar = self._kind(
            desc=label, initial=step, total=count, unit="step", ncols=79, nrows=24
        )
        stderr.erase_bar = functools.partial(self._bar.clear, nolock=True)

    def update(self, step: int, flags: int = 0) -> None:
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def close(self, step: int, resumes: bool) -> None:
        if self._bar is not None:
            self.update(step)
            self._bar.leave = not resumes
            self._bar.close()
            self._bar = stderr.erase_bar = None
