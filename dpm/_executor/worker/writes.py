"""Noticing that a call writes, so that a worker's death does not make it write twice."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from dpm import _core
from dpm._files import audit

_COUNTS = "/proc/self/io"


class Writes:
    """``on_write`` hears of each change to a file, with its path if it is an append."""

    def __init__(self) -> None:
        self.on_write: Callable[[str | None], None] = lambda path: None
        self.on_moving: Callable[[], None] = lambda: None
        self.open_for_appending: set[str] = set()
        self.counts = os.open(_COUNTS, os.O_RDONLY) if os.access(_COUNTS, os.R_OK) else -1
        _core.audit_files(self._hear)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.chdir":
            self.on_moving()
        elif event in audit.NAMINGS:
            self.on_write(None)
        for verb, path in audit.list_changes(event, args):
            is_logging = sys._getframe(1).f_globals.get("__name__", "").startswith("logging")
            is_appending = verb is audit.Verb.APPEND and not is_logging
            self.open_for_appending.update([path] * is_appending)
            self.on_write(path if is_appending else None)

    def forget_closed(self) -> None:
        paths = set()
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                paths.add(os.readlink(f"/proc/self/fd/{descriptor}"))
        self.open_for_appending &= paths
