"""The progress bar, drawn by whichever member is rank 0."""

import os
import sys
import threading
from typing import Any

from ._store import Change


def is_visible() -> bool:
    """Whether a terminal or a notebook shows this process's standard error."""
    if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
        return True
    # Open MPI gives each rank a pipe, and copies from it to the launcher's own.
    try:
        launchers = os.readlink(f"/proc/{os.getppid()}/fd/2")
        is_piped = os.readlink("/proc/self/fd/2").startswith("pipe:")
    except OSError:
        return False
    launched = "OMPI_COMM_WORLD_SIZE" in os.environ
    return launched and is_piped and launchers.startswith(("/dev/pts/", "/dev/tty"))


class Progress:
    def __init__(self) -> None:
        # Every process imports tqdm now, so that no resize has to wait for it.
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0

        Bar.set_lock(threading.RLock())  # the default imports multiprocessing
        self._kind = Bar
        self._bar: Any = None
        self.members = 0

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        self.close(keep=True)
        if change:
            print(
                f"step {change.step}: {change.old_size} -> {change.new_size} members, paused "
                f"{change.pause * 1e3:.1f} ms, moved {change.bytes_moved:,} bytes",
                file=sys.stderr,
                flush=True,
            )
        label = f"{name} on {self.members}"
        self._bar = self._kind(
            desc=label, initial=step, total=count, unit="step", ncols=79, nrows=24
        )

    def update(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def close(self, keep: bool) -> None:
        if self._bar is not None:
            self._bar.leave = keep
            self._bar.close()
            self._bar = None
