"""Keeping code that runs again from destroying what the job has written."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from dpm._base.errors import UsageError
from dpm._files.audit import DESTRUCTIVE, Act

_COARSE_CLOCK = 5  # Linux's CLOCK_REALTIME_COARSE, by which it dates files


def now() -> float:
    return time.clock_gettime(_COARSE_CLOCK)


def files_at(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Give the file at that path, or all that are within the folder there."""
    within = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    for each in within if os.path.isdir(path) else [path]:
        with contextlib.suppress(OSError):
            yield each, os.lstat(each)


def versions_at(path: str) -> dict[str, tuple[int, int]]:
    return {name: (it.st_size, it.st_mtime_ns) for name, it in files_at(path) if it.st_size}


class Protection(NamedTuple):
    """The job's output is known by its dates, so that it includes what a C library has written."""

    since: float
    remade: dict[str, int]  # the size of each file that such code makes, and so may make again
    until: float = math.inf

    def covers(self, path: str, facts: os.stat_result) -> bool:
        is_jobs = self.since <= facts.st_mtime <= self.until
        return is_jobs and facts.st_size > self.remade.get(path, 0)


class Repeated:
    """Listens to code that runs again after a change: the script's top level, or the set-up."""

    def __init__(self, protection: Protection | None, remedy: str) -> None:
        self.protection, self._remedy = protection, remedy
        self.written: set[str] = set()
        self.destroyed: dict[str, Act] = {}

    def hear(self, act: Act) -> None:
        if act.verb in DESTRUCTIVE:
            for path, facts in files_at(act.path) if self.protection else ():
                is_own = path in self.destroyed or (path in self.written and not facts.st_size)
                if not is_own and self.protection and self.protection.covers(path, facts):
                    raise UsageError(f"{act}, which this job has written. {self._remedy}")
            self.destroyed.setdefault(act.path, act)
        self.written.add(act.path)

    def sizes(self) -> dict[str, int]:
        return {
            name: it.st_size for path in self.written for name, it in files_at(path) if name == path
        }
