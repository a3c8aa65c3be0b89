"""Reads a program's step from the end of a file, which a launch may extend, cut or replace."""

import contextlib
import os
import re

from dpm._supervisor.applications import state
from dpm._supervisor.applications.application import ProgressSource

_WINDOW_BYTES = 2**16


def _number(match: re.Match[str], group: int) -> int | None:
    digits = re.sub(r"[\s,_]", "", match[group] or "") if group <= match.re.groups else ""
    return int(digits) if re.fullmatch(r"\d{1,18}", digits) else None


class Progress:
    def __init__(self, source: ProgressSource) -> None:
        self._source, self.steps = source, source.steps
        self.step: int | None = None  # the last that any launch has reported
        self.first: int | None = None  # that this launch has reported
        self._stale: list[int] = []
        self._signature: state.Signature | None = None

    @property
    def has_advanced(self) -> bool:
        """A launch that fails may still report the step that it starts from."""
        return self.first is not None and self.step is not None and self.step > self.first

    def _read(self) -> list[int]:
        """Return the last two steps. The number of steps may stand at the file's start."""
        with contextlib.suppress(OSError), open(self._source.path, "rb") as file:
            head = file.read(_WINDOW_BYTES) if self.steps is None else b""
            start = file.seek(max(os.fstat(file.fileno()).st_size - _WINDOW_BYTES, 0))
            tail = file.read(_WINDOW_BYTES)
            for text in head, tail.partition(b"\n")[2] if start else tail:
                lines = re.sub("\r\n?", "\n", text.decode(errors="replace")).rpartition("\n")
                matches = list(self._source.pattern.finditer(lines[0] + lines[1]))
                self.steps = next(
                    filter(None, (_number(it, 2) for it in matches[::-1])), self.steps
                )
            return [step for it in matches if (step := _number(it, 1)) is not None][-2:]
        return []

    def follow_new_launch(self) -> None:
        self._signature, self.first = state.signature(self._source.path), None
        self._stale = self._read()

    def update(self) -> bool:
        """Return whether this launch has reported another step."""
        before, self._signature = self._signature, state.signature(self._source.path)
        if self._signature == before or not (steps := self._read()) or steps == self._stale:
            return False
        is_new = self.first is None or steps[-1] != self.step
        self.step, self._stale = steps[-1], []
        self.first = self.step if self.first is None else min(self.first, self.step)
        if self.steps is not None and self.step > self.steps:  # the run has been made longer
            self.steps = None
        return is_new
