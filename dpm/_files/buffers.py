"""Flushing the files that the program holds open, given only their paths."""

import contextlib
import gc
import io
import os
import weakref
from collections.abc import Collection
from typing import Any

_BUFFERED = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom


def _descriptors_of(paths: Collection[str]) -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd") if paths else ():
        with contextlib.suppress(OSError):
            if (path := os.readlink(f"/proc/self/fd/{name}")) in paths:
                found[int(name)] = path
    return found


def _descriptor_of(file: Any) -> int | None:
    try:
        return int(file.fileno())
    except (OSError, ValueError, AttributeError):  # it is closed, or lives in memory
        return None


class Buffers:
    """An audit hook does not see the object that ``open`` returns, so the heap is searched."""

    def __init__(self) -> None:
        self._files = weakref.WeakSet[Any]()
        self._sought: set[tuple[int, str]] = set()  # descriptors, which may have no such object

    def add(self, file: Any, path: str) -> None:
        self._files.add(file)
        self._sought.add((file.fileno(), path))

    def note_opening(self, path: str) -> None:
        self._sought = {it for it in self._sought if it[1] != path}

    def flush(self, paths: Collection[str]) -> set[str]:
        """Return those of the paths that this process has open."""
        if not (descriptors := _descriptors_of(paths)):
            return set()
        if not self._sought.issuperset(descriptors.items()):
            self._files.update(it for it in gc.get_objects() if type(it) in _BUFFERED)
            self._sought.update(descriptors.items())
        for file in list(self._files):
            if _descriptor_of(file) in descriptors:
                file.flush()
        return set(descriptors.values())
