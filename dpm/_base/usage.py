"""The CPU and the memory that a job's processes use."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

Sample = tuple[float, dict[int, float]]  # a time, and the CPU seconds of each pid until then

_LEAST_SECONDS, _MOST_SECONDS = 0.2, 1.5  # over which the use of the CPU is averaged
_INTERVAL_SECONDS = 0.4


def _take_sample(processes: Iterable[tuple[str, int]]) -> Sample:
    here, used = socket.gethostname(), {}
    for pid in (pid for host, pid in processes if host == here):
        with contextlib.suppress(OSError):
            used[pid] = time.clock_gettime(~pid << 3 | 2)  # the id from clock_getcpuclockid
    return time.monotonic(), used


class Meter:
    """Keeps recent samples, so that whoever asks need not wait between two."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []  # the newer first
        self._generation = -1

    def keep_up(self, generation: int, list_processes: Callable[[], list[tuple[str, int]]]) -> None:
        """An average must not span two worlds."""
        if generation != self._generation:
            self._generation, self._samples = generation, []
        if not self._samples or time.monotonic() - self._samples[0][0] > _INTERVAL_SECONDS:
            self._samples = [_take_sample(list_processes()), *self._samples[:1]]

    def find_sample(self) -> Sample | None:
        ages = [(time.monotonic() - it[0], it) for it in self._samples]
        return next((it for age, it in ages if _LEAST_SECONDS <= age <= _MOST_SECONDS), None)


def add_usage(members: list[dict[str, Any]], earlier: Sample | None = None) -> None:
    """Fill in the CPU use, in percent of a core, and the resident bytes of those on this host."""
    processes = [(it["host"], it["pid"]) for it in members]
    now, used = _take_sample(processes)
    if earlier is None or not used.keys() <= earlier[1].keys():
        time.sleep(_LEAST_SECONDS)
        earlier, (now, used) = (now, used), _take_sample(processes)
    for member in [it for it in members if it["host"] == socket.gethostname()]:
        pid = member["pid"]
        with contextlib.suppress(KeyError, OSError), open(f"/proc/{pid}/statm") as file:
            percent = 100 * (used[pid] - earlier[1][pid]) / (now - earlier[0])
            resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            member.update(cpu_percent=round(percent, 1), memory_bytes=resident)
