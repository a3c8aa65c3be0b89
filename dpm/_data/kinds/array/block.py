"""One member's memory for an array: dpm's own, or a buffer of the caller's."""

from typing import Any

import numpy as np
from dpm._base.errors import refusal
from dpm._data import casts
from dpm._data.kinds.array.spec import Spec
from dpm._data.kinds.array.split import Split
from numpy.typing import NDArray


class Block:
    """One member's part of an array. It outlives the entry; its handles do not."""

    __slots__ = ("local", "padded", "spec", "split")

    def __init__(self, spec: Spec, split: Split, padded: NDArray[Any] | None = None) -> None:
        if padded is None:  # a block with items gets its ghosts as it is filled
            padded = (np.zeros if split.is_empty else np.empty)(split.padded_shape, spec.dtype)
        self.spec, self.split, self.padded = spec, split, padded
        self.local: NDArray[Any] = padded[split.inner] if split.has_halo else padded

    @property
    def ends(self) -> tuple[Any, Any]:
        """The start and the stop, as ``init`` gets them."""
        box, choose = self.split.box, self.spec.over_split_axes
        return choose([side.start for side in box]), choose([side.stop for side in box])

    def copy(self) -> "Block":
        return Block(self.spec, self.split, self.padded.copy())

    def clear_ghosts(self) -> None:
        zero = np.zeros((), self.spec.dtype)
        for axis, (_, halo, _) in enumerate(self.spec.axes):
            if halo:
                along = self.padded.swapaxes(0, axis)
                along[:halo] = along[-halo:] = zero

    def fill(self, name: str, values: Any) -> None:
        if np.shape(values) != self.local.shape:
            gave = "None" if values is None else f"shape {np.shape(values)}"
            raise ValueError(
                f"init{self.ends} of array {name!r} returned {gave} on rank "
                f"{self.split.rank}, but the block has shape {self.local.shape}"
            )
        casts.copy_into(self.local, values, name)
        self.clear_ghosts()


def in_buffer(name: str, spec: Spec, split: Split, buffer: Any) -> Block:
    """Return a block that lives in the caller's array."""
    what = f"the buffer of array {name!r} on rank {split.rank}"
    if not isinstance(buffer, np.ndarray) or isinstance(buffer, np.ma.MaskedArray):
        remedy = "np.asarray gives a view of most objects that hold numbers"
        raise refusal(TypeError(f"{what} must be an array, not {type(buffer).__name__}; {remedy}"))
    if split.is_empty and buffer.size == 0:
        return Block(spec, split)
    problem = None
    if buffer.shape != split.padded_shape:
        ghosts = " with its halo" * split.has_halo
        problem = f"has shape {buffer.shape}, but the block{ghosts} has shape {split.padded_shape}"
    elif buffer.dtype != spec.dtype:
        problem = f"has the dtype {buffer.dtype}, but the array has {spec.dtype}"
    elif not buffer.flags.writeable:
        problem = "is read-only"
    elif any(n > 1 and step == 0 for n, step in zip(buffer.shape, buffer.strides, strict=True)):
        problem = "is broadcast, so its items share memory"
    if problem:
        raise refusal(ValueError(f"{what} {problem}"))
    return Block(spec, split, np.asarray(buffer))
