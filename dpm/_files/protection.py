"""Keeping code that runs again from destroying what the job has written."""

import contextlib
import math
import os
import time
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

from dpm._base.errors import UsageError
from dpm._files.audit import DESTRUCTIVE, Act

_COARSE_CLOCK = 5  # Linux's CLOCK_REALTIME_COARSE, by which it dates files

Versions = dict[str, tuple[int, float]]  # the size and the date of each file that is not empty


def now() -> float:
    """No file that is written from now on has an earlier date."""
    return time.clock_gettime(_COARSE_CLOCK)


def latest_date() -> float:
    """No file has a later one so far. Since Linux 6.13, some are dated by the fine clock."""
    return time.time()


def files_at(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Give the file at that path, or all that are within the folder there."""
    within = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    for each in within if os.path.isdir(path) else [path]:
        with contextlib.suppress(OSError):
            yield each, os.lstat(each)


def versions_at(path: str) -> Versions:
    return {name: (it.st_size, it.st_mtime) for name, it in files_at(path) if it.st_size}


def is_within(path: str, folders: Container[str]) -> bool:
    """Whether it is one of those paths, or lies below one."""
    while path not in folders:
        if path == (path := os.path.dirname(path)):
            return False
    return True


class Protection(NamedTuple):
    """The job's output is known by its dates, so that it includes what a C library has written."""

    since: float
    remade: dict[str, int]  # the size of each file that such code makes, and so may make again
    until: float = math.inf
    named: Collection[str] = ()  # files that are output whatever their dates

    def covers(self, path: str, size: int, date: float) -> bool:
        is_jobs = self.since <= date <= self.until and size > self.remade.get(path, 0)
        return is_jobs or path in self.named


class Repeated:
    """Follows code that runs again after a change: the script's top level, or a set-up."""

    def __init__(self) -> None:
        self.written: set[str] = set()
        self.destroyed: dict[str, Act] = {}
        self._versions: dict[str, Versions] = {}  # at each of those, as this code left them

    def hear(self, act: Act, protection: Protection | None, remedy: str) -> None:
        if act.verb in DESTRUCTIVE and not is_within(act.path, self.destroyed):
            for path, version in versions_at(act.path).items() if protection else ():
                if protection and protection.covers(path, *version):
                    raise UsageError(f"{act}, which this job has written. {remedy}")
            self.destroyed[act.path] = act
        self.written.add(act.path)

    def end(self) -> dict[str, int]:
        """The steps come next. Returns the size of each file that this code has made."""
        self._versions = {path: versions_at(path) for path in self.destroyed}
        sizes = {name: it[0] for each in self._versions.values() for name, it in each.items()}
        return sizes | {it: os.path.getsize(it) for it in self.written if os.path.isfile(it)}

    def find_exposed(self) -> Iterator[tuple[Act, str, int]]:
        """Give each act that would destroy a file written since, with that file and its size."""
        for path, before in self._versions.items():
            changed = sorted(versions_at(path).items() - before.items())
            yield from ((self.destroyed[path], name, size) for name, (size, _) in changed)
