"""The objects and the memory that dpm looks after, which a fingerprint gives only by name."""

import math
from typing import Any

import numpy as np
from dpm._base import tensors
from dpm._base.tensors import Extent
from dpm._core import objects_in
from numpy.typing import NDArray


def memory_of(value: Any) -> NDArray[Any] | None:
    if isinstance(value, np.ndarray):
        return value
    return tensors.view_of(value)


def bounds(array: NDArray[Any]) -> tuple[int, int]:
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start = array.__array_interface__["data"][0]
    return start + sum(min(it, 0) for it in reaches), start + sum(max(it, 0) for it in reaches)


class Declared:
    def __init__(self) -> None:
        self.objects: dict[int, str] = {}  # by id, the words for what it is or is a part of
        self.attributes: dict[int, set[str]] = {}  # that are kept, by their holder's id
        self.memory: list[tuple[str, NDArray[Any]]] = []
        self._extents: list[tuple[str, Extent]] = []  # of memory on devices

    def add_value(self, label: str, value: Any, most: float = math.inf) -> None:
        for part in objects_in(value, most):
            if (kind := type(part)) is tuple:
                continue
            if kind is dict or kind is list:
                self.objects.setdefault(id(part), label)
                continue
            if (array := memory_of(part)) is not None:
                self.memory.append((label, array))
            elif tensors.framework_of(part) and (extent := Extent.of(part)):
                self._extents.append((label, extent))
            if not isinstance(part, (tuple, frozenset, np.generic, np.dtype)):
                self.objects.setdefault(id(part), label)

    def find_device_view(self, tensor: Any) -> tuple[Any, ...] | None:
        """Do as ``find_view`` does, for a tensor that is not in host memory."""
        if extent := Extent.of(tensor):
            for label, memory in self._extents:
                if memory.holds(extent):
                    return label, extent.start - memory.start, tuple(tensor.shape)
        return None

    def find_view(self, array: NDArray[Any]) -> tuple[Any, ...] | None:
        """Say of what, and where in it, if the array is a view of declared memory and no other."""
        for label, memory in self.memory:
            if array is memory:
                return label, 0, array.shape
            if np.may_share_memory(array, memory):
                (low, high), (first, last) = bounds(array), bounds(memory)
                is_dense = memory.flags.forc
                is_within = first <= low and high < last + memory.itemsize
                if is_within and (is_dense or np.shares_memory(array, memory)):
                    return label, low - first, array.shape
        return None
