"""Reading tensors, which are the arrays of frameworks other than NumPy, on any device."""

import sys
from typing import Any, NamedTuple

import numpy as np
from dpm._base import frameworks
from dpm._base.frameworks import TORCH, Framework
from numpy.typing import NDArray


def is_tensor(value: Any) -> bool:
    """Whether it is PyTorch's."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_storage(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "UntypedStorage", ()))


def framework_of(value: Any) -> Framework | None:
    """Return None unless dpm can make its like. A PETSc vector, for one, has only DLPack."""
    framework = frameworks.of(value)
    return framework if framework and framework.name else None


def view_of(value: Any) -> NDArray[Any] | None:
    """Return None unless it is a tensor in host memory."""
    return framework.view(value) if (framework := framework_of(value)) else None


def download(tensor: Any) -> NDArray[Any]:
    """Return the bits of a dense tensor, without a copy if they are in host memory."""
    framework: Any = frameworks.of(tensor)
    items: NDArray[Any] | None = framework.view(tensor)
    if items is None:
        items = np.empty(tuple(tensor.shape), framework.dtype(tensor))
        for index, piece in frameworks.pieces(framework, tensor):
            items[index] = piece
    return items


def as_array(tensor: Any) -> NDArray[Any]:
    """Return its values, in a dtype that NumPy can compute with."""
    if not is_tensor(tensor):
        items = download(tensor)
        return items.astype(np.float32) if items.dtype.kind == "V" else items
    plain = tensor.detach()
    plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    items = download(plain.resolve_conj().resolve_neg())
    if not items.dtype.names:
        return items
    plain = TORCH.on_host(items)
    return download(plain.cfloat() if plain.is_complex() else plain.float())


class Extent(NamedTuple):
    """Where a tensor's items lie on its device."""

    space: Any
    start: int
    stop: int
    strides: tuple[int, ...]
    is_dense: bool

    @classmethod
    def of(cls, value: Any) -> "Extent | None":
        """Return None unless it is a tensor that has items, and tells their address."""
        framework = frameworks.of(value)
        if not (framework and (location := framework.locate(value)) and all(value.shape)):
            return None
        (space, address, strides), item = location, framework.dtype(value).itemsize
        reaches = [(n - 1) * step for n, step in zip(value.shape, strides, strict=True)]
        start = address + sum(min(it, 0) for it in reaches)
        stop = address + sum(max(it, 0) for it in reaches) + item
        return cls(space, start, stop, strides, stop - start == item * np.prod(value.shape))

    def overlaps(self, other: "Extent") -> bool:
        return self.space == other.space and self.start < other.stop and other.start < self.stop

    def holds(self, other: "Extent") -> bool:
        """Whether it surely has all of the other's items."""
        is_within = self.overlaps(other) and self.start <= other.start and other.stop <= self.stop
        return self == other or (self.is_dense and is_within)
