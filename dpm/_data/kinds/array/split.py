"""Which box of an array each member holds."""

from __future__ import annotations

import functools
import math

import numpy as np
from dpm import _core
from numpy.typing import NDArray

Boxes = NDArray[np.int64]  # by rank and axis, a start and a stop


class Split:
    """An array's axes and boxes, as one rank sees them. A rank of -1 holds no box.

    Raises ValueError, naming the gap or the overlap, unless the boxes tile the array.
    """

    def __init__(
        self, axes: _core.Axes, boxes: bytes, rank: int, grid: tuple[int, ...] | None = None
    ) -> None:
        self.axes, self.rank, self._grid = axes, rank, grid
        self.fields = axes, boxes
        self.boxes: Boxes = np.frombuffer(boxes, np.int64).reshape(-1, len(axes), 2)
        self.core = _core.split_boxes(axes, self.boxes, len(self.boxes))
        ranges = self.boxes[rank].tolist() if rank >= 0 else [(0, 0)] * len(axes)
        sides = [(b - a, halo) for (a, b), (_, halo, _) in zip(ranges, axes, strict=True)]
        self.box = tuple(slice(*ends) for ends in ranges)
        self.inner = tuple(slice(halo, halo + length) for length, halo in sides)
        self.padded_shape = tuple(length + 2 * halo for length, halo in sides)
        self.is_empty = not all(length for length, _ in sides)
        self.has_halo = any(halo for _, halo in sides)

    @functools.cached_property
    def _filled(self) -> NDArray[np.intp]:
        """The ranks whose boxes are not empty."""
        return np.flatnonzero((self.boxes[..., 1] > self.boxes[..., 0]).all(axis=1))

    @functools.cached_property
    def _cells(self) -> tuple[list[NDArray[np.int64]], NDArray[np.intp]] | None:
        """If the boxes form a grid, their starts on each axis and the rank in each cell."""
        starts = self.boxes[self._filled, :, 0].T
        edges = [np.unique(along) for along in starts]
        if math.prod(map(len, edges)) != len(self._filled):
            return None
        ranks = np.empty([len(along) for along in edges], np.intp)
        ranks[tuple(map(np.searchsorted, edges, starts))] = self._filled
        return edges, ranks

    @property
    def grid(self) -> tuple[int, ...] | None:
        """The number of boxes along each axis, or None if they form no grid."""
        return self._grid or (self._cells[1].shape if self._cells else None)

    def find_owners(self, indices: list[NDArray[np.int64]]) -> NDArray[np.intp]:
        """Return the rank that holds each index, given one array of indices for each axis."""
        if self._cells:
            edges, ranks = self._cells
            cells = (
                np.searchsorted(e, i, "right") - 1 for e, i in zip(edges, indices, strict=True)
            )
            return ranks[tuple(cells)]
        owners = np.empty(np.broadcast(*indices, 0).shape, np.intp)
        for rank in self._filled:
            ranges = zip(self.boxes[rank], indices, strict=True)
            inside = ((start <= index) & (index < stop) for (start, stop), index in ranges)
            owners[functools.reduce(np.logical_and, inside)] = rank
        return owners


from_boxes = functools.lru_cache(maxsize=256)(Split)


@functools.lru_cache(maxsize=1024)
def even(axes: _core.Axes, split_axes: tuple[int, ...], size: int, rank: int) -> Split:
    """Return the split into even boxes, on the grid that cuts the least."""
    grid = np.array([axis not in split_axes for axis in range(len(axes))], np.intc)
    boxes = _core.grid_boxes(axes, grid, size)
    return Split(axes, boxes, rank, tuple(grid.tolist()))


def on_root(shape: tuple[int, ...], size: int, root: int, rank: int) -> Split:
    """Return the split in which one rank holds everything, without ghosts."""
    boxes = np.zeros((size, len(shape), 2), np.int64)
    boxes[root, :, 1] = shape
    return from_boxes(tuple((length, 0, False) for length in shape), boxes.tobytes(), rank)
