"""Memory for the data of the next world, made ready while the present one computes.

The kernel takes as long to find and clear new pages as the data takes to arrive.
"""

import contextlib
import mmap
import threading
from typing import Any, NamedTuple

import numpy as np
from dpm._base import free_memory
from numpy.typing import NDArray

_STRETCH_BYTES = 1 << 23  # between two looks at whether the room is wanted already
_KEPT_SECONDS = 30.0  # for a change that does not come after all

Pieces = dict[str, dict[str, NDArray[Any]]]  # of bytes, by each kind's noun and a name


class Forecast(NamedTuple):
    size: int
    needs: dict[str, dict[str, int]]  # the most bytes of any member, keyed as the pieces are

    def count_bytes(self) -> int:
        return sum(sum(own.values()) for own in self.needs.values())


class Room:
    """``neighbours`` is how many processes of this host may be making as much."""

    def __init__(self, forecast: Forecast, neighbours: int) -> None:
        self._size = forecast.size
        self._pieces: Pieces = {}
        if free_memory.can_spare(forecast.count_bytes() * neighbours):
            with contextlib.suppress(MemoryError):
                self._pieces = {
                    noun: {name: np.empty(count, np.uint8) for name, count in own.items()}
                    for noun, own in forecast.needs.items()
                }
        self.is_ready = False
        self._is_wanted = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="dpm room", daemon=True)
        self._thread.start()

    def _touch(self) -> None:
        for piece in (piece for own in self._pieces.values() for piece in own.values()):
            for at in range(0, len(piece), _STRETCH_BYTES):
                if self._is_wanted.is_set():
                    return
                piece[at : at + _STRETCH_BYTES : mmap.PAGESIZE] = 0

    def _keep(self) -> None:
        self._touch()
        self.is_ready = True
        if not self._is_wanted.wait(_KEPT_SECONDS):
            self._pieces = {}

    def take(self, size: int) -> Pieces:
        """Return the pieces if they are for that size, and otherwise let them go."""
        self._is_wanted.set()
        self._thread.join()
        pieces, self._pieces = self._pieces, {}
        return pieces if size == self._size else {}
