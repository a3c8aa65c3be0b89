"""What ``world.array`` returns."""

from __future__ import annotations

from typing import Any

import numpy as np
from dpm._base.errors import refusal
from dpm._data.kind import Scope
from dpm._data.kinds.array import faces
from dpm._data.kinds.array.block import Block
from dpm._data.kinds.array.blocks import Blocks
from numpy.typing import ArrayLike, NDArray


class Array:
    """A handle to a distributed array, valid until the function is left."""

    __slots__ = ("_name", "_scope")

    def __init__(self, scope: Scope, name: str) -> None:
        self._scope = scope
        self._name = name

    def __repr__(self) -> str:
        if not self._scope.ok:
            return f"<dpm array {self._name!r}>"
        block: Block = self._scope.data[Blocks][self._name]
        box = ", ".join(f"{side.start}:{side.stop}" for side in block.split.box)
        return f"<dpm array {self._name!r} ({block.spec}): rank {block.split.rank} has [{box}]>"

    def _block(self) -> Block:
        scope = self._scope
        if not scope.ok:
            scope.check(f"array {self._name!r}")
        blocks: Blocks = scope.data[Blocks]
        return blocks.present(self._name) if blocks.bound else blocks[self._name]

    def _values(self) -> Block:
        """Return the block, for more than its layout."""
        scope = self._scope
        if not scope.ok:
            scope.check(f"array {self._name!r}")
        blocks: Blocks = scope.data[Blocks]
        if scope.on_use:
            scope.on_use(blocks, self._name)
        return blocks.present(self._name) if blocks.bound else blocks[self._name]

    @property
    def local(self) -> NDArray[Any] | Any:
        """This member's block, as a NumPy array or as its buffer is. Assigning copies in place."""
        return self._values().local

    @local.setter
    def local(self, values: Any) -> None:
        if values is not (block := self._values()).local:
            block.assign(self._name, values)

    @property
    def padded(self) -> NDArray[Any] | Any:
        """The block with its ghosts."""
        return self._values().with_ghosts

    @padded.setter
    def padded(self, values: Any) -> None:
        if values is not (block := self._values()).with_ghosts:
            block.assign(self._name, values, with_ghosts=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return self._block().spec.shape

    @property
    def dtype(self) -> np.dtype[Any] | Any:
        """The type of its items."""
        return self._block().local.dtype

    @property
    def start(self) -> Any:
        """The global index at which the block starts on the split axis, or a tuple of those."""
        return self._block().ends[0]

    @property
    def stop(self) -> Any:
        """The global index after the block's last on the split axis, or a tuple of those."""
        return self._block().ends[1]

    @property
    def box(self) -> tuple[slice, ...]:
        """The block as a slice for each axis, so that ``whole[u.box]`` is ``u.local``."""
        return self._block().split.box

    @property
    def counts(self) -> list[Any]:
        """For each member, its block's length on the split axis, or a tuple of those."""
        block = self._block()
        return [*map(block.spec.over_split_axes, np.diff(block.split.boxes)[..., 0].tolist())]

    @property
    def grid(self) -> tuple[int, ...] | None:
        """The number of members along each split axis; None if their own boxes form no grid."""
        block = self._block()
        grid = block.split.grid
        return grid and tuple(grid[axis] for axis in block.spec.split_axes)

    def owner(self, *indices: ArrayLike) -> Any:
        """Return the rank that holds each index, given integers or arrays for the split axes.

        An index beyond the end of a periodic axis wraps round.
        """
        block, what = self._block(), f"owner() of array {self._name!r}"
        axes, split_axes = block.spec.axes, block.spec.split_axes
        if len(indices) != len(split_axes):
            wanted = f"an index for each of its {len(split_axes)} split axes"
            raise refusal(TypeError(f"{what} needs {wanted}, not {len(indices)}"))
        found = [np.zeros((), np.int64)] * len(axes)
        for axis, index in zip(split_axes, map(np.asarray, indices), strict=True):
            length, _, periodic = axes[axis]
            if index.size and index.dtype.kind not in "iu":
                remedy = "use np.floor(x).astype(int)"
                raise refusal(TypeError(f"{what} needs integers, not {index.dtype}; {remedy}"))
            index = index.astype(np.int64, copy=False)
            found[axis] = index = index % length if periodic and length else index
            if (outside := (index < 0) | (index >= length)).any():
                problem = f"{what} got {index[outside][0]}, but axis {axis} has length {length}"
                raise refusal(ValueError(problem))
        owners = block.split.find_owners(found)
        return owners if owners.ndim else int(owners)

    def update_halo(self) -> None:
        """Fill the ghosts from the neighbours, edges and corners too. Collective."""
        block, scope = self._values(), self._scope
        key = (blocks := scope.data[Blocks]).halo_keys[self._name]
        if block.is_on_device or self._name in blocks.on_devices:
            faces.update_halo(scope.job, block, key)
        else:
            scope.job.update_halo(block.split.core, block.padded, block.spec.item_bytes, key)

    def swap(self, other: Array) -> None:
        """Exchange contents with an array declared alike, without copying."""
        if not isinstance(other, Array):
            raise refusal(TypeError(f"swap needs another world.array, not {type(other).__name__}"))
        own, others, blocks = self._values(), other._values(), self._scope.data[Blocks]
        problem = None
        if own.spec.fields != others.spec.fields or own.split.fields != others.split.fields:
            problem = "they must be declared alike"
        elif self._name in blocks.bound or other._name in blocks.bound:
            problem = "swap the buffers yourself, and pass buffer= a function that returns one"
        if problem:
            raise refusal(
                ValueError(
                    f"cannot swap array {self._name!r} ({own.spec}) with array {other._name!r} "
                    f"({others.spec}): {problem}"
                )
            )
        blocks[self._name], blocks[other._name] = others, own

    def gather(self, root: int = 0) -> NDArray[Any] | Any | None:
        """Return the whole array in host memory on ``root``, and None elsewhere. Collective."""
        self._values()
        blocks: Blocks = self._scope.data[Blocks]
        return blocks.gather(self._scope.job, self._name, root)
