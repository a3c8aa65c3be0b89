"""Memory for the arrays of the next world, made ready while the present one computes.

The kernel takes as long to find and clear new pages as the data takes to arrive.
"""

import contextlib
import math
import mmap
import threading
from typing import Any

import numpy as np
from dpm import _core
from dpm._data.kinds.array import spec
from numpy.typing import NDArray

_LARGE_BYTES = 1 << 18  # of one member's block
_STRETCH_BYTES = 1 << 23  # between two looks at whether the room is wanted already
_KEPT_SECONDS = 30.0  # for a change that does not come after all

Outline = dict[str, str]  # the spec of each array that may be large, by its name
Pieces = dict[str, NDArray[Any]]  # the memory for its new block, likewise


def outline(blocks: dict[str, Any]) -> Outline:
    large = {name: it.spec for name, it in blocks.items() if it.spec.nbytes >= _LARGE_BYTES}
    return {name: it.text.decode() for name, it in large.items()}


def count_needs(arrays: Outline, size: int) -> dict[str, int]:
    """Return the bytes that any member may need at that size, where that is much."""
    needs = {}
    for name, text in arrays.items():
        array = spec.read(text.encode())
        is_even = not array.has_boxes and size <= (array.most_members or math.inf)
        if is_even and array.nbytes >= _LARGE_BYTES * size:
            boxes, halos = array.even(size, -1).boxes, [halo for _, halo, _ in array.axes]
            sides = boxes[..., 1] - boxes[..., 0] + 2 * np.array(halos)
            needs[name] = int(sides.prod(axis=1).max()) * array.item_bytes
    return needs


class Room:
    """For a world of that size. ``neighbours`` is how many on this host may be making as much."""

    def __init__(self, arrays: Outline, size: int, neighbours: int) -> None:
        self._size, needs = size, count_needs(arrays, size)
        self._pieces: Pieces = {}
        if _core.can_spare(sum(needs.values()) * neighbours):
            with contextlib.suppress(MemoryError):
                self._pieces = {name: np.empty(count, np.uint8) for name, count in needs.items()}
        self.is_ready, self._is_wanted = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="dpm room", daemon=True)
        self._thread.start()

    def _touch(self) -> None:
        for piece in self._pieces.values():
            for at in range(0, len(piece), _STRETCH_BYTES):
                if self._is_wanted.is_set():
                    return
                piece[at : at + _STRETCH_BYTES : mmap.PAGESIZE] = 0

    def _keep(self) -> None:
        self._touch()
        self.is_ready.set()
        if not self._is_wanted.wait(_KEPT_SECONDS):
            self._pieces = {}

    def take(self, size: int) -> Pieces:
        """Return the pieces if they are for that size, and otherwise let them go."""
        self._is_wanted.set()
        self._thread.join()
        pieces, self._pieces = self._pieces, {}
        return pieces if size == self._size else {}
