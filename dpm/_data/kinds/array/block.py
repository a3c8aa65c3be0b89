"""One member's memory for an array: dpm's own, or a NumPy array of the caller's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from dpm._base import tensors
from dpm._data import casts
from dpm._data.kinds.array.spec import Spec
from dpm._data.kinds.array.split import Split
from numpy.typing import NDArray


class Block:
    """One member's part of an array. It outlives the entry; its handles do not.

    ``local`` and ``with_ghosts`` are for the user, and the core takes ``on_host().padded``.
    """

    __slots__ = ("local", "padded", "spec", "split")
    is_on_device = False

    def __init__(self, spec: Spec, split: Split, padded: NDArray[Any] | None = None) -> None:
        if padded is None:  # a block with items gets its ghosts as it is filled
            padded = (np.zeros if split.is_empty else np.empty)(split.padded_shape, spec.dtype)
        self.spec, self.split, self.padded = spec, split, padded
        self.local: Any = padded[split.inner] if split.has_halo else padded

    @property
    def ends(self) -> tuple[Any, Any]:
        """The start and the stop, as ``init`` gets them."""
        box, choose = self.split.box, self.spec.over_split_axes
        return choose([side.start for side in box]), choose([side.stop for side in box])

    @property
    def with_ghosts(self) -> Any:
        return self.padded

    def show(self, items: NDArray[Any]) -> Any:
        """Return gathered items in the form that the user expects."""
        return items

    def on_host(self) -> "Block":
        """Return the block itself, unless it is on a device."""
        return self

    def read(self, index: Any) -> NDArray[Any]:
        return self.padded[index]  # type: ignore[no-any-return]

    def write(self, items: NDArray[Any], at: Sequence[int]) -> None:
        """``at`` is the first item's index in the padded block."""
        ends = zip(at, items.shape, strict=True)
        self.padded[tuple(slice(start, start + length) for start, length in ends)] = items

    def assign(self, name: str, values: Any, with_ghosts: bool = False) -> None:
        casts.copy_into(self.padded if with_ghosts else self.local, values, name)

    def copy(self) -> "Block":
        return Block(self.spec, self.split, self.padded.copy())

    def write_ghosts(self, axis: int, layers: NDArray[Any]) -> None:
        """Fill those at both ends of that axis from the first and the last of the layers."""
        halo, shape = self.spec.axes[axis][1], self.split.padded_shape
        for start, end in (0, slice(halo)), (shape[axis] - halo, slice(-halo, None)):
            at = [start if it == axis else 0 for it in range(len(shape))]
            self.write(layers[(*[slice(None)] * axis, end)], at)

    def clear_ghosts(self) -> None:
        zero, shape = np.zeros((), self.spec.dtype), self.split.padded_shape
        for axis, (_, halo, _) in enumerate(self.spec.axes):
            if halo:
                zeros = np.broadcast_to(zero, (*shape[:axis], halo, *shape[axis + 1 :]))
                self.write_ghosts(axis, zeros)

    def fill(self, name: str, values: Any) -> None:
        shape = tuple(values.shape) if tensors.framework_of(values) else np.shape(values)
        if shape != tuple(self.local.shape):
            gave = "None" if values is None else f"shape {shape}"
            raise ValueError(
                f"init{self.ends} of array {name!r} returned {gave} on rank "
                f"{self.split.rank}, but the block has shape {tuple(self.local.shape)}"
            )
        self.assign(name, values)
        self.clear_ghosts()
